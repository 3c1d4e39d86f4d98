//! A daemon and its keeper: how they start, and what they do to a VM and to the stores.

use std::path::PathBuf;
use std::time::Duration;

use super::network::{Socket, connect};
use super::scheduler::{call, sleep, spawn, wait};
use super::world::{DESTINATION, Event, Machine, SOURCE, World, require, world};
use crate::pager::Split;
use crate::protocol::*;

/// The daemon of the host with this index. It also stands for that host's copy of the VM.
#[derive(Clone, Copy)]
pub struct Daemon(pub usize);

impl World {
    /// Cancels the job, which shuts down its connection.
    pub fn cancel_job(&mut self) -> bool {
        let is_cancelled = self.job.as_ref().is_some_and(|job| job.cancel());
        if let Some(connection) = self.connections.first_mut().filter(|_| is_cancelled) {
            connection.is_closed_by[SOURCE] = true;
        }
        is_cancelled
    }
}

impl Daemon {
    pub fn call<T>(self, what: &'static str, effect: impl FnOnce(&mut Machine) -> T) -> T {
        call(self.0, what, |w| effect(&mut w.hosts[self.0]))
    }

    pub fn start(self) {
        let unfinished = Unfinished::read(&self);
        if world(|w| self.has_exited(w)) {
            self.mark_down();
        }
        call(self.0, "reconnect to QEMU", |w| {
            if w.hosts[self.0].migration().is_none() {
                w.start_evicting(self.0, 0);
            }
        });
        self.supervise();
        recover(&self, unfinished);
        self.call("listen", |host| host.is_listening = true);
    }

    pub fn run_keeper(self) {
        if let Some(migration) = self.call("start the keeper", |host| host.migration()) {
            let _ = roll_back_without_daemon(&self, &migration, |disks| {
                self.call("find QEMU", |host| host.qemu().map(drop))?;
                self.move_disks(disks, DiskPlace::Original)?;
                world(|w| w.trace.push(Event::Outcome("the keeper rolled back")));
                self.cancel_outgoing().and_then(|()| Ok(self.resume()?))
            });
        }
    }

    pub fn supervise(self) {
        spawn(self.0, move || {
            while wait(Duration::MAX, move |w| self.has_exited(w)) {
                call(self.0, "notice QEMU's exit", |w| self.0 == SOURCE && w.cancel_job());
                self.with_record_locked(|| self.mark_down());
            }
        });
    }

    fn has_exited(self, w: &World) -> bool {
        let host = &w.hosts[self.0];
        host.qemu.is_none() && host.record.as_ref().is_some_and(|record| !record.is_down)
    }

    fn with_record_locked<T>(self, work: impl FnOnce() -> T) -> T {
        wait(Duration::MAX, move |w| !w.hosts[self.0].is_record_locked);
        world(|w| w.hosts[self.0].is_record_locked = true);
        let result = work();
        self.call("unlock the record", |host| host.is_record_locked = false);
        result
    }

    fn mark_down(self) {
        let Some(record) = world(|w| w.hosts[self.0].record.clone()) else { return };
        if let Some(split) = &record.split {
            let migration = record.migration.as_ref();
            release_pages_of_stopped_vm(&self, split, migration, record.has_duplicate);
        }
        self.call("mark the VM down", |host| {
            host.record.iter_mut().for_each(|it| (it.is_down, it.split) = (true, None))
        });
    }

    /// Removes the VM once its QEMU's exit has been handled.
    pub fn remove_vm(self) {
        wait(Duration::MAX, move |w| !self.has_exited(w));
        self.call("remove the VM", |host| host.record.take_if(|record| record.is_down));
    }
}

impl Background for Daemon {
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let daemon = *self;
        call(self.0, "spawn", |_| spawn(self.0, move || work(&daemon)));
    }

    /// Oversleeps, so that a long outage takes fewer retries.
    fn sleep(&self, time: Duration) {
        sleep(time * 20);
    }
}

impl PageStores for Daemon {
    fn journal(&self) -> &impl Journal {
        self
    }

    fn delete(&self, deletes: &PendingDeletes) -> Result<()> {
        let purges = deletes
            .purge
            .iter()
            .flat_map(|(epoch, stores)| stores.iter().map(move |store| (store, Some(*epoch))));
        let delete = |(store, epoch): (&String, Option<u32>)| {
            call(self.0, "delete pages", |w| {
                require(w.is_reachable(store), "a store is unreachable")?;
                w.spaces.retain_mut(|space| {
                    let is_meant = space.store == *store && space.name == deletes.space;
                    space.pages.retain(|(key, _)| !is_meant || Some(key.epoch) != epoch);
                    !is_meant || epoch.is_some()
                });
                Ok(())
            })
        };
        let requests = deletes.forget.iter().map(|store| (store, None)).chain(purges);
        requests.map(delete).fold(Ok(()), Result::and)
    }
}

impl Host for Daemon {
    type Link = Socket;
    type Vm = Self;

    fn stores(&self) -> &impl PageStores {
        self
    }

    fn boot_id(&self) -> String {
        self.call("read the boot id", |host| host.boot.to_string())
    }

    fn connect(&self, _: &str) -> Result<Socket> {
        connect()
    }

    fn exclusively<T>(&self, _: &str, work: impl FnOnce() -> T) -> T {
        let host = self.0;
        wait(Duration::MAX, move |w| !w.hosts[host].is_locked);
        world(|w| w.hosts[host].is_locked = true);
        let result = work();
        self.call("unlock", |host| host.is_locked = false);
        result
    }

    /// As in the real daemon, a QEMU that has exited counts until the VM is marked down.
    fn migrating_vm(&self, id: &str) -> Result<Option<Self>> {
        let is_live = |host: &mut Machine| host.record_of(id).is_some_and(|it| !it.is_down);
        Ok(self.call("find the VM", is_live).then_some(*self))
    }

    fn destroy_vm(&self, id: &str) -> Result<()> {
        let kill = |host: &mut Machine| host.record_of(id).is_some().then(|| host.qemu = None);
        self.call("destroy the VM", kill).inspect(|()| self.remove_vm());
        Ok(())
    }

    fn define_vm(&self, id: &str) -> Result<()> {
        self.call("define the VM", |host| host.is_defined |= host.record_of(id).is_some());
        Ok(())
    }

    fn discard_files(&self, _: &str, files: &[PathBuf], _: bool) -> Result<()> {
        for _ in files {
            self.call("discard the disk", |host| host.disk.take_if(|disk| disk.is_provisional));
        }
        Ok(())
    }

    fn keep_files(&self, _: &str, files: &[PathBuf]) -> Result<()> {
        for _ in files {
            self.call("keep the disk", |host| {
                host.disk.as_mut().map(|it| it.is_provisional = false)
            });
        }
        Ok(())
    }

    fn move_disks(&self, disks: &[OldDisk], to: DiskPlace) -> Result<()> {
        for _ in disks {
            self.call("rename the disk", |host| {
                let disk = host.disk.take().or(host.old_disk.take());
                *if to == DiskPlace::Original { &mut host.disk } else { &mut host.old_disk } = disk;
            });
        }
        Ok(())
    }

    fn clear_migration_if_stopped(&self, id: &str) -> Result<()> {
        self.call("clear the migration if stopped", |host| {
            host.record_of(id).filter(|it| it.is_down).map(|it| it.migration = None)
        });
        Ok(())
    }

    fn pause_duplicate(&self, _: &str) -> Result<()> {
        self.call("pause the duplicate", |host| {
            if let Some((record, qemu)) = host.record.as_mut().zip(host.qemu.as_mut()) {
                record.has_duplicate = record.split.is_some();
                (qemu.is_running, qemu.is_evicting) = (false, false);
            }
        });
        Ok(())
    }

    fn incoming_ids(&self) -> Vec<String> {
        match self.call("list incoming VMs", |host| host.migration()) {
            Some(PendingMigration::In(id)) => vec![id],
            _ => Vec::new(),
        }
    }

    fn splits(&self) -> Vec<Split> {
        self.call("list split VMs", |host| host.split().cloned().into_iter().collect())
    }
}

impl MigratingVm for Daemon {
    fn set_outgoing(&self, id: Option<&str>) -> Result<()> {
        let migration = id.map(|id| PendingMigration::Out(id.into()));
        self.unless_stopped(|| {
            self.call("set outgoing", |host| host.record().map(|it| it.migration = migration))
        })
    }

    fn unless_stopped(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.with_record_locked(|| {
            let is_live = world(|w| w.hosts[self.0].record().is_ok_and(|it| !it.is_down));
            require(is_live, "the VM has stopped").and_then(|()| work())
        })
    }

    fn is_running(&self) -> Result<bool> {
        self.call("query the status", |host| Ok(host.qemu()?.is_running))
    }

    fn record_pause(&self) -> Result<()> {
        self.call("record the pause", |host| host.record().map(|it| it.has_recorded_pause = true))
    }

    fn has_recorded_pause(&self) -> bool {
        self.call("read the pause", |host| host.record().is_ok_and(|it| it.has_recorded_pause))
    }

    fn resume(&self) -> Result<(), ResumeError> {
        if !self.has_recorded_pause() {
            return Ok(());
        }
        call(self.0, "resume", |w| {
            let is_willing = w.hosts[self.0].refuses_resume_until <= w.now;
            let qemu = w.hosts[self.0].qemu().map_err(ResumeError::Unknown)?;
            require(qemu.is_running || is_willing && qemu.has_devices, "cannot activate the disks")
                .map_err(ResumeError::Refused)?;
            qemu.is_running = true;
            w.history.destination_has_run |= self.0 == DESTINATION;
            w.history.source_went_on |= self.0 == SOURCE;
            Ok(())
        })?;
        self.call("clear the pause", |host| host.record().map(|it| it.has_recorded_pause = false))
            .map_err(ResumeError::Unknown)
    }

    fn suspend_eviction(&self) {
        let _ = self.call("suspend eviction", |host| host.qemu().map(|it| it.is_evicting = false));
    }

    fn cancel_outgoing(&self) -> Result<()> {
        self.call("cancel QEMU's migration", |host| {
            host.qemu().map(|it| (it.is_migrating, it.mirror) = (false, None))
        })
    }

    fn restore_after_abort(&self, awaited: bool) -> Result<()> {
        call(self.0, "restore after the abort", |w| {
            let last = w.hosts[self.0].qemu.as_ref().map_or(0, |qemu| qemu.last_epoch);
            w.start_evicting(self.0, if awaited { last + 256 } else { 0 });
            w.history.source_went_on = true;
        });
        Ok(())
    }

    fn finish_incoming(&self, epoch: u32, _: bool) -> Result<()> {
        self.cancel_outgoing()?;
        call(self.0, "start evicting", |w| w.start_evicting(self.0, epoch));
        self.unless_stopped(|| {
            self.call("clear the migration", |host| host.record().map(|it| it.migration = None))
        })
    }
}
