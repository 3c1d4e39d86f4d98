//! Keeps SIGSYS handled by the shim and unblocked, since the kernel otherwise kills a process that
//! traps. The program's own handler is emulated, and gets each SIGSYS that is not meant for the
//! shim.

use std::arch::naked_asm;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use yagura_forward::{is_vfork_child, memory};

use crate::gate::{GATE, host};
use crate::{Args, handlers};

const SIGSYS: u64 = 1 << (libc::SIGSYS - 1);
const EFAULT: i64 = -(libc::EFAULT as i64);

/// The kernel's `struct sigaction`: handler, flags, restorer and mask.
pub type Action = [u64; 4];

static PROGRAM_ACTION: [AtomicU64; 4] = [const { AtomicU64::new(0) }; _];

fn read<const N: usize>(address: u64) -> Option<[u64; N]> {
    let mut words = [[0; 8]; N];
    (address != 0).then(|| memory::read_into(address, words.as_flattened_mut()).ok())??;
    Some(words.map(u64::from_le_bytes))
}

/// # Safety
///
/// `address` must be null, or an output buffer that the program passed.
unsafe fn write<const N: usize>(address: u64, words: [u64; N]) -> i64 {
    // SAFETY: passed on to the caller.
    let written = || unsafe { memory::write(address, words.map(u64::to_le_bytes).as_flattened()) };
    if address == 0 || written().is_ok() { 0 } else { EFAULT }
}

/// Sets an action, and returns the previous one.
pub fn swap_action(signal: i32, new: Option<&Action>) -> Action {
    let mut old = [0; 4];
    let new = new.map_or(0, |new| new.as_ptr() as u64);
    // SAFETY: both have the kernel's layout.
    unsafe { host(libc::SYS_rt_sigaction, [signal as u64, new, old.as_mut_ptr() as u64, 8, 0, 0]) };
    old
}

pub fn change_mask(how: i32, set: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both are the size of the kernel's set.
    unsafe {
        host(
            libc::SYS_rt_sigprocmask,
            [how as u64, &raw const set as u64, &raw mut old as u64, 8, 0, 0],
        )
    };
    old
}

#[unsafe(naked)]
unsafe extern "C" fn restore() {
    naked_asm!("mov eax, {number}", "jmp qword ptr [rip + {gate}]", number = const libc::SYS_rt_sigreturn, gate = sym GATE);
}

/// Installs one of the shim's handlers, which runs with all signals but SIGSYS blocked. Returns the
/// program's action.
pub fn take_over(signal: i32, handler: usize) -> Action {
    const SA_RESTORER: i32 = 0x0400_0000;
    let flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK | SA_RESTORER;
    swap_action(signal, Some(&[handler as u64, flags as u64, restore as *const () as u64, !SIGSYS]))
}

/// Installs the shim's SIGSYS handler.
pub fn install_handler(handler: usize) {
    let old = take_over(libc::SIGSYS, handler);
    PROGRAM_ACTION.iter().zip(old).for_each(|(word, old)| word.store(old, Relaxed));
    change_mask(libc::SIG_UNBLOCK, SIGSYS);
}

/// Delivers a SIGSYS that is not meant for the shim to the program.
///
/// # Safety
///
/// The arguments must be those of our handler.
pub unsafe fn deliver_to_program(signal: i32, info: *const c_void, context: *mut c_void) {
    // SAFETY: passed on to the caller.
    unsafe { deliver_to(PROGRAM_ACTION[0].load(Relaxed) as usize, signal, info, context) }
}

/// # Safety
///
/// `handler` must be the program's action for the signal, and the rest the arguments of our handler.
pub unsafe fn deliver_to(handler: usize, signal: i32, info: *const c_void, context: *mut c_void) {
    match handler {
        libc::SIG_IGN => {}
        // SAFETY: no pointers.
        libc::SIG_DFL => unsafe {
            swap_action(signal, Some(&[0; 4]));
            let [process, thread] =
                [libc::SYS_getpid, libc::SYS_gettid].map(|call| host(call, [0; 6]) as u64);
            host(libc::SYS_tgkill, [process, thread, signal as u64, 0, 0, 0]);
        },
        // SAFETY: the program's handler, which may ignore the last two arguments.
        handler => unsafe {
            std::mem::transmute::<usize, extern "C" fn(i32, *const c_void, *mut c_void)>(handler)(
                signal, info, context,
            );
        },
    }
}

/// Keeps a call that sets a handler or a mask from affecting SIGSYS. Returns `None` if the call
/// must still be made.
///
/// # Safety
///
/// The arguments must be those of a call that the program is making now.
#[inline]
pub unsafe fn protect_sigsys(number: i64, args: &Args) -> Option<i64> {
    let with = |copy: u64| [args[0], copy, args[2], args[3], 0, 0];
    let while_waiting = match number {
        libc::SYS_rt_sigaction if args[0] as i32 == libc::SIGSYS => {
            let old = PROGRAM_ACTION.each_ref().map(|word| word.load(Relaxed));
            if let Some(new) = read::<4>(args[1]).filter(|_| !is_vfork_child()) {
                PROGRAM_ACTION.iter().zip(new).for_each(|(word, new)| word.store(new, Relaxed));
            }
            // SAFETY: where the program asked for it.
            return Some(unsafe { write(args[2], old) });
        }
        libc::SYS_rt_sigaction => {
            let action = read::<4>(args[1]).map(|[a, b, c, mask]| [a, b, c, mask & !SIGSYS]);
            if action.is_none() && args[1] != 0 {
                return None;
            }
            let ((action, before), mut old) = (handlers::wrap(args[0] as i32, action), [0; 4]);
            let new = action.as_ref().map_or(0, |action| action.as_ptr() as u64);
            // SAFETY: the program's call with copies, and then where it asked for the old action.
            return Some(
                match unsafe {
                    host(number, [args[0], new, old.as_mut_ptr() as u64, args[3], 0, 0])
                } {
                    // SAFETY: as above.
                    0 => unsafe { write(args[2], handlers::unwrap(old, before)) },
                    errno => errno,
                },
            );
        }
        libc::SYS_rt_sigprocmask => {
            let set = read::<1>(args[1]).filter(|[set]| set & SIGSYS != 0)?[0] & !SIGSYS;
            // SAFETY: as above.
            return Some(unsafe { host(number, with(&raw const set as u64)) });
        }
        libc::SYS_rt_sigsuspend => args[0],
        libc::SYS_ppoll => args[3],
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => args[4],
        libc::SYS_pselect6 => read::<1>(args[5])?[0],
        _ => return None,
    };
    // A wait must run at the program's own call site, where a copy cannot be passed, so the set is
    // changed in place.
    let [set] = read(while_waiting).filter(|[set]| set & SIGSYS != 0)?;
    // SAFETY: the set stays valid, and differs only in SIGSYS, which the program may not block.
    unsafe { write(while_waiting, [set & !SIGSYS]) };
    None
}

/// Emulates rt_sigprocmask() inside the SIGSYS handler. `mask` takes effect when the handler
/// returns.
///
/// # Safety
///
/// As for [`protect_sigsys`].
pub unsafe fn set_mask(args: &Args, mask: &mut u64) -> i64 {
    let old = *mask;
    *mask = !SIGSYS
        & match (read(args[1]), args[0] as i32) {
            _ if args[3] != 8 => return -i64::from(libc::EINVAL),
            (None, _) if args[1] == 0 => old,
            (None, _) => return EFAULT,
            (Some([set]), libc::SIG_BLOCK) => old | set,
            (Some([set]), libc::SIG_UNBLOCK) => old & !set,
            (Some([set]), libc::SIG_SETMASK) => set,
            _ => return -i64::from(libc::EINVAL),
        };
    // SAFETY: where the program asked for it.
    unsafe { write(args[2], [old]) }
}

/// Whether a pending signal makes a blocking call fail with EINTR, rather than restart.
pub fn interrupts(mask: u64) -> bool {
    let mut pending = 0u64;
    // SAFETY: it writes one set.
    unsafe { host(libc::SYS_rt_sigpending, [&raw mut pending as u64, 8, 0, 0, 0, 0]) };
    let actions = (0..64)
        .filter(|bit| (pending & !mask) >> bit & 1 == 1)
        .map(|bit| swap_action(bit + 1, None));
    { actions }.any(|[handler, flags, ..]| {
        handler > libc::SIG_IGN as u64 && flags & libc::SA_RESTART as u64 == 0
    })
}
