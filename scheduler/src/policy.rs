//! Policy files.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, Deserializer};
use toml::Spanned;
use yagura_config::{FileError, TimeSpan};

use crate::context::{MAX_PERIOD, PolicyContext, SetMask};
use crate::lua::Script;
use crate::rules::{Group, Rule, Threshold, share_window};
use crate::selector::{Pattern, Selector};

const DEFAULT_THRESHOLD: f64 = 0.05;
const DEFAULT_DELAY: Duration = Duration::from_millis(100);

/// The default policy holds nothing.
#[derive(Default)]
pub struct Policy {
    /// Shared with the script's functions.
    context: Arc<Mutex<PolicyContext>>,
    rules: Vec<Rule>,
    script: Option<Script>,
}

pub(crate) fn lock(context: &Mutex<PolicyContext>) -> MutexGuard<'_, PolicyContext> {
    context.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Policy {
    /// A file whose name ends in `.lua` is a script, and any other is TOML.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, FileError> {
        let (file, mut policy) = (path.display().to_string(), Self::default());
        if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("lua")) {
            policy.script = Some(Script::load(&file, bytes, &policy.context)?);
        } else {
            let rules = yagura_config::parse::<File>(&file, bytes)?.resolve(&mut policy.context());
            policy.rules = rules
                .map_err(|(span, problem)| FileError::at(&file, bytes, span.start, problem))?;
        }
        Ok(policy)
    }

    pub fn quantum(&self) -> Duration {
        self.context().quantum
    }

    /// How many quanta may pass between two decisions. A script may count its calls.
    pub(crate) fn longest_interval(&self) -> usize {
        let of_rules = self.rules.iter().map(Rule::longest_interval).min().unwrap_or(usize::MAX);
        if self.script.is_some() { 1 } else { of_rules }
    }

    pub(crate) fn context(&self) -> MutexGuard<'_, PolicyContext> {
        lock(&self.context)
    }

    /// Runs the policy for one quantum, which updates the context's `held`.
    pub(crate) fn decide(&mut self, elapsed: Duration) -> Result<(), FileError> {
        if let Some(script) = &self.script {
            return script.decide();
        }
        let mut context = lock(&self.context);
        context.held =
            self.rules.iter_mut().fold(0, |held, rule| held | rule.decide(&context, elapsed));
        Ok(())
    }
}

/// Such as "5%", as a fraction.
#[derive(Clone, Copy)]
struct Percent(f64);

impl<'de> Deserialize<'de> for Percent {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(from)?;
        let number =
            value.as_str().and_then(|text| text.trim().strip_suffix('%')?.trim_end().parse().ok());
        let number = number.filter(|number: &f64| (0.0..1e6).contains(number));
        number.map(|number| Self(number / 100.0)).ok_or_else(|| {
            de::Error::custom(format!(r#"{value} is not a percentage, such as "5%""#))
        })
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}

/// A table with a selector's keys and some more. Flattening would lose unknown keys and their lines.
macro_rules! selector_table {
    ($name:ident { $($field:ident: $type:ty),* }) => {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $name {
            vm: Option<Pattern>,
            process: Option<Pattern>,
            user: Option<u32>,
            ancestor: Option<Pattern>,
            cgroup: Option<Pattern>,
            $($field: $type),*
        }

        impl $name {
            fn selector(&self) -> Result<Selector, String> {
                let Self { vm, process, user, ancestor, cgroup, .. } = self;
                let selector = Selector { vm: vm.clone(), process: process.clone(), user: *user, ancestor: ancestor.clone(), cgroup: cgroup.clone() };
                // Selecting every process in every VM must be explicit.
                (selector != Selector::default()).then_some(selector).ok_or("a set of processes needs at least one of the keys vm, process, user, ancestor and cgroup".into())
            }
        }
    };
}

selector_table!(Idle { threshold: Option<Percent>, delay: Option<TimeSpan> });
selector_table!(Level {});
selector_table!(Weighted { weight: f64 });
selector_table!(Cap { limit: Percent });
selector_table!(Yield { to: Pattern, threshold: Option<Percent>, delay: Option<TimeSpan> });

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Priority {
    order: Vec<Level>,
    threshold: Option<Percent>,
    delay: Option<TimeSpan>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Share {
    groups: Vec<Weighted>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    quantum: Option<Spanned<TimeSpan>>,
    autonomous: Option<Spanned<Percent>>,
    max_hold: Option<Spanned<TimeSpan>>,
    idle: Vec<Spanned<Idle>>,
    priority: Vec<Spanned<Priority>>,
    share: Vec<Spanned<Share>>,
    cap: Vec<Spanned<Cap>>,
    r#yield: Vec<Spanned<Yield>>,
}

type SpannedError = (Range<usize>, String);

fn resolve_each<'a, T: 'a, U>(
    items: impl IntoIterator<Item = &'a Spanned<T>>,
    mut resolve: impl FnMut(&T) -> Result<U, String>,
) -> Result<Vec<U>, SpannedError> {
    items
        .into_iter()
        .map(|item| resolve(item.get_ref()).map_err(|problem| (item.span(), problem)))
        .collect()
}

fn require(condition: bool, problem: &str) -> Result<(), String> {
    condition.then_some(()).ok_or(problem.into())
}

fn threshold(
    context: &mut PolicyContext,
    share: Option<Percent>,
    delay: Option<TimeSpan>,
) -> Result<Threshold, String> {
    let quanta = delay
        .map_or(DEFAULT_DELAY, |delay| delay.0)
        .div_duration_f64(context.quantum)
        .ceil()
        .max(1.0);
    require(
        quanta <= MAX_PERIOD as f64,
        &format!("the delay must be at most {MAX_PERIOD} quanta"),
    )?;
    context.period = context.period.max(quanta as usize);
    let ns = share.map_or(DEFAULT_THRESHOLD, |share| share.0)
        * quanta
        * context.quantum.as_nanos() as f64;
    Ok(Threshold { quanta: quanta as usize, ns: ns as u64 })
}

/// Adds sets such that a process is only in the first that it matches.
fn disjoint(
    context: &mut PolicyContext,
    selectors: impl Iterator<Item = Result<Selector, String>>,
) -> Result<Vec<usize>, String> {
    let mut earlier: SetMask = 0;
    let sets = selectors
        .map(|selector| context.add(selector?, earlier).inspect(|set| earlier |= 1 << set));
    sets.collect::<Result<Vec<_>, _>>().and_then(|sets| {
        require(sets.len() >= 2, "this rule needs at least two sets of processes").map(|()| sets)
    })
}

impl File {
    fn resolve(self, context: &mut PolicyContext) -> Result<Vec<Rule>, SpannedError> {
        resolve_each(&self.quantum, |quantum| context.set_quantum(quantum.0))?;
        resolve_each(&self.autonomous, |share| {
            require(share.0 <= 1.0, "autonomous must be at most 100%")
                .map(|()| context.autonomous = share.0)
        })?;
        resolve_each(&self.max_hold, |max| {
            require(max.0 >= context.quantum, "max_hold must be at least one quantum")
                .map(|()| context.max_hold = max.0)
        })?;

        // One idle set's work does not keep another from running.
        let idle = resolve_each(&self.idle, |idle| context.add(idle.selector()?, 0))?
            .into_iter()
            .fold(0, |all, set| all | 1 << set);
        let mut rules = resolve_each(&self.idle, |rule| {
            let order =
                vec![context.add(Selector::default(), idle)?, context.add(rule.selector()?, 0)?];
            Ok(Rule::Priority { order, busy: threshold(context, rule.threshold, rule.delay)? })
        })?;
        rules.extend(resolve_each(&self.priority, |rule| {
            let order = disjoint(context, rule.order.iter().map(Level::selector))?;
            Ok(Rule::Priority { order, busy: threshold(context, rule.threshold, rule.delay)? })
        })?);
        rules.extend(resolve_each(&self.share, |Share { groups }| {
            require(
                groups.iter().all(|group| (1e-6..1e9).contains(&group.weight)),
                "a weight must be above zero",
            )?;
            context.period = context.period.max(share_window(context));
            let sets = disjoint(context, groups.iter().map(Weighted::selector))?;
            let group = |(set, group): (usize, &Weighted)| Group {
                set,
                weight: group.weight,
                progress: 0.0,
                is_ahead: false,
            };
            Ok(Rule::Share(sets.into_iter().zip(groups).map(group).collect()))
        })?);
        rules.extend(resolve_each(&self.cap, |cap| {
            Ok(Rule::Cap {
                set: context.add(cap.selector()?, 0)?,
                limit: cap.limit.0,
                credit_ns: 0.0,
            })
        })?);
        rules.extend(resolve_each(&self.r#yield, |rule| {
            let to =
                context.add(Selector { vm: Some(rule.to.clone()), ..Selector::default() }, 0)?;
            // The VMs in `to` do not yield to themselves.
            let set = context.add(rule.selector()?, 1 << to)?;
            Ok(Rule::Yield { set, to, waiting: threshold(context, rule.threshold, rule.delay)? })
        })?);
        Ok(rules)
    }
}
