//! QEMU's own migration, set up to transfer everything but the shared RAM.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, timeout};
use yagura_wire::text::printable;

use crate::commands::{self, Capability, Command, Parameter};
use crate::qmp::{MONITOR_TIMEOUT, is_under_way};
use crate::stream::IN_FLIGHT;
use crate::{DeviceStream, Error, Qmp};

pub(crate) const CAPABILITIES: [&str; 4] =
    ["x-ignore-shared", "events", "pause-before-switchover", "late-block-activate"];
/// A TLS credentials id that does not exist. It appears in the error of a save that it blocks.
const SAVE_BLOCKER: &str = "yagura-is-migrating-this-domain";
const STREAM: &str = "yagura-stream";
pub(crate) const POLL: Duration = Duration::from_millis(5);

impl Qmp {
    /// Undoes the migration settings. Left on, `x-ignore-shared` would make any later save omit guest memory.
    pub async fn end_migration(&self) -> Result<(), Error> {
        if self.domain().is_none() {
            return self.set_capabilities(&CAPABILITIES, false).await;
        }
        // The other capabilities are libvirt's, and another program's migration may be under way.
        if self.capability(CAPABILITIES[0]).await? == Some(true) {
            self.set_capabilities(&CAPABILITIES[..1], false).await?;
        }
        if self.call(commands::QueryMigrateParameters {}).await?.tls_creds == SAVE_BLOCKER {
            self.set_parameter(Parameter::TlsCreds("")).await?;
        }
        Ok(())
    }

    /// Has a domain's next migration leave out its shared RAM. A save would do so too, and libvirt lets
    /// one start if its job fails or our connection closes. So QEMU first gets TLS credentials that do not exist, on
    /// which a save fails. libvirt clears them for a migration, and puts them back if that fails.
    pub(crate) async fn ignore_shared(&self) -> Result<(), Error> {
        self.set_parameter(Parameter::TlsCreds(SAVE_BLOCKER)).await?;
        self.set_capabilities(&CAPABILITIES[..1], true).await
    }

    /// Waits briefly for the latest migration to end, and returns the last time that the VM had stopped
    /// before that migration began.
    pub async fn stop_before_migration(&self) -> Option<SystemTime> {
        // Through libvirt, events may arrive after the replies.
        let mut migration = self.migration.clone();
        let _ = timeout(
            Duration::from_millis(200),
            migration.wait_for(|migration| {
                !is_under_way(&migration.status) && !migration.status.is_empty()
            }),
        )
        .await;
        migration.borrow().stop_before
    }

    /// Whether a migration capability is on. `None` if this QEMU does not have it.
    pub(crate) async fn capability(&self, name: &str) -> Result<Option<bool>, Error> {
        let all = self.call(commands::QueryMigrateCapabilities {}).await?;
        Ok(all.iter().find(|one| one.capability == name).map(|one| one.state))
    }

    pub(crate) async fn set_capabilities(&self, names: &[&str], on: bool) -> Result<(), Error> {
        let capabilities =
            names.iter().map(|&capability| Capability { capability, state: on }).collect();
        self.call(commands::MigrateSetCapabilities { capabilities }).await.map(drop)
    }

    pub(crate) async fn set_parameter(&self, parameter: Parameter<'_>) -> Result<(), Error> {
        self.call(commands::MigrateSetParameters { parameter }).await.map(drop)
    }

    /// `command` is given the URI of the stream.
    async fn open_stream<C: Command>(
        &self,
        command: impl FnOnce(String) -> C,
        capabilities: &[&str],
    ) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        rustix::net::sockopt::set_socket_send_buffer_size(&theirs, IN_FLIGHT)
            .map_err(io::Error::from)?;
        ours.set_read_timeout(Some(MONITOR_TIMEOUT))?;
        ours.set_write_timeout(Some(MONITOR_TIMEOUT))?;
        self.set_capabilities(capabilities, true).await?;
        self.pass_fd(STREAM, theirs.as_fd()).await?;
        self.call(command(format!("fd:{STREAM}"))).await?;
        Ok(ours)
    }

    /// Starts sending. QEMU goes on to stop the VM, and then waits for [`Self::save_devices`].
    pub async fn start_outgoing(&self) -> Result<DeviceStream, Error> {
        self.set_parameter(Parameter::MaxBandwidth(1 << 40)).await?;
        let socket = self.open_stream(|uri| commands::Migrate { uri }, &CAPABILITIES).await?;
        Ok(DeviceStream::new(socket))
    }

    pub(crate) async fn set_downtime_limit(&self, limit: Duration) -> Result<(), Error> {
        // With zero, QEMU would stop the guest after one pass, however many pages were dirty.
        let millis = (limit.as_millis() as u64).clamp(1, 2_000_000);
        self.set_parameter(Parameter::DowntimeLimit(millis)).await
    }

    /// Waits until the VM has stopped and its disks are idle. Returns when it last stopped.
    pub async fn wait_until_stopped(&self) -> Result<Option<SystemTime>, Error> {
        self.migration_reaches("pre-switchover", "stop the VM").await?;
        Ok(self.migration.borrow().last_stop)
    }

    /// QEMU may not answer before its [`DeviceStream`] has been read to the end.
    pub async fn save_devices(&self) -> Result<(), Error> {
        self.call(commands::MigrateContinue { state: "pre-switchover" }).await.map(drop)
    }

    /// Returns where to write the source's stream. With `late_disks`, the disks are left alone until
    /// the VM is resumed, so that the source can still take them back.
    pub async fn start_incoming(&self, late_disks: bool) -> Result<UnixStream, Error> {
        let capabilities = &CAPABILITIES[..3 + usize::from(late_disks)];
        self.open_stream(|uri| commands::MigrateIncoming { uri }, capabilities).await
    }

    /// Waits until all devices are saved, or loaded.
    pub async fn wait_until_migrated(&self) -> Result<(), Error> {
        self.migration_reaches("completed", "finish migrating the devices").await
    }

    /// Waits for a migration status. An earlier attempt's status is gone by the time `migrate` returns.
    async fn migration_reaches(&self, wanted: &str, step: &str) -> Result<(), Error> {
        let mut migration = self.migration.clone();
        let ended = migration
            .wait_for(|migration| [wanted, "failed", "cancelled"].contains(&&*migration.status));
        let ended = timeout(MONITOR_TIMEOUT, ended)
            .await
            .map_err(|_| Error::Timeout(MONITOR_TIMEOUT, step.into()))?;
        if ended.map(|migration| migration.status == wanted).map_err(|_| Error::Closed)? {
            return Ok(());
        }
        let report = self.call(commands::QueryMigrate {}).await?;
        Err(Error::Migration(printable(
            report
                .error_desc
                .as_deref()
                .unwrap_or("the migration failed or was cancelled, and QEMU gave no reason"),
        )))
    }

    /// Has the guest's network cards announce their addresses, so that switches learn where it is now.
    pub async fn announce_self(&self) -> Result<(), Error> {
        self.call(commands::AnnounceSelf { initial: 50, max: 550, rounds: 5, step: 100 })
            .await
            .map(drop)
    }

    /// Tells QEMU to cancel its migration. [`Self::roll_back`] also waits for that, and undoes the settings.
    pub async fn cancel_migration(&self) -> Result<(), Error> {
        self.call(commands::MigrateCancel {}).await.map(drop)
    }

    /// Undoes an outgoing migration at whatever stage, even one that is complete.
    pub async fn roll_back(&self) -> Result<(), Error> {
        match self.domain() {
            // A migration that is under way fails when its stream closes.
            Some(domain) => {
                // Do this while libvirt's job still blocks saves and snapshots.
                let _ = self.end_migration().await;
                domain.cancel_migration().await
            }
            None => self.cancel_migration().await?,
        }
        let deadline = Instant::now() + MONITOR_TIMEOUT;
        // QEMU refuses this until the migration has ended.
        while let Err(error) = self.end_migration().await {
            if !matches!(error, Error::Refused { .. }) || Instant::now() > deadline {
                return Err(error);
            }
            sleep(POLL).await;
        }
        while self.status().await? == "finish-migrate" && Instant::now() < deadline {
            sleep(POLL).await;
        }
        self.remove_mirrors().await
    }

    /// The id of each vCPU's thread.
    pub async fn vcpus(&self) -> Result<Vec<u32>, Error> {
        let cpus = self.call(commands::QueryCpusFast {}).await?;
        Ok(cpus.iter().filter_map(|cpu| cpu.thread_id).collect())
    }
}
