//! Which features work, and what to do about those that do not. It needs no daemon, and leaves
//! nothing changed.

mod guest;
mod host;
mod trials;

use yagura_api::Check;

use crate::registry::Registry;
use crate::{Config, Error};

/// Why a feature does not work.
#[derive(Clone)]
pub struct Problem {
    pub why: String,
    pub remedy: String,
    cost: Option<&'static str>,
}

impl Problem {
    pub fn new(why: impl ToString, remedy: impl ToString) -> Self {
        Self { why: why.to_string(), remedy: remedy.to_string(), cost: None }
    }

    fn with_cost(self, cost: &'static str) -> Self {
        Self { cost: Some(cost), ..self }
    }
}

#[derive(Clone)]
enum Verdict {
    /// It was tried just now.
    Works,
    /// No obstacle was found, but only using the feature would prove that it works.
    Untried,
    No(Problem),
}

impl Verdict {
    fn tried(problem: Option<Problem>) -> Self {
        problem.map_or(Self::Works, Self::No)
    }

    fn untried(problem: Option<Problem>) -> Self {
        problem.map_or(Self::Untried, Self::No)
    }

    fn problem(&self) -> Option<Problem> {
        if let Self::No(problem) = self { Some(problem.clone()) } else { None }
    }
}

fn check(subject: &str, feature: &str, verdict: Verdict) -> Check {
    let problem = verdict.problem();
    Check {
        subject: subject.into(),
        feature: feature.into(),
        works: problem.is_none(),
        tried: matches!(verdict, Verdict::Works),
        cost: problem.as_ref().and_then(|problem| problem.cost).map(Into::into),
        why: problem.as_ref().map(|problem| problem.why.clone()),
        remedy: problem.map(|problem| problem.remedy),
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
