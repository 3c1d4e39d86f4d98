//! The shim's route to the host's kernel, and Syscall User Dispatch, which traps all other routes.
//!
//! The kernel exempts one range of addresses, and calls made while a thread's selector is clear.
//! The range always contains the gate: a `syscall` followed by a `ret` that libc happens to have.

use std::arch::{asm, naked_asm};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::Args;
use crate::image::Image;

const SET_DISPATCH: u64 = 59;
const SET_FS: u64 = 0x1002;
const GET_FS: u64 = 0x1003;

pub static GATE: AtomicUsize = AtomicUsize::new(0);
static EXEMPT_START: AtomicUsize = AtomicUsize::new(0);
/// Zero if nothing is caught.
static EXEMPT_LEN: AtomicUsize = AtomicUsize::new(0);
/// The offset from a thread pointer to the thread's selector.
static SELECTOR_OFFSET: AtomicUsize = AtomicUsize::new(0);
/// Set for a static program, none of whose threads is known to the shim's libc.
pub static IS_STATIC_PROGRAM: AtomicBool = AtomicBool::new(false);

/// Finds the gate, and returns its addresses. Must be called before anything else in this module.
pub fn find(libc: &Image) -> Option<Range<usize>> {
    // SAFETY: a lookup by a valid name.
    let function =
        libc.function(unsafe { libc::dlsym(libc::RTLD_NEXT, c"getppid".as_ptr()) } as usize)?;
    // SAFETY: nothing has been rewritten yet, and this function never is.
    let at = function.start
        + memchr::memmem::find(unsafe { libc.code(&function) }, &[0x0f, 0x05, 0xc3])?;
    GATE.store(at, Relaxed);
    Some(at..at + 3)
}

/// Runs a call on the host, from any thread and in any state.
///
/// # Safety
///
/// As for the call itself.
pub unsafe fn host(number: i64, args: Args) -> i64 {
    let result;
    // SAFETY: the caller vouches for the arguments; the clobbers are the kernel's.
    unsafe {
        asm!(
            "call qword ptr [rip + {gate}]",
            gate = sym GATE,
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
        );
    }
    result
}

/// The FS base: the address of this thread's control block, which locates its thread-local storage.
pub fn thread_pointer() -> usize {
    let mut thread_pointer = 0;
    // SAFETY: it writes one word.
    unsafe { host(libc::SYS_arch_prctl, [GET_FS, &raw mut thread_pointer as u64, 0, 0, 0, 0]) };
    thread_pointer
}

/// # Safety
///
/// No code may run with a thread pointer that its runtime did not set up, or that another thread is
/// using.
pub unsafe fn set_thread_pointer(thread_pointer: usize) {
    // SAFETY: passed on to the caller.
    unsafe { host(libc::SYS_arch_prctl, [SET_FS, thread_pointer as u64, 0, 0, 0, 0]) };
}

/// Whether a thread pointer belongs to the shim's libc, whose control block points to itself in its
/// third word. [`enable_trapping`] makes the same test.
pub fn is_shim_libc_thread(thread_pointer: usize) -> bool {
    // SAFETY: in every runtime, the first words at the thread pointer are readable.
    !IS_STATIC_PROGRAM.load(Relaxed)
        && thread_pointer != 0
        && unsafe { *((thread_pointer + 16) as *const usize) } == thread_pointer
}

/// Traps calls from outside `exempt`, in this thread and those that it starts. Returns whether the
/// kernel supports that.
pub fn trap_all_except(exempt: Range<usize>) -> bool {
    SELECTOR_OFFSET
        .store((yagura_forward::selector() as usize).wrapping_sub(thread_pointer()), Relaxed);
    EXEMPT_START.store(exempt.start, Relaxed);
    EXEMPT_LEN.store(exempt.len(), Relaxed);
    let is_supported = disable_trapping();
    enable_trapping();
    is_supported
}

pub fn disable_trapping() -> bool {
    // SAFETY: no pointers.
    unsafe { host(libc::SYS_prctl, [SET_DISPATCH, 0, 0, 0, 0, 0]) == 0 }
}

/// Turns on Syscall User Dispatch for this thread; new threads and processes do not inherit it.
/// Preserves every register but `rcx` and `r11`.
#[unsafe(naked)]
pub extern "C" fn enable_trapping() {
    naked_asm!(
        "cmp qword ptr [rip + {len}], 0",
        "je 4f",
        ".irp register, rax, rdi, rsi, rdx, r10, r8, r8",
        "push \\register",
        ".endr",
        "mov eax, {arch_prctl}",
        "mov edi, {get_fs}",
        "mov rsi, rsp",
        "call qword ptr [rip + {gate}]",
        "pop r8",
        "cmp byte ptr [rip + {is_foreign}], 0",
        "jne 2f",
        "test r8, r8",
        "jz 3f",
        "cmp r8, [r8 + 16]",
        "jne 2f",
        "add r8, [rip + {to_selector}]",
        "jmp 3f",
        "2:",
        "xor r8d, r8d",
        "3:",
        "mov eax, {prctl}",
        "mov edi, {set_dispatch}",
        "mov esi, 1",
        "mov rdx, [rip + {start}]",
        "mov r10, [rip + {len}]",
        "call qword ptr [rip + {gate}]",
        ".irp register, r8, r10, rdx, rsi, rdi, rax",
        "pop \\register",
        ".endr",
        "4:",
        "ret",
        arch_prctl = const libc::SYS_arch_prctl,
        prctl = const libc::SYS_prctl,
        get_fs = const GET_FS,
        set_dispatch = const SET_DISPATCH,
        gate = sym GATE,
        is_foreign = sym IS_STATIC_PROGRAM,
        to_selector = sym SELECTOR_OFFSET,
        start = sym EXEMPT_START,
        len = sym EXEMPT_LEN,
    );
}
