//! Has libvirt migrate a domain, with or without its RAM, into a socket of ours.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::task::block_in_place;
use tokio::time::timeout;
use yagura_libvirt::Domain;
use yagura_vmm::{LibvirtMigration, PerformTask};

use crate::header::{Header, OUR_SECTION, require, section_tail};
use crate::qmp::MONITOR_TIMEOUT;
use crate::ram_stream::{RamParser, RamStream};
use crate::socket::{self, RemoveOnDrop, with_qemu_selinux_label};
use crate::stream::IN_FLIGHT;
use crate::trace::inject_with;
use crate::{DeviceStream, Error, Process, Qmp};

/// Listens on a socket that libvirt can connect to.
async fn listen(
    domain: &Domain,
    qemu: &Process,
    purpose: &str,
) -> Result<(UnixListener, RemoveOnDrop), Error> {
    let uid = domain.hypervisor.daemon_uid().await?;
    Ok(socket::listen(socket::path_for(domain, purpose), qemu, uid)?)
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
    /// Has libvirt stop the VM and save its devices. Also returns the stream's header. The rest of the
    /// stream must be read within `time`.
    pub(crate) async fn start_libvirt_migration(
        &self,
        qemu: &Process,
        migration: LibvirtMigration<'_>,
        time: Duration,
    ) -> Result<(DeviceStream, Vec<u8>, PerformTask), Error> {
        let LibvirtMigration { xml, cookie, blocks, is_stream_open } = migration;
        let (stream, header, task) = self.perform(qemu, (xml, cookie), Some(time)).await?;
        Ok((stream, header.rewrite(header.section, blocks, !is_stream_open), task))
    }

    pub(crate) async fn start_libvirt_migration_with_ram(
        &self,
        qemu: &Process,
        migration: LibvirtMigration<'_>,
    ) -> Result<(RamStream, Vec<u8>, PerformTask), Error> {
        let LibvirtMigration { xml, cookie, blocks, is_stream_open } = migration;
        let (stream, header, task) = self.perform(qemu, (xml, cookie), None).await?;
        // Free pages are read faster than others can be sent, so QEMU overestimates the rate in its
        // first pass. libvirt restores the limit when its job ends.
        let limited = self.set_downtime_limit(Duration::ZERO).await;
        match limited.and_then(|()| Ok(RamParser::new(&header.blocks, blocks)?)) {
            Ok(parser) => {
                let start = header.rewrite(OUR_SECTION, blocks, !is_stream_open);
                Ok((RamStream { parser, stream }, [start, section_tail()].concat(), task))
            }
            Err(error) => {
                drop(stream);
                let _ = timeout(MONITOR_TIMEOUT, task).await;
                Err(error)
            }
        }
    }

    /// With a time limit for `devices_only`, QEMU leaves out its shared RAM.
    async fn perform(
        &self,
        qemu: &Process,
        (xml, cookie): (&str, Vec<u8>),
        devices_only: Option<Duration>,
    ) -> Result<(DeviceStream, Header, PerformTask), Error> {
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
        if devices_only.is_some() {
            self.ignore_shared().await?;
        }
        let time = devices_only.unwrap_or(Duration::MAX);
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
            let mut opened = DeviceStream::with_header(socket)?;
            require(opened.1.ignores_shared == devices_only.is_some())?;
            if devices_only.is_some() {
                socket::set_send_buffer(qemu, &path, IN_FLIGHT)?;
            }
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
