//! What the kernel knows of the other end of a socket.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// The supplementary groups that the peer of a Unix socket had when it connected.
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

/// The kernel's estimate, which leaves out the time for which this process waited for a CPU.
pub fn round_trip_time(socket: &TcpStream) -> io::Result<Duration> {
    // SAFETY: it has only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (to, mut len) = ((&raw mut info).cast(), size_of::<libc::tcp_info>() as u32);
    // SAFETY: the call writes at most `len` bytes.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, to, &mut len)
    } {
        0 => Ok(Duration::from_micros(info.tcpi_rtt.into())),
        _ => Err(io::Error::last_os_error()),
    }
}
