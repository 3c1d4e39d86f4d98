//! Guest memory as a mapping of the whole RAM file, and the entry point that runs the checks on it.

use core::arch::x86_64::{
    __m128i, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_or_si128, _mm_setzero_si128,
    _mm_xor_si128,
};
use core::cell::Cell;

use yagura_walk::{Fault, Memory, Result};

use crate::{CheckInput, CheckState};

/// Far more steps than an undamaged guest's structures take, and under a second's work.
const MAX_STEPS: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MonitorRequest {
    Pass,
    /// Reply without doing any work.
    Wake,
    // Drills, which do what a compromised monitor might.
    Crash,
    Spin,
    Write,
}

impl MonitorRequest {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Pass, Self::Wake, Self::Crash, Self::Spin, Self::Write]
            .get(usize::from(number))
            .copied()
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mappings {
    pub ram: *const u8,
    pub input: *const u8,
    pub input_len: usize,
    pub state: *mut CheckState,
}

impl Mappings {
    /// # Safety
    ///
    /// `ram` must map every region in the input, the input must not change, and nothing else may
    /// write the state. A drill returns only if the isolation failed to stop it.
    pub unsafe fn execute(&self, request: MonitorRequest) {
        // SAFETY: the caller guarantees the conditions above.
        unsafe {
            match request {
                MonitorRequest::Wake => {}
                MonitorRequest::Crash => core::arch::asm!("ud2"),
                MonitorRequest::Spin => loop {
                    core::hint::spin_loop();
                },
                MonitorRequest::Write => {
                    self.ram.cast_mut().write_volatile(!self.ram.read_volatile())
                }
                MonitorRequest::Pass => {
                    let input =
                        CheckInput::new(core::slice::from_raw_parts(self.input, self.input_len));
                    let used =
                        input.plan.regions.iter().take_while(|region| region[1] != 0).count();
                    let regions = &input.plan.regions[..used];
                    let memory = MappedRam { ram: self.ram, regions, steps: Cell::new(0) };
                    crate::pass(&input, &memory, &mut *self.state);
                }
            }
        }
    }
}

pub struct MappedRam<'a> {
    ram: *const u8,
    regions: &'a [[u64; 3]],
    steps: Cell<u64>,
}

impl MappedRam<'_> {
    #[inline(always)]
    fn locate(&self, address: u64, len: usize) -> Result<*const u8> {
        let within = |&[start, size, offset]: &[u64; 3]| {
            let skip = address.wrapping_sub(start);
            (skip < size && len as u64 <= size - skip).then(|| offset + skip)
        };
        let offset = self.regions.iter().rev().find_map(within).ok_or(Fault::NotRam(address))?;
        Ok(self.ram.wrapping_add(offset as usize))
    }

    /// Gives the next part of a pass its own step budget, so that one part cannot use up another's.
    pub fn reset_step_budget(&self) {
        self.steps.set(0);
    }

    /// How many leading bytes at a physical address equal `expected`.
    pub fn matching_len(&self, address: u64, expected: &[u8]) -> Result<usize> {
        const BLOCK: usize = 128;
        let (now, mut done) = (self.locate(address, expected.len())?, 0);
        // SAFETY: all reads are within `expected`, and as much of the mapping. Every x86-64 has SSE2.
        unsafe {
            while done + BLOCK <= expected.len() {
                let mut differences = _mm_setzero_si128();
                for at in (0..BLOCK).step_by(16) {
                    let [a, b] = [now, expected.as_ptr()]
                        .map(|bytes| _mm_loadu_si128(bytes.add(done + at).cast::<__m128i>()));
                    differences = _mm_or_si128(differences, _mm_xor_si128(a, b));
                }
                if _mm_movemask_epi8(_mm_cmpeq_epi8(differences, _mm_setzero_si128())) != 0xffff {
                    break;
                }
                done += BLOCK;
            }
            while done < expected.len() && now.add(done).read_volatile() == expected[done] {
                done += 1;
            }
        }
        Ok(done)
    }
}

impl Memory for MappedRam<'_> {
    #[inline(always)]
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let from = self.locate(address, buffer.len())?;
        for (index, byte) in buffer.iter_mut().enumerate() {
            // SAFETY: within the mapping.
            *byte = unsafe { from.add(index).read_volatile() };
        }
        Ok(())
    }

    #[inline(always)]
    fn word(&self, address: u64) -> Result<u64> {
        // SAFETY: within the mapping, and aligned since the regions are.
        self.locate(address & !7, 8).map(|from| unsafe { from.cast::<u64>().read_volatile() })
    }

    #[inline(always)]
    fn tick(&self) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        if self.steps.get() > MAX_STEPS { Err(Fault::Deadline) } else { Ok(()) }
    }
}
