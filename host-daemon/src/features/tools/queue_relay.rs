//! Relays one lane's calls between a tool and a queue in private RAM.
//!
//! Access to QEMU's memory would give a tool control of QEMU itself. So the tool gets a queue in a
//! memfd, and a thread of the daemon copies each request into the guest's queue and the response back.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use yagura_guest_ram::{PinnedPages, WriteDeadline};
use yagura_wire::doorbell::HostDoorbell;
use yagura_wire::element::{self, Element};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::queue::{Doorbell, LocalEnd, RemoteEnd, RemotePages};

/// A multiple of the queue's word, so that a request has padding only at its end.
const CHUNK: usize = 32 << 10;

/// Dropping it stops the thread, and waits until it no longer touches the guest's memory.
pub struct QueueRelay {
    sockets: [OwnedFd; 2],
    thread: Option<JoinHandle<()>>,
}

impl QueueRelay {
    /// `calls` is the lane's stream to the worker. Returns the tool's memfd and socket too.
    pub fn start(
        pages: PinnedPages,
        guard: NonZeroU64,
        calls: &OwnedFd,
        wake_time: Duration,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let deadline = WriteDeadline::soon().ok_or(io::ErrorKind::Unsupported)?;
        let (ours, theirs) = UnixStream::pair()?;
        let sockets = [ours.try_clone()?.into(), calls.try_clone()?];

        let on_exit = ours.try_clone()?;
        let doorbell = ToolDoorbell(HostDoorbell::for_thread(ours.try_clone()?, wake_time), ours);
        let (mut tool, file) = LocalEnd::new(guard, doorbell)?;
        let doorbell = HostDoorbell::for_worker(calls.try_clone()?, wake_time);
        let mut guest = RemoteEnd::new(GuestPages { pages, deadline }, guard, doorbell);
        let relay = move || {
            let mut buffer = vec![0; CHUNK];
            while relay_call(&mut tool, &mut guest, &mut buffer).is_ok() {}
            let _ = on_exit.shutdown(Shutdown::Both);
        };
        let thread = Some(thread::Builder::new().name("queue-relay".into()).spawn(relay)?);
        Ok((Self { sockets, thread }, [file, theirs.into()]))
    }
}

impl Drop for QueueRelay {
    fn drop(&mut self) {
        let shut_down = |socket| _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        self.sockets.iter().for_each(shut_down);
        self.thread.take().map(JoinHandle::join);
    }
}

struct GuestPages {
    pages: PinnedPages,
    deadline: WriteDeadline,
}

impl RemotePages for GuestPages {
    fn read(&self, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.pages.read(offset as u64, buffer).map_err(io::Error::other)
    }

    fn allow_writes(&mut self) {
        self.deadline = WriteDeadline::soon().unwrap_or(self.deadline);
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<bool> {
        self.pages.write(offset as u64, bytes, self.deadline).map_err(io::Error::other)
    }
}

/// Like the host's doorbell, but a tool may take any time to make its next call.
struct ToolDoorbell(HostDoorbell<UnixStream>, UnixStream);

impl Doorbell for ToolDoorbell {
    fn spin(&mut self, ready: impl Fn() -> bool) -> bool {
        self.0.stream.reset_timeout();
        self.0.spin(ready)
    }

    fn sleep(&mut self) -> io::Result<()> {
        match self.1.read(&mut [0; 64]) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }

    fn ring(&mut self) -> io::Result<()> {
        self.0.stream.reset_timeout();
        self.0.ring()
    }
}

fn relay_call(
    tool: &mut LocalEnd<ToolDoorbell>,
    guest: &mut RemoteEnd<GuestPages, HostDoorbell<OwnedFd>>,
    buffer: &mut [u8],
) -> Result<(), FrameError> {
    const START: usize = frame::HEADER;
    tool.next_request()?;
    let mut header = [0; START];
    tool.read_exact(&mut header)?;
    buffer[..START].copy_from_slice(&header);
    guest.doorbell().stream.reset_timeout();
    let mut call = None;
    if header == element::MARK {
        let mut encoded = [0; element::SIZE];
        tool.read_exact(&mut encoded)?;
        buffer[START..][..element::SIZE].copy_from_slice(&encoded);
        let len = call.insert(Element::decode(&encoded)).bytes_in();
        pass_on(tool, guest, buffer, START + element::SIZE, len)?;
    } else {
        pass_on(tool, guest, buffer, START, frame::body_len(header, MAX_FRAME)?)?;
    }

    // Each read of the guest's memory is a system call, so take all that has arrived.
    let mut filled = 0;
    while filled < START {
        filled += guest.read(&mut buffer[filled..])?;
    }
    header.copy_from_slice(&buffer[..START]);
    let len = match call {
        Some(call) => call.bytes_out(i32::from_le_bytes(header)),
        None => frame::body_len(header, MAX_FRAME)?,
    };
    let left = (START + len).checked_sub(filled).ok_or(FrameError::TooManyFields)?;
    Ok(pass_on(guest, tool, buffer, filled, left)?)
}

/// Writes the first `filled` bytes of the buffer, followed by `left` more from `from`.
fn pass_on(
    from: &mut impl Read,
    to: &mut impl Write,
    buffer: &mut [u8],
    mut filled: usize,
    mut left: usize,
) -> io::Result<()> {
    while filled + left > 0 {
        let more = left.min(buffer.len() - filled);
        from.read_exact(&mut buffer[filled..filled + more])?;
        to.write_all(&buffer[..filled + more])?;
        (filled, left) = (0, left - more);
    }
    Ok(())
}
