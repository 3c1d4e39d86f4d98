//! Diverts libc's system calls through trampolines.
//!
//! ```text
//!        the instructions that the jump replaced
//!        step over the red zone, call the hook, step back
//!        if it handled the call: continue after the syscall
//!        else:                   continue at the syscall
//! ```
//!
//! As in zpoline, a `syscall` can instead become a `call rax`, which is as short and lands in a run
//! of `nop`s on page 0. That overwrites the red zone, and needs a call number within the run, so it
//! is done only where the number is a constant and the red zone is unused.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering;

use iced_x86::{BlockEncoder, BlockEncoderOptions, Instruction, InstructionBlock};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use yagura_wire::PAGE;

use crate::image::Image;
use crate::sites::{self, JUMP, Site};
use crate::{Error, entry, gate};

/// Ample for one trampoline.
const ROOM_PER_SITE: usize = 256;

pub fn libc(image: &Image, by_page_zero: bool) -> Result<(), Error> {
    let (zpoline_sites, sites): (Vec<_>, Vec<_>) =
        find_sites(image)?.into_iter().partition(|site| by_page_zero && site.allows_zpoline);
    if by_page_zero {
        map_page_zero().ok_or(Error::NoPageZero)?;
    }
    let len = (16 + sites.len() * ROOM_PER_SITE).next_multiple_of(PAGE);
    let base = map_near(&image.text, len)?;

    // The hook may be out of range of a relative call, so the area starts with its address and the
    // gate's.
    let call_targets = [entry::hook as *const () as usize, gate::GATE.load(Ordering::Relaxed)];
    let mut area = Area { base, bytes: call_targets.map(usize::to_le_bytes).concat() };
    let mut jumps = Vec::new();
    for site in &sites {
        jumps.push((site.start(), jump(site.start(), area.next_address())));
        area.trampoline(site).ok_or(Error::Unhookable(site.syscall.ip()))?;
    }
    if area.bytes.len() > len {
        return Err(Error::NoAddressSpace);
    }

    let text_start = image.text.start / PAGE * PAGE;
    let (text, text_len) = (text_start as *mut _, image.text.end - text_start);
    let runnable = MprotectFlags::READ | MprotectFlags::EXEC;
    // SAFETY: the area is ours and large enough. Each jump replaces whole instructions that its
    // trampoline repeats, and the program's own code has not started to run.
    unsafe {
        ptr::copy_nonoverlapping(area.bytes.as_ptr(), base as *mut u8, area.bytes.len());
        mm::mprotect(base as *mut _, len, runnable)?;
        mm::mprotect(text, text_len, runnable | MprotectFlags::WRITE)?;
        for (address, bytes) in jumps {
            (address as *mut [u8; JUMP]).write_volatile(bytes);
        }
        zpoline_sites
            .iter()
            .for_each(|site| (site.syscall.ip() as *mut [u8; 2]).write_volatile([0xff, 0xd0]));
        mm::mprotect(text, text_len, runnable)?;
    }
    Ok(())
}

/// The page is execute-only, so that a null pointer still faults if the CPU has protection keys.
fn map_page_zero() -> Option<()> {
    let mut code = vec![0x90; yagura_forward::INTEREST.len()];
    code.extend([0x49, 0xbb]); // mov r11, ...
    code.extend((entry::from_page_zero as *const () as usize).to_le_bytes());
    code.extend([0x41, 0xff, 0xe3]); // jmp r11
    // SAFETY: a fresh page, moved to address 0, where nothing else is mapped.
    unsafe {
        let page =
            mm::mmap_anonymous(ptr::null_mut(), PAGE, ProtFlags::WRITE, MapFlags::PRIVATE).ok()?;
        ptr::copy_nonoverlapping(code.as_ptr(), page.cast(), code.len());
        mm::mprotect(page, PAGE, MprotectFlags::EXEC).ok()?;
        mm::mremap_fixed(page, PAGE, PAGE, mm::MremapFlags::MAYMOVE, ptr::null_mut()).ok().map(drop)
    }
}

/// Decodes only the functions that hold the two bytes of `syscall`.
fn find_sites(image: &Image) -> Result<Vec<Site>, Error> {
    let (mut sites, mut done) = (Vec::new(), 0);
    // SAFETY: nothing is rewritten until this function returns.
    let code = |range| unsafe { image.code(&range) };
    for offset in memchr::memmem::find_iter(code(image.text.clone()), &[0x0f, 0x05]) {
        let address = image.text.start + offset;
        if let Some(function) = image.function(address).filter(|_| address >= done) {
            done = function.end;
            sites.extend(sites::find(code(function.clone()), function.start as u64)?);
        }
    }
    Ok(sites)
}

/// Maps memory that a 32-bit jump from anywhere in `text` reaches.
fn map_near(text: &Range<usize>, len: usize) -> Result<u64, Error> {
    const STEP: usize = 4 << 20;
    let prot = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    (1..400)
        .filter_map(|step| (text.start / PAGE * PAGE).checked_sub(step * STEP))
        // SAFETY: NOREPLACE fails rather than disturb a mapping.
        .find_map(|at| unsafe { mm::mmap_anonymous(at as *mut _, len, prot, flags) }.ok())
        .map(|area| area as u64)
        .ok_or(Error::NoAddressSpace)
}

fn jump(from: u64, to: u64) -> [u8; JUMP] {
    let [a, b, c, d] = (to.wrapping_sub(from + JUMP as u64) as u32).to_le_bytes();
    [0xe9, a, b, c, d]
}

struct Area {
    base: u64,
    bytes: Vec<u8>,
}

impl Area {
    fn next_address(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    fn jump_to(&mut self, to: u64) {
        self.bytes.extend(jump(self.next_address(), to));
    }

    /// Calls the address that is kept at `slot`.
    fn call(&mut self, slot: u64) {
        let distance = slot.wrapping_sub(self.next_address() + 6) as u32;
        self.bytes.extend([0xff, 0x15].into_iter().chain(distance.to_le_bytes()));
    }

    fn relocate(&mut self, code: &[Instruction]) -> Option<()> {
        let block = InstructionBlock::new(code, self.next_address());
        self.bytes
            .extend(BlockEncoder::encode(64, block, BlockEncoderOptions::NONE).ok()?.code_buffer);
        Some(())
    }

    fn trampoline(&mut self, site: &Site) -> Option<()> {
        self.relocate(&site.before)?;
        self.bytes.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp - 128]
        self.call(self.base);
        if site.after.is_some() {
            // A `syscall` here would trap.
            self.bytes.extend([0x85, 0xc9, 0x75, 6]); // test ecx, ecx; jnz over the call
            self.call(self.base + 8);
        }
        self.bytes.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea rsp, [rsp + 128]
        match &site.after {
            None => {
                self.bytes.extend([0x85, 0xc9, 0x75, JUMP as u8]); // test ecx, ecx; jnz over the next jump
                self.jump_to(site.syscall.ip());
                self.jump_to(site.syscall.next_ip());
            }
            Some(after) => {
                self.relocate(after)?;
                self.jump_to(after.last().unwrap_or(&site.syscall).next_ip());
            }
        }
        Some(())
    }
}
