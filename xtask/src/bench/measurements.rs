//! Numbers that programs print, and that the host's kernel counts.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Index;
use std::process::Command;
use std::time::Instant;

use yagura_testkit::Run;

use super::results::{Sample, median};

/// Values by name, each in the order of its rounds.
#[derive(Default)]
pub struct Measurements(BTreeMap<String, Vec<f64>>);

impl Measurements {
    pub fn of(command: &mut Command) -> Self {
        let mut measurements = Self::default();
        measurements.read("", &command.ok());
        measurements
    }

    /// Adds lines that have a name and a value, with `prefix` before each name.
    pub fn read(&mut self, prefix: &str, text: &str) {
        for (name, value) in text.lines().filter_map(|line| line.trim().rsplit_once(' ')) {
            let value = value.parse().unwrap_or_else(|_| panic!("no number in {text:?}"));
            self.push(format!("{prefix}{name}"), value);
        }
    }

    pub fn push(&mut self, name: impl ToString, value: f64) {
        self.0.entry(name.to_string()).or_default().push(value);
    }

    pub fn get(&self, name: &str) -> Option<&[f64]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// Pairs one of our measurements with the baseline that has the lowest median. Also returns its name.
    pub fn against_best(
        &self,
        ours: &str,
        baselines: impl Iterator<Item = String>,
    ) -> (Vec<Sample>, String) {
        let best = baselines.min_by(|a, b| median(&self[a]).total_cmp(&median(&self[b]))).unwrap();
        (self.pairs(ours, &best), best)
    }

    #[track_caller]
    pub fn pairs(&self, ours: &str, baseline: &str) -> Vec<Sample> {
        Sample::pairs(&self[ours], &self[baseline])
    }
}

impl Index<&str> for Measurements {
    type Output = [f64];

    #[track_caller]
    fn index(&self, name: &str) -> &[f64] {
        self.get(name).unwrap_or_else(|| panic!("{name:?} was not measured"))
    }
}

/// The number that a text ends in.
#[track_caller]
pub fn last_number(text: &str) -> f64 {
    let last = text.split_whitespace().last().unwrap_or_default();
    last.parse().unwrap_or_else(|_| panic!("no number at the end of {text:?}"))
}

/// The arms of a comparison in the order for one round: it starts one later in each round, and every
/// other round runs backwards.
pub fn in_turn<T: Clone>(round: usize, arms: &[T]) -> Vec<T> {
    let mut arms = arms.to_vec();
    let by = round / 2 % arms.len();
    arms.rotate_left(by);
    if round % 2 == 1 {
        arms.reverse();
    }
    arms
}

/// Returns the result of `work`, and the seconds that it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64())
}

/// A process's CPU time. Excludes its children, because a daemon reaps QEMUs.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    // /proc always counts in hundredths of a second.
    times.map(last_number).sum::<f64>() / 100.0
}

/// The value of `key`, in bytes, in a file such as /proc/meminfo.
pub fn bytes_in(file: &str, key: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    last_number(line.trim_end_matches("kB")) * 1024.0
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_arm_goes_first_as_often_as_any_other() {
        let mut firsts: Vec<_> = (0..6).map(|round| super::in_turn(round, &[1, 2, 3])[0]).collect();
        firsts.sort_unstable();
        assert_eq!(firsts, [1, 1, 2, 2, 3, 3]);
    }
}
