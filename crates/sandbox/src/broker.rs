//! Replaces the daemon's socket, which the tool cannot reach, and gives the tool access to one VM
//! only.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::net;
use yagura_wire::fds::{self, SendFlags};
use yagura_wire::frame::{self, FrameError};
use yagura_wire::lease::{Answer, Ask, Attach, answer, ask};

pub struct Broker {
    /// The daemon's tool socket.
    pub daemon: PathBuf,
    pub vm: String,
    pub copy: bool,
}

impl Broker {
    /// Accepts one connection. Whatever the tool requests, it gets this broker's VM, and no more
    /// access to guest RAM than the broker allows.
    pub(crate) fn serve_one(&self, listener: &OwnedFd) -> Result<(), FrameError> {
        let tool = UnixStream::from(net::accept(listener).map_err(io::Error::from)?);
        tool.set_read_timeout(Some(Duration::from_secs(2)))?;
        let Some(ask::Ask::Attach(asked)) = frame::read::<Ask>(&tool, 4096)?.ask else {
            return Ok(());
        };
        let attach = Attach { vm: self.vm.clone(), copy: self.copy || asked.copy, ..asked };
        let daemon = match UnixStream::connect(&self.daemon) {
            Ok(daemon) => {
                frame::write(&daemon, &Ask { ask: Some(ask::Ask::Attach(attach)) })?;
                daemon
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.refusal()?,
            Err(error) => return Err(error.into()),
        };

        fds::send(&tool, &[0], &[daemon.as_fd()], SendFlags::empty())?;
        Ok(())
    }

    /// Returns a connection that carries the refusal. The daemon cannot send one itself, since a
    /// user whose grant was withdrawn can no longer connect to its socket.
    fn refusal(&self) -> Result<UnixStream, FrameError> {
        let (ours, theirs) = UnixStream::pair()?;
        let why = format!(
            "{}: you may no longer use the daemon. Ask its administrator for access",
            self.vm
        );
        frame::write(&ours, &Answer { answer: Some(answer::Answer::Ended(why)) })?;
        Ok(theirs)
    }
}
