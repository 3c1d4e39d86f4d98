//! Process 1 of the sandbox. When it ends, the kernel ends all the others.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{setgid, setgroups, setuid};
use rustix::net::{self, SocketAddrUnix};
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};

use crate::{BROKER, Doing, Error, PASSED_ON, SHIM, Sandbox, Sockets, mounts, network, syslog};

/// Reports a zero byte when it is ready, and then a zero byte and the tool's status. Or else, why not.
pub fn live(
    sandbox: &Sandbox,
    ids: (u32, u32),
    sockets: &Sockets,
    command: Command,
    mask: SigSet,
    mut report: PipeWriter,
) -> ! {
    let outcome = prepare(sandbox, ids, sockets)
        // This also fails if the launcher has died too early for us to be told.
        .and_then(|()| report.write_all(&[0]).doing("report"))
        .and_then(|()| supervise(command, mask));
    let _ = match outcome {
        Ok(status) => report.write_all(&[&[0], &status.to_le_bytes()[..]].concat()),
        Err(error) => report.write_all(error.to_string().as_bytes()),
    };
    // SAFETY: ends the process, without the launcher's destructors.
    unsafe { libc::_exit(0) }
}

fn write(path: &str, text: impl AsRef<[u8]>) -> Result<(), Error> {
    fs::write(path, text).doing(format!("write {path}"))
}

fn pass_for_root((user, group): (u32, u32)) -> Result<(), Error> {
    write("/proc/self/setgroups", "deny")?;
    write("/proc/self/uid_map", format!("0 {user} 1"))?;
    write("/proc/self/gid_map", format!("0 {group} 1"))
}

fn prepare(sandbox: &Sandbox, ids: (u32, u32), sockets: &Sockets) -> Result<(), Error> {
    if sandbox.user.is_none() {
        pass_for_root(ids)?;
    }
    mounts::arrange(sandbox)?;
    if !sandbox.network {
        network::start_loopback().doing("start the loopback interface")?;
    }
    // Both are this namespace's own, where the kernel has them.
    let most = fs::read_to_string("/proc/sys/kernel/pid_max")
        .ok()
        .and_then(|most| most.trim().parse::<u32>().ok());
    most.map(|most| fs::write("/proc/sys/kernel/ns_last_pid", (most - most / 8).to_string()));
    if let Some(user) = &sandbox.user {
        // Hosts such as Ubuntu's let only the privileged make a user namespace. Making it takes away the
        // capabilities that are kept until then.
        (prctl::set_keepcaps(true).and(setgroups(&[])))
            .and(setgid(user.gid))
            .and(setuid(user.uid))
            .doing(format!("become user {}", user.uid))?;
        capabilities(None)
            .and_then(|sets| {
                set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })
            })
            .doing("keep the right to make a user namespace")?;
        prctl::set_dumpable(true)
            .and(unshare(CloneFlags::CLONE_NEWUSER))
            .doing("make a user namespace")?;
        pass_for_root((user.uid.as_raw(), user.gid.as_raw()))?;
    }
    write(SHIM, sandbox.shim)?;
    SocketAddrUnix::new(BROKER)
        .and_then(|address| net::bind(&sockets.broker, &address))
        .and_then(|()| net::listen(&sockets.broker, 128))
        .doing("listen")?;
    if sandbox.syslog {
        SocketAddrUnix::new(syslog::PATH)
            .and_then(|address| net::bind(&sockets.log, &address))
            .doing("make /dev/log")?;
    }

    unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME)).doing("make a time namespace")?;
    let inherited =
        fs::read_to_string("/proc/self/timens_offsets").doing("read the clocks' offsets")?;
    for (line, shift) in inherited.lines().zip(sandbox.clock_shifts) {
        const SECOND: i64 = 1_000_000_000;
        let [clock, seconds, nanoseconds] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let [seconds, nanoseconds] =
            [seconds, nanoseconds].map(|number| number.parse::<i64>().unwrap_or(0));
        let total = shift.saturating_add(seconds * SECOND + nanoseconds);
        // A guest that lies about its clocks leaves the tool with the host's.
        let _ = write(
            "/proc/self/timens_offsets",
            format!("{clock} {} {}", total.div_euclid(SECOND), total.rem_euclid(SECOND)),
        );
    }
    // SAFETY: no pointers. It fails at the first number that is no capability.
    let _ = (0..64)
        .all(|capability| unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) } == 0);
    (prctl::set_no_new_privs()
        .and(prctl::set_dumpable(false))
        .and(prctl::set_pdeathsig(Signal::SIGKILL)))
    .doing("give up privileges")?;
    if !sandbox.network {
        network::refuse_vsock().map_err(std::io::Error::other).doing("refuse vsock")?;
    }
    bar_typing().map_err(std::io::Error::other).doing("guard the terminal")
}

/// The tool shares the caller's terminal, and must not type into it.
fn bar_typing() -> Result<(), seccompiler::Error> {
    use seccompiler::*;
    const X32_IOCTL: i64 = 0x4000_0202;
    let is = |request| {
        SeccompRule::new(vec![SeccompCondition::new(
            1,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            request,
        )?])
    };
    let rules = vec![is(libc::TIOCSTI)?, is(libc::TIOCLINUX)?];
    let calls = [(libc::SYS_ioctl, rules.clone()), (X32_IOCTL, rules)].into();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, TargetArch::x86_64)?;
    apply_filter(&BpfProgram::try_from(filter)?)
}

/// Once the tool has ended, signals go to whatever it has left behind, such as a daemon.
fn supervise(mut command: Command, mask: SigSet) -> Result<i32, Error> {
    let signals = SigSet::from_iter(PASSED_ON) | Signal::SIGCHLD;
    let signals = SignalFd::with_flags(&signals, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)
        .doing("catch signals")?;
    // SAFETY: it makes one system call.
    let spawned = unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.spawn();
    let tool = spawned
        .map_err(|error| Error::Start(command.get_program().display().to_string(), error))?
        .id() as i32;
    let mut ended = None;
    loop {
        let mut status = 0;
        // SAFETY: it writes one number.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) } {
            -1 => return Ok(ended.unwrap_or(libc::SIGKILL)),
            0 => {
                let signal = signals.read_signal().doing("wait")?;
                // A daemon has left the terminal, whose signals still reach us.
                let is_for_them =
                    |code| code == libc::SI_QUEUE || code == libc::SI_KERNEL && ended.is_some();
                if let Some(signal) = signal.filter(|signal| is_for_them(signal.ssi_code)) {
                    // SAFETY: no pointers, and nothing outside the sandbox can be named.
                    unsafe {
                        libc::kill(if ended.is_none() { tool } else { -1 }, signal.ssi_signo as i32)
                    };
                }
            }
            pid => ended = ended.or((pid == tool).then_some(status)),
        }
    }
}
