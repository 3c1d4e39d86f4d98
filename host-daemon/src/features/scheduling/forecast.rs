//! Fills the gaps between an opaque guest's reports, which become rare while its CPU use is steady.
//!
//! Until the next report, each process is charged in advance for the same share of vCPU time that
//! it had before the last report. The advance is deducted from the next report. If that report does
//! not name the process, the advance is written off, since a debt would make the process look idle
//! when it next runs.

use std::collections::BTreeMap;

use yagura_scheduler::GuestEvent;

/// A share that is measured over less vCPU time than this is unreliable.
const MIN_NS: u64 = 10_000_000;

#[derive(Default)]
struct Estimate {
    /// Since the shares were last computed.
    reported_ns: u64,
    share: f64,
    /// How far `advanced_ns` may go.
    credit_ns: u64,
    advanced_ns: u64,
    runnable: bool,
}

#[derive(Default)]
pub struct Forecast {
    estimates: BTreeMap<u32, Estimate>,
    /// The vCPU time at the last call, and when the shares were last computed.
    marks: Option<[u64; 2]>,
}

impl Forecast {
    /// Amends one quantum's updates. `running_ns` is the total vCPU time.
    pub fn amend(&mut self, running_ns: u64, news: &mut Vec<GuestEvent>) {
        let [called, computed] = self.marks.get_or_insert([running_ns; 2]);
        let ran = running_ns.saturating_sub(std::mem::replace(called, running_ns));
        let mut has_report = false;
        for news in news.iter_mut() {
            match news {
                GuestEvent::Restart => self.estimates.clear(),
                GuestEvent::Ended { pid } => _ = self.estimates.remove(pid),
                GuestEvent::Seen(_) => {}
                GuestEvent::Ran { pid, ns, runnable } => {
                    let estimate = self.estimates.entry(*pid).or_default();
                    let settled = estimate.advanced_ns.min(*ns);
                    estimate.reported_ns = estimate.reported_ns.saturating_add(*ns);
                    (estimate.runnable, has_report) = (*runnable, true);
                    estimate.advanced_ns -= settled;
                    *ns -= settled;
                }
            }
        }
        let span = running_ns.saturating_sub(*computed);
        if !has_report {
            for (&pid, estimate) in &mut self.estimates {
                let left = estimate.credit_ns.saturating_sub(estimate.advanced_ns);
                let ns = left.min((ran as f64 * estimate.share) as u64);
                estimate.advanced_ns += ns;
                news.extend((ns > 0).then_some(GuestEvent::Ran {
                    pid,
                    ns,
                    runnable: estimate.runnable,
                }));
            }
        } else if span >= MIN_NS {
            *computed = running_ns;
            self.estimates.retain(|_, estimate| {
                let reported = std::mem::take(&mut estimate.reported_ns);
                // The guest at most doubles the time between reports.
                (estimate.share, estimate.credit_ns) =
                    (reported as f64 / span as f64, reported.saturating_mul(2));
                reported > 0
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_filled_and_an_overestimate_is_deducted_later() {
        const MS: u64 = 1_000_000;
        let mut forecast = Forecast::default();
        // The vCPU's time, what is reported for pid 7, and what it is charged.
        for (at, reported, charged) in [
            (0, None, 0),
            (40, Some(20), 20),
            (50, None, 5),
            (50, None, 0),
            (70, None, 10),
            (80, Some(20), 5),
            // It has stopped, and the guest is slow to say so.
            (140, None, 30),
            (900, None, 10),
            (910, None, 0),
            (920, Some(25), 0),
            (930, Some(25), 10),
        ] {
            let report = |ms: u64| GuestEvent::Ran { pid: 7, ns: ms * MS, runnable: true };
            let mut news = Vec::from_iter(reported.map(report));
            forecast.amend(at * MS, &mut news);
            let ns = |news: &GuestEvent| {
                if let GuestEvent::Ran { pid: 7, ns, .. } = news { *ns } else { 0 }
            };
            assert_eq!(news.iter().map(ns).sum::<u64>(), charged * MS, "at {at}");
        }
        forecast.amend(940 * MS, &mut Vec::new());
        assert!(forecast.estimates[&7].advanced_ns > 0);
        forecast.amend(950 * MS, &mut vec![GuestEvent::Ran { pid: 8, ns: MS, runnable: true }]);
        assert!(!forecast.estimates.contains_key(&7), "a debt would hide its next use");
    }
}
