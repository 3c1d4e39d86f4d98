//! PID 1 of the sandbox. When it exits, the kernel kills all other processes in the sandbox.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{setgid, setgroups, setuid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, SocketAddrUnix};
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};
use yagura_wire::tables::tools::STATE_PARENTS;

use crate::instance::Client;
use crate::{
    BROKER, Error, FORWARDED_SIGNALS, SHIM, Sandbox, SetupContext, Sockets, mounts,
    namespace_error, network, private_dirs, private_logs, syslog,
};

/// Writes to `report` a zero byte when the sandbox is ready, and then a zero byte and the tool's
/// wait status. On failure, writes the error message instead.
pub fn run(
    sandbox: &Sandbox,
    ids: (u32, u32),
    sockets: &Sockets,
    command: Command,
    mask: SigSet,
    mut report: PipeWriter,
) -> ! {
    let outcome = prepare(sandbox, ids, sockets).and_then(|logs| {
        // This also fails if the launcher died before the parent-death signal was set.
        report.write_all(&[0]).context("report readiness to the launcher")?;
        private_logs::print_during(&logs, || {
            supervise(command, mask, &sockets.clients[1], sandbox.early_status.as_ref())
        })
    });
    let _ = match outcome {
        Ok(status) => report.write_all(&[&[0], &status.to_le_bytes()[..]].concat()),
        Err(error) => report.write_all(error.to_string().as_bytes()),
    };
    // SAFETY: ends the process, without the launcher's destructors.
    unsafe { libc::_exit(0) }
}

fn write(path: &str, text: impl AsRef<[u8]>) -> Result<(), Error> {
    fs::write(path, text).context(format!("write {path}"))
}

fn map_to_root((user, group): (u32, u32)) -> Result<(), Error> {
    write("/proc/self/setgroups", "deny")?;
    write("/proc/self/uid_map", format!("0 {user} 1"))?;
    write("/proc/self/gid_map", format!("0 {group} 1"))
}

/// Returns the tool's private directories for logs.
fn prepare(sandbox: &Sandbox, ids: (u32, u32), sockets: &Sockets) -> Result<Vec<PathBuf>, Error> {
    if sandbox.user.is_none() {
        map_to_root(ids)?;
    }
    mounts::isolate()?;
    let cwd = std::env::current_dir().unwrap_or_default();
    let logs = private_dirs::set_up(sandbox)?;
    // Otherwise relative paths would lead to what has just been covered.
    if STATE_PARENTS.iter().any(|parent| cwd.starts_with(parent)) {
        std::env::set_current_dir(&cwd)
            .or_else(|_| std::env::set_current_dir("/"))
            .context("enter /")?;
    }
    mounts::set_up(sandbox)?;
    if !sandbox.network {
        network::start_loopback().context("start the loopback interface")?;
    }
    // Both files are specific to this PID namespace, if the kernel has them.
    let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max")
        .ok()
        .and_then(|pid_max| pid_max.trim().parse::<u32>().ok());
    pid_max.map(|pid_max| {
        fs::write("/proc/sys/kernel/ns_last_pid", (pid_max - pid_max / 8).to_string())
    });
    if let Some(user) = &sandbox.user {
        // Some hosts, such as Ubuntu, let only privileged processes create a user namespace. So
        // capabilities are kept across setuid(), and creating the namespace drops them.
        (prctl::set_keepcaps(true).and(setgroups(&[])))
            .and(setgid(user.gid))
            .and(setuid(user.uid))
            .context(format!("switch to user {}", user.uid))?;
        capabilities(None)
            .and_then(|sets| {
                set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })
            })
            .context("keep the capabilities needed to create a user namespace")?;
        prctl::set_dumpable(true)
            .and(unshare(CloneFlags::CLONE_NEWUSER))
            .map_err(|error| namespace_error("a user namespace", error))?;
        map_to_root((user.uid.as_raw(), user.gid.as_raw()))?;
    }
    write(SHIM, sandbox.shim)?;
    SocketAddrUnix::new(BROKER)
        .and_then(|address| net::bind(&sockets.broker, &address))
        .and_then(|()| net::listen(&sockets.broker, 128))
        .context("listen on the broker socket")?;
    if sandbox.syslog {
        SocketAddrUnix::new(syslog::PATH)
            .and_then(|address| net::bind(&sockets.log, &address))
            .context("create /dev/log")?;
    }

    unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))
        .map_err(|error| namespace_error("a time namespace", error))?;
    let inherited =
        fs::read_to_string("/proc/self/timens_offsets").context("read the clock offsets")?;
    for (line, shift) in inherited.lines().zip(sandbox.clock_shifts) {
        const SECOND: i64 = 1_000_000_000;
        let [clock, seconds, nanoseconds] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let [seconds, nanoseconds] =
            [seconds, nanoseconds].map(|number| number.parse::<i64>().unwrap_or(0));
        let total = shift.saturating_add(seconds * SECOND + nanoseconds);
        // If the guest reports invalid clocks, the tool keeps the host's.
        let _ = write(
            "/proc/self/timens_offsets",
            format!("{clock} {} {}", total.div_euclid(SECOND), total.rem_euclid(SECOND)),
        );
    }
    // SAFETY: no pointers. The loop ends at the first number that is not a capability.
    let _ = (0..64)
        .all(|capability| unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) } == 0);
    (prctl::set_no_new_privs()
        .and(prctl::set_dumpable(false))
        .and(prctl::set_pdeathsig(Signal::SIGKILL)))
    .context("drop privileges")?;
    if !sandbox.network {
        network::block_vsock()
            .map_err(std::io::Error::other)
            .context("block vsock with seccomp")?;
    }
    block_terminal_injection()
        .map_err(std::io::Error::other)
        .context("block terminal input injection with seccomp")?;
    Ok(logs)
}

/// The tool shares the caller's terminal, and must not inject input into it.
fn block_terminal_injection() -> Result<(), seccompiler::Error> {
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

/// Runs the tool and forwards signals to it. Once it has exited, signals go to the processes that
/// it left behind, such as a daemon.
fn supervise(
    mut command: Command,
    mask: SigSet,
    launcher: &UnixStream,
    early_status: Option<&PipeWriter>,
) -> Result<i32, Error> {
    let signals = SigSet::from_iter(FORWARDED_SIGNALS) | Signal::SIGCHLD;
    let signals = SignalFd::with_flags(&signals, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)
        .context("create a signalfd")?;
    // SAFETY: it makes one system call.
    let spawned = unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.spawn();
    let tool = spawned
        .map_err(|error| Error::Start(command.get_program().display().to_string(), error))?
        .id() as i32;
    let (mut ended, mut clients, mut clients_started) = (None, Vec::<Client>::new(), 0);
    loop {
        let mut status = 0;
        // SAFETY: it writes one number.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) } {
            -1 => return Ok(ended.unwrap_or(libc::SIGKILL)),
            0 => {
                let fds = [signals.as_fd(), launcher.as_fd()].into_iter();
                let fds = fds.chain(clients.iter().map(|client| client.socket.as_fd()));
                let mut sources: Vec<_> =
                    fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                let _ = poll(&mut sources, None);
                let ready: Vec<_> = sources.iter().map(|fd| !fd.revents().is_empty()).collect();
                let mut is_ready = ready[2..].iter();
                clients
                    .retain_mut(|client| is_ready.next() != Some(&true) || client.forward_signal());
                if ready[1] {
                    clients_started += 1;
                    clients.extend(Client::start(launcher, clients_started, mask));
                }
                if !ready[0] {
                    continue;
                }
                let signal = signals.read_signal().context("wait for a signal")?;
                // A daemon has detached from the terminal, but the terminal's signals still reach
                // init.
                let should_forward =
                    |code| code == libc::SI_QUEUE || code == libc::SI_KERNEL && ended.is_some();
                if let Some(signal) = signal.filter(|signal| should_forward(signal.ssi_code)) {
                    // SAFETY: no pointers, and nothing outside the sandbox can be named.
                    unsafe {
                        libc::kill(if ended.is_none() { tool } else { -1 }, signal.ssi_signo as i32)
                    };
                }
            }
            pid if pid == tool && ended.is_none() => {
                ended = Some(status);
                early_status.map(|mut pipe| pipe.write_all(&status.to_le_bytes()));
            }
            pid => clients.extract_if(.., |it| it.pid == pid).for_each(|it| it.report_exit(status)),
        }
    }
}
