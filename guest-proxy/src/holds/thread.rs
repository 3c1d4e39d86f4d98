//! Stopping one thread by ptrace, without failing the system call that it waits in.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::stat;

const INTERRUPTED: u64 = -libc::EINTR as u64;
/// ERESTARTNOHAND: the kernel makes the call again, unless a signal handler runs first.
const RESTART: u64 = -514i64 as u64;
const CODE_SEGMENT_64: u64 = 0x33;

pub enum Event {
    Stopped,
    /// It was about to take this signal.
    Signalled(i32),
    Ended,
}

/// # Safety
///
/// `address` and `data` must be what the request takes.
unsafe fn ptrace(request: u32, tid: u32, address: u64, data: u64) -> Result<i64, Errno> {
    // SAFETY: the caller's contract.
    match unsafe {
        yagura_wire::syscall(libc::SYS_ptrace, [request.into(), tid.into(), address, data, 0, 0])
    } {
        errno @ -4095..0 => Err(Errno::from_raw_os_error(-errno as i32)),
        result => Ok(result),
    }
}

/// For the requests that take no pointer.
fn ptrace_value(request: u32, tid: u32, data: u64) -> Result<(), Errno> {
    // SAFETY: no pointers.
    unsafe { ptrace(request, tid, 0, data) }.map(drop)
}

/// After this the thread runs no user code. It reports its stop once it gets a CPU.
pub fn seize(tid: u32) -> Result<(), Errno> {
    ptrace_value(libc::PTRACE_SEIZE, tid, 0)
        .map(|()| _ = ptrace_value(libc::PTRACE_INTERRUPT, tid, 0))
}

/// The thread takes the signal, and stops again before the handler's first instruction.
pub fn deliver(tid: u32, signal: i32) {
    let _ = ptrace_value(libc::PTRACE_INTERRUPT, tid, 0).and(ptrace_value(
        libc::PTRACE_CONT,
        tid,
        signal as u64,
    ));
}

pub fn detach(tid: u32, waits: &mut InterruptedWaits) {
    waits.handle_release(tid);
    let _ = ptrace_value(libc::PTRACE_DETACH, tid, 0);
}

/// The next ptrace event. The parent of a traced process learns of its exit only after this call.
pub fn next_event() -> Option<(u32, Event)> {
    let mut status = 0;
    // SAFETY: it writes only the status.
    let tid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) };
    let event = match status {
        _ if !libc::WIFSTOPPED(status) => Event::Ended,
        _ if status >> 16 == 0 => Event::Signalled(libc::WSTOPSIG(status)),
        _ => Event::Stopped,
    };
    (tid > 0).then_some((tid as u32, event))
}

/// The signals pending for a stopped thread's process, as a bit mask.
pub fn pending_signals(tid: u32) -> u64 {
    const MAX_SIGNALS: usize = 32;
    let arguments = libc::ptrace_peeksiginfo_args {
        off: 0,
        flags: libc::PTRACE_PEEKSIGINFO_SHARED,
        nr: MAX_SIGNALS as i32,
    };
    let mut infos = [[0u32; size_of::<libc::siginfo_t>() / 4]; MAX_SIGNALS];
    // SAFETY: there is room for as many as are asked for.
    let count = unsafe {
        ptrace(libc::PTRACE_PEEKSIGINFO, tid, &raw const arguments as u64, &raw mut infos as u64)
    };
    infos
        .iter()
        .take(count.unwrap_or(0) as usize)
        .fold(0, |all, [signal, ..]| all | 1 << (signal.wrapping_sub(1) % 64))
}

fn registers(tid: u32) -> Option<libc::user_regs_struct> {
    // SAFETY: zeros are valid registers, and the request writes just these.
    unsafe {
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        ptrace(libc::PTRACE_GETREGS, tid, 0, &raw mut registers as u64).ok()?;
        (registers.cs == CODE_SEGMENT_64).then_some(registers)
    }
}

fn set_result(tid: u32, result: u64) {
    // SAFETY: the address is an offset in the thread's registers, and the data a value.
    let _ = unsafe { ptrace(libc::PTRACE_POKEUSER, tid, 8 * libc::RAX as u64, result) };
}

/// An epoll_wait() with a timeout that we made the kernel restart.
struct InterruptedWait {
    epoll: i32,
    timeout: Duration,
    /// The call began at or before this time.
    since: Instant,
    /// How often its thread had slept at the last stop.
    sleeps: u64,
    is_restarted: bool,
    is_stopped: bool,
}

/// A few calls fail with EINTR after any stop, and are restarted instead. A restart resets their
/// timeout, so under frequent holds it would never expire. We therefore track and expire it ourselves.
#[derive(Default)]
pub struct InterruptedWaits(BTreeMap<u32, InterruptedWait>);

impl InterruptedWaits {
    pub fn handle_stop(&mut self, tid: u32) {
        let earlier = self.0.remove(&tid);
        let Some(call) = registers(tid).filter(|call| [INTERRUPTED, RESTART].contains(&call.rax))
        else {
            return;
        };
        let timeout_ms = match call.orig_rax as i64 {
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait => u64::try_from(call.r10 as i32).ok(),
            libc::SYS_epoll_pwait2 | libc::SYS_semtimedop if call.r10 == 0 => None,
            libc::SYS_rt_sigtimedwait if call.rdx == 0 => None,
            libc::SYS_semop => None,
            _ => return,
        };
        set_result(tid, RESTART);
        let Some(timeout) = timeout_ms.map(Duration::from_millis) else { return };
        let sleeps = stat::status(tid, ["voluntary_ctxt_switches"], 10)[0].unwrap_or_default();
        // It is the same call if the thread has slept only in it, and for this stop.
        let same = earlier.filter(|wait| wait.timeout == timeout && sleeps <= wait.sleeps + 2);
        let (since, is_restarted) =
            same.map_or((Instant::now(), false), |wait| (wait.since, wait.is_restarted));
        // Threads that exit while they are not held leave stale entries.
        if self.0.len() > 1 << 16 {
            self.0.retain(|tid, _| std::fs::exists(format!("/proc/{tid}")).unwrap_or(true));
        }
        self.0.insert(
            tid,
            InterruptedWait {
                epoll: call.rdi as i32,
                timeout,
                since,
                sleeps,
                is_restarted,
                is_stopped: true,
            },
        );
    }

    fn handle_release(&mut self, tid: u32) {
        let Some(wait) = self.0.get_mut(&tid).filter(|wait| wait.is_stopped) else { return };
        if wait.since.elapsed() >= wait.timeout && has_events(tid, wait.epoll) == Some(false) {
            self.0.remove(&tid);
            return set_result(tid, 0);
        }
        // The call may return at once, and a new call may then be mistaken for it.
        if !std::mem::replace(&mut wait.is_restarted, true) {
            wait.since = Instant::now();
        }
        wait.is_stopped = false;
    }
}

fn has_events(tid: u32, epoll: i32) -> Option<bool> {
    let pid = Pid::from_raw(stat::status(tid, ["Tgid"], 10)[0]? as i32)?;
    let epoll =
        pidfd_getfd(pidfd_open(pid, PidfdFlags::empty()).ok()?, epoll, PidfdGetfdFlags::empty())
            .ok()?;
    Some(poll(&mut [PollFd::new(&epoll, PollFlags::IN)], Some(&Timespec::default())).ok()? > 0)
}
