//! Uses ptrace to have a stock QEMU make a system call, or to pause some of its threads.
//!
//! Each use runs on a thread of its own. When that thread exits, for whatever reason, the kernel
//! detaches and QEMU continues.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use yagura_wire::backoff::Backoff;

const INJECT_TIMEOUT: Duration = Duration::from_secs(20);
/// What `rax` holds on entry to a system call.
const ENTERING: u64 = -libc::ENOSYS as u64;
const SYSCALL_LEN: u64 = 2;
const RED_ZONE: u64 = 128;

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let tracer = thread::Builder::new().name("tracer".into()).spawn_scoped(scope, work)?;
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub(crate) fn seize(thread: Pid) -> io::Result<()> {
    let seized = ptrace::seize(thread, Options::PTRACE_O_TRACESYSGOOD);
    seized.and_then(|()| ptrace::interrupt(thread)).map_err(|errno| {
        let why = "detach any debugger from QEMU, and check the kernel's log for an AppArmor or \
             SELinux denial. The daemon must run as root. If the sysctl kernel.yama.ptrace_scope \
             is 3, lower it in /etc/sysctl.d and reboot the host";
        io::Error::other(format!("cannot trace the process ({}): {why}", errno.desc()))
    })
}

/// Waits for a thread to stop. This polls, since a thread that waits for a remote page may take a long time.
pub(crate) fn next_stop(thread: Pid, deadline: Instant) -> io::Result<WaitStatus> {
    let mut backoff =
        Backoff::with_factor(Duration::from_micros(20), Duration::from_millis(1), 1.25);
    loop {
        match waitpid(thread, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG))? {
            WaitStatus::StillAlive if Instant::now() < deadline => {
                thread::sleep(backoff.next_delay())
            }
            WaitStatus::StillAlive => {
                return Err(io::Error::other(
                    "timed out waiting for the process to pause. If this recurs, check that QEMU \
                     is neither stopped nor waiting for its storage or a page store",
                ));
            }
            WaitStatus::Exited(..) | WaitStatus::Signaled(..) => {
                return Err(io::Error::other(
                    "the process has exited. See `yagura vm list` for the cause, and start the VM \
                     again",
                ));
            }
            stop => return Ok(stop),
        }
    }
}

/// Lets a stopped thread run to its next entry to or exit from a system call.
fn next_syscall(thread: Pid, mut stop: WaitStatus, deadline: Instant) -> io::Result<WaitStatus> {
    loop {
        let signal = if let WaitStatus::Stopped(_, signal) = stop { Some(signal) } else { None };
        ptrace::syscall(thread, signal)?;
        stop = next_stop(thread, deadline)?;
        if let WaitStatus::PtraceSyscall(_) = stop {
            return Ok(stop);
        }
    }
}

/// Makes QEMU's main thread do a system call, and returns its result.
///
/// The call takes the place of the main loop's next `ppoll`, which is then made again. No code is
/// changed and no other code runs, so if we die in between, QEMU sees one spurious wake-up.
pub fn inject<const A: usize>(qemu: u32, number: i64, args: [u64; A]) -> io::Result<u64> {
    inject_with(qemu, number, |_| (args, [])).map(|(result, [])| result)
}

/// Like [`inject`], for a call that needs some words of memory, which are borrowed from the stack. `prepare` gets
/// their address, and returns the arguments and the words. Also returns the words as the call has left them.
pub fn inject_with<const A: usize, const N: usize>(
    qemu: u32,
    number: i64,
    prepare: impl FnOnce(u64) -> ([u64; A], [u64; N]) + Send,
) -> io::Result<(u64, [u64; N])> {
    on_own_thread(|| {
        let (main, deadline) = (Pid::from_raw(qemu as i32), Instant::now() + INJECT_TIMEOUT);
        seize(main)?;
        let mut stop = next_stop(main, deadline)?;
        let mut poll = loop {
            stop = next_syscall(main, stop, deadline)?;
            let registers = ptrace::getregs(main)?;
            if registers.orig_rax == libc::SYS_ppoll as u64 && registers.rax == ENTERING {
                break registers;
            }
            if Instant::now() > deadline {
                return Err(io::Error::other(
                    "timed out waiting for the process to respond. If this recurs, check that \
                     QEMU is neither stopped nor waiting for its storage or a page store",
                ));
            }
        };
        let start = (poll.rsp - RED_ZONE - 8 * N as u64) & !15;
        let place = |index: usize| (start + 8 * index as u64) as ptrace::AddressType;
        let (args, mut words) = prepare(start);
        let [rdi, rsi, rdx, r10, r8, r9] = std::array::from_fn(|at| *args.get(at).unwrap_or(&0));
        for (index, &word) in words.iter().enumerate() {
            ptrace::write(main, place(index), word as i64)?;
        }
        ptrace::setregs(
            main,
            libc::user_regs_struct { orig_rax: number as u64, rdi, rsi, rdx, r10, r8, r9, ..poll },
        )?;
        next_syscall(main, stop, deadline)?;
        let result = ptrace::getregs(main)?.rax;
        (poll.rax, poll.rip) = (poll.orig_rax, poll.rip - SYSCALL_LEN);
        ptrace::setregs(main, poll)?;
        for (index, word) in words.iter_mut().enumerate() {
            *word = ptrace::read(main, place(index))? as u64;
        }
        ptrace::detach(main, None)?;
        match result as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            _ => Ok((result, words)),
        }
    })
}

/// Keeps threads from running for a while. Neither QEMU nor the guest is told.
pub fn pause_threads(threads: &[u32], time: Duration) -> io::Result<()> {
    on_own_thread(|| {
        let threads = || threads.iter().map(|&thread| Pid::from_raw(thread as i32));
        threads().try_for_each(seize)?;
        thread::sleep(time);
        // The kernel detaches from any thread that has not stopped by the time this one exits.
        for thread in threads() {
            match next_stop(thread, Instant::now()) {
                Ok(WaitStatus::Stopped(_, signal)) => ptrace::detach(thread, signal)?,
                Ok(_) => ptrace::detach(thread, None)?,
                Err(_) => {}
            }
        }
        Ok(())
    })
}
