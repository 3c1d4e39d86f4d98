//! A watch's settings and findings. They outlive the daemon, and migrate with the VM.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

const MAX_RECORDS: usize = 256;
/// The window within which reboots are counted.
const REBOOT_WINDOW: Duration = Duration::from_secs(3600);

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Deserialize, Serialize)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant),*
        }

        impl $name {
            pub const NAMES: &[&str] = &[$($word),*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }

            pub fn from_name(name: &str) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|choice| choice.name() == name)
            }
        }
    };
}

choice!(
    /// What to do about an anomaly. Each response includes the one before.
    Response { Report = "report", Repair = "repair", Reboot = "reboot" }
);
choice!(Isolation { Thread = "thread", Process = "process", Kvm = "kvm" });
choice!(Action { Reported = "reported", Repaired = "repaired", Rebooted = "rebooted" });

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Settings {
    pub on_anomaly: Response,
    pub isolation: Isolation,
    pub period_ms: u32,
    /// How long the clock or a CPU may make no progress.
    pub stall_ms: u32,
    /// The share of one core that the watch may use.
    pub budget_percent: u32,
    /// The most reboots per hour.
    pub max_reboots: u32,
    /// The uid of the user who set these, on the host where they did so.
    #[serde(default)]
    pub asked_by: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        let (on_anomaly, isolation) = (Response::Report, Isolation::Process);
        Self {
            on_anomaly,
            isolation,
            period_ms: 1000,
            stall_ms: 20_000,
            budget_percent: 5,
            max_reboots: 3,
            asked_by: None,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), &'static str> {
        match self {
            Self { period_ms: ..10, .. } => Err("--period must be 10ms or more"),
            Self { stall_ms: ..2000, .. } => Err("--stall must be 2s or more"),
            Self { budget_percent: 0 | 101.., .. } => Err("--budget must be from 1% to 100%"),
            _ => Ok(()),
        }
    }

    pub fn period(&self) -> Duration {
        Duration::from_millis(self.period_ms.into())
    }

    pub fn stall(&self) -> Duration {
        Duration::from_millis(self.stall_ms.into())
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    /// Seconds since 1970.
    pub time: u64,
    pub check: String,
    pub detail: String,
    pub action: Action,
}

/// Identifies a finding: the number of its cause, and the address or other value that it concerns.
pub type Key = (u8, u64);

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct History {
    pub settings: Settings,
    /// The most recent findings, oldest first.
    pub findings: VecDeque<Record>,
    /// How many findings there have been in all.
    pub total: u64,
    /// The recorded findings that are still present.
    pub(crate) ongoing: Vec<Key>,
    reboots: Vec<u64>,
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl History {
    /// With a stronger response, findings that were only reported are handled again.
    pub(crate) fn apply_settings(&mut self, settings: Settings) {
        if std::mem::replace(&mut self.settings, settings).on_anomaly < settings.on_anomaly {
            self.ongoing.clear();
        }
    }

    pub(crate) fn add(&mut self, record: Record) {
        if self.findings.len() >= MAX_RECORDS {
            self.findings.pop_front();
        }
        self.findings.push_back(record);
        self.total += 1;
    }

    pub(crate) fn mark_ongoing(&mut self, key: Key) {
        self.ongoing.retain(|known| *known != key);
        self.ongoing.drain(..self.ongoing.len().saturating_sub(4 * MAX_RECORDS));
        self.ongoing.push(key);
    }

    pub(crate) fn may_reboot(&mut self, now: u64) -> bool {
        self.reboots.retain(|&time| now.saturating_sub(time) < REBOOT_WINDOW.as_secs());
        self.settings.on_anomaly == Response::Reboot
            && self.reboots.len() < self.settings.max_reboots as usize
    }

    /// Counts a reboot, unless there have been too many.
    pub(crate) fn try_count_reboot(&mut self, now: u64) -> bool {
        let is_allowed = self.may_reboot(now);
        self.reboots.extend(is_allowed.then_some(now));
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reboots_are_limited_by_the_hour() {
        let mut history = History::default();
        history.settings.on_anomaly = Response::Reboot;
        let admitted = [0, 10, 20, 30, 3599, 3600, 3601].map(|time| history.try_count_reboot(time));
        assert_eq!(admitted, [true, true, true, false, false, true, false]);
    }
}
