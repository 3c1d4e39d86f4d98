//! The state of both hosts, the network and the stores, and what the guest and its pager do to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::disk::File;
use super::faults::Fault;
use super::network::Connection;
use crate::Progress;
use crate::pager::Split;
use crate::protocol::phase::{DestinationPhase, SourcePhase};
use crate::protocol::{Error, PendingMigration, Result};

pub const SOURCE: usize = 0;
pub const DESTINATION: usize = 1;
pub const PAGES: usize = 4;
/// The page that the guest never writes, so that it stays in the stores.
pub const COLD_PAGE: usize = 1;

thread_local!(static WORLD: RefCell<World> = RefCell::default());

pub fn world<T>(access: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(access)
}

pub fn require(condition: bool, otherwise: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Host(otherwise.into())) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Call(usize, &'static str),
    Outgoing(SourcePhase),
    Incoming(DestinationPhase),
    Fault(Fault, Duration),
    Outcome(&'static str),
}

#[derive(Default)]
pub struct World {
    pub rng: fastrand::Rng,
    pub now: Duration,
    pub trace: Vec<Event>,
    pub hosts: [Machine; 2],
    pub connections: Vec<Connection>,
    pub cut_until: Duration,
    pub spaces: Vec<Space>,
    pub stores_down_until: BTreeMap<String, Duration>,
    pub job: Option<Rc<Progress>>,
    pub history: History,
}

/// What really happened, which neither daemon can see.
#[derive(Default)]
pub struct History {
    pub paused_by_user: bool,
    pub has_local_disk: bool,
    /// What each host's copy must find in each page.
    pub latest: [[u32; PAGES]; 2],
    /// What the guest has last written to its disk.
    pub latest_on_disk: u32,
    pub last_version: u32,
    /// The epochs that the pagers have taken.
    pub epochs: Vec<(String, u32)>,
    pub source_phase: Option<SourcePhase>,
    pub destination_phase: Option<DestinationPhase>,
    pub destination_has_run: bool,
    /// Whether the source has resumed its copy or its eviction, after a rollback.
    pub source_went_on: bool,
    pub destroyed_by_fault: [bool; 2],
    pub operator_was_wrong: bool,
    /// A reboot took the destination's only note of whether its copy ran.
    pub outcome_was_lost: bool,
    pub deletion_was_not_journaled: [bool; 2],
    pub deletion_was_lost: bool,
    /// The source could not update its entry after the outcome, and so may not repeat its `Done`.
    pub last_write_failed: bool,
}

#[derive(Default)]
pub struct Machine {
    pub boot: u32,
    pub is_listening: bool,
    pub is_locked: bool,
    pub is_record_locked: bool,
    pub is_receiving: bool,
    pub journal: Vec<File>,
    /// Makes the next write fail, with whether it has replaced the file by then.
    pub failing_write: Option<bool>,
    pub refuses_resume_until: Duration,
    pub record: Option<Record>,
    pub qemu: Option<Qemu>,
    pub is_defined: bool,
    /// Without shared storage, the host's image at the disk's path.
    pub disk: Option<LocalDisk>,
    /// That image, under its other name.
    pub old_disk: Option<LocalDisk>,
}

#[derive(Clone, Copy, Default)]
pub struct LocalDisk {
    pub contents: u32,
    /// Whether it still counts as the migration's, and not the VM's.
    pub is_provisional: bool,
}

#[derive(Clone, Default)]
pub struct Record {
    pub migration: Option<PendingMigration>,
    pub split: Option<Split>,
    pub is_down: bool,
    pub has_duplicate: bool,
    pub has_recorded_pause: bool,
}

/// A copy of the VM, with its RAM and its page table.
#[derive(Default)]
pub struct Qemu {
    pub is_running: bool,
    pub has_devices: bool,
    pub is_migrating: bool,
    pub is_evicting: bool,
    /// If it mirrors its disk, whether no write has failed to reach the destination.
    pub mirror: Option<bool>,
    /// The epoch under which the pager evicts.
    pub epoch: u32,
    pub last_epoch: u32,
    pub pages: [Page; PAGES],
}

#[derive(Clone, Copy, Default)]
pub struct Page {
    pub resident: Option<u32>,
    pub stored: Option<Stored>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Stored {
    /// An index into the VM's stores.
    pub store: usize,
    pub epoch: u32,
    pub version: u32,
}

/// One VM's pages in one store.
pub struct Space {
    pub store: String,
    pub name: String,
    pub pages: Vec<(Stored, u32)>,
}

impl Machine {
    pub fn split(&self) -> Option<&Split> {
        self.record.as_ref()?.split.as_ref()
    }

    pub fn migration(&self) -> Option<PendingMigration> {
        self.record.as_ref()?.migration.clone()
    }

    pub fn record_of(&mut self, id: &str) -> Option<&mut Record> {
        self.record.as_mut().filter(|it| it.migration.as_ref().is_some_and(|it| it.id() == id))
    }

    pub fn is_running(&self) -> bool {
        self.qemu.as_ref().is_some_and(|qemu| qemu.is_running)
    }

    pub fn qemu(&mut self) -> Result<&mut Qemu> {
        self.qemu.as_mut().ok_or_else(|| Error::Host("QEMU has exited".into()))
    }

    pub fn record(&mut self) -> Result<&mut Record> {
        self.record.as_mut().ok_or_else(|| Error::Host("the VM's folder is gone".into()))
    }
}

impl Space {
    pub fn is_of(&self, split: &Split, store: usize) -> bool {
        self.name == split.space && self.store == split.stores[store]
    }
}

impl World {
    pub fn is_reachable(&self, store: &str) -> bool {
        self.stores_down_until.get(store).is_none_or(|&until| until <= self.now)
    }

    /// Creates the space in the stores after the `inherited` ones.
    pub fn reserve(&mut self, split: &Split, inherited: usize) -> Result<()> {
        for (index, store) in split.stores.iter().enumerate().skip(inherited) {
            require(self.is_reachable(store), "a store is unreachable")?;
            if !self.spaces.iter().any(|space| space.is_of(split, index)) {
                let (store, name) = (store.clone(), split.space.clone());
                self.spaces.push(Space { store, name, pages: Vec::new() });
            }
        }
        Ok(())
    }

    pub fn put(&mut self, split: &Split, page: usize, epoch: u32, contents: u32) -> Result<Page> {
        self.history.last_version += 1;
        let store = page % split.stores.len();
        let stored = Stored { store, epoch, version: self.history.last_version };
        require(self.is_reachable(&split.stores[store]), "a store is unreachable")?;
        let space = self.spaces.iter_mut().find(|space| space.is_of(split, store));
        space.ok_or_else(|| Error::Host("no such space".into()))?.pages.push((stored, contents));
        Ok(Page { resident: None, stored: Some(stored) })
    }

    /// What a host's copy would find in a page, once all stores answer.
    pub fn read(&self, host: usize, page: usize) -> Option<u32> {
        let Page { resident, stored } = self.hosts[host].qemu.as_ref()?.pages[page];
        resident.or_else(|| {
            let (stored, split) = stored.zip(self.hosts[host].split())?;
            let space = self.spaces.iter().find(|space| space.is_of(split, stored.store))?;
            space.pages.iter().find(|(key, _)| *key == stored).map(|&(_, contents)| contents)
        })
    }

    /// Takes a new epoch above `after`, if the VM is split.
    pub fn start_evicting(&mut self, host: usize, after: u32) {
        let Machine { record: Some(record), qemu: Some(qemu), .. } = &mut self.hosts[host] else {
            return;
        };
        if let Some(split) = record.split.as_ref().filter(|_| !record.has_duplicate) {
            qemu.last_epoch = qemu.last_epoch.max(after) + 1;
            (qemu.epoch, qemu.is_evicting) = (qemu.last_epoch, true);
            self.history.epochs.push((split.space.clone(), qemu.epoch));
        }
    }

    /// Lets each running guest write a page, and sometimes its pager store one anew.
    pub fn run_guests(&mut self) {
        for host in [SOURCE, DESTINATION] {
            let page = self.rng.usize(..PAGES);
            let Some(qemu) = &mut self.hosts[host].qemu else { continue };
            // Two copies that evict destroy each other's pages, whatever the protocol does.
            let evicts = qemu.is_evicting && !self.history.operator_was_wrong;
            if qemu.is_running && page != COLD_PAGE {
                let History { latest, last_version, operator_was_wrong, .. } = &mut self.history;
                *last_version += 1;
                qemu.pages[page].resident = Some(*last_version);
                latest[host][page] = *last_version;
                if host == SOURCE && !*operator_was_wrong {
                    latest[DESTINATION][page] = *last_version;
                }
            }
            if evicts && self.rng.u8(..8) == 0 {
                self.evict(host, page);
            }
            if self.hosts[host].is_running() && self.hosts[host].disk.is_some() {
                self.write_disk(host);
            }
        }
    }

    fn write_disk(&mut self, host: usize) {
        self.history.latest_on_disk += 1;
        self.hosts[host].disk.iter_mut().for_each(|it| it.contents = self.history.latest_on_disk);
        if self.hosts[host].qemu.as_ref().is_some_and(|qemu| qemu.mirror == Some(true)) {
            self.mirror_disk();
        }
    }

    /// Brings the destination's disk up to date, or else lets the source's mirror fail.
    pub fn mirror_disk(&mut self) {
        let [source, destination] = &mut self.hosts;
        let is_connected =
            self.cut_until <= self.now && source.is_listening && destination.is_receiving;
        let disks = source.disk.zip(destination.disk.as_mut()).filter(|_| is_connected);
        let is_copied = disks.map(|(from, to)| to.contents = from.contents).is_some();
        source.qemu.iter_mut().for_each(|qemu| qemu.mirror = Some(is_copied));
    }

    /// Stores a new version and deletes the old one. Re-replication does so to remote pages too.
    pub fn evict(&mut self, host: usize, page: usize) -> Option<()> {
        let (split, contents) = (self.hosts[host].split()?.clone(), self.read(host, page)?);
        let new = self.put(&split, page, self.hosts[host].qemu.as_ref()?.epoch, contents).ok()?;
        let old = std::mem::replace(&mut self.hosts[host].qemu.as_mut()?.pages[page], new).stored?;
        self.spaces.iter_mut().for_each(|space| space.pages.retain(|(key, _)| *key != old));
        Some(())
    }
}
