//! What the kernel knows of the other end of a Unix socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// The supplementary groups that the peer had when it connected.
pub fn groups(socket: impl AsFd) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 64];
    loop {
        let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&groups[..]) as u32);
        let to = groups.as_mut_ptr().cast();
        // SAFETY: the call writes at most `len` bytes.
        let answer =
            unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, to, &mut len) };
        let error = io::Error::last_os_error();
        groups.resize(len as usize / size_of::<u32>(), 0);
        match (answer, error.raw_os_error()) {
            (0, _) => return Ok(groups),
            (_, Some(libc::ERANGE)) => {}
            _ => return Err(error),
        }
    }
}
