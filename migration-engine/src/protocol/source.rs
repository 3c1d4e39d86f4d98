//! The source's side of a migration, from the offer to its outcome.

use std::time::Duration;

use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{Compare, DeviceState, Digests, ImageData, Load, Missing, Offer};

use super::background::retry;
use super::error::{Error, Result};
use super::finalizer::Finalizer;
use super::host::{DiskPlace, Host, MigratingVm};
use super::journal::{OldDisk, Outgoing};
use super::link::{Link, receive_reply, send_request};
use super::phase::SourcePhase;
use crate::Progress;

/// How long the destination may take to start its hypervisor. libvirt compiles a domain's AppArmor
/// profile anew for each device, and runs the host's hooks.
pub const START_TIMEOUT: Duration = Duration::from_secs(240);
/// The destination may first have to find out whether its KVM works.
const OFFER_TIMEOUT: Duration = START_TIMEOUT.saturating_add(Duration::from_secs(60));
const AWAITED_START: &str = "the destination to check the VM and start its QEMU";
/// The job's phase while nothing has changed yet.
pub const CHECKING: &str = "checking";

pub struct OutgoingMigration<'a> {
    pub offer: Offer,
    /// From [`Outgoing::new`].
    pub entry: Outgoing,
    /// The destination as the user named it.
    pub destination: &'a str,
    /// Only asks whether the destination would accept the VM.
    pub dry_run: bool,
    /// How long the destination may take to load the devices.
    pub load_timeout: Duration,
    pub progress: &'a Progress,
}

/// What follows from the disks that the destination lacks.
pub struct Copies {
    pub old_disks: Vec<OldDisk>,
    /// Whether the destination can start its hypervisor only once it has received a base image or an
    /// ISO, or has overwritten a device.
    pub needs_real_run: bool,
}

/// Sends one VM's disks, memory and devices. The methods are called in this order.
pub trait Transfer {
    /// Does what can be done while the destination starts its hypervisor.
    fn prepare(&mut self) -> Result<()>;

    /// Returns the digests of the offer's disks with these indexes, and how long the destination
    /// may take to compute its own.
    fn digests(&mut self, disks: &[u32]) -> Result<(Digests, Duration)>;

    /// Is told which of the offer's disks the destination lacks, if any.
    fn plan_copies(&mut self, disks: &[u32]) -> Result<Copies>;

    /// Sends those of them that the guest does not write to.
    fn send_images(&mut self, send: &mut dyn FnMut(ImageData) -> Result<()>) -> Result<()>;

    /// Ends a dry run, by reporting what would be sent.
    fn estimate(&mut self) -> Result<()>;

    /// Sends the watch's baseline in pieces, if the VM has one.
    fn send_baseline(&mut self, send: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()>;

    /// Mirrors the missing writable disks, and copies memory until the rest fits in the downtime. It
    /// must call `before_pause` before it pauses the guest.
    fn pre_copy(&mut self, before_pause: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// Pauses the guest, and sends its last pages and its devices, and completes the mirrors.
    /// Where the hypervisor decides when to pause, all of the memory is sent here. `accepted` is the
    /// destination's answer to the offer. The protocol fills in the result's `resume`.
    fn switch_over(
        &mut self,
        accepted: Reply,
        send: &mut dyn FnMut(DeviceState) -> Result<()>,
    ) -> Result<Load>;

    /// The guest runs on the destination.
    fn on_running(&mut self);

    /// May be called after any step. Once it returns, no page is tracked or sent any more.
    fn abort(&mut self);
}

/// Migrates `vm` over `link`. After a failure, whatever is left of the rollback goes on in the
/// background.
pub fn migrate<H: Host>(
    host: &H,
    vm: &H::Vm,
    mut link: H::Link,
    migration: &OutgoingMigration,
    transfer: &mut impl Transfer,
) -> Result<()> {
    let OutgoingMigration { offer, entry, progress, .. } = migration;
    let finalizer = Finalizer { host, id: offer.id.clone(), entry: entry.clone() };
    let mut source = Source { vm, migration, finalizer };
    let outcome = source.reach_commit(&mut link, transfer);
    if outcome.is_ok() && !migration.dry_run {
        return source.complete(link, transfer);
    }
    transfer.abort();
    let phase = progress.report().phase;
    progress.phase("rolling back");
    progress.disconnect();
    drop(link);
    if let Err(error) = source.finalizer.finish(None, &mut || {}) {
        progress.warn(format!(
            "the rollback is not complete yet, and the daemon keeps retrying it: {error}"
        ));
        source.finalizer.finish_later();
    }
    outcome.map_err(|cause| match &*phase {
        CHECKING => cause,
        _ => Error::RolledBack { cause: cause.into(), phase },
    })
}

struct Source<'a, H: Host> {
    vm: &'a H::Vm,
    migration: &'a OutgoingMigration<'a>,
    finalizer: Finalizer<'a, H>,
}

impl<H: Host> Source<'_, H> {
    fn reach_commit(&mut self, link: &mut H::Link, transfer: &mut impl Transfer) -> Result<()> {
        let migration = self.migration;
        let OutgoingMigration { offer, progress, .. } = migration;
        migration.send(link, Request::Offer(offer.clone().into()))?;
        transfer.prepare()?;
        let mut accepted = migration.await_acceptance(link, transfer)?;
        if let Reply::Missing(Missing { disks }) = accepted {
            let Copies { old_disks, needs_real_run } = transfer.plan_copies(&disks)?;
            if migration.dry_run && needs_real_run {
                return transfer.estimate();
            }
            self.finalizer.entry.old_disks = old_disks;
            transfer.send_images(&mut |data| migration.send(link, Request::ImageData(data)))?;
            migration.send(link, Request::Flush(true))?;
            accepted = migration.reply_within(link, OFFER_TIMEOUT, AWAITED_START)?;
        } else if offer.disks.iter().any(|disk| disk.overwrites) {
            let why = "its release cannot copy disks. Upgrade Yagura there".into();
            return Err(Error::Refused { host: migration.destination.into(), why });
        }
        if migration.dry_run {
            return transfer.estimate();
        }
        transfer.send_baseline(&mut |piece| migration.send(link, Request::Baseline(piece)))?;

        self.finalizer.save()?;
        self.vm.set_outgoing(Some(&offer.id))?;
        transfer.pre_copy(&mut || self.journal_pause())?;

        progress.phase("switching over");
        self.journal_pause()?;
        let mut send = |piece| migration.send(link, Request::DeviceState(piece));
        let load = transfer.switch_over(accepted, &mut send)?;
        // Once the destination can run, nothing may start from these, not even after a reboot.
        self.finalizer.host.move_disks(&self.finalizer.entry.old_disks, DiskPlace::Renamed)?;
        migration
            .send(link, Request::Load(Load { resume: self.vm.has_recorded_pause(), ..load }))?;
        let awaited = "the destination to load the state of the devices";
        migration.reply_within(link, migration.load_timeout, awaited)?;

        progress.commit().map_err(|error| migration.error(error))?;
        self.finalizer.enter(SourcePhase::Committed)
    }

    /// Journals that the VM may be paused from now on, and that the destination may become ready.
    fn journal_pause(&mut self) -> Result<()> {
        if self.finalizer.entry.phase != SourcePhase::Copying {
            return Ok(());
        }
        self.migration.progress.check().map_err(|error| self.migration.error(error))?;
        // A VM that another program has paused stays paused, on either host.
        let is_running = self.vm.is_running()?;
        // A write that fails may still have reached the disk, so the phase is entered either way.
        (self.finalizer.entry.phase, self.finalizer.entry.awaited) = (SourcePhase::Stopped, true);
        self.finalizer.save()?;
        self.vm.suspend_eviction();
        if is_running { self.vm.record_pause() } else { Ok(()) }
    }

    /// Sends the commit until the destination answers it.
    fn complete(self, link: H::Link, transfer: &mut impl Transfer) -> Result<()> {
        let (Self { migration, mut finalizer, .. }, mut link) = (self, Some(link));
        let end = retry(finalizer.host, "finish an outgoing migration", || {
            match finalizer.finish(link.take(), &mut || transfer.on_running()) {
                Err(error) if finalizer.entry.phase == SourcePhase::Committed => {
                    migration.progress.phase(format!(
                        "committed; the VM stays paused until {} answers",
                        migration.destination
                    ));
                    Err(error)
                }
                end => Ok(end),
            }
        });
        if !matches!(end, Ok(SourcePhase::Gone | SourcePhase::Aborted)) {
            finalizer.finish_later();
        }
        let (vm, host) = (finalizer.entry.vm, migration.destination.into());
        match end? {
            SourcePhase::Gone => Ok(()),
            SourcePhase::Aborted => Err(Error::NotResumed { vm, host }),
            _ => Err(Error::InDoubt { vm, host }),
        }
    }
}

impl OutgoingMigration<'_> {
    fn error(&self, error: crate::Error) -> Error {
        Error::sending(&self.entry.vm, self.destination, error)
    }

    fn send(&self, link: &mut impl Link, request: Request) -> Result<()> {
        send_request(link, request, &[]).map_err(|error| self.error(error))
    }

    fn reply_within(
        &self,
        link: &mut impl Link,
        timeout: Duration,
        awaited: &'static str,
    ) -> Result<Reply> {
        if !link.has_message_within(timeout) {
            return Err(Error::Timeout { subject: self.entry.vm.clone(), timeout, awaited });
        }
        receive_reply(link).map_err(|error| self.error(error))
    }

    /// Returns the destination's answer to the offer, after the digests that it asks for.
    fn await_acceptance(
        &self,
        link: &mut impl Link,
        transfer: &mut impl Transfer,
    ) -> Result<Reply> {
        let disks = match self.reply_within(link, OFFER_TIMEOUT, AWAITED_START)? {
            Reply::Compare(Compare { disks }) => disks,
            accepted => return Ok(accepted),
        };
        self.progress.phase("comparing read-only images");
        let (digests, digest_timeout) = transfer.digests(&disks)?;
        self.progress.phase(CHECKING);
        self.send(link, Request::Digests(digests))?;
        self.reply_within(link, OFFER_TIMEOUT + digest_timeout, AWAITED_START)
    }
}
