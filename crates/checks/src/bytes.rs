//! Compares the guarded bytes with the baseline, through the kernel's own page tables.

use yagura_walk::{Kernel, Result};

use crate::input::Span;
use crate::mapped_ram::MappedRam;
use crate::patches::{PatchClassifier, Verdict};
use crate::report::{Cause, Finding, Report};
use crate::{CheckInput, modules};

/// Changes that lie closer than this are one finding.
pub const GAP: u64 = 16;

pub fn check(kernel: &Kernel<MappedRam>, input: &CheckInput, report: &mut Report) -> Result<()> {
    let mut classifier = PatchClassifier::new(kernel, input)?;
    for span in input.spans {
        let is_loaded = || {
            span.module == 0
                || modules::load_id(kernel, &input.plan.modules, span.module) == Some(span.load)
        };
        if is_loaded() {
            compare(kernel, input, span, &mut classifier, report);
        }
    }
    report.has_skipped_code = classifier.has_skipped_code.into();
    report.is_partial |= report.has_skipped_code;
    kernel.memory.reset_step_budget();
    Ok(())
}

fn compare(
    kernel: &Kernel<MappedRam>,
    input: &CheckInput,
    span: &Span,
    classifier: &mut PatchClassifier<MappedRam>,
    report: &mut Report,
) {
    let (expected, mut done, mut run) = (input.bytes_of(span), 0, None::<Finding>);
    while done < span.len {
        let address = span.address + done;
        let matching_len = || {
            let leaf = kernel.map.tables.leaf(kernel.memory, address).ok()?;
            // The image is physically contiguous, so each address has only one valid translation.
            if span.module == 0 && leaf.physical != kernel.physical(address).ok() {
                return None;
            }
            let part = &expected[done as usize..][..leaf.left.min(span.len - done) as usize];
            Some((kernel.memory.matching_len(leaf.physical?, part).ok()? as u64, part.len() as u64))
        };
        let Some((same, len)) = matching_len() else {
            report.add(Finding::new(Cause::Unmapped, address));
            break;
        };
        done += same;
        if same == len {
            continue;
        }
        let address = span.address + done;
        let verdict = match span.is_code {
            0 => Verdict::Unpatchable,
            _ => classifier.classify(address, &expected[done as usize..]),
        };
        let end = match (verdict, &mut run) {
            (Verdict::Unpatchable, Some(run)) if address - (run.address + run.len) < GAP => {
                run.len = address + 1 - run.address;
                address + 1
            }
            (verdict, run) => {
                run.take().into_iter().for_each(|run| report.add(run));
                match verdict {
                    Verdict::Unpatchable => {
                        run.insert(Finding::new(Cause::Bytes, address)).len = 1;
                        address + 1
                    }
                    Verdict::Valid { end } => end,
                    Verdict::Invalid { start, len, expected_form } => {
                        let mut finding = Finding::new(Cause::Site, start);
                        finding.len = len;
                        report.add(
                            expected_form.map_or(finding, |form| finding.write(start, len, form)),
                        );
                        start + len
                    }
                }
            }
        };
        done = end - span.address;
    }
    run.into_iter().for_each(|run| report.add(run));
}
