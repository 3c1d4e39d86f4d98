//! Writes repairs to a paused guest. A monitor only proposes them.

use std::ops::Range;

use yagura_checks::GAP;
use yagura_checks::report::{Cause, Finding, Report};
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_introspect::Query;
use yagura_walk::PAGE;

use crate::baseline::Baseline;
use crate::error::Result;
use crate::machine::Pause;
use crate::profile::{Profile, deadline};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepairOutcome {
    Written,
    /// A vCPU is in the middle of the code, or the kernel is patching.
    InUse,
    /// No safe repair is known.
    Impossible,
}

/// The whole extent of the code change of which `finding` may be a part. `None` if some of it
/// cannot be undone, since a half-removed hook is worse than a whole one.
fn extent(finding: &Finding, report: &Report) -> Option<Range<u64>> {
    let range = |found: &Finding| found.address..found.address.saturating_add(found.len);
    let mut all = range(finding);
    loop {
        let before = all.clone();
        for other in report
            .findings()
            .iter()
            .filter(|other| other.cause().is_some_and(Cause::is_byte_change))
        {
            let Range { start, end } = range(other);
            if start <= all.end.saturating_add(GAP) && all.start <= end.saturating_add(GAP) {
                if other.cause() == Some(Cause::Site) && other.fix().is_empty() {
                    return None;
                }
                all = all.start.min(start)..all.end.max(end);
            }
        }
        if all == before {
            return Some(all);
        }
    }
}

/// Repairs the findings of one boot.
pub struct Repairer<'a> {
    pub ram: &'a GuestRam,
    pub profile: &'a Profile,
    pub baseline: &'a Baseline,
}

impl Repairer<'_> {
    pub fn repair(
        &self,
        cause: Cause,
        finding: &Finding,
        report: &Report,
        pause: &dyn Pause,
    ) -> Result<RepairOutcome> {
        let (is_code, input) = (cause.is_byte_change(), self.baseline.check_input());
        let writes: Option<Vec<(u64, Vec<u8>)>> = match cause {
            Cause::Bytes => {
                let original =
                    input.original(finding.address).and_then(|all| all.get(..finding.len as usize));
                original.map(|bytes| vec![(finding.address, bytes.into())])
            }
            _ => (finding.fix().iter())
                .map(|write| {
                    Some((
                        write.address,
                        write.value.to_le_bytes().get(..write.len as usize)?.into(),
                    ))
                })
                .collect(),
        };
        let Some(writes) = writes.filter(|writes| !writes.is_empty()) else {
            return Ok(RepairOutcome::Impossible);
        };
        if is_code {
            let Some(all) = extent(finding, report) else { return Ok(RepairOutcome::Impossible) };
            let is_inside = |&(_, at): &(_, u64)| all.start < at && at < all.end;
            if report.has_skipped_code != 0 || pause.cpus().iter().any(is_inside) {
                return Ok(RepairOutcome::InUse);
            }
        }

        // All or nothing.
        let (memory, tables, mut parts) =
            (Query::new(self.ram, deadline()), self.profile.plan.address_map().tables, Vec::new());
        for (start, bytes) in &writes {
            let (mut address, mut rest) = (*start, &bytes[..]);
            while !rest.is_empty() {
                let (part, after) = rest.split_at(rest.len().min((PAGE - address % PAGE) as usize));
                let place = tables.translate(&memory, address).map(GuestAddress).ok();
                let Some(place) =
                    place.filter(|&place| self.ram.extent(place, part.len() as u64).is_ok())
                else {
                    return Ok(RepairOutcome::Impossible);
                };
                parts.push((place, part));
                (address, rest) = (address.wrapping_add(part.len() as u64), after);
            }
        }
        for (place, bytes) in parts {
            self.ram.write(place, bytes)?;
            if is_code {
                pause.notify_code_written(place, bytes)?;
            }
        }
        Ok(RepairOutcome::Written)
    }
}
