//! Selects processes by their attributes, so that future processes match too.

use regex::{Regex, RegexBuilder};

use crate::{ProcessInfo, Role};

/// A regular expression that must match a whole name.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        if text.len() > 1024 {
            return Err("a regular expression can be at most 1,024 bytes long".into());
        }
        let build = |text: &str| RegexBuilder::new(text).size_limit(1 << 20).build();
        // On its own first, so that it cannot close our bracket.
        let built = build(text).and_then(|_| build(&format!("^(?s:{text})$")));
        built.map(Self).map_err(|error| {
            let why = error.to_string();
            let why = why.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("{text:?} is not a regular expression: {why}")
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

/// A process must meet all of the conditions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    pub vm: Option<Pattern>,
    pub process: Option<Pattern>,
    pub user: Option<u32>,
    /// The name of any ancestor of the process.
    pub ancestor: Option<Pattern>,
    /// The path of the process's cgroup, or of any cgroup above it.
    pub cgroup: Option<Pattern>,
}

impl Selector {
    pub fn covers(&self, vm: &str) -> bool {
        self.vm.as_ref().is_none_or(|pattern| pattern.matches(vm))
    }

    pub fn matches<'a>(
        &self,
        process: &ProcessInfo,
        mut ancestors: impl Iterator<Item = &'a ProcessInfo>,
    ) -> bool {
        let path = &process.cgroup;
        let mut groups = path.match_indices('/').map(|(at, _)| &path[..at.max(1)]).chain([&**path]);
        process.role != Role::System
            && self.process.as_ref().is_none_or(|pattern| pattern.matches(&process.name))
            && self.user.is_none_or(|uid| uid == process.uid)
            && self.cgroup.as_ref().is_none_or(|pattern| groups.any(|group| pattern.matches(group)))
            && self
                .ancestor
                .as_ref()
                .is_none_or(|pattern| ancestors.any(|ancestor| pattern.matches(&ancestor.name)))
    }
}
