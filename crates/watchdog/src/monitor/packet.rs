//! One message on a packet socket, with descriptors.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use yagura_wire::fds::{self, RecvFlags, SendFlags};

// The first byte of each of a monitor's replies.
pub const DONE: u8 = 0;
pub const FAILED: u8 = 1;

/// Never blocks, since the peer may never read.
pub fn send(socket: BorrowedFd, message: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    fds::send(socket, message, fds, SendFlags::DONTWAIT).map(drop)
}

/// An empty message means that the peer has closed the socket.
pub fn receive(socket: BorrowedFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut message = [0; 512];
    let (len, fds) = fds::receive(socket, &mut message, RecvFlags::empty())?;
    Ok((message[..len].into(), fds))
}
