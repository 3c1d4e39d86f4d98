//! The only program of a monitor's micro-VM. It runs in ring 3, with no kernel and no libc.
//!
//! Only a build that aborts on panic, as the embedded one does, can do without the standard library.
#![cfg_attr(panic = "abort", no_std, no_main)]

use yagura_checks::{Mappings, MonitorRequest};

/// Each read of `doorbell` causes a VM exit, which reports that the last request is done and
/// returns the next.
///
/// # Safety
///
/// As for [`Mappings::execute`].
#[unsafe(no_mangle)]
unsafe extern "C" fn enter(mappings: &Mappings, doorbell: *const u8) -> ! {
    loop {
        // SAFETY: the caller guarantees what `execute` requires.
        unsafe {
            mappings.execute(
                MonitorRequest::from_number(doorbell.read_volatile())
                    .unwrap_or(MonitorRequest::Crash),
            )
        }
    }
}

#[cfg(not(panic = "abort"))]
fn main() -> Result<(), &'static str> {
    Err("this program cannot be run directly: `yagura watch` runs an embedded copy in a micro-VM")
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: with no handler for it, this ends the VM.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}

// What the compiler expects of a libc.
#[cfg(panic = "abort")]
core::arch::global_asm!(
    ".globl memcpy, memset, bcmp",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "bcmp: xor eax, eax; mov rcx, rdx; repe cmpsb; setne al; ret",
);
