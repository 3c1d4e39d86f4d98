//! The core of a running VM, on which its other parts and the features work.
//!
//! ```text
//! incoming --> running               see `yagura_migration::protocol`
//! running <--> paused                by another program; Yagura never undoes that, and its own
//!                                    brief pauses do not count
//! running --> rebooting --> running  only while a tool maps guest memory
//! running --> (power-off, stop, crash) --> gone
//! ```
//!
//! Only the supervisor handles the hypervisor's events and changes the state.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;
use yagura_guest_link::Link;
use yagura_guest_ram::{Backing, GuestRam, Hotplugged};
use yagura_migration::pager::Pager;
use yagura_migration::protocol::PendingMigration;
use yagura_vmm::{RamMapping, RunState, VmDir, Vmm, VmmProcess};

use super::hardware::Hardware;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::host::preflight;
use crate::host::sync::{block_on, lock};
use crate::vm::inhibitor::Inhibitor;
use crate::vm::pause::Pauses;
use crate::vm::record::Record;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Paused { by_fault: bool },
    Rebooting,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused { .. } => "paused",
            Self::Rebooting => "rebooting",
        }
    }

    /// `None` stands for a hypervisor that does not answer.
    pub fn of(state: Option<&RunState>) -> Self {
        match state {
            Some(RunState::Running) => Self::Running,
            state => Self::Paused { by_fault: matches!(state, Some(RunState::Fault(_))) },
        }
    }
}

pub struct Machine {
    pub config: Arc<Config>,
    pub(super) name: String,
    pub(super) record: Mutex<Arc<Record>>,
    /// Locked while the record is saved, which readers need not wait for.
    pub(super) is_stopped: Mutex<bool>,
    pub dir: VmDir,
    pub process: Arc<dyn VmmProcess>,
    pub vmm: Arc<dyn Vmm>,
    pub pauses: Pauses,
    pub ram: Arc<GuestRam>,
    pub(super) pager: Mutex<Option<Arc<Pager>>>,
    pub hardware: Hardware,
    pub link: Option<Link>,
    pub inhibitor: Inhibitor,
    pub(super) state: Mutex<State>,
    pub(super) resets: AtomicU64,
    /// How many migrations have been announced and have not ended.
    pub(super) migration_attempts: AtomicUsize,
}

impl Machine {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn record(&self) -> Arc<Record> {
        lock(&self.record).clone()
    }

    /// Blocks until the change is on disk.
    pub fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<(), Error> {
        let _guard = self.lock_record()?;
        let mut record = Record::clone(&self.record());
        change(&mut record);
        record.save(&self.dir).map(|()| *lock(&self.record) = record.into())
    }

    /// While the guard lives, the record does not change, and the registry does not mark the VM as
    /// stopped. Fails once it has, since the record is the registry's from then on.
    pub fn lock_record(&self) -> Result<MutexGuard<'_, bool>, Error> {
        let is_stopped = lock(&self.is_stopped);
        match *is_stopped {
            true => Err(Error::NotRunning {
                vm: self.name().into(),
                state: "stopped. Start it, and try again".into(),
            }),
            false => Ok(is_stopped),
        }
    }

    /// The processes that root in the guest has announced as containing no secrets.
    pub fn announced(&self) -> Vec<(u32, u64)> {
        let welcome = self.link.as_ref().and_then(|link| link.status().borrow().clone().ok());
        welcome
            .iter()
            .flat_map(|welcome| &welcome.announced)
            .map(|one| (one.pid, one.start_ticks))
            .collect()
    }

    /// How many times the VM has been reset. A reset invalidates all that was known about the
    /// guest.
    pub fn resets(&self) -> u64 {
        self.resets.load(Ordering::SeqCst)
    }

    pub fn is_incoming(&self) -> bool {
        matches!(self.record().migration, Some(PendingMigration::In(_)))
    }

    pub fn require_readable(&self) -> Result<(), Error> {
        match self.record().spec.is_opaque() {
            true => Err(Error::Opaque(self.name().into())),
            false => Ok(()),
        }
    }

    pub fn is_running(&self) -> bool {
        self.state() == State::Running
    }

    pub(super) fn state(&self) -> State {
        *lock(&self.state)
    }

    /// Returns a message if the RAM folder is full. QEMU does not report that cause itself.
    pub(super) fn ram_dir_full_message(&self) -> Option<String> {
        let file = self.ram.shared().ok()?.path();
        let full = yagura_guest_ram::free_bytes(file).ok()? < 1 << 20;
        full.then(|| {
            format!(
                "{} is full, so the guest could not get its memory. Enlarge that file system, \
                 and start the VM again",
                preflight::folder_of(file)
            )
        })
    }

    /// The link, once the proxy can be expected to answer.
    pub async fn wait_for_proxy(&self, time_limit: Duration) -> Result<&Link, Error> {
        let link = self.link.as_ref().ok_or_else(|| Error::NoLink(self.name().into()))?;
        if self.record().is_unlinked() {
            return Err(Error::LinkNotPlugged(self.name().into()));
        }
        let up = link.wait_until_up(Instant::now() + time_limit).await;
        match self.state() {
            State::Running => up.map(|_| link).map_err(|e| Error::Link(self.name().into(), e)),
            state => Err(Error::NotRunning {
                vm: self.name().into(),
                state: format!("{}. Try again once it is running", state.name()),
            }),
        }
    }

    pub(super) fn reset_link(&self) {
        if let Some(link) = &self.link {
            link.reset();
        }
    }

    pub fn require_uninhibited(&self) -> Result<(), Error> {
        self.inhibitor.reason().map_or(Ok(()), |why| Err(Error::Inhibited(self.name().into(), why)))
    }

    /// Whether a migration is being prepared, is under way, or is not settled yet.
    pub fn is_migrating(&self) -> bool {
        self.migration_attempts.load(Ordering::SeqCst) > 0 || self.record().migration.is_some()
    }

    /// `None` unless the VM is split.
    pub fn pager(&self) -> Option<Arc<Pager>> {
        lock(&self.pager).clone()
    }

    pub fn ram_mapping(&self) -> Result<Box<dyn RamMapping>, Error> {
        let file = self.ram.shared().about(self.name())?;
        self.process.clone().ram_mapping(file.path()).about(self.name())
    }

    /// Finds the private RAM of a domain that was migrated to this host, for which QEMU's monitor was
    /// out of reach until now. It blocks.
    pub fn locate_private_ram(&self) -> Result<(), Error> {
        let Backing::Private(ram) = self.ram.backing() else { return Ok(()) };
        let found = block_on(self.vmm.ram_layout()).about(self.name())?;
        ram.set_addresses(&found.pieces());
        self.change_record(|record| {
            record.adopted.iter_mut().for_each(|it| it.memory.pieces.clone_from(&found.pieces))
        })
    }

    /// Once this has succeeded, `ram` has all the memory that the guest had when it was called.
    pub async fn follow_memory(&self) -> Result<(), Error> {
        let apply = |memory: &[Hotplugged]| match self.record().spec.is_opaque() {
            true => Ok(()),
            false => self.ram.set_hotplugged(self.process.pid(), memory),
        };
        self.hardware.refresh_memory(self.name(), &*self.vmm, apply).await
    }
}
