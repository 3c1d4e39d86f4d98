//! Which features work, and what to do about those that do not. It needs no daemon, and leaves nothing changed.

mod guest;
mod host;
mod trials;

use yagura_api::Check;

use crate::registry::Registry;
use crate::{Config, Error};

/// Why a feature does not work.
#[derive(Clone)]
pub struct Lack {
    pub why: String,
    pub remedy: String,
    cost: Option<&'static str>,
}

impl Lack {
    pub fn new(why: impl ToString, remedy: impl ToString) -> Self {
        Self { why: why.to_string(), remedy: remedy.to_string(), cost: None }
    }

    fn costing(self, cost: &'static str) -> Self {
        Self { cost: Some(cost), ..self }
    }
}

#[derive(Clone)]
enum Verdict {
    /// It was tried just now.
    Works,
    /// Nothing was found in its way, but only using it would show that it works.
    Untried,
    No(Lack),
}

impl Verdict {
    fn tried(lack: Option<Lack>) -> Self {
        lack.map_or(Self::Works, Self::No)
    }

    fn untried(lack: Option<Lack>) -> Self {
        lack.map_or(Self::Untried, Self::No)
    }

    fn lack(&self) -> Option<Lack> {
        if let Self::No(lack) = self { Some(lack.clone()) } else { None }
    }
}

fn check(subject: &str, feature: &str, verdict: Verdict) -> Check {
    let lack = verdict.lack();
    Check {
        subject: subject.into(),
        feature: feature.into(),
        works: lack.is_none(),
        tried: matches!(verdict, Verdict::Works),
        cost: lack.as_ref().and_then(|lack| lack.cost).map(Into::into),
        why: lack.as_ref().map(|lack| lack.why.clone()),
        remedy: lack.map(|lack| lack.remedy),
    }
}

pub(crate) async fn examine(
    config: &Config,
    daemon: Option<&Registry>,
    vm: Option<&str>,
) -> Result<Vec<Check>, Error> {
    let host = host::Host::examine(config, daemon).await;
    let guest = match vm {
        Some(name) => guest::examine(config, daemon, name, &host).await?,
        None => Vec::new(),
    };
    let has_tracked =
        guest.iter().any(|check| check.feature == guest::WRITE_TRACKING && check.tried);
    Ok([host.checks(has_tracked), guest].concat())
}

/// For when no daemon runs.
pub async fn doctor(config: &Config, vm: Option<&str>) -> Result<Vec<Check>, Error> {
    examine(config, None, vm).await
}
