//! The VMs of this host, by name.
//!
//! ```text
//! start -> Live --QEMU exits--> Down --stop, or start of the same name--> gone
//! ```
//!
//! A stopped VM stays listed, with its console log but without its memory, so that the operator can
//! see why it ended. An adopted one comes in by `take_in`, and can go by `release` while it still runs.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use yagura_qemu::Process;
use yagura_qemu::args::VmDir;
use yagura_qemu::spec::VmSpec;

use crate::adopt::Owner;
use crate::error::{About, Context, Error};
use crate::jobs::Jobs;
use crate::launch::Newcomer;
use crate::moves::ledger::Ledger;
use crate::moves::{self, Arrivals, Leftovers};
use crate::record::{self, Moving, Record};
use crate::sched::{MeterCommand, Scheduler};
use crate::tools::Tools;
use crate::vm::{Supervisor, Vm};
use crate::{Config, MonitorCommand, Ourselves, launch, lock};

#[derive(Clone)]
enum Entry {
    Live(Arc<Vm>),
    Down(Arc<Record>),
    /// QEMU runs, but has not been taken over yet, for this reason.
    Unmanaged(Arc<Record>, Arc<Process>, String),
}

pub struct Registry {
    pub config: Arc<Config>,
    pub jobs: Jobs,
    pub scheduler: Scheduler,
    pub monitor: MonitorCommand,
    pub ours: Ourselves,
    pub tools: Tools,
    pub ledger: Ledger,
    pub arrivals: Arrivals,
    /// Held while a VM is adopted or forgotten.
    pub adopting: tokio::sync::Mutex<()>,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Fires whenever an entry is set.
    changes: watch::Sender<()>,
    /// Held while a VM is added or removed, so that names and room are given out once.
    turn: tokio::sync::Mutex<()>,
}

impl Registry {
    /// Finds the VMs that an earlier daemon left.
    pub async fn recover(
        config: Arc<Config>,
        meter: MeterCommand,
        monitor: MonitorCommand,
        ours: Ourselves,
    ) -> Result<Arc<Self>, Error> {
        let vms = config.vms_dir();
        let (ledger, (jobs, arrivals, adopting, entries, changes, turn)) =
            (Ledger::open(&config.state_dir)?, Default::default());
        let (undone, scheduler) = (ledger.undone(), Scheduler::start(&config.state_dir, meter)?);
        let registry = Arc::new(Self {
            tools: Tools::open(&config.state_dir),
            config,
            jobs,
            scheduler,
            monitor,
            ours,
            ledger,
            arrivals,
            adopting,
            entries,
            changes,
            turn,
        });
        let mut adoptions = JoinSet::new();
        for found in fs::read_dir(&vms).at(&vms)? {
            let dir = VmDir(found.at(&vms)?.path());
            let record = match Record::load(&dir) {
                Ok(record) => record,
                // The record comes first, so nothing else was made.
                Err(_) if !record::path(&dir).exists() => {
                    let _ = fs::remove_dir_all(&dir.0);
                    continue;
                }
                Err(error) => {
                    tracing::error!(%error, "leaving a VM alone");
                    continue;
                }
            };
            match record.process(&dir)?.map(Arc::new) {
                Some(process) => {
                    let why = "QEMU has not answered yet".into();
                    registry.set(Entry::Unmanaged(record.clone().into(), process.clone(), why));
                    adoptions.spawn(registry.clone().take_over(record, dir, process));
                }
                None => registry.bury(record, &dir, "QEMU ended while no daemon ran".into()),
            }
        }
        // One silent QEMU must not keep the rest from being served.
        let _ = timeout(Duration::from_secs(3), tokio::spawn(adoptions.join_all())).await;
        moves::recover(&registry, undone);
        Ok(registry)
    }

    /// Keeps trying to take over a QEMU for as long as it lives.
    async fn take_over(self: Arc<Self>, record: Record, dir: VmDir, process: Arc<Process>) {
        let attempts = async {
            loop {
                match Vm::manage(self.config.clone(), record.clone(), dir.clone(), process.clone())
                    .await
                {
                    Ok(supervisor) => return supervisor,
                    Err(why) => {
                        self.set(Entry::Unmanaged(
                            record.clone().into(),
                            process.clone(),
                            why.to_string(),
                        ));
                    }
                }
                sleep(Duration::from_secs(5)).await;
            }
        };
        tokio::select! {
            // An attempt that waits must see the end itself, and stop its pager.
            biased;
            supervisor = attempts => drop(self.supervise(supervisor)),
            () = process.exited() => self.bury(record.clone(), &dir, "QEMU ended before it could be taken over".into()),
        }
    }

    /// Frees what a VM whose QEMU is gone still has, here and in stores.
    fn bury(self: &Arc<Self>, mut record: Record, dir: &VmDir, why: String) {
        if let Some(split) =
            record.split.as_ref().filter(|_| moves::owns_pages(&self.ledger, &record))
        {
            moves::release(self, Leftovers::all(split));
        }
        record.mark_stopped(dir, why);
        self.set(Entry::Down(record.into()));
    }

    fn set(&self, entry: Entry) {
        lock(&self.entries).insert(entry.record().spec.name.clone(), entry);
        self.changes.send_replace(());
    }

    fn supervise(self: &Arc<Self>, supervisor: Supervisor) -> Arc<Vm> {
        let (registry, vm) = (self.clone(), supervisor.vm.clone());
        tracing::info!(vm = vm.name(), accel = vm.record().accel.name(), "managing");
        self.set(Entry::Live(vm.clone()));
        tokio::spawn(async move {
            let vm = supervisor.vm.clone();
            let why = tokio::select! {
                why = supervisor.run() => why,
                never = registry.scheduler.attend(&vm) => match never {},
                never = vm.watch.tend(&vm, registry.monitor) => match never {},
                never = crate::stores::tend(&vm) => match never {},
            };
            vm.watch.forget();
            registry.scheduler.forget(vm.name());
            match &why {
                Some(_) if vm.record().moving.is_some() => vm.holds.log_interruptions(
                    &vm,
                    "the VM has migrated, and the other host applies it again",
                ),
                Some(why) if vm.qmp.domain().is_some() => vm.holds.log_interruptions(&vm, why),
                why => {
                    vm.holds.end_all(&vm, why.as_deref().unwrap_or("the VM is no longer adopted"))
                }
            }
            let Some(why) = why else {
                tracing::info!(vm = vm.name(), "forgotten");
                return registry.bury(
                    Record::clone(&vm.record()),
                    &vm.dir,
                    "it was forgotten".into(),
                );
            };
            tracing::info!(vm = vm.name(), why, "stopped");
            registry.jobs.abandon(vm.name(), &why);
            registry.bury(Record::clone(&vm.record()), &vm.dir, why);
        });
        vm
    }

    pub fn dir(&self, name: &str) -> VmDir {
        VmDir(self.config.vms_dir().join(name))
    }

    fn entry(&self, name: &str) -> Result<Entry, Error> {
        let entry = lock(&self.entries).get(name).cloned();
        entry.ok_or_else(|| match self.jobs.destination_of(name) {
            Some(to) => Error::Moved { vm: name.into(), to },
            None => Error::UnknownVm(yagura_wire::text::printable(name)),
        })
    }

    fn entry_of_move(&self, id: &str) -> Option<Entry> {
        let is_it = |entry: &&Entry| matches!(&entry.record().moving, Some(Moving::In(its) | Moving::Out(its)) if its == id);
        let entries: Vec<_> = lock(&self.entries).values().cloned().collect();
        entries.iter().find(is_it).cloned()
    }

    pub fn record_of_move(&self, id: &str) -> Option<Arc<Record>> {
        self.entry_of_move(id).map(|entry| entry.record())
    }

    /// Settles a move for a VM that has ended during it, so that its next run is followed.
    pub fn unmark_stopped(&self, id: &str) -> Result<(), Error> {
        let _turn = crate::block_on(self.turn.lock());
        let Some(Entry::Down(record)) = self.entry_of_move(id) else { return Ok(()) };
        let mut record = Record::clone(&record);
        record.settle();
        record.save(&self.dir(&record.spec.name)).map(|()| self.set(Entry::Down(record.into())))
    }

    /// The VM that a move is about, unless its QEMU has ended or the move is settled for it.
    pub fn moving(&self, id: &str) -> Result<Option<Arc<Vm>>, Error> {
        match self.entry_of_move(id) {
            Some(Entry::Live(vm)) => Ok(Some(vm)),
            Some(Entry::Unmanaged(record, _, why)) => Err(Error::NotRunning {
                vm: record.spec.name.clone(),
                state: format!("not taken over yet: {why}"),
            }),
            Some(Entry::Down(_)) | None => Ok(None),
        }
    }

    /// Does away with the copy of a VM that a move has left over.
    pub async fn remove_moving(self: &Arc<Self>, id: &str) -> Result<(), Error> {
        let Some(entry) = self.entry_of_move(id) else { return Ok(()) };
        let record = entry.record();
        let domain = match &entry {
            Entry::Live(vm) => vm.qmp.domain().cloned(),
            _ => record.adopted.as_ref().and_then(|adopted| adopted.owner.domain()).map(Arc::new),
        };
        if let Some(domain) = domain {
            let is_incoming = matches!(record.moving, Some(Moving::In(_)));
            // What runs under its UUID after its QEMU has ended is another run, and not ours to end. If
            // libvirt is away, this fails: after a signal, it would take the disks from the other copy.
            if !matches!(entry, Entry::Down(_)) {
                moves::domain::stop_copy(&domain, is_incoming).await.about(&record.spec.name)?;
            }
            if !is_incoming {
                domain.undefine().await.about(&record.spec.name)?;
            }
        }
        // It has nothing to flush, and may be waiting for a page.
        match &entry {
            Entry::Live(vm) => vm.process.signal(Signal::KILL),
            Entry::Unmanaged(_, process, _) => process.signal(Signal::KILL),
            Entry::Down(_) => {}
        }
        self.clone().stop(entry.record().spec.name.clone(), Duration::ZERO).await.map(drop)
    }

    /// How much of the RAM folder the VMs may still fill.
    pub fn promised(&self) -> u64 {
        let unfilled = |vm: yagura_api::Vm| {
            let paging = vm.ram_file.and(vm.paging).filter(|_| vm.owner.is_none())?;
            paging.keep_bytes.unwrap_or(vm.memory_bytes).checked_sub(paging.resident_bytes)
        };
        self.list().into_iter().filter_map(unfilled).sum()
    }

    pub fn live(&self, name: &str) -> Result<Arc<Vm>, Error> {
        match self.entry(name)? {
            Entry::Live(vm) if !vm.is_arriving() => Ok(vm),
            entry => {
                let report = entry.report();
                let state = format!("{} ({})", report.state, report.detail());
                Err(Error::NotRunning { vm: name.into(), state })
            }
        }
    }

    pub fn all_live(&self) -> Vec<Arc<Vm>> {
        let live =
            |entry: &Entry| if let Entry::Live(vm) = entry { Some(vm.clone()) } else { None };
        lock(&self.entries).values().filter_map(live).collect()
    }

    /// The running VM that was adopted from this owner.
    pub fn adopted(&self, owner: &Owner) -> Option<Arc<Vm>> {
        let is_it = |vm: &Arc<Vm>| {
            vm.record().adopted.as_ref().is_some_and(|adopted| adopted.owner.is(owner))
        };
        self.all_live().into_iter().find(is_it)
    }

    pub fn record(&self, name: &str) -> Result<Arc<Record>, Error> {
        Ok(self.entry(name)?.record())
    }

    pub fn records(&self) -> Vec<Arc<Record>> {
        lock(&self.entries).values().map(Entry::record).collect()
    }

    pub fn show(&self, name: &str) -> Result<yagura_api::Vm, Error> {
        Ok(self.entry(name)?.report())
    }

    pub fn list(&self) -> Vec<yagura_api::Vm> {
        lock(&self.entries).values().map(Entry::report).collect()
    }

    pub fn check_name(&self, name: &str) -> Result<(), Error> {
        let dir = self.dir(name);
        match self.entry(name) {
            Ok(Entry::Down(_)) => Ok(()),
            Ok(_) => Err(Error::Exists(name.into())),
            // One that recovery left alone may well be running.
            Err(_) if record::path(&dir).exists() => {
                Err(Record::load(&dir).err().unwrap_or(Error::Exists(name.into())))
            }
            Err(_) => Ok(()),
        }
    }

    fn check_not_committed(&self, name: &str) -> Result<(), Error> {
        let Some((file, note)) = self.ledger.committed(name) else { return Ok(()) };
        let remedy = format!(
            "If that host is gone for good, see `yagura vm resolve`, or if the copy here has ended too, remove {}",
            file.display()
        );
        Err(Error::Committed { vm: name.into(), to: note.to, remedy })
    }

    /// For a QEMU that someone else has started. A domain that ran here before keeps its watch and its wishes.
    pub async fn take_in(
        self: &Arc<Self>,
        mut record: Record,
        process: Process,
    ) -> Result<Arc<Vm>, Error> {
        let (_turn, name) = (self.turn.lock().await, record.spec.name.clone());
        self.check_name(&name)?;
        if record.moving.is_none() {
            self.check_not_committed(&name)?;
        }
        let (dir, before) = (self.dir(&name), self.record(&name).ok());
        crate::sockets::check_length(&dir.serial_link())?;
        if record.ram_file.symlink_metadata().is_ok() {
            return Err(Error::Io(record.ram_file, std::io::ErrorKind::AlreadyExists.into()));
        }
        let earlier = before.as_ref().and_then(|before| before.adopted.as_ref());
        match earlier
            .zip(record.adopted.as_mut())
            .filter(|(earlier, now)| earlier.owner.is(&now.owner))
        {
            Some((earlier, now)) if record.moving.is_none() => now.wishes = earlier.wishes,
            _ => _ = fs::remove_dir_all(&dir.0),
        }
        fs::create_dir_all(&dir.0).at(&dir.0)?;
        record.save(&dir)?;
        match Vm::manage(self.config.clone(), record.clone(), dir.clone(), process.into()).await {
            Ok(supervisor) => Ok(self.supervise(supervisor)),
            Err(error) => {
                self.bury(record, &dir, error.to_string());
                if before.is_none() {
                    self.remove(&name)?;
                }
                Err(error)
            }
        }
    }

    /// Lets go of an adopted VM, running or not.
    pub async fn release(&self, name: &str) -> Result<(), Error> {
        let (_turn, mut changes) = (self.turn.lock().await, self.changes.subscribe());
        loop {
            match self.entry(name)? {
                Entry::Live(vm) => vm.released.notify_one(),
                Entry::Unmanaged(.., why) => {
                    return Err(Error::NotRunning {
                        vm: name.into(),
                        state: format!("not taken over yet: {why}"),
                    });
                }
                Entry::Down(_) => return self.remove(name),
            }
            let _ = changes.changed().await;
        }
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        let dir = self.dir(name);
        fs::remove_dir_all(&dir.0).at(&dir.0).map(|()| _ = lock(&self.entries).remove(name))
    }

    pub async fn start(
        self: Arc<Self>,
        spec: VmSpec,
        newcomer: Option<Newcomer>,
    ) -> Result<Arc<Vm>, Error> {
        let _turn = self.turn.lock().await;
        let dir = self.dir(&spec.name);
        self.check_name(&spec.name)?;
        if newcomer.is_none() {
            self.check_not_committed(&spec.name)?;
        }
        let name = spec.name.clone();
        let launched =
            launch::launch(&self.config, spec, &dir, self.promised(), newcomer.as_ref()).await;
        if !dir.0.exists() {
            lock(&self.entries).remove(&name);
        }
        Ok(self.supervise(launched?))
    }

    /// Ends a VM and forgets it. Returns whether the guest had to be cut off.
    pub async fn stop(self: Arc<Self>, name: String, grace: Duration) -> Result<bool, Error> {
        // A start of this very VM may be under way.
        drop(self.turn.lock().await);
        let mut changes = self.changes.subscribe();
        let before = self.entry(&name)?;
        if let Some((_, note)) = self.ledger.committed(&name).filter(|_| !grace.is_zero()) {
            return Err(Error::Committed {
                vm: name,
                to: note.to,
                remedy: "--force discards only the copy here".into(),
            });
        }
        self.jobs.abandon(&name, "it was told to stop");
        let forced = match &before {
            Entry::Live(vm) => vm.stop(grace).await,
            Entry::Unmanaged(_, process, _) => {
                process.terminate().await;
                true
            }
            Entry::Down(_) => false,
        };
        while before.pid().is_some() && self.entry(&name).is_ok_and(|now| now.pid() == before.pid())
        {
            let _ = changes.changed().await;
        }
        let _turn = self.turn.lock().await;
        if let Ok(Entry::Down(_)) = self.entry(&name) {
            self.remove(&name)?;
        }
        Ok(forced)
    }

    /// Leaves every VM fit to run without a daemon.
    pub async fn leave(&self) {
        let _turn = self.turn.lock().await;
        let mut leaving = JoinSet::new();
        for entry in lock(&self.entries).values() {
            if let Entry::Live(vm) = entry.clone() {
                leaving.spawn(async move { vm.leave().await });
            }
        }
        leaving.join_all().await;
    }
}

impl Entry {
    fn record(&self) -> Arc<Record> {
        match self {
            Self::Live(vm) => vm.record(),
            Self::Down(record) | Self::Unmanaged(record, ..) => record.clone(),
        }
    }

    fn pid(&self) -> Option<u32> {
        self.report().qemu_pid
    }

    fn report(&self) -> yagura_api::Vm {
        match self {
            Self::Live(vm) => vm.report(),
            Self::Down(record) => record.report("stopped"),
            Self::Unmanaged(record, process, why) => yagura_api::Vm {
                detail: Some(why.clone()),
                qemu_pid: Some(process.pid()),
                ..record.report("unknown")
            },
        }
    }
}
