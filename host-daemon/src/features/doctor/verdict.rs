//! The outcome of one of doctor's checks.

use yagura_api::Check;

/// Why a feature does not work.
#[derive(Clone)]
pub struct Problem {
    pub why: String,
    pub remedy: String,
    pub cost: Option<&'static str>,
}

impl Problem {
    pub fn new(why: impl ToString, remedy: impl ToString) -> Self {
        Self { why: why.to_string(), remedy: remedy.to_string(), cost: None }
    }

    pub fn with_cost(self, cost: &'static str) -> Self {
        Self { cost: Some(cost), ..self }
    }
}

#[derive(Clone)]
pub enum Verdict {
    /// It was tried just now.
    Works,
    /// No obstacle was found, but only using the feature would prove that it works.
    Untried,
    No(Problem),
}

impl Verdict {
    pub fn tried(problem: Option<Problem>) -> Self {
        problem.map_or(Self::Works, Self::No)
    }

    pub fn untried(problem: Option<Problem>) -> Self {
        problem.map_or(Self::Untried, Self::No)
    }

    pub fn problem(&self) -> Option<Problem> {
        if let Self::No(problem) = self { Some(problem.clone()) } else { None }
    }
}

pub fn check(subject: &str, feature: &str, verdict: Verdict) -> Check {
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
