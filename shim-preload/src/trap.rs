//! Handles the calls that raise SIGSYS: by Syscall User Dispatch, or at the seccomp backstop.
//!
//! A call for the guest is made from the handler, with signals blocked. For a call to the host, the
//! handler returns into a stub, which makes the call with the program's own stack, mask and
//! registers.

use std::arch::naked_asm;
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use libc::{REG_R8, REG_R9, REG_R10, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI};
use yagura_forward::{INTEREST, Interest, OWNERS, RESTART_CALL, TIMED_WAITS, backstop, memory};

use crate::gate::{self, GATE, host};
use crate::image::{self, Image};
use crate::stacks::{self, run_on_shim_stack};
use crate::{Args, exec, heap, load, signals, timeouts};

const ARGUMENTS: [i32; 6] = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9];
const BY_DISPATCH: i32 = 2;
const ENOSYS: i64 = -(libc::ENOSYS as i64);

/// The start of a `siginfo_t` for SIGSYS.
#[repr(C)]
struct Info {
    signal: i32,
    errno: i32,
    code: i32,
    address: usize,
    number: i32,
    arch: u32,
}

/// The code ranges of libc, the dynamic loader and the shim.
struct CodeRanges {
    libc: Range<usize>,
    loader: Range<usize>,
    shim: Range<usize>,
}

static CODE_RANGES: OnceLock<CodeRanges> = OnceLock::new();

enum Next {
    Return(i64),
    /// Make the same call again.
    Repeat,
    /// Continue at this address, with the address after the call in `rcx`.
    Jump(usize),
}

pub fn install(libc: &Image) -> io::Result<()> {
    let mut ranges = CodeRanges { libc: libc.text.clone(), loader: 0..0, shim: 0..0 };
    // SAFETY: it takes no pointer.
    let loader = unsafe { libc::getauxval(libc::AT_BASE) };
    image::each_object(&mut |name, base, text| {
        yagura_forward::record_library(name.to_bytes());
        if text.contains(&(install as *const () as usize)) {
            ranges.shim = text;
        } else if base == loader {
            ranges.loader = text;
        }
    });
    let _ = CODE_RANGES.set(ranges);
    signals::install_handler(on_sigsys as *const () as usize);
    backstop::install()
}

/// Steps over the red zone.
#[unsafe(naked)]
unsafe extern "C" fn to_host() {
    naked_asm!("lea rsp, [rsp - 128]", "push rcx", "call qword ptr [rip + {gate}]", "ret 128", gate = sym GATE);
}

/// The gate could not return on a new stack, so trapping is disabled for this one call. The child
/// finds its return address just below the top of its stack.
#[unsafe(naked)]
unsafe extern "C" fn to_clone() {
    naked_asm!(
        "lea rsp, [rsp - 128]",
        "push rcx",
        "syscall",
        "test rax, rax",
        "jz 2f",
        "call {arm}",
        "ret 128",
        "2:",
        "lea rsp, [rsp - 8]",
        "call {arm}",
        "ret",
        arm = sym gate::enable_trapping,
    );
}

/// Must not touch thread-local storage, except within [`run_on_shim_stack`].
unsafe extern "C" fn on_sigsys(signal: i32, info: &Info, context: *mut c_void) {
    if info.code != BY_DISPATCH && info.errno != backstop::MARK {
        // SAFETY: our own arguments.
        return unsafe {
            signals::deliver_to_program(signal, std::ptr::from_ref(info).cast(), context)
        };
    }
    // SAFETY: the kernel passes the interrupted thread's context, whose mask is one word.
    let (registers, mask) = unsafe {
        let context = context.cast::<libc::ucontext_t>();
        (&mut (*context).uc_mcontext.gregs, &mut *(&raw mut (*context).uc_sigmask).cast::<u64>())
    };
    let args = ARGUMENTS.map(|at| registers[at as usize] as u64);
    let (number, after) = (i64::from(info.number), registers[REG_RIP as usize]);
    if timeouts::may_need_conversion(number, &args)
        && let Some((index, timeout)) =
            without_trapping(|| run_on_shim_stack(|| timeouts::convert(number, &args)))
    {
        registers[ARGUMENTS[index] as usize] = timeout as i64;
    }
    let next = match CODE_RANGES.get().filter(|_| info.arch == backstop::ARCH_X86_64) {
        // SAFETY: the call that the program is making.
        Some(ranges) => unsafe { handle(ranges, number, &args, after as usize, mask) },
        None => Next::Return(ENOSYS),
    };
    (registers[REG_RAX as usize], registers[REG_RIP as usize]) = match next {
        Next::Return(result) => (result, after),
        Next::Repeat => (number, after - 2),
        Next::Jump(to) => (number, to as i64),
    };
    registers[REG_RCX as usize] = after;
}

/// The shim's own calls must not trap, whatever selector this thread has.
pub fn without_trapping<T>(work: impl FnOnce() -> T) -> T {
    gate::disable_trapping();
    let outcome = work();
    gate::enable_trapping();
    outcome
}

unsafe fn handle(
    ranges: &CodeRanges,
    number: i64,
    args: &Args,
    after: usize,
    mask: &mut u64,
) -> Next {
    const SET_FS: u64 = 0x1002;
    let for_host = Next::Jump(to_host as *const () as usize);
    let is_interesting = match INTEREST.get(number as usize) {
        Some(Interest::ByDescriptor) => {
            OWNERS.get(args[0] as u32 as usize).is_some_and(|owner| owner.load(Relaxed) != 0)
        }
        interest => interest == Some(&Interest::Always) && !TIMED_WAITS.contains(&number),
    };
    match number {
        libc::SYS_rt_sigreturn => Next::Jump(GATE.load(Relaxed)),
        // Programs fall back on clone().
        libc::SYS_clone3 => Next::Return(ENOSYS),
        libc::SYS_clone if args[1] != 0 => {
            gate::disable_trapping();
            run_on_shim_stack(|| {
                if args[0] as i32 & libc::CLONE_THREAD != 0 && !ranges.libc.contains(&after) {
                    stacks::spawn_donor_thread();
                }
                // SAFETY: the new stack, which nobody uses yet.
                let _ = unsafe { memory::write(args[1].wrapping_sub(8), &after.to_le_bytes()) };
            });
            Next::Jump(to_clone as *const () as usize)
        }
        libc::SYS_clone => Next::Return(fork(*args)),
        libc::SYS_fork | libc::SYS_vfork => {
            Next::Return(fork([libc::SIGCHLD as u64, 0, 0, 0, 0, 0]))
        }
        libc::SYS_arch_prctl
            if args[0] == SET_FS && gate::is_shim_libc_thread(gate::thread_pointer()) =>
        {
            without_trapping(|| run_on_shim_stack(stacks::spawn_donor_thread));
            for_host
        }
        _ if !is_interesting || ranges.shim.contains(&after) => for_host,
        // Libraries are the host's, whatever their paths.
        _ if ranges.loader.contains(&after) => {
            if number == libc::SYS_openat {
                let _ = without_trapping(|| {
                    run_on_shim_stack(|| {
                        memory::with_string(args[1], yagura_forward::record_library)
                    })
                });
            }
            for_host
        }
        libc::SYS_execve | libc::SYS_execveat => without_trapping(|| {
            let exec = run_on_shim_stack(|| exec::Exec::prepare(number, args));
            let blocked = signals::change_mask(libc::SIG_SETMASK, *mask);
            // SAFETY: the program's call.
            let errno = unsafe { exec.run() };
            signals::change_mask(libc::SIG_SETMASK, blocked);
            run_on_shim_stack(|| exec.undo());
            Next::Return(errno)
        }),
        _ => {
            // SAFETY: the program's call.
            let outcome = without_trapping(|| unsafe {
                run_on_shim_stack(|| match number {
                    libc::SYS_rt_sigprocmask => Some(signals::set_mask(args, mask)),
                    _ => (signals::protect_sigsys(number, args)
                        .or_else(|| load::handle_self_exe(number, args)))
                    .or_else(|| yagura_forward::dispatch_with_signals_blocked(number, args)),
                })
            });
            match outcome {
                Some(RESTART_CALL) if signals::interrupts(*mask) => {
                    Next::Return(-i64::from(libc::EINTR))
                }
                Some(RESTART_CALL) => Next::Repeat,
                outcome => outcome.map_or(for_host, Next::Return),
            }
        }
    }
}

/// A child that shared this stack would corrupt the handler's frame, so a vfork() becomes a fork().
fn fork(mut args: Args) -> i64 {
    args[0] &= !((libc::CLONE_VM | libc::CLONE_VFORK) as u64);
    without_trapping(|| {
        run_on_shim_stack(|| {
            let fork = heap::Fork::begin();
            // SAFETY: the program's call, with memory of its own for the child.
            let child = unsafe { host(libc::SYS_clone, args) };
            fork.end(child == 0);
            child
        })
    })
}
