//! Network isolation beyond what a new network namespace provides.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType, socket};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// Directories with the sockets of services that would resolve a name, or fetch something, for any
/// caller.
pub const NETWORK_SERVICE_DIRS: [&str; 4] =
    ["/run/dbus", "/run/systemd/resolve", "/run/nscd", "/run/avahi-daemon"];

/// Brings up the loopback interface, over which a tool's own processes may communicate.
pub fn start_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|index| *b"lo".get(index).unwrap_or(&0) as libc::c_char),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 },
    };
    // SAFETY: the request is of the type that this ioctl takes.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw mut request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// vsock ignores network namespaces, and reaches every guest. io_uring makes sockets without
/// `socket()`.
pub fn block_vsock() -> Result<(), seccompiler::Error> {
    const X32: i64 = 0x4000_0000;
    let family = libc::AF_VSOCK as u64;
    let is_vsock = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, family)?;
    let calls = [
        (libc::SYS_socket, vec![SeccompRule::new(vec![is_vsock])?]),
        (libc::SYS_io_uring_setup, Vec::new()),
    ];
    let calls =
        calls.into_iter().flat_map(|(call, rules)| [(call, rules.clone()), (call | X32, rules)]);
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let filter =
        SeccompFilter::new(calls.collect(), SeccompAction::Allow, refusal, TargetArch::x86_64)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
