//! Runs a tool without privilege, in namespaces of its own, since it parses what a guest says.
//!
//! ```text
//! launcher   the caller: passes signals in, and brokers sessions with the one VM
//!   init     process 1 of new PID, mount, IPC, network, user and time namespaces
//!     tool   uid 0 in there, so that it believes itself root; an ordinary user to the host
//! ```
//!
//! The tool's PIDs lie at the top of the range, out of the way of those that it learns from the guest,
//! and its monotonic and boot clocks are the guest's. Its network is a loopback of its own.

mod broker;
mod init;
mod mounts;
mod network;
mod syslog;

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Gid, Uid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

pub use broker::Broker;

/// Where the tool finds them.
pub const SHIM: &str = "/dev/shm/libyagura_shim.so";
pub const BROKER: &str = "/dev/shm/yagura.sock";

const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot {0}, for the tool's sandbox: {1}. --no-sandbox runs it with your own privileges"
    )]
    Setup(String, io::Error),
    #[error("{0}: {1}. The tool runs as an ordinary user; see --user")]
    Start(String, io::Error),
    /// One of the above, from inside.
    #[error("{0}")]
    Inside(String),
}

trait Doing<T> {
    fn doing(self, what: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Into<String>) -> Result<T, Error> {
        self.map_err(|error| Error::Setup(what.into(), error.into()))
    }
}

pub struct User {
    pub uid: Uid,
    pub gid: Gid,
}

pub struct Sandbox<'a> {
    /// Whom root gives way to. Others stay who they are.
    pub user: Option<User>,
    pub shim: &'a [u8],
    /// What to add to the monotonic and the boot clock, in nanoseconds.
    pub clock_shifts: [i64; 2],
    /// Paths that `user` is to reach, even through folders that are closed to it.
    pub named: Vec<PathBuf>,
    /// Folders that start empty, can be written to, and go with the tool.
    pub scratch: Vec<PathBuf>,
    /// What the tool sends to syslog goes to standard output, and it is killed once nobody reads that.
    pub syslog: bool,
    /// Whether it shares the host's network.
    pub network: bool,
    pub broker: Broker,
}

/// What the launcher attends to, and init gives a name.
struct Sockets {
    broker: OwnedFd,
    log: OwnedFd,
}

impl Sandbox<'_> {
    /// Returns how `command` ended, once all that it has started has ended too. The process must have
    /// no other thread.
    pub fn run(&self, command: Command) -> Result<ExitStatus, Error> {
        let listener =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let sockets = Sockets {
            broker: listener.doing("make a socket")?,
            log: syslog::socket().doing("make a socket")?,
        };
        let (mut report, reporter) = io::pipe().doing("make a pipe")?;
        let passed_on = SigSet::from_iter(PASSED_ON);
        let mask = (passed_on | Signal::SIGCHLD)
            .thread_swap_mask(SigmaskHow::SIG_BLOCK)
            .doing("block signals")?;
        let users = if self.user.is_none() { libc::CLONE_NEWUSER } else { 0 };
        let network = if self.network { 0 } else { libc::CLONE_NEWNET };
        let flags = users
            | network
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWIPC
            | libc::SIGCHLD;
        let ids = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        // SAFETY: like fork(), in a process with one thread.
        let init = match unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) } {
            -1 => return Err(io::Error::last_os_error()).doing("make namespaces"),
            0 => {
                drop(report);
                init::live(self, ids, &sockets, command, mask, reporter)
            }
            pid => pid as i32,
        };
        drop(reporter);

        // The first byte comes once the socket listens.
        let (signals, mut said) = (SignalFd::new(&passed_on).doing("catch signals")?, vec![0]);
        if report.read(&mut said).is_ok() && said == [0] {
            said.clear();
            self.attend(init, &signals, &sockets, &report);
        }
        let _ = report.read_to_end(&mut said);
        let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(init), None);
        while syslog::relay(&sockets.log) {}
        match said[..] {
            [0, a, b, c, d] => Ok(ExitStatus::from_raw(i32::from_le_bytes([a, b, c, d]))),
            [] => Ok(ExitStatus::from_raw(libc::SIGKILL)),
            _ => Err(Error::Inside(String::from_utf8_lossy(&said).into())),
        }
    }

    fn attend(&self, init: i32, signals: &SignalFd, sockets: &Sockets, report: &impl AsFd) {
        let output = io::stdout();
        loop {
            let readable =
                [signals.as_fd(), sockets.broker.as_fd(), sockets.log.as_fd(), report.as_fd()];
            let [a, b, c, d] = readable.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let mut sources = [a, b, c, d, PollFd::new(&output, PollFlags::empty())];
            let _ = poll(&mut sources[..4 + usize::from(self.syslog)], None);
            let [is_signalled, is_called, has_logged, has_ended, is_unheard] =
                sources.map(|fd| !fd.revents().is_empty());
            if is_unheard {
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(init), Signal::SIGKILL);
            }
            if has_ended || is_unheard {
                return;
            }
            if has_logged {
                syslog::relay(&sockets.log);
            }
            // What the terminal sends reaches the tool by itself, but for a hang-up.
            if is_signalled
                && let Ok(Some(signal)) = signals.read_signal()
                && (signal.ssi_code != libc::SI_KERNEL || signal.ssi_signo == libc::SIGHUP as u32)
            {
                // SAFETY: the value is never looked at.
                unsafe {
                    libc::sigqueue(
                        init,
                        signal.ssi_signo as i32,
                        libc::sigval { sival_ptr: std::ptr::null_mut() },
                    )
                };
            }
            if is_called {
                let _ = self.broker.answer(&sockets.broker);
            }
        }
    }
}

/// Ends this process as another has ended.
pub fn end_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        let none = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Core, none);
        let _ = SigSet::all().thread_unblock();
        // SAFETY: no pointers.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    std::process::exit(status.code().unwrap_or(1))
}
