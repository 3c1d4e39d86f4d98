//! A private /dev/log for the tool, whose messages are printed to standard output.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socket_with};
use yagura_wire::text::escaped;

pub const PATH: &str = "/dev/log";

/// Creates the socket. It is bound later, inside the sandbox.
pub fn socket() -> rustix::io::Result<OwnedFd> {
    socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

/// Prints one message. Returns whether there was one.
pub fn relay(socket: &OwnedFd) -> bool {
    let mut buffer = [0; 32 << 10];
    let Ok((len, _)) = recv(socket, &mut buffer, RecvFlags::DONTWAIT) else { return false };
    let message = String::from_utf8_lossy(&buffer[..len]);
    let _ = io::stdout()
        .write_all(format!("{}\n", escaped(message.trim_end_matches(['\n', '\0']))).as_bytes());
    true
}
