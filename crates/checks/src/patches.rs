//! Distinguishes the kernel's own patches to its text from tampering, using the kernel's records of
//! them.
//!
//! An instruction is handled as a little-endian number.

use yagura_walk::{Fault, Kernel, Memory, PAGE, Result};

use crate::input::{Patches, Site};
use crate::{CheckInput, hash_64, is_mutex_held};

const CALL: u64 = 0xe8;
pub const JUMP: u64 = 0xe9;
pub const SHORT_JUMP: u64 = 0xeb;
pub const TRAP: u64 = 0xcc;
pub const NOP: u64 = 0x00_0044_1f0f;
pub const SHORT_NOP: u64 = 0x9066;
const RETURN: u64 = 0xcc_cccc_ccc3;
const CLEAR_RESULT: [u64; 2] = [0xc0_312e_2e2e, 0xc0_3148_6666];
const FTRACE_ENABLED: u64 = 1 << 31;
/// A call may enter a function through the padding before it.
const PADDING: u64 = 16;
pub const PROBE_BUCKETS: u64 = 64;

#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// The kernel does not patch this address.
    Unpatchable,
    Valid {
        end: u64,
    },
    Invalid {
        start: u64,
        len: u64,
        expected_form: Option<u64>,
    },
}

pub(crate) struct PatchClassifier<'a, M> {
    kernel: &'a Kernel<'a, M>,
    o: &'a Patches,
    sites: &'a [Site],
    is_patching: bool,
    pub has_skipped_code: bool,
    /// Cached, since tens of thousands of functions may call the same tracer.
    last_tracer: u64,
}

fn branch(opcode: u64, from: u64, to: u64) -> u64 {
    opcode | u64::from(to.wrapping_sub(from).wrapping_sub(5) as u32) << 8
}

pub fn destination(from: u64, instruction: u64) -> u64 {
    from.wrapping_add(5).wrapping_add_signed(((instruction >> 8) as i32).into())
}

pub fn instruction<M: Memory>(kernel: &Kernel<M>, address: u64, len: u64) -> Result<u64> {
    let mut bytes = [0; 8];
    kernel.read(address, &mut bytes[..len as usize]).map(|()| u64::from_le_bytes(bytes))
}

/// Whether the kernel is in the middle of changing its text.
pub fn is_patching<M: Memory>(kernel: &Kernel<M>, o: &Patches) -> Result<bool> {
    o.locks.iter().try_fold(false, |any, &lock| Ok(any || is_mutex_held(kernel, lock)?))
}

/// The first node that satisfies `is_match`, in the chain from the pointer at `first` to zero or
/// `end`.
pub fn search<M: Memory>(
    kernel: &Kernel<M>,
    (first, next, end): (u64, u64, u64),
    mut is_match: impl FnMut(u64) -> Result<bool>,
) -> Result<Option<u64>> {
    let mut node = if first == 0 { 0 } else { kernel.u64(first, 0)? };
    while node != 0 && node != end {
        kernel.memory.tick()?;
        if is_match(node)? {
            return Ok(Some(node));
        }
        node = kernel.u64(node, next)?;
    }
    Ok(None)
}

/// Where a probe jumps to, if it may have been turned into a jump.
pub fn detour<M: Memory>(kernel: &Kernel<M>, o: &Patches, probe: u64) -> Result<Option<u64>> {
    let is_aggregate = o.probe_detour != 0 && kernel.u64(probe, o.probe_handler)? == o.aggregate;
    let detour = is_aggregate.then(|| kernel.u64(probe, o.probe_detour)).transpose()?;
    Ok(detour.filter(|&detour| detour != 0))
}

impl Patches {
    fn is_nop(&self, instruction: u64) -> bool {
        instruction == NOP || instruction == self.nop
    }
}

impl<'a, M: Memory> PatchClassifier<'a, M> {
    pub fn new(kernel: &'a Kernel<'a, M>, input: &'a CheckInput) -> Result<Self> {
        let (o, sites) = (&input.plan.patches, input.sites);
        Ok(Self {
            kernel,
            o,
            sites,
            is_patching: is_patching(kernel, o)?,
            has_skipped_code: false,
            last_tracer: 0,
        })
    }

    /// Classifies the byte at `address`, which differs from `original[0]`. Unreadable records
    /// justify no change.
    pub fn classify(&mut self, address: u64, original: &[u8]) -> Verdict {
        let before = self.sites.partition_point(|site| site.address <= address);
        let verdict =
            match self.sites[..before].last().filter(|site| address - site.address < site.len) {
                Some(site) => self.check_listed_site(site).map(Some),
                None => self
                    .check_ftrace_site(address)
                    .transpose()
                    .or_else(|| self.check_kprobe(address).transpose())
                    .transpose(),
            };
        // Thousands of legitimate tracers can exhaust the step budget of a pass.
        if matches!(verdict, Err(Fault::Deadline)) {
            self.has_skipped_code = true;
            return Verdict::Valid { end: address + 1 };
        }
        let verdict = verdict.ok().flatten();
        let is_restored_lock_prefix = || {
            self.o.may_restore_lock_prefixes != 0
                && original[0] == 0x3e
                && instruction(self.kernel, address, 1) == Ok(0xf0)
        };
        match verdict {
            Some(Verdict::Invalid { start, len, .. }) if self.is_patching => {
                self.has_skipped_code = true;
                Verdict::Valid { end: start + len }
            }
            Some(verdict) => verdict,
            None if is_restored_lock_prefix() => Verdict::Valid { end: address + 1 },
            None => Verdict::Unpatchable,
        }
    }

    fn check_listed_site(
        &mut self,
        &Site { address, len, kind, key, target }: &Site,
    ) -> Result<Verdict> {
        let (kernel, o) = (self.kernel, self.o);
        let now = instruction(kernel, address, len)?;
        let (opcode, to) = (now & 0xff, destination(address, now));
        let (is_valid, expected_form) = match kind {
            Site::JUMP_LABEL => {
                let expected_form = match ((kernel.u32(key & !3, 0)? != 0) != (key & 1 == 1), len) {
                    (true, 2) => SHORT_JUMP | (target.wrapping_sub(address + 2) & 0xff) << 8,
                    (true, _) => branch(JUMP, address, target),
                    (false, 2) => SHORT_NOP,
                    (false, _) => o.nop,
                };
                (now == expected_form || expected_form == o.nop && now == NOP, Some(expected_form))
            }
            Site::TRACER => {
                let is_in_text = (o.text[0]..o.text[1]).contains(&to);
                (o.is_nop(now) || matches!(opcode, CALL | JUMP) && is_in_text, None)
            }
            Site::DISPATCHER => {
                let is_branch = matches!(opcode, CALL | JUMP);
                (
                    o.is_nop(now)
                        || is_branch
                            && (self.is_tracer(to)? || self.is_tracer(to & !(PAGE - 1))?),
                    None,
                )
            }
            _ => {
                let function = kernel.u64(key, 0)?;
                let reaches = |to: u64| function.wrapping_sub(to) <= PADDING;
                match (kind, function) {
                    (Site::STATIC_BRANCH, _) => {
                        let to = destination(address - 1, now << 8);
                        (reaches(to) || function == 0 && (o.text[0]..o.text[1]).contains(&to), None)
                    }
                    (Site::STATIC_CALL, 0) => (o.is_nop(now), Some(o.nop)),
                    (Site::STATIC_CALL, _) if function == o.return_zero => {
                        (CLEAR_RESULT.contains(&now), None)
                    }
                    (_, 0) => {
                        (now == RETURN || opcode == JUMP && o.return_thunks.contains(&to), None)
                    }
                    _ => {
                        let wanted = if kind == Site::STATIC_CALL { CALL } else { JUMP };
                        (opcode == wanted && reaches(to), Some(branch(wanted, address, function)))
                    }
                }
            }
        };
        Ok(verdict(is_valid, address, len, expected_form))
    }

    /// The ftrace records move when a module's records are removed, so they are looked up each
    /// time.
    fn check_ftrace_site(&mut self, address: u64) -> Result<Option<Verdict>> {
        let (kernel, o, mut found) = (self.kernel, self.o, 0);
        let page = search(kernel, (o.ftrace_pages, o.page_next, 0), |page| {
            let records = kernel.u64(page, o.page_records)?;
            let (mut low, mut high) = (0, u64::from(kernel.u32(page, o.page_count)?));
            if high == 0 || address < kernel.u64(records, 0)? {
                return Ok(false);
            }
            while low < high {
                let middle = low.midpoint(high);
                found = records.wrapping_add(middle.wrapping_mul(o.record_size));
                match address.checked_sub(kernel.u64(found, 0)?) {
                    Some(0..5) => return Ok(true),
                    Some(_) => low = middle + 1,
                    None => high = middle,
                }
            }
            Ok(false)
        })?;
        if page.is_none() {
            return Ok(None);
        }
        let (start, is_on) = (kernel.u64(found, 0)?, kernel.u64(found, 8)? & FTRACE_ENABLED != 0);
        if address.wrapping_sub(start) >= 5 {
            return Ok(None);
        }
        let now = instruction(kernel, start, 5)?;
        let is_valid = match is_on {
            true => matches!(now & 0xff, CALL | JUMP) && self.is_tracer(destination(start, now))?,
            false => o.is_nop(now),
        };
        Ok(Some(verdict(is_valid, start, 5, (!is_on).then_some(o.nop))))
    }

    fn is_tracer(&mut self, to: u64) -> Result<bool> {
        let (kernel, o) = (self.kernel, self.o);
        let points_to_target = |field| move |node| Ok(kernel.u64(node, field)? == to);
        let is_tracer = to == self.last_tracer
            || o.ftrace_callers.contains(&to)
            || search(kernel, (o.ftrace_ops, o.ops_next, 0), points_to_target(o.ops_trampoline))?
                .is_some()
            || search(kernel, (o.bpf_symbols, 0, o.bpf_symbols), points_to_target(o.bpf_start))?
                .is_some();
        if is_tracer {
            self.last_tracer = to;
        }
        Ok(is_tracer)
    }

    fn check_kprobe(&mut self, address: u64) -> Result<Option<Verdict>> {
        let (kernel, o) = (self.kernel, self.o);
        for start in (address - 4..=address).rev().filter(|_| o.kprobes != 0) {
            let bucket =
                o.kprobes.wrapping_add(8 * (hash_64(start) >> (64 - PROBE_BUCKETS.ilog2())));
            let is_here = |probe| Ok(kernel.u64(probe, o.probe_address)? == start);
            let Some(probe) = search(kernel, (bucket, 0, 0), is_here)? else { continue };
            let (now, detour) = (instruction(kernel, start, 5)?, detour(kernel, o, probe)?);
            if detour.is_some_and(|detour| now == branch(JUMP, start, detour)) {
                return Ok(Some(Verdict::Valid { end: start + 5 }));
            }
            let is_halfway = detour.is_some() && self.is_patching;
            if now & 0xff == TRAP && (start == address || is_halfway) {
                return Ok(Some(Verdict::Valid { end: address + 1 }));
            }
        }
        Ok(None)
    }
}

fn verdict(is_valid: bool, start: u64, len: u64, expected_form: Option<u64>) -> Verdict {
    if is_valid {
        Verdict::Valid { end: start + len }
    } else {
        Verdict::Invalid { start, len, expected_form }
    }
}
