//! Sockets of the daemon's that QEMU writes to.

use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{XattrFlags, lsetxattr};
use rustix::net::{SocketAddrUnix, getpeername, sockopt};
use tokio::net::UnixListener;
use yagura_libvirt::Domain;

use crate::Process;

pub struct RemoveOnDrop(pub PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn selinux_label(qemu: &Process) -> io::Result<Option<String>> {
    let has_selinux = Path::new("/sys/fs/selinux/enforce").exists();
    has_selinux
        .then(|| fs::read_to_string(format!("/proc/{}/attr/current", qemu.pid())))
        .transpose()
}

/// Creates a socket with QEMU's SELinux label, as libvirt does for the other end.
pub fn with_qemu_selinux_label<T>(
    qemu: &Process,
    make: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    const NEW_SOCKETS: &str = "/proc/thread-self/attr/sockcreate";
    let Some(label) = selinux_label(qemu)? else { return make() };
    fs::write(NEW_SOCKETS, label)?;
    let socket = make();
    fs::write(NEW_SOCKETS, "\n").and(socket)
}

/// A path in the directory of libvirt's own socket, which libvirt can reach. The package's AppArmor
/// rules match its name.
pub fn path_for(domain: &Domain, purpose: &str) -> PathBuf {
    let name = format!("yagura-{purpose}-{}.sock", domain.listed.id);
    domain.hypervisor.uri.socket().with_file_name(name)
}

/// Listens on a socket that only this user can connect to.
pub fn listen(path: PathBuf, qemu: &Process, uid: u32) -> io::Result<(UnixListener, RemoveOnDrop)> {
    drop(RemoveOnDrop(path.clone()));
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
    let listener = with_qemu_selinux_label(qemu, || UnixListener::bind(&path)).map_err(named)?;
    let file = RemoveOnDrop(path.clone());
    lchown(&path, Some(uid), None).map_err(named)?;
    Ok((listener, file))
}

/// Listens on a socket that QEMU itself can connect to.
pub fn listen_for_qemu(path: PathBuf, qemu: &Process) -> io::Result<(UnixListener, RemoveOnDrop)> {
    let status = fs::read_to_string(format!("/proc/{}/status", qemu.pid()))?;
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap_or_default();
    let uid =
        ids.split_whitespace().last().unwrap_or_default().parse().map_err(io::Error::other)?;
    let (listener, file) = listen(path, qemu, uid)?;
    // The label that libvirt gives to a confined domain's own files.
    let label = selinux_label(qemu)?.filter(|label| label.contains(":svirt_"));
    if let Some(level) = label.as_deref().and_then(|label| label.splitn(4, ':').nth(3)) {
        let label = format!("system_u:object_r:svirt_image_t:{level}");
        lsetxattr(&file.0, "security.selinux", label.as_bytes(), XattrFlags::empty())?;
    }
    Ok((listener, file))
}

/// Sets the send buffer of QEMU's end of the connection to our socket.
pub fn set_send_buffer(qemu: &Process, path: &Path, bytes: usize) -> io::Result<()> {
    let ours = SocketAddrUnix::new(path)?.into();
    let is_our_peer = |fd: &_| getpeername(fd).is_ok_and(|peer| peer.as_ref() == Some(&ours));
    let mut sockets =
        qemu.descriptors("socket:")?.into_iter().filter_map(|number| qemu.take_fd(number).ok());
    let socket = sockets.find(is_our_peer);
    Ok(socket.map_or(Ok(()), |fd| sockopt::set_socket_send_buffer_size(fd, bytes))?)
}
