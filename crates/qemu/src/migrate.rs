//! QEMU's own migration, told to move everything but the shared RAM.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use yagura_wire::text::printable;

use crate::qmp::{PATIENCE, is_under_way};
use crate::stream::IN_FLIGHT;
use crate::{DeviceStream, Error, Qmp};

pub(crate) const CAPABILITIES: [&str; 4] =
    ["x-ignore-shared", "events", "pause-before-switchover", "late-block-activate"];
/// It appears in the error of a save that is refused.
const SAVE_BLOCKER: &str = "yagura-is-migrating-this-domain";
const STREAM: &str = "yagura-stream";
pub(crate) const POLL: Duration = Duration::from_millis(5);

impl Qmp {
    /// Left on, `x-ignore-shared` would make anyone's later save leave out the guest's memory.
    pub async fn end_migration(&self) -> Result<(), Error> {
        if self.domain().is_none() {
            return self.set_capabilities(&CAPABILITIES, false).await;
        }
        // The others are libvirt's, and someone else's migration may be under way.
        if self.capability(CAPABILITIES[0]).await? == Some(true) {
            self.set_capabilities(&CAPABILITIES[..1], false).await?;
        }
        if self.run("query-migrate-parameters").await?["tls-creds"] == SAVE_BLOCKER {
            self.execute("migrate-set-parameters", json!({ "tls-creds": "" })).await?;
        }
        Ok(())
    }

    /// Has a domain's next migration leave out its shared RAM. A save would do so too, and libvirt lets
    /// one start if its job fails or our connection closes. So QEMU first gets TLS credentials that do not exist, on
    /// which a save fails. libvirt clears them for a migration, and puts them back if that fails.
    pub(crate) async fn ignore_shared(&self) -> Result<(), Error> {
        self.execute("migrate-set-parameters", json!({ "tls-creds": SAVE_BLOCKER })).await?;
        self.set_capabilities(&CAPABILITIES[..1], true).await
    }

    /// When the VM had last stopped at the start of the latest migration, once that has ended.
    pub async fn stop_before_migration(&self) -> Option<SystemTime> {
        // Through libvirt, events may come after the answers.
        let mut news = self.news.clone();
        let _ = timeout(
            Duration::from_millis(200),
            news.wait_for(|news| !is_under_way(&news.status) && !news.status.is_empty()),
        )
        .await;
        news.borrow().stop_before
    }

    /// Whether it is on. `None` if this QEMU does not have it.
    pub(crate) async fn capability(&self, name: &str) -> Result<Option<bool>, Error> {
        let all = self.run("query-migrate-capabilities").await?;
        let found = all.as_array().into_iter().flatten().find(|one| one["capability"] == name);
        Ok(found.map(|one| one["state"] == true))
    }

    pub(crate) async fn set_capabilities(&self, names: &[&str], on: bool) -> Result<(), Error> {
        let capabilities: Vec<_> =
            names.iter().map(|name| json!({ "capability": name, "state": on })).collect();
        let arguments = json!({ "capabilities": capabilities });
        self.execute("migrate-set-capabilities", arguments).await.map(drop)
    }

    async fn open_stream(&self, command: &str, capabilities: &[&str]) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        rustix::net::sockopt::set_socket_send_buffer_size(&theirs, IN_FLIGHT)
            .map_err(io::Error::from)?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
        self.set_capabilities(capabilities, true).await?;
        self.pass_fd(STREAM, theirs.as_fd()).await?;
        self.execute(command, json!({ "uri": format!("fd:{STREAM}") })).await?;
        Ok(ours)
    }

    /// Starts sending. QEMU goes on to stop the VM, and then waits for [`Self::save_devices`].
    pub async fn start_outgoing(&self) -> Result<DeviceStream, Error> {
        self.execute("migrate-set-parameters", json!({ "max-bandwidth": 1u64 << 40 })).await?;
        let socket = self.open_stream("migrate", &CAPABILITIES).await?;
        Ok(DeviceStream::new(socket))
    }

    /// Waits until the VM has stopped and its disks are idle. Returns when it last stopped.
    pub async fn stopped(&self) -> Result<Option<SystemTime>, Error> {
        self.migration_reaches("pre-switchover", "stop the VM").await?;
        Ok(self.news.borrow().last_stop)
    }

    /// QEMU may not answer before its [`DeviceStream`] has been read to the end.
    pub async fn save_devices(&self) -> Result<(), Error> {
        self.execute("migrate-continue", json!({ "state": "pre-switchover" })).await.map(drop)
    }

    /// Returns where to write the source's stream. With `late_disks`, the disks are left alone until
    /// the VM is resumed, so that the source can still take them back.
    pub async fn start_incoming(&self, late_disks: bool) -> Result<UnixStream, Error> {
        self.open_stream("migrate-incoming", &CAPABILITIES[..3 + usize::from(late_disks)]).await
    }

    /// Waits until all devices are saved, or loaded.
    pub async fn migrated(&self) -> Result<(), Error> {
        self.migration_reaches("completed", "finish migrating the devices").await
    }

    /// An earlier attempt's status is gone by the time that `migrate` is answered.
    async fn migration_reaches(&self, wanted: &str, step: &str) -> Result<(), Error> {
        let mut news = self.news.clone();
        let ended = news.wait_for(|news| [wanted, "failed", "cancelled"].contains(&&*news.status));
        let ended =
            timeout(PATIENCE, ended).await.map_err(|_| Error::Timeout(PATIENCE, step.into()))?;
        if ended.map(|news| news.status == wanted).map_err(|_| Error::Closed)? {
            return Ok(());
        }
        let report = self.run("query-migrate").await?;
        Err(Error::Migration(printable(report["error-desc"].as_str().unwrap_or("it gave up"))))
    }

    /// Undoes an outgoing migration at whatever stage, even one that is complete.
    pub async fn roll_back(&self, resume: bool) -> Result<(), Error> {
        match self.domain() {
            // One that is under way fails when its stream closes.
            Some(domain) => {
                // While libvirt's job still keeps saves and snapshots out.
                let _ = self.end_migration().await;
                domain.stay().await
            }
            None => _ = self.run("migrate_cancel").await?,
        }
        let deadline = Instant::now() + PATIENCE;
        // Refused for as long as the migration winds down.
        while let Err(error) = self.end_migration().await {
            if !matches!(error, Error::Refused { .. }) || Instant::now() > deadline {
                return Err(error);
            }
            sleep(POLL).await;
        }
        while self.status().await? == "finish-migrate" && Instant::now() < deadline {
            sleep(POLL).await;
        }
        if resume && ["paused", "postmigrate"].contains(&&*self.status().await?) {
            self.run("cont").await?;
        }
        Ok(())
    }

    /// The id of each vCPU's thread.
    pub async fn vcpus(&self) -> Result<Vec<u32>, Error> {
        let cpus = self.run("query-cpus-fast").await?;
        let thread = |cpu: &Value| u32::try_from(cpu["thread-id"].as_u64()?).ok();
        Ok(cpus.as_array().into_iter().flatten().filter_map(thread).collect())
    }
}
