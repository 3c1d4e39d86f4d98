//! Has libvirt migrate a domain's devices, but not its shared RAM, into a socket of ours.

use std::os::fd::AsFd;
use std::os::unix::fs::lchown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::net::{SocketAddrUnix, getpeername, sockopt};
use tokio::net::UnixListener;
use tokio::task::block_in_place;
use yagura_libvirt::Domain;
use yagura_vmm::PerformTask;

use crate::qmp::MONITOR_TIMEOUT;
use crate::stream::IN_FLIGHT;
use crate::trace::inject_with;
use crate::{DeviceStream, Error, Process, Qmp};

struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Creates a socket with QEMU's SELinux label, as libvirt does for the other end.
fn with_qemu_selinux_label<T>(
    qemu: &Process,
    make: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    const NEW_SOCKETS: &str = "/proc/thread-self/attr/sockcreate";
    if !Path::new("/sys/fs/selinux/enforce").exists() {
        return make();
    }
    fs::write(NEW_SOCKETS, fs::read(format!("/proc/{}/attr/current", qemu.pid()))?)?;
    let socket = make();
    fs::write(NEW_SOCKETS, "\n").and(socket)
}

/// Listens in the directory of libvirt's own socket, which libvirt can reach. The package's AppArmor
/// rules match the socket's name.
async fn listen(
    domain: &Domain,
    qemu: &Process,
    purpose: &str,
) -> Result<(UnixListener, RemoveOnDrop), Error> {
    let name = format!("yagura-{purpose}-{}.sock", domain.listed.id);
    let path = domain.hypervisor.uri.socket().with_file_name(name);
    drop(RemoveOnDrop(path.clone()));
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
    let listener = with_qemu_selinux_label(qemu, || UnixListener::bind(&path)).map_err(named)?;
    let file = RemoveOnDrop(path.clone());
    lchown(&path, Some(domain.daemon_uid().await?), None).map_err(named)?;
    Ok((listener, file))
}

/// Finds out whether the host's security module lets a domain's QEMU write to our migration socket. It
/// connects in libvirt's place, and has QEMU send one byte.
pub async fn try_migration_socket(domain: &Domain, qemu: &Process) -> Result<(), Error> {
    let (_listener, file) = listen(domain, qemu, "trial").await?;
    let attempt = || {
        let (_tracer, socket) =
            (qemu.lock_tracer(), with_qemu_selinux_label(qemu, || UnixStream::connect(&file.0))?);
        let qemu_fd = qemu.inject_fd(socket.as_fd())?;
        let written = inject_with(qemu.pid(), libc::SYS_write, |at| ([qemu_fd, at, 1, 0], [0]));
        qemu.close(qemu_fd).and(written.map(drop))
    };
    let denied = |error| {
        io::Error::other(format!(
            "cannot write to the migration socket: {error}. \
             Check the kernel's log for an AppArmor or SELinux denial, and see libvirt.md in the \
             manual"
        ))
    };
    Ok(block_in_place(attempt).map_err(denied)?)
}

impl Qmp {
    /// Has libvirt stop the VM and save its devices. `xml` is what the destination was offered, and `cookie`
    /// is its reply. Also returns the stream's header. The rest of the stream must be read within `time`.
    pub async fn start_libvirt_migration(
        &self,
        qemu: &Process,
        xml: &str,
        cookie: Vec<u8>,
        time: Duration,
    ) -> Result<(DeviceStream, Vec<u8>, PerformTask), Error> {
        let domain =
            self.domain().ok_or(Error::Migration("the VM is not a libvirt domain".into()))?;
        // The balloon size and the guest's clock may change during pre-copy.
        let stable_part = |xml: &str| {
            let lines = xml
                .lines()
                .filter(|line| !line.contains("<currentMemory") && !line.contains("<clock"));
            lines.collect::<String>()
        };
        if stable_part(&domain.begin_job().await?) != stable_part(xml) {
            return Err(Error::DomainChanged);
        }
        let (listener, file) = listen(domain, qemu, "migration").await?;
        let path = file.0.clone();

        // There is no chance to query which capabilities libvirt turns on, so acknowledge if QEMU has this one.
        let has_switchover_ack = self.capability("switchover-ack").await?.is_some();
        self.ignore_shared().await?;
        let (task_domain, task_path) = (domain.clone(), path.clone());
        let mut perform_task =
            tokio::spawn(async move { task_domain.perform(&task_path, &cookie, time).await });
        let socket = tokio::select! {
            accepted = listener.accept() => accepted.and_then(|(socket, _)| socket.into_std()),
            ended = &mut perform_task => {
                ended.map_err(io::Error::other)??;
                return Err(Error::Migration("libvirt finished without connecting to the \
                     migration socket. See libvirt's log".into()));
            }
        };
        let opened = block_in_place(|| {
            let socket = socket?;
            socket.set_nonblocking(false).and(socket.set_read_timeout(Some(MONITOR_TIMEOUT)))?;
            let mut opened = DeviceStream::with_plain_header(socket)?;
            let ours = SocketAddrUnix::new(&path)?.into();
            let is_our_peer =
                |fd: &_| getpeername(fd).is_ok_and(|peer| peer.as_ref() == Some(&ours));
            let mut sockets = qemu
                .descriptors("socket:")?
                .into_iter()
                .filter_map(|number| qemu.take_fd(number).ok());
            sockets
                .find(is_our_peer)
                .map(|fd| sockopt::set_socket_send_buffer_size(fd, IN_FLIGHT))
                .transpose()?;
            if has_switchover_ack {
                opened.0.acknowledge_switchover()?;
            }
            Ok::<_, io::Error>(opened)
        });
        match opened {
            Ok((stream, head)) => Ok((stream, head, perform_task)),
            Err(error) => match perform_task.await {
                Ok(Err(cause)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(cause.into()),
                _ if error.kind() == io::ErrorKind::WouldBlock => {
                    Err(Error::Timeout(MONITOR_TIMEOUT, "start its migration stream".into()))
                }
                _ => Err(error.into()),
            },
        }
    }
}
