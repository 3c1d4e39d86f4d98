//! The sockets that are created in the guest, and the ioctls that query its network interfaces.

pub const IFREQ_BYTES: u64 = 40;

pub fn is_guest_socket(family: i32, protocol: i32) -> bool {
    family == libc::AF_PACKET
        || family == libc::AF_NETLINK
            && matches!(
                protocol,
                libc::NETLINK_ROUTE | libc::NETLINK_SOCK_DIAG | libc::NETLINK_GENERIC
            )
}

/// Whether an ioctl only queries an interface, into a `struct ifreq` that holds no pointer.
pub fn is_interface_query(request: u32) -> bool {
    matches!(
        request.into(),
        libc::SIOCGIFNAME
            | libc::SIOCGIFFLAGS
            | libc::SIOCGIFMTU
            | libc::SIOCGIFHWADDR
            | libc::SIOCGIFINDEX
            | libc::SIOCGIFTXQLEN
    )
}
