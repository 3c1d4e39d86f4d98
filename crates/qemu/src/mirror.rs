//! Copies disks with QEMU's block mirror, to NBD servers that the daemon connects it to.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use yagura_vmm::{MirrorProgress, TopImage};
use yagura_wire::text::printable;

use crate::commands::{self, BlockJob, NbdServer};
use crate::libvirt_migration::with_qemu_selinux_label;
use crate::migrate::POLL;
use crate::qmp::MONITOR_TIMEOUT;
use crate::{Error, Process, Qmp};

/// Starts the name of each mirror's job, target node and descriptor.
const PREFIX: &str = "yagura-mirror-";

fn name(number: u32) -> String {
    format!("{PREFIX}{number}")
}

fn has_ended(job: &BlockJob) -> bool {
    job.status == "concluded"
}

impl Qmp {
    pub(crate) async fn mirror_socket(
        &self,
        qemu: &Process,
        number: u32,
    ) -> Result<UnixStream, Error> {
        let (ours, theirs) = with_qemu_selinux_label(qemu, UnixStream::pair)?;
        // A request has up to 1 MiB, and with room for that it costs one wake-up.
        rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 1 << 20)
            .map_err(io::Error::from)?;
        self.pass_fd(&name(number), theirs.as_fd()).await.map(|()| ours)
    }

    /// libvirt would not wait for our jobs before it has QEMU give up its disks. That is safe only
    /// with `write-blocking`, under which a mirror has nothing left to copy once the guest has stopped.
    pub(crate) async fn start_mirror(
        &self,
        number: u32,
        image: &TopImage,
        rate: Option<u64>,
    ) -> Result<(), Error> {
        let name = &name(number);
        let server = NbdServer::Fd { str: name };
        let add = commands::NbdAdd { driver: "nbd", node_name: name, server, discard: "unmap" };
        if let Err(error) = self.call(add).await {
            let _ = self.call(commands::Closefd { fdname: name }).await;
            return Err(error);
        }
        let mirror = commands::BlockdevMirror {
            job_id: name,
            device: &image.node,
            target: name,
            sync: if image.backing.is_some() { "top" } else { "full" },
            copy_mode: "write-blocking",
            speed: rate.unwrap_or(0),
            auto_dismiss: false,
        };
        self.call(mirror).await.map(drop)
    }

    async fn mirror_jobs(&self) -> Result<Vec<BlockJob>, Error> {
        let mut jobs = self.call(commands::QueryBlockJobs {}).await?;
        jobs.retain(|job| job.device.starts_with(PREFIX));
        Ok(jobs)
    }

    /// Fails unless there are `count` jobs, none of which has failed.
    async fn intact_mirror_jobs(&self, count: usize) -> Result<Vec<BlockJob>, Error> {
        let jobs = self.mirror_jobs().await?;
        match jobs.iter().find_map(|job| job.error.as_deref()) {
            Some(error) => Err(Error::Mirror(printable(error))),
            None if jobs.len() != count => Err(Error::Mirror(STOPPED.into())),
            None => Ok(jobs),
        }
    }

    pub(crate) async fn mirror_progress(&self, count: usize) -> Result<MirrorProgress, Error> {
        let jobs = self.intact_mirror_jobs(count).await?;
        if jobs.iter().any(has_ended) {
            return Err(Error::Mirror(STOPPED.into()));
        }
        let position = jobs.iter().map(|job| job.offset).sum();
        Ok(MirrorProgress { position, is_ready: jobs.iter().all(|job| job.ready) })
    }

    /// Cancelling a mirror that is ready completes it without switching the guest to its target. QEMU
    /// refuses that for a job that has ended before, whatever the cause.
    pub(crate) async fn finish_mirrors(
        &self,
        numbers: &[u32],
        timeout: Duration,
    ) -> Result<(), Error> {
        let deadline = Instant::now() + timeout;
        for &number in numbers {
            let cancel = commands::BlockJobCancel { device: &name(number), force: false };
            if let Err(error) = self.call(cancel).await {
                return self.mirror_progress(numbers.len()).await.and(Err(error));
            }
        }
        while !self.intact_mirror_jobs(numbers.len()).await?.iter().all(has_ended) {
            if Instant::now() > deadline {
                return Err(Error::Timeout(timeout, "finish copying the disks".into()));
            }
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    /// Also removes those that an earlier daemon has left.
    pub(crate) async fn remove_mirrors(&self) -> Result<(), Error> {
        let deadline = Instant::now() + MONITOR_TIMEOUT;
        while let jobs @ [_, ..] = &self.mirror_jobs().await?[..] {
            if Instant::now() > deadline {
                return Err(Error::Timeout(MONITOR_TIMEOUT, "stop copying the disks".into()));
            }
            for job @ BlockJob { device, .. } in jobs {
                // QEMU refuses these while a job is between two states.
                let _ = match has_ended(job) {
                    true => self.call(commands::JobDismiss { id: device }).await,
                    false => self.call(commands::BlockJobCancel { device, force: true }).await,
                };
            }
            sleep(POLL).await;
        }
        let nodes = self.call(commands::QueryNamedBlockNodes { flat: true }).await?;
        for node in nodes.iter().filter(|node| node.node_name.starts_with(PREFIX)) {
            self.call(commands::BlockdevDel { node_name: &node.node_name }).await?;
        }
        Ok(())
    }
}

const STOPPED: &str = "another program has ended QEMU's mirror job";
