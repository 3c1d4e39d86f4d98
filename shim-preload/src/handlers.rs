//! Defers the program's signal handlers while their thread is in the shim.
//!
//! In the guest, a handler runs only between two system calls. Here it could interrupt one, and would
//! then find the shim's locks held. Blocking signals around each call would cost a tenth of a map
//! lookup, so every handler is wrapped instead. If the wrapper finds its thread in the shim, it blocks
//! the signal and raises it again, and the shim unblocks it when it is done.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::gate::{self, host};
use crate::signals::{self, Action};

/// The program's handler and flags, for each signal whose handler in the kernel is the wrapper.
static ACTIONS: [[AtomicU64; 2]; 65] = [const { [const { AtomicU64::new(0) }; 2] }; _];
/// These come from the instruction that was interrupted, and so cannot wait.
const SYNCHRONOUS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGABRT];

/// The action to give the kernel in place of the program's, and what [`unwrap`] needs for the old one.
pub fn wrap(signal: i32, action: Option<Action>) -> (Option<Action>, [u64; 2]) {
    let Some(slot) = ACTIONS.get(signal as usize) else { return (action, [0; 2]) };
    let before = slot.each_ref().map(|word| word.load(Relaxed));
    // A static program's calls are handled with all signals blocked.
    let needs_wrapper = |action: &Action| {
        action[0] > libc::SIG_IGN as u64
            && !SYNCHRONOUS.contains(&signal)
            && !gate::IS_STATIC_PROGRAM.load(Relaxed)
    };
    let Some([handler, flags, restorer, mask]) = action.filter(needs_wrapper) else {
        return (action, before);
    };
    slot.iter().zip([handler, flags]).for_each(|(word, value)| word.store(value, Relaxed));
    (Some([wrapper as *const () as u64, flags | libc::SA_SIGINFO as u64, restorer, mask]), before)
}

/// The action that the program expects to read back.
pub fn unwrap(mut action: Action, [handler, flags]: [u64; 2]) -> Action {
    if action[0] == wrapper as *const () as u64 {
        (action[0], action[1]) = (handler, flags);
    }
    action
}

/// It jumps to the program's handler, so that unwinding and longjmp() meet no frame of ours.
#[unsafe(naked)]
unsafe extern "C" fn wrapper() {
    std::arch::naked_asm!(
        "push rdi",
        "push rsi",
        "push rdx",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "test rax, rax",
        "jz 2f",
        "jmp rax",
        "2:",
        "ret",
        choose = sym choose,
    );
}

/// Returns the handler to run, or zero if the signal has been deferred.
unsafe extern "C" fn choose(signal: i32, info: *const c_void, context: *mut c_void) -> u64 {
    let ([handler, flags], bit) =
        (ACTIONS[signal as usize].each_ref().map(|word| word.load(Relaxed)), 1 << (signal - 1));
    if !gate::is_shim_libc_thread(gate::thread_pointer()) || !yagura_forward::defer_if_in_shim(bit)
    {
        return handler;
    }
    signals::change_mask(libc::SIG_BLOCK, bit);
    if flags & libc::SA_RESETHAND as u32 as u64 != 0 {
        let [_, flags, restorer, mask] = signals::swap_action(signal, None);
        signals::swap_action(signal, Some(&[wrapper as *const () as u64, flags, restorer, mask]));
    }
    // SAFETY: the kernel passes the interrupted thread's context, whose mask is one word, and the
    // signal's own information.
    unsafe {
        *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>() |= bit;
        let [process, thread] =
            [libc::SYS_getpid, libc::SYS_gettid].map(|call| host(call, [0; 6]) as u64);
        host(libc::SYS_rt_tgsigqueueinfo, [process, thread, signal as u64, info as u64, 0, 0]);
    }
    0
}
