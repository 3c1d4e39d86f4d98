//! Has libvirt migrate a domain's devices, but not its shared RAM, into a socket of ours.

use std::os::fd::AsFd;
use std::os::unix::fs::lchown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::net::{SocketAddrUnix, getpeername, sockopt};
use tokio::net::UnixListener;
use tokio::task::{JoinHandle, block_in_place};
use yagura_libvirt::Domain;

use crate::qmp::PATIENCE;
use crate::stream::IN_FLIGHT;
use crate::trace::inject_with;
use crate::{DeviceStream, Error, Process, Qmp};

/// libvirt's part, which must be awaited whatever happens. It ends with the cookie for the other host.
pub type Performance = JoinHandle<Result<Vec<u8>, yagura_libvirt::Error>>;

struct Removed(PathBuf);

impl Drop for Removed {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Makes a socket that SELinux takes for QEMU's own, as libvirt does with the other end.
fn as_qemus<T>(qemu: &Process, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    const NEW_SOCKETS: &str = "/proc/thread-self/attr/sockcreate";
    if !Path::new("/sys/fs/selinux/enforce").exists() {
        return make();
    }
    fs::write(NEW_SOCKETS, fs::read(format!("/proc/{}/attr/current", qemu.pid()))?)?;
    let socket = make();
    fs::write(NEW_SOCKETS, "\n").and(socket)
}

/// Listens beside libvirt's own socket, which is a place that libvirt can reach. The package's AppArmor
/// rules go by the name.
async fn listen(
    domain: &Domain,
    qemu: &Process,
    purpose: &str,
) -> Result<(UnixListener, Removed), Error> {
    let name = format!("yagura-{purpose}-{}.sock", domain.listed.id);
    let path = domain.hypervisor.uri.socket().with_file_name(name);
    drop(Removed(path.clone()));
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
    let listener = as_qemus(qemu, || UnixListener::bind(&path)).map_err(named)?;
    let file = Removed(path.clone());
    lchown(&path, Some(domain.daemon_uid().await?), None).map_err(named)?;
    Ok((listener, file))
}

/// Finds out whether the host's security module lets a domain's QEMU write to our migration socket. It
/// connects in libvirt's place, and has QEMU send one byte.
pub async fn try_migration_socket(domain: &Domain, qemu: &Process) -> Result<(), Error> {
    let (_listener, file) = listen(domain, qemu, "trial").await?;
    let attempt = || {
        let (_turn, socket) = (qemu.turn(), as_qemus(qemu, || UnixStream::connect(&file.0))?);
        let lent = qemu.lend(socket.as_fd())?;
        let written = inject_with(qemu.pid(), libc::SYS_write, |at| ([lent, at, 1, 0], [0]));
        qemu.close(lent).and(written.map(drop))
    };
    let denied = |error| io::Error::other(format!("it cannot use the migration socket: {error}"));
    Ok(block_in_place(attempt).map_err(denied)?)
}

impl Qmp {
    /// `xml` is what the other host was offered, and `cookie` its answer. libvirt goes on to stop the VM
    /// and save its devices. Also returns the stream's first piece. The rest must be read within `time`.
    pub async fn hand_over(
        &self,
        qemu: &Process,
        xml: &str,
        cookie: Vec<u8>,
        time: Duration,
    ) -> Result<(DeviceStream, Vec<u8>, Performance), Error> {
        let domain = self.domain().ok_or(Error::Migration("it is not a libvirt domain".into()))?;
        // The balloon and the guest's clock may move meanwhile.
        let lasting = |xml: &str| {
            let lines = xml
                .lines()
                .filter(|line| !line.contains("<currentMemory") && !line.contains("<clock"));
            lines.collect::<String>()
        };
        if lasting(&domain.begin_job().await?) != lasting(xml) {
            return Err(Error::Changed);
        }
        let (listener, file) = listen(domain, qemu, "migration").await?;
        let path = file.0.clone();

        // Which capabilities libvirt turns on cannot be asked in time, so we answer whichever it has.
        let knows_ack = self.capability("switchover-ack").await?.is_some();
        self.ignore_shared().await?;
        let (theirs, place) = (domain.clone(), path.clone());
        let mut performance =
            tokio::spawn(async move { theirs.perform(&place, &cookie, time).await });
        let socket = tokio::select! {
            accepted = listener.accept() => accepted.and_then(|(socket, _)| socket.into_std()),
            ended = &mut performance => {
                ended.map_err(io::Error::other)??;
                return Err(Error::Migration("libvirt did not send it".into()));
            }
        };
        let opened = block_in_place(|| {
            let socket = socket?;
            socket.set_nonblocking(false).and(socket.set_read_timeout(Some(PATIENCE)))?;
            let mut opened = DeviceStream::made_plain(socket)?;
            let ours = SocketAddrUnix::new(&path)?.into();
            let is_it = |fd: &_| getpeername(fd).is_ok_and(|peer| peer.as_ref() == Some(&ours));
            let mut sockets = qemu
                .descriptors("socket:")?
                .into_iter()
                .filter_map(|number| qemu.take_fd(number).ok());
            sockets
                .find(is_it)
                .map(|fd| sockopt::set_socket_send_buffer_size(fd, IN_FLIGHT))
                .transpose()?;
            if knows_ack {
                opened.0.acknowledge_switchover()?;
            }
            Ok::<_, io::Error>(opened)
        });
        match opened {
            Ok((stream, head)) => Ok((stream, head, performance)),
            Err(error) => match performance.await {
                Ok(Err(cause)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(cause.into()),
                _ if error.kind() == io::ErrorKind::WouldBlock => {
                    Err(Error::Timeout(PATIENCE, "start its migration stream".into()))
                }
                _ => Err(error.into()),
            },
        }
    }
}
