//! Runs a tool without privilege, in its own namespaces, since it parses untrusted data from a
//! guest.
//!
//! ```text
//! launcher   the caller: forwards signals, and brokers sessions with the one VM
//!   init     PID 1 of new PID, mount, IPC, network, user and time namespaces
//!     tool   uid 0 inside, so that it passes checks for root; an ordinary user on the host
//! ```
//!
//! The tool's PIDs are at the top of the range, so that they do not collide with the PIDs that it
//! learns from the guest. Its monotonic and boot clocks match the guest's. Its network has only a
//! private loopback interface.

mod background;
mod broker;
mod init;
mod instance;
mod mounts;
mod network;
mod private_dirs;
mod private_logs;
mod syslog;

use std::io::{self, PipeWriter, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SignalFd, siginfo};
use nix::unistd::{Gid, Uid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

pub use background::continue_in_child;
pub use broker::Broker;
pub use instance::run_client;

/// The paths of the shim and of the broker's socket inside the sandbox.
pub const SHIM: &str = "/dev/shm/libyagura_shim.so";
pub const BROKER: &str = "/dev/shm/yagura.sock";

const FORWARDED_SIGNALS: [Signal; 7] = [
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
        "cannot set up the tool's sandbox: cannot {0}: {1}. If you trust the tool and the guest, \
         use `yagura bpf --no-sandbox` to run the tool with your own privileges."
    )]
    Setup(String, io::Error),
    #[error(
        "cannot set up the tool's sandbox: cannot create {0}: one of the host's limits on \
         namespaces is 0 or used up, such as the sysctl user.max_user_namespaces. `sysctl user` \
         lists them. Raise that limit."
    )]
    NamespaceLimit(&'static str),
    #[error(
        "cannot start {0}: {1}. The tool runs as an ordinary user. Check that it exists and that \
         all users may run it, or choose its user with --user."
    )]
    Start(String, io::Error),
    /// The message of one of the errors above, as reported by the sandbox's init process.
    #[error("{0}")]
    FromInit(String),
}

trait SetupContext<T> {
    fn context(self, what: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> SetupContext<T> for Result<T, E> {
    fn context(self, what: impl Into<String>) -> Result<T, Error> {
        self.map_err(|error| Error::Setup(what.into(), error.into()))
    }
}

/// The kernel reports its limit on namespaces as "No space left on device".
fn namespace_error(what: &'static str, error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if error.kind() == io::ErrorKind::StorageFull => Error::NamespaceLimit(what),
        error => Error::Setup(format!("create {what}"), error),
    }
}

pub struct User {
    pub uid: Uid,
    pub gid: Gid,
}

pub struct Sandbox<'a> {
    /// The user to switch to if the caller is root. Other callers keep their own user.
    pub user: Option<User>,
    pub shim: &'a [u8],
    /// The tool's program, by which its private directories are chosen. Absolute, and no symlink.
    pub program: PathBuf,
    /// The name under which the tool's clients find this sandbox.
    pub instance: Option<&'a str>,
    /// Gets the wait status of the tool's first process as soon as that exits.
    pub early_status: Option<PipeWriter>,
    /// What to add to the monotonic and the boot clock, in nanoseconds.
    pub clock_shifts: [i64; 2],
    /// Paths that `user` must be able to reach, even through directories that it may not search.
    pub exposed_paths: Vec<PathBuf>,
    /// Directories that start empty, are writable, and are discarded when the tool exits.
    pub scratch: Vec<PathBuf>,
    /// Whether to copy the tool's syslog messages to standard output. The tool is then killed once
    /// standard output has no reader.
    pub syslog: bool,
    /// Whether the tool shares the host's network.
    pub network: bool,
    pub broker: Broker,
}

/// Sockets that init binds inside the sandbox, and that the launcher serves.
struct Sockets {
    broker: OwnedFd,
    log: OwnedFd,
    /// The ends of the launcher and of init, for the connections of clients.
    clients: [UnixStream; 2],
}

impl Sandbox<'_> {
    /// Returns the exit status of `command`, once all processes that it started have exited too.
    /// The calling process must have no other thread.
    pub fn run(&self, command: Command) -> Result<ExitStatus, Error> {
        let listener =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let sockets = Sockets {
            broker: listener.context("create a socket")?,
            log: syslog::socket().context("create a socket")?,
            clients: UnixStream::pair().context("create a socket")?.into(),
        };
        let (mut report, reporter) = io::pipe().context("create a pipe")?;
        let forwarded = SigSet::from_iter(FORWARDED_SIGNALS);
        let mask = (forwarded | Signal::SIGCHLD)
            .thread_swap_mask(SigmaskHow::SIG_BLOCK)
            .context("block signals")?;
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
            -1 => return Err(namespace_error("namespaces", io::Error::last_os_error())),
            0 => {
                drop(report);
                init::run(self, ids, &sockets, command, mask, reporter)
            }
            pid => pid as i32,
        };
        drop(reporter);

        // The first byte comes once the socket listens.
        let (signals, mut message) =
            (SignalFd::new(&forwarded).context("create a signalfd")?, vec![0]);
        if report.read(&mut message).is_ok() && message == [0] {
            message.clear();
            let instance = self.instance.and_then(|tool| instance::listen(&self.broker, tool));
            self.serve(init, &signals, &sockets, &report, instance.as_ref());
        }
        let _ = report.read_to_end(&mut message);
        let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(init), None);
        while syslog::relay(&sockets.log) {}
        match message[..] {
            [0, a, b, c, d] => Ok(ExitStatus::from_raw(i32::from_le_bytes([a, b, c, d]))),
            [] => Ok(ExitStatus::from_raw(libc::SIGKILL)),
            _ => Err(Error::FromInit(String::from_utf8_lossy(&message).into())),
        }
    }

    fn serve(
        &self,
        init: i32,
        signals: &SignalFd,
        sockets: &Sockets,
        report: &impl AsFd,
        instance: Option<&UnixListener>,
    ) {
        let output = io::stdout();
        loop {
            // Nothing is ever sent to the launcher's end.
            let clients = instance.map_or(sockets.clients[0].as_fd(), AsFd::as_fd);
            let readable = [
                signals.as_fd(),
                sockets.broker.as_fd(),
                sockets.log.as_fd(),
                report.as_fd(),
                clients,
            ];
            let [a, b, c, d, e] = readable.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let mut sources = [a, b, c, d, e, PollFd::new(&output, PollFlags::empty())];
            let _ = poll(&mut sources[..5 + usize::from(self.syslog)], None);
            let [is_signalled, has_connection, has_logged, has_ended, has_client, is_output_closed] =
                sources.map(|fd| !fd.revents().is_empty());
            if let Some(listener) = instance.filter(|_| has_client) {
                instance::pass_to_init(listener, &sockets.clients[0]);
            }
            if is_output_closed {
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(init), Signal::SIGKILL);
            }
            if has_ended || is_output_closed {
                return;
            }
            if has_logged {
                syslog::relay(&sockets.log);
            }
            // Signals from the terminal reach the tool directly, except for SIGHUP.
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
            if has_connection {
                let _ = self.broker.serve_one(&sockets.broker);
            }
        }
    }
}

/// Passes each of [`FORWARDED_SIGNALS`] to `forward`, until `source` is readable.
fn forward_signals_until_readable(
    source: impl AsFd,
    mut forward: impl FnMut(siginfo),
) -> Result<(), Error> {
    let forwarded = SigSet::from_iter(FORWARDED_SIGNALS);
    forwarded.thread_block().context("block signals")?;
    let signals = SignalFd::new(&forwarded).context("create a signalfd")?;
    loop {
        let mut sources =
            [source.as_fd(), signals.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut sources, None);
        let [is_readable, is_signalled] = sources.map(|fd| !fd.revents().is_empty());
        if is_readable {
            return Ok(());
        }
        if is_signalled && let Ok(Some(signal)) = signals.read_signal() {
            forward(signal);
        }
    }
}

/// Exits with the same code as `status`, or dies of the same signal.
pub fn exit_with_status(status: ExitStatus) -> ! {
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
