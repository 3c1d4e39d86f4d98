//! The job that a scenario runs, and both ends of the transfer of a VM.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use yagura_api::peer::reply::Reply;
use yagura_api::peer::{Capacity, DeviceState, Digests, Disk, ImageData, JoinDisk, Load, Offer};

use super::daemon::Daemon;
use super::network::{Socket, connect};
use super::scheduler::{call, spawn};
use super::world::{
    COLD_PAGE, DESTINATION, Event, LocalDisk, PAGES, Page, Qemu, Record, SOURCE, World, require,
    world,
};
use crate::Progress;
use crate::pager::Split;
use crate::policy::Protect;
use crate::protocol::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_EPOCH: u32 = 5;
/// The epoch under which the source sends pages into a space that it already uses.
pub const SENDING_EPOCH: u32 = FIRST_EPOCH + 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scenario {
    WholeToWhole,
    WholeToSplit,
    SplitToSplit,
    SplitToWhole,
    PausedByUser,
    DryRun,
    ComparedDisks,
    CopiedDisk,
    /// The hypervisor sends the memory itself, so all of it is sent in the switchover.
    CopiedDiskAndPrivateRam,
    Unsplit,
}

fn split(space: &str, stores: &[&str]) -> Split {
    Split {
        space: space.into(),
        stores: stores.iter().map(|&store| store.into()).collect(),
        drained: Vec::new(),
        replicas: 1,
        keep_bytes: 0,
        protect: Protect::All,
        random_eviction: false,
    }
}

impl Scenario {
    /// How the VM is split before and after the job.
    fn splits(self) -> (Option<Split>, Option<Split>) {
        let before = Some(split("old", &["s1", "s2"]));
        match self {
            Self::WholeToWhole | Self::ComparedDisks | Self::CopiedDisk => (None, None),
            Self::WholeToSplit | Self::CopiedDiskAndPrivateRam => {
                (None, Some(split("new", &["s1", "s2"])))
            }
            Self::SplitToWhole | Self::Unsplit => (before, None),
            Self::SplitToSplit | Self::PausedByUser | Self::DryRun => {
                (before, Some(split("old", &["s1", "s2", "s3"])))
            }
        }
    }

    /// Starts both daemons, the VM and the job.
    pub fn start(self, w: &mut World) {
        let (split, _) = self.splits();
        w.history.paused_by_user = self == Self::PausedByUser;
        w.history.has_local_disk = matches!(self, Self::CopiedDisk | Self::CopiedDiskAndPrivateRam);
        w.hosts[SOURCE].disk = w.history.has_local_disk.then(LocalDisk::default);
        split.iter().for_each(|split| w.reserve(split, 0).unwrap());
        w.hosts[SOURCE].record = Some(Record { split, ..Record::default() });
        w.hosts[SOURCE].is_defined = true;
        w.hosts[SOURCE].qemu = Some(Qemu {
            is_running: !w.history.paused_by_user,
            has_devices: true,
            last_epoch: FIRST_EPOCH - 1,
            pages: [Page { resident: Some(0), stored: None }; PAGES],
            ..Qemu::default()
        });
        w.start_evicting(SOURCE, 0);
        (0..PAGES).for_each(|page| _ = w.evict(SOURCE, page));
        for host in [SOURCE, DESTINATION] {
            w.hosts[host].is_listening = true;
            Daemon(host).supervise();
        }
        let progress = Rc::new(Progress::new(Default::default()));
        w.job = Some(progress.clone());
        spawn(SOURCE, move || {
            let result = if self == Self::Unsplit { unsplit() } else { self.migrate(&progress) };
            let outcome = match result {
                Ok(()) => "the job succeeded",
                Err(Error::RolledBack { .. }) => "the job was rolled back",
                Err(Error::NotResumed { .. }) => "the destination did not resume",
                Err(Error::InDoubt { .. }) => "the job ended in doubt",
                Err(_) => "the job failed",
            };
            world(|w| w.trace.push(Event::Outcome(outcome)));
            world(|w| w.job = None);
        });
    }

    fn migrate(self, progress: &Progress) -> Result<()> {
        let (daemon, (before, after)) = (Daemon(SOURCE), self.splits());
        let inherited = after.as_ref().and(before.as_ref()).map_or(0, |it| it.stores.len());
        let epoch = if inherited > 0 { SENDING_EPOCH } else { 1 };
        call(SOURCE, "plan", |w| {
            w.history.epochs.extend(after.iter().map(|split| (split.space.clone(), epoch)));
            w.hosts[SOURCE].qemu().map(|qemu| qemu.last_epoch = SENDING_EPOCH)
        })?;
        progress.phase(CHECKING);
        let offer = Offer {
            id: "1d".into(),
            epoch,
            split: after.as_ref().map(|split| serde_json::to_string(split).unwrap()),
            disks: vec![Disk::default(); usize::from(self == Self::ComparedDisks)],
            ..Offer::default()
        };
        let migration = OutgoingMigration {
            offer,
            entry: Outgoing::new("vm", "b", (before.as_ref(), after.as_ref()), epoch),
            destination: "b",
            dry_run: self == Self::DryRun,
            load_timeout: TIMEOUT,
            progress,
        };
        let mut sender = Sender { scenario: self, after, inherited, epoch, progress };
        migrate(&daemon, &daemon, connect()?, &migration, &mut sender)
    }
}

fn unsplit() -> Result<()> {
    let deletes = call(SOURCE, "fetch all pages", |w| -> Result<_> {
        let contents: [_; PAGES] = std::array::from_fn(|page| w.read(SOURCE, page));
        let qemu = w.hosts[SOURCE].qemu()?;
        qemu.pages.iter_mut().zip(contents).for_each(|(page, it)| page.resident = it);
        qemu.is_evicting = false;
        Ok(PendingDeletes::all(w.hosts[SOURCE].split().unwrap()))
    })?;
    delete_pages_after(&Daemon(SOURCE), deletes, || {
        call(SOURCE, "disown the pages", |w| {
            let written = require(w.hosts[SOURCE].failing_write.take().is_none(), "cannot write");
            written.inspect_err(|_| w.start_evicting(SOURCE, 0))?;
            w.hosts[SOURCE].record().map(|record| record.split = None)
        })
    })
}

struct Sender<'a> {
    scenario: Scenario,
    after: Option<Split>,
    /// How many of the stores in `after` the VM already uses.
    inherited: usize,
    epoch: u32,
    progress: &'a Progress,
}

impl Sender<'_> {
    fn send_pages(&self) -> Result<()> {
        call(SOURCE, "send pages", |w| {
            require(self.progress.check().is_ok(), "cancelled")?;
            for page in 0..PAGES {
                let here = w.hosts[SOURCE].qemu()?.pages[page];
                let contents = w.read(SOURCE, page);
                let there = match (&self.after, contents) {
                    (Some(_), _) if self.inherited > 0 && page == COLD_PAGE => here,
                    (Some(split), Some(it)) if page > 0 => w.put(split, page, self.epoch, it)?,
                    _ => Page { resident: contents, stored: None },
                };
                require(w.cut_until <= w.now && w.hosts[DESTINATION].is_receiving, "no link")?;
                w.hosts[DESTINATION].qemu()?.pages[page] = there;
            }
            Ok(())
        })
    }
}

fn digests(host: usize) -> Result<(Digests, Duration)> {
    call(host, "compute digests", |_| Ok((Digests { sha256: vec![vec![7]] }, TIMEOUT)))
}

impl Transfer for Sender<'_> {
    fn prepare(&mut self) -> Result<()> {
        Daemon(SOURCE).call("prepare", |host| host.qemu().map(drop))
    }

    fn digests(&mut self, _: &[u32]) -> Result<(Digests, Duration)> {
        digests(SOURCE)
    }

    fn plan_copies(&mut self, _: &[u32]) -> Result<Copies> {
        let copies = Copies { old_disks: vec![OldDisk::default()], needs_real_run: true };
        call(SOURCE, "plan the copies", |_| Ok(copies))
    }

    fn send_images(&mut self, send: &mut dyn FnMut(ImageData) -> Result<()>) -> Result<()> {
        send(ImageData::default())
    }

    fn estimate(&mut self) -> Result<()> {
        Daemon(SOURCE).call("estimate", |host| host.qemu().map(drop))
    }

    fn send_baseline(&mut self, send: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        send(vec![1])
    }

    fn pre_copy(&mut self, before_pause: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.progress.phase("copying");
        call(SOURCE, "reserve", |w| {
            self.after.iter().try_for_each(|split| w.reserve(split, self.inherited))
        })?;
        if world(|w| w.history.has_local_disk) {
            call(SOURCE, "mirror the disk", World::mirror_disk);
        }
        if self.scenario == Scenario::CopiedDiskAndPrivateRam {
            return Ok(());
        }
        self.send_pages()?;
        // The pager may take a new epoch at any time, which only the `Load` tells the destination.
        world(|w| w.start_evicting(SOURCE, 0));
        // Some guests must be paused for the last round.
        if world(|w| w.rng.bool()) {
            before_pause()?;
            Daemon(SOURCE).call("pause", |host| host.qemu().map(|it| it.is_running = false))?;
        }
        Ok(())
    }

    fn switch_over(
        &mut self,
        _: Reply,
        send: &mut dyn FnMut(DeviceState) -> Result<()>,
    ) -> Result<Load> {
        if self.scenario == Scenario::CopiedDiskAndPrivateRam {
            Daemon(SOURCE).call("start QEMU's migration", |host| {
                host.qemu().map(|qemu| qemu.is_migrating = true)
            })?;
            self.send_pages()?;
        }
        let epoch = Daemon(SOURCE).call("pause and save the devices", |host| -> Result<_> {
            let qemu = host.qemu()?;
            (qemu.is_running, qemu.is_migrating) = (false, true);
            Ok(qemu.last_epoch)
        })?;
        self.send_pages()?;
        Daemon(SOURCE).call("finish the mirror", |host| {
            require(host.qemu()?.mirror != Some(false), "the mirror has failed")
        })?;
        send(DeviceState::default()).map(|()| Load { epoch, ..Load::default() })
    }

    fn on_running(&mut self) {
        call(SOURCE, "hear that the guest runs", |_| ());
    }

    fn abort(&mut self) {
        call(SOURCE, "stop sending", |_| ());
    }
}

/// With whether it has loaded the devices.
pub struct Receiver(Offer, bool);

impl Destination for Daemon {
    type Reception = Receiver;

    fn check_offer(&self, offer: &Offer, _: &Socket) -> Result<Receiver> {
        self.call("check the offer", |_| Ok(Receiver(offer.clone(), false)))
    }

    fn capacity(&self) -> Result<Capacity> {
        unreachable!("no scenario asks for it")
    }

    fn receive_pages(&self, _: &str, link: Socket) -> Option<Socket> {
        Some(link)
    }

    fn receive_disk(&self, _: &JoinDisk, link: Socket) -> Option<Socket> {
        Some(link)
    }
}

impl Reception for Receiver {
    fn disks_to_compare(&self) -> Vec<u32> {
        (0..self.0.disks.len() as u32).collect()
    }

    fn digests(&self) -> Result<(Digests, Duration)> {
        digests(DESTINATION)
    }

    fn disk_mismatch(&self, _: u32) -> Error {
        unreachable!("both hosts have the same image")
    }

    fn missing_disks(&self) -> (Vec<u32>, Vec<PathBuf>) {
        world(|w| w.history.has_local_disk.then(|| (0, PathBuf::new())).into_iter().unzip())
    }

    fn add_image_data(&mut self, _: ImageData) -> Result<()> {
        let disk = LocalDisk { contents: u32::MAX, is_provisional: true };
        Daemon(DESTINATION).call("create the disk", |host| host.disk = Some(disk));
        Ok(())
    }

    fn start(&mut self) -> Result<Reply> {
        let migration = Some(PendingMigration::In(self.0.id.clone()));
        let split = self.0.split.as_ref().map(|split| serde_json::from_str(split).unwrap());
        call(DESTINATION, "start QEMU", |w| {
            let host = &mut w.hosts[DESTINATION];
            host.record = Some(Record { migration, split, ..Record::default() });
            host.qemu =
                Some(Qemu { last_epoch: self.0.epoch, is_migrating: true, ..Qemu::default() });
            host.is_receiving = true;
        });
        Ok(Reply::Ok(true))
    }

    fn idle_time(&self) -> Duration {
        Duration::MAX
    }

    fn add_baseline(&mut self, _: &[u8]) -> Result<()> {
        Daemon(DESTINATION).call("add the baseline", |host| host.record().map(drop))
    }

    fn add_device_state(&mut self, _: DeviceState) -> Result<()> {
        Daemon(DESTINATION).call("add device state", |host| host.qemu().map(drop))
    }

    fn load(mut self, _: Load) -> Result<()> {
        self.1 = true;
        Daemon(DESTINATION).call("load", |host| host.qemu().map(|it| it.has_devices = true))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        world(|w| {
            let host = &mut w.hosts[DESTINATION];
            host.is_receiving = false;
            // A daemon that is killed runs no destructors.
            host.disk.take_if(|_| !self.1 && host.is_listening);
        });
    }
}
