//! Notices CPUs that come online. A tool opens its buffers for the CPUs that are online when it starts.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Becomes readable when the kernel sends a uevent for any device.
pub fn watch() -> io::Result<OwnedFd> {
    const FROM_KERNEL: u32 = 1;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
    net::bind(&socket, &SocketAddrNetlink::new(0, FROM_KERNEL))?;
    Ok(socket)
}

/// Reads all pending uevents. Returns whether a CPU has come online, or may have.
pub fn has_come_online(socket: &OwnedFd) -> bool {
    let (mut message, mut found) = ([0; 64], false);
    loop {
        match rustix::io::read(socket, &mut message) {
            Ok(len) => found |= message[..len].starts_with(b"online@/devices/system/cpu/"),
            Err(Errno::NOBUFS) => found = true,
            Err(_) => return found,
        }
    }
}
