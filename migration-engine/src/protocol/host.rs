//! What the protocol needs of the host that it runs on. Every method may block.

use std::path::PathBuf;

use super::background::Background;
use super::deletion::PageStores;
use super::error::{Error, Result};
use super::journal::{Journal, OldDisk};
use super::link::Link;
use crate::pager::Split;

pub trait Host: Background {
    type Link: Link;
    type Vm: MigratingVm;

    fn stores(&self) -> &impl PageStores;

    fn journal(&self) -> &impl Journal {
        self.stores().journal()
    }

    /// Changes with each boot of the host.
    fn boot_id(&self) -> String;

    fn connect(&self, address: &str) -> Result<Self::Link>;

    /// Runs `work` while no other thread reads, changes or acts on this migration's journal entry.
    fn exclusively<T>(&self, id: &str, work: impl FnOnce() -> T) -> T;

    /// The VM whose record names this migration, unless its hypervisor has exited. Fails if the
    /// hypervisor runs but cannot be reached.
    fn migrating_vm(&self, id: &str) -> Result<Option<Self::Vm>>;

    /// Destroys and removes the VM whose record names this migration, if there is one.
    fn destroy_vm(&self, id: &str) -> Result<()>;

    /// Gives an incoming VM its persistent definition, even if it has stopped by now, since the
    /// source removes its own.
    fn define_vm(&self, id: &str) -> Result<()>;

    /// Deletes those of an entry's files that this migration has created, and no other VM has come to
    /// use. If the VM `was_ready`, an operator may have resumed it, so an image that has been written
    /// since is only renamed. It may be repeated.
    fn discard_files(&self, id: &str, files: &[PathBuf], was_ready: bool) -> Result<()>;

    /// Leaves an entry's files to the VM, after which [`Self::discard_files`] has no effect.
    fn keep_files(&self, id: &str, files: &[PathBuf]) -> Result<()>;

    /// Renames or deletes the images that were copied. It may be repeated.
    fn move_disks(&self, disks: &[OldDisk], to: DiskPlace) -> Result<()>;

    /// Clears the migration from the record of a VM that has stopped during it.
    fn clear_migration_if_stopped(&self, id: &str) -> Result<()>;

    /// Pauses the VM of this name for good, if it runs, and keeps it from changing or deleting its
    /// stored pages, since a second copy has run on them.
    fn pause_duplicate(&self, vm: &str) -> Result<()>;

    /// The ids of the incoming migrations that the records of this host's VMs name.
    fn incoming_ids(&self) -> Vec<String>;

    /// How each of this host's split VMs is stored.
    fn splits(&self) -> Vec<Split>;
}

/// One host's copy of a VM. Every method may be repeated after a failure or a crash.
pub trait MigratingVm {
    /// Notes in the VM's record that it is being sent under this id, or with `None` that it no
    /// longer is.
    fn set_outgoing(&self, id: Option<&str>) -> Result<()>;

    /// Fails if the hypervisor's exit has been handled, and otherwise keeps it from being handled
    /// during `work`. The handler reads the journal to decide whether to delete the VM's stored
    /// pages, so a phase that makes them this host's must not be entered after it.
    fn unless_stopped(&self, work: impl FnOnce() -> Result<()>) -> Result<()>;

    /// Whether the guest runs, rather than being paused by another program.
    fn is_running(&self) -> Result<bool>;

    /// Notes in the VM's pause journal that the guest is, or is about to be, paused only for this
    /// migration. The note survives a crash of the daemon.
    fn record_pause(&self) -> Result<()>;

    fn has_recorded_pause(&self) -> bool;

    /// Resumes the guest if its pause is recorded, and then removes that record.
    fn resume(&self) -> Result<(), ResumeError>;

    /// Keeps the source from changing the stored pages that the destination is about to rely on.
    fn suspend_eviction(&self);

    /// Undoes the hypervisor's part of an outgoing migration, and leaves the guest paused or running.
    fn cancel_outgoing(&self) -> Result<()>;

    /// Lets tools attach and pages be evicted again. If the destination was `awaited`, an operator
    /// may still start its copy, so the epochs that it would use are skipped.
    fn restore_after_abort(&self, awaited: bool) -> Result<()>;

    /// Makes an incoming VM this host's own, and clears the migration from its record. The source
    /// has used no epoch above `epoch`.
    fn finish_incoming(&self, epoch: u32, was_resumed: bool) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DiskPlace {
    /// Where the VM starts from them.
    Original,
    /// Under their other names, from which they may yet be moved back.
    Renamed,
    /// Renamed for good, or deleted.
    Retired,
}

pub enum ResumeError {
    /// The guest has certainly not run, for example because the hypervisor cannot activate its
    /// disks.
    Refused(Error),
    /// The guest may be running.
    Unknown(Error),
}

impl From<ResumeError> for Error {
    fn from(error: ResumeError) -> Self {
        let (ResumeError::Refused(error) | ResumeError::Unknown(error)) = error;
        error
    }
}
