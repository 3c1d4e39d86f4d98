//! Lets a tool's client, such as `sysmon -c`, run in the sandbox of that tool's instance for one VM.
//!
//! The instance's launcher listens on an abstract socket, and passes each connection of its own user on
//! to init. Init starts the command, which so gets the same user, namespaces and filters as the tool.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::siginfo;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use yagura_wire::fds::{self, RecvFlags, SendFlags};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::sandbox::{self, Argument};

use crate::{Broker, Error, SetupContext, forward_signals_until_readable};

/// Where the files that a client names are put, in the sandbox.
const FILES: &str = "/dev/shm/yagura-arguments";

fn address(broker: &Broker, tool: &str) -> io::Result<SocketAddr> {
    let mut hasher = DefaultHasher::new();
    (broker.daemon.canonicalize()?, &broker.vm, tool, geteuid().as_raw()).hash(&mut hasher);
    SocketAddr::from_abstract_name(format!("yagura-instance-{:016x}", hasher.finish()))
}

/// Anyone can use an abstract socket, so both ends check each other.
fn is_own_user(socket: &UnixStream) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

/// `None` if another instance is listening. Clients then reach that one.
pub fn listen(broker: &Broker, tool: &str) -> Option<UnixListener> {
    UnixListener::bind_addr(&address(broker, tool).ok()?).ok()
}

pub fn pass_to_init(listener: &UnixListener, init: &UnixStream) {
    if let Some((client, _)) = listener.accept().ok().filter(|(client, _)| is_own_user(client)) {
        let _ = fds::send(init, &[0], &[client.as_fd()], SendFlags::DONTWAIT);
    }
}

/// Runs `command` in the sandbox of the instance. Returns `None` if there is none. `name` is the
/// program's name as the user gave it.
pub fn run_client(
    broker: &Broker,
    tool: &str,
    command: &Command,
    name: &OsStr,
) -> Result<Option<ExitStatus>, Error> {
    let socket = address(broker, tool).and_then(|address| UnixStream::connect_addr(&address));
    let Some(mut socket) = socket.ok().filter(is_own_user) else { return Ok(None) };
    let request = describe(command, name)?;
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let started = fds::send(
        &socket,
        &[0],
        &[input.as_fd(), output.as_fd(), errors.as_fd()],
        SendFlags::empty(),
    )
    .and_then(|_| frame::write(&socket, &request))
    .and_then(|()| socket.read_exact(&mut [0]));
    if started.is_err() {
        // The instance has just ended.
        return Ok(None);
    }
    let forward = |signal: siginfo| _ = (&socket).write_all(&[signal.ssi_signo as u8]);
    forward_signals_until_readable(&socket, forward)?;
    let mut status = libc::SIGKILL.to_le_bytes();
    let _ = socket.read_exact(&mut status);
    Ok(Some(ExitStatus::from_raw(i32::from_le_bytes(status))))
}

fn describe(command: &Command, name: &OsStr) -> Result<sandbox::Command, Error> {
    let mut arguments = vec![Argument { text: name.as_bytes().into(), file: None }];
    for word in command.get_args() {
        let file = Path::new(word).is_file().then(|| yagura_wire::file::read(word.as_ref()));
        let file = file.transpose().context(format!("read {}", word.display()))?;
        arguments.push(Argument { text: word.as_bytes().into(), file });
    }
    let added = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let variables = std::env::vars_os().chain(added);
    let program = std::path::absolute(command.get_program()).context("find the program")?;
    Ok(sandbox::Command {
        program: program.into_os_string().into_vec(),
        arguments,
        environment: variables
            .map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='))
            .collect(),
        directory: std::env::current_dir().unwrap_or_default().into_os_string().into_vec(),
    })
}

/// A client's command, as init sees it.
pub struct Client {
    pub pid: i32,
    pub socket: UnixStream,
    files: PathBuf,
}

impl Client {
    /// Takes the next connection from the launcher, and starts its command with the signal mask `mask`.
    pub fn start(launcher: &UnixStream, number: u64, mask: SigSet) -> Result<Self, FrameError> {
        let socket = fds::receive(launcher, &mut [0], RecvFlags::empty())?.1.pop();
        let mut socket = UnixStream::from(socket.ok_or(FrameError::Closed)?);
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        let stdio = fds::receive(&socket, &mut [0], RecvFlags::empty())?.1;
        let [input, output, errors]: [OwnedFd; 3] =
            stdio.try_into().map_err(|_| FrameError::Closed)?;
        let request: sandbox::Command = frame::read(&socket, MAX_FRAME)?;

        let (text, files) = (OsStr::from_bytes, Path::new(FILES).join(number.to_string()));
        let mut command = Command::new(text(&request.program));
        for (index, Argument { text: word, file }) in request.arguments.iter().enumerate() {
            let mut word = PathBuf::from(text(word));
            if let Some(contents) = file {
                let dir = files.join(index.to_string());
                word = dir.join(word.file_name().unwrap_or_default());
                fs::create_dir_all(dir).and_then(|()| fs::write(&word, contents))?;
            }
            if index == 0 {
                command.arg0(word)
            } else {
                command.arg(word)
            };
        }
        let variables = request.environment.iter().filter_map(|entry| {
            let at = entry.iter().position(|&byte| byte == b'=')?;
            Some((text(&entry[..at]), text(&entry[at + 1..])))
        });
        command.env_clear().envs(variables).stdin(input).stdout(output).stderr(errors);
        let directory = Path::new(text(&request.directory));
        if rustix::fs::access(directory, rustix::fs::Access::EXEC_OK).is_ok() {
            command.current_dir(directory);
        }
        // SAFETY: it makes one system call.
        let child = unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.spawn()?;
        let _ = socket.write_all(&[0]);
        Ok(Self { pid: child.id() as i32, socket, files })
    }

    /// Sends the command the signal that the client has asked for. Returns false, and kills the
    /// command, if the client has gone.
    pub fn forward_signal(&mut self) -> bool {
        let mut signal = [libc::SIGKILL as u8];
        let is_connected = self.socket.read_exact(&mut signal).is_ok();
        // SAFETY: no pointers, and the process is an unreaped child.
        unsafe { libc::kill(self.pid, signal[0].into()) };
        is_connected
    }

    pub fn report_exit(self, status: i32) {
        let _ = fds::send(&self.socket, &status.to_le_bytes(), &[], SendFlags::DONTWAIT);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.files);
    }
}
