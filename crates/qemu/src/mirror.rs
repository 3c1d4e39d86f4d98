//! Copies disks with QEMU's block mirror, to NBD servers that the daemon connects it to.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use yagura_vmm::{MirrorProgress, Serve, TopImage, VmDir};
use yagura_wire::text::printable;

use crate::commands::{self, BlockJob, NbdServer};
use crate::migrate::POLL;
use crate::qmp::MONITOR_TIMEOUT;
use crate::{Error, Process, Qmp, socket};

/// Starts the name of each mirror's job and target node.
const PREFIX: &str = "yagura-mirror-";

fn name(number: u32) -> String {
    format!("{PREFIX}{number}")
}

fn has_ended(job: &BlockJob) -> bool {
    job.status == "concluded"
}

impl Qmp {
    /// QEMU connects by a path, which is gone afterwards. If it were given a descriptor, it would
    /// reconnect after an error to whatever has that number by then, or close that.
    pub(crate) async fn connect_mirror(
        &self,
        (qemu, dir): (&Process, &VmDir),
        number: u32,
        serve: Serve<'_>,
    ) -> Result<(), Error> {
        let path = self.domain().map_or(dir.0.join("nbd.sock"), |it| socket::path_for(it, "nbd"));
        let (listener, file) = socket::listen_for_qemu(path, qemu)?;
        // A QEMU that Yagura has started cannot enter its VM's folder.
        let lend = || {
            let handle = rustix::fs::open(&file.0, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let _tracer = qemu.lock_tracer();
            qemu.inject_fd(handle.as_fd())
        };
        let lent = self.domain().is_none().then(|| block_in_place(lend)).transpose()?;
        let path = &lent.map_or(file.0.display().to_string(), |fd| format!("/proc/self/fd/{fd}"));
        let (node_name, server) = (&name(number), NbdServer::Unix { path });
        let add =
            self.call(commands::NbdAdd { driver: "nbd", node_name, server, discard: "unmap" });
        let accept = async {
            let socket = loop {
                // Other domains run as the same user.
                let (socket, _) = listener.accept().await?;
                if socket.peer_cred()?.pid() == Some(qemu.pid() as i32) {
                    break socket.into_std()?;
                }
            };
            socket.set_nonblocking(false).and_then(|()| serve(socket))?;
            std::future::pending::<io::Result<()>>().await
        };
        let added = tokio::select! {
            added = add => added.map(drop),
            failed = accept => failed.map_err(Error::Io),
        };
        block_in_place(|| {
            let _tracer = qemu.lock_tracer();
            lent.map_or(Ok(()), |fd| qemu.close(fd))
        })?;
        // A request has up to 1 MiB, and with room for that it costs one wake-up.
        added.and_then(|()| Ok(socket::set_send_buffer(qemu, &file.0, 1 << 20)?))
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
        let mirror = commands::BlockdevMirror {
            job_id: name,
            device: &image.node,
            target: name,
            sync: if image.backing_of_copy().is_some() { "top" } else { "full" },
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
