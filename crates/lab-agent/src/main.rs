//! The guest's half of `yagura lab sh`. It has a serial port of its own, so it works with neither
//! the proxy nor vsock. It belongs in lab guests only: it runs whatever the host says, as root.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, PipeReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use yagura_wire::endpoints::LAB_PORT_NAME;
use yagura_wire::frame::{self, MAX_SMALL_FRAME};
use yagura_wire::shell::report::Report as ReportKind;
use yagura_wire::shell::{Report, Run};

static SEEN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn main() {
    yagura_wire::mux::serve_port(LAB_PORT_NAME, |stream| {
        let _ = thread::Builder::new().spawn(move || serve(&stream));
    })
}

fn send_report(stream: &UnixStream, kind: ReportKind) -> io::Result<()> {
    frame::write(stream, &Report { report: Some(kind) })
}

fn serve(stream: &UnixStream) -> io::Result<()> {
    let run: Run = frame::read(stream, MAX_SMALL_FRAME).map_err(io::Error::other)?;
    let is_new = SEEN.lock().is_ok_and(|mut seen| seen.insert(run.id));
    send_report(stream, ReportKind::Started(is_new))?;
    if !is_new {
        return Ok(());
    }
    let ((out, stdout), (err, stderr)) = (io::pipe()?, io::pipe()?);
    let mut child = Command::new("/bin/sh")
        .args(["-c".into(), OsString::from_vec(run.command)])
        .stdin(Stdio::null())
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0)
        .spawn()?;

    let pipes = [out, err];
    if relay(stream, &child, &pipes).is_err() {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    }
    let status = child.wait()?;
    // Background jobs keep their pipes, and must not die of writing to them.
    for mut pipe in pipes {
        thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()))?;
    }
    send_report(
        stream,
        ReportKind::Status(status.code().unwrap_or(128 + status.signal().unwrap_or(0))),
    )
}

/// Passes on output until the shell exits. Fails if the host hangs up first.
fn relay(stream: &UnixStream, child: &Child, pipes: &[PipeReader; 2]) -> io::Result<()> {
    let exit = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let mut open =
        vec![(&pipes[0], ReportKind::Stdout as fn(_) -> _), (&pipes[1], ReportKind::Stderr)];
    loop {
        let mut fds = vec![PollFd::new(stream, PollFlags::IN), PollFd::new(&exit, PollFlags::IN)];
        fds.extend(open.iter().map(|(pipe, _)| PollFd::new(*pipe, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[0] {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        for (index, (mut pipe, kind)) in open.clone().into_iter().enumerate().rev() {
            match rustix::io::ioctl_fionread(pipe)? as usize {
                0 if ready[2 + index] => _ = open.remove(index),
                0 => {}
                len => {
                    let mut bytes = vec![0; len];
                    pipe.read_exact(&mut bytes)?;
                    send_report(stream, kind(bytes))?;
                }
            }
        }
        if ready[1] {
            return Ok(());
        }
    }
}
