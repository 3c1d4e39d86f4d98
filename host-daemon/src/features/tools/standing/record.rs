//! The gaps in one tool's coverage of one VM. The record outlives the daemon.

use std::collections::VecDeque;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use yagura_api::Coverage;

const MAX_GAPS: usize = 32;

/// Milliseconds since the Unix epoch.
pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn now_ms() -> u64 {
    millis(SystemTime::now())
}

#[derive(Clone, Deserialize, Serialize)]
struct Gap {
    start_ms: u64,
    end_ms: Option<u64>,
    why: String,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Record {
    gaps: VecDeque<Gap>,
    total_gaps: u64,
    /// The total length of the gaps that have ended.
    total_gap_ms: u64,
    pub starts: u64,
    pub lost_events: u64,
    pub dropped_lines: u64,
    /// Why the VM is not covered now, which may differ from what began the gap.
    #[serde(skip)]
    detail: Option<String>,
    #[serde(skip)]
    pub pid: Option<u32>,
}

impl Record {
    fn open_gap(&self) -> Option<&Gap> {
        self.gaps.back().filter(|gap| gap.end_ms.is_none())
    }

    /// Returns whether this begins a gap.
    pub fn begin_gap(&mut self, start_ms: u64, why: &str) -> bool {
        let is_new = self.open_gap().is_none();
        if is_new {
            self.gaps.push_back(Gap { start_ms, end_ms: None, why: why.into() });
            self.gaps.drain(..self.gaps.len().saturating_sub(MAX_GAPS));
            self.total_gaps += 1;
        }
        self.detail = Some(why.into());
        is_new
    }

    /// Forgets the open gap if it began for this reason.
    pub fn withdraw_gap(&mut self, why: &str) {
        if self.open_gap().is_some_and(|gap| gap.why == why) {
            self.gaps.pop_back();
            self.total_gaps -= 1;
        }
    }

    /// Returns the length of the gap that this ends.
    pub fn end_gap(&mut self, end_ms: u64) -> Option<u64> {
        self.detail = None;
        let gap = self.gaps.back_mut().filter(|gap| gap.end_ms.is_none())?;
        let length = gap.end_ms.insert(end_ms).saturating_sub(gap.start_ms);
        self.total_gap_ms += length;
        Some(length)
    }

    pub fn report(&self, vm: &str, tool: &str) -> Coverage {
        let so_far = self.open_gap().map(|gap| now_ms().saturating_sub(gap.start_ms));
        let gap = |Gap { start_ms, end_ms, why }| yagura_api::Gap { start_ms, end_ms, why };
        Coverage {
            vm: vm.into(),
            tool: Some(tool.into()),
            covered: so_far.is_none(),
            detail: self.detail.clone(),
            pid: self.pid,
            starts: self.starts,
            gaps: self.gaps.iter().cloned().map(gap).collect(),
            total_gaps: self.total_gaps,
            total_gap_ms: self.total_gap_ms + so_far.unwrap_or(0),
            lost_events: self.lost_events,
            dropped_lines: self.dropped_lines,
        }
    }
}
