//! Finds a function's system calls, and for each the instructions that a jump can replace.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, Register,
};
use yagura_forward::{INTEREST, Interest, TIMED_WAITS};

use crate::Error;

/// The length of a `jmp rel32`.
pub const JUMP: usize = 5;

/// A jump is written at the start of `before`, or at the `syscall` if that is empty.
#[derive(Debug)]
pub struct Site {
    /// Instructions that move into the trampoline, ahead of the hook.
    pub before: Vec<Instruction>,
    pub syscall: Instruction,
    /// `None` if the jump leaves the `syscall` intact, so that a call for the host can run in its
    /// own place, as unwinders and thread cancellation expect. Otherwise the instructions after it
    /// that the jump covers.
    pub after: Option<Vec<Instruction>>,
    /// Whether the call's number is a constant, and its function does not use the red zone.
    pub allows_zpoline: bool,
}

impl Site {
    pub fn start(&self) -> u64 {
        self.before.first().unwrap_or(&self.syscall).ip()
    }
}

struct Function {
    code: Vec<Instruction>,
    targets: Vec<u64>,
}

/// The sites in one function whose calls may concern the dispatcher.
pub fn find(bytes: &[u8], address: u64) -> Result<Vec<Site>, Error> {
    let code: Vec<_> = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).iter().collect();
    let targets = code.iter().map(Instruction::near_branch_target).filter(|&to| to != 0).collect();
    let function = Function { code, targets };

    let (mut sites, mut free_from) = (Vec::new(), 0);
    for (at, instruction) in function.code.iter().enumerate() {
        let is_ignored =
            |number: u64| INTEREST.get(number as usize).is_none_or(|&i| i == Interest::Never);
        if instruction.code() == Code::Syscall && !function.number(at).is_some_and(is_ignored) {
            // Most futex calls have no timeout, and none is worth refusing the program for.
            let is_optional = |number| TIMED_WAITS.contains(&(number as i64));
            let site = match function.site(at, free_from) {
                None if function.number(at).is_some_and(is_optional) => continue,
                site => site.ok_or(Error::Unhookable(instruction.ip()))?,
            };
            free_from = at + 1 + site.after.as_ref().map_or(0, Vec::len);
            sites.push(site);
        }
    }
    Ok(sites)
}

impl Function {
    /// Whether an instruction can be reached other than from the one before it.
    fn is_entry(&self, at: usize) -> bool {
        let falls_through = |before: &Instruction| {
            matches!(before.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
                || before.code() == Code::Syscall
        };
        at == 0 || !falls_through(&self.code[at - 1]) || self.targets.contains(&self.code[at].ip())
    }

    /// The instructions that always run just before the one `at`, nearest first.
    fn predecessors(&self, at: usize) -> impl Iterator<Item = usize> {
        (0..at).rev().take_while(|&i| !self.is_entry(i + 1) && self.code[i].code() != Code::Syscall)
    }

    /// The call's number, if it is a constant.
    fn number(&self, at: usize) -> Option<u64> {
        let mut info = InstructionInfoFactory::new();
        let setter = self.predecessors(at).map(|i| &self.code[i]).find(|instruction| {
            info.info(instruction).used_registers().iter().any(|used| {
                used.register().full_register() == Register::RAX && used.access() != OpAccess::Read
            })
        })?;
        if setter.mnemonic() == Mnemonic::Xor && setter.op0_register() == setter.op1_register() {
            return Some(0);
        }
        matches!(setter.code(), Code::Mov_r32_imm32 | Code::Mov_rm64_imm32)
            .then(|| setter.immediate(1))
    }

    fn may_use_red_zone(&self) -> bool {
        let is_leaf =
            !self.code.iter().any(|one| one.is_call_near() || one.is_call_near_indirect());
        self.code.iter().any(|one| {
            let is_below = (one.memory_displacement64() as i64) < 0;
            is_below && one.memory_base() == Register::RSP
                || is_leaf && one.op1_register() == Register::RSP
        })
    }

    fn site(&self, at: usize, free_from: usize) -> Option<Site> {
        let (syscall, allows_zpoline) =
            (self.code[at], self.number(at).is_some() && !self.may_use_red_zone());
        let starts: Vec<usize> =
            self.predecessors(at).take(8).filter(|&i| i >= free_from).collect();
        // Prefer one long instruction: then not even an undetected jump can land inside ours.
        let in_place = (starts.iter().find(|&&i| self.code[i].len() >= JUMP))
            .or_else(|| starts.iter().find(|&&i| syscall.ip() - self.code[i].ip() >= JUMP as u64));
        if let Some(&start) = in_place {
            return Some(Site {
                before: self.code[start..at].into(),
                syscall,
                after: None,
                allows_zpoline,
            });
        }

        let start = starts.last().copied().unwrap_or(at);
        let mut end = at + 1;
        while self.code[end - 1].next_ip() - self.code[start].ip() < JUMP as u64 {
            let movable =
                !self.code.get(end)?.is_call_near() && self.code[end].code() != Code::Syscall;
            if self.is_entry(end) || !movable {
                return None;
            }
            end += 1;
        }
        let after = Some(self.code[at + 1..end].into());
        Some(Site { before: self.code[start..at].into(), syscall, after, allows_zpoline })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    const CMP_RAX: [u8; 6] = [0x48, 0x3d, 0x00, 0xf0, 0xff, 0xff];
    const XOR_EAX: [u8; 2] = [0x31, 0xc0];

    fn sites(parts: &[&[u8]]) -> Result<Vec<Site>, Error> {
        find(&parts.concat(), 0x1000)
    }

    #[test]
    fn uninteresting_call_is_not_hooked() {
        let getpid = [0xb8, 39, 0, 0, 0];
        assert!(sites(&[&getpid, &SYSCALL]).unwrap().is_empty());
    }

    #[test]
    fn syscall_bytes_inside_another_instruction_are_ignored() {
        assert!(sites(&[&[0xb9, 0x0f, 0x05, 0, 0]]).unwrap().is_empty());
    }

    #[test]
    fn jump_replaces_the_instruction_that_loads_the_number() {
        let close = [0xb8, 3, 0, 0, 0];
        let [site] = &sites(&[&[0x90], &close, &SYSCALL, &CMP_RAX]).unwrap()[..] else { panic!() };
        assert!(site.start() == 0x1001 && site.after.is_none());
    }

    #[test]
    fn zpoline_needs_a_constant_number_and_an_unused_red_zone() {
        let (close, local) = ([0xb8, 3, 0, 0, 0], [0x48, 0x89, 0x7c, 0x24, 0xf8]); // mov [rsp - 8], rdi
        let allows_zpoline = |parts: &[&[u8]]| sites(parts).unwrap()[0].allows_zpoline;
        assert!(
            allows_zpoline(&[&close, &SYSCALL]) && !allows_zpoline(&[&local, &close, &SYSCALL])
        );
        assert!(!allows_zpoline(&[&CMP_RAX, &SYSCALL]));
    }

    #[test]
    fn no_jump_target_is_overwritten() {
        let retry = [0x74, 0xf4]; // to the xor
        let code: [&[u8]; 5] = [&CMP_RAX, &XOR_EAX, &SYSCALL, &CMP_RAX, &retry];
        let [site] = &sites(&code).unwrap()[..] else { panic!() };
        assert!(site.start() == 0x1006 && site.after.as_ref().unwrap().len() == 1);

        let self_jump = [0x74, 0xfe]; // to itself
        assert!(matches!(sites(&[&XOR_EAX, &SYSCALL, &self_jump]), Err(Error::Unhookable(0x1002))));
    }
}
