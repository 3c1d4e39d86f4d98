//! The host's half of `yagura lab sh`.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::shell::report::Report as ReportKind;
use yagura_wire::shell::{Report, Run};

use crate::{Context, Error, Lab};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

fn next(stream: &UnixStream) -> Result<Option<ReportKind>, FrameError> {
    Ok(frame::read::<Report>(stream, MAX_SMALL_FRAME)?.report)
}

impl Lab {
    /// Returns the stream on which the agent has started the command.
    fn start_command(
        &self,
        name: &str,
        command: &[u8],
        timeout: Duration,
    ) -> Result<UnixStream, Error> {
        let (socket, deadline) = (self.guest_dir(name)?.shell_socket(), Instant::now() + timeout);
        let run = Run { command: command.into(), id: RandomState::new().hash_one(Instant::now()) };
        let mut attempts = Vec::new();
        while Instant::now() < deadline {
            let stream = UnixStream::connect(&socket).map_err(|_| Error::NoGuest(name.into()))?;
            let _ = frame::write(&stream, &run);
            attempts.push(stream);
            let mut fds: Vec<_> =
                attempts.iter().map(|attempt| PollFd::new(attempt, PollFlags::IN)).collect();
            let _ = poll(&mut fds, Some(&RETRY_INTERVAL));
            let answered: Vec<_> =
                (0..fds.len()).rev().filter(|&at| !fds[at].revents().is_empty()).collect();
            let mut ran_elsewhere = false;
            for stream in answered.into_iter().map(|at| attempts.remove(at)) {
                match next(&stream) {
                    Ok(Some(ReportKind::Started(true))) => return Ok(stream),
                    Ok(_) => ran_elsewhere = true,
                    // No agent is there just now.
                    Err(_) => {}
                }
            }
            if ran_elsewhere && attempts.is_empty() {
                return Err(Error::ConnectionLost(name.into()));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err(Error::AgentUnresponsive(name.into()))
    }

    pub(crate) fn agent_responds(&self, name: &str) -> bool {
        self.start_command(name, b"", Duration::from_millis(1)).is_ok()
    }

    /// Runs a command in root's shell in a guest, and returns its exit status. Waits for a guest
    /// that is booting.
    pub fn sh(
        &self,
        name: &str,
        command: &[u8],
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<i32, Error> {
        let stream = self.start_command(name, command, START_TIMEOUT)?;
        let pass = |to: &mut dyn Write, bytes: &[u8]| -> io::Result<()> {
            to.write_all(bytes)?;
            to.flush()
        };
        loop {
            match next(&stream).map_err(|_| Error::ConnectionLost(name.into()))? {
                Some(ReportKind::Stdout(bytes)) => {
                    pass(&mut stdout, &bytes).at("standard output")?
                }
                Some(ReportKind::Stderr(bytes)) => {
                    pass(&mut stderr, &bytes).at("standard error")?
                }
                Some(ReportKind::Status(status)) => return Ok(status),
                _ => {}
            }
        }
    }
}
