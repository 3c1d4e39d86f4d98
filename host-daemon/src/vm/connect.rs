//! Takes charge of a hypervisor, whether it was just started or was found running.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::timeout;
use yagura_guest_link::{Link, Transport};
use yagura_guest_ram::{Backing, GuestRam};
use yagura_migration::pager::Pager;
use yagura_vmm::{Event, Events, RunState, VmDir, VmmProcess};

use super::console::Console;
use super::hardware::Hardware;
use super::paging;
use super::supervisor::Supervisor;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::feature::Feature;
use crate::vm::inhibitor::Inhibitor;
use crate::vm::instance::Vm;
use crate::vm::machine::{Machine, State};
use crate::vm::pause::Pauses;
use crate::vm::pause_journal::{PauseJournal, Reason};
use crate::vm::record::Record;

pub async fn manage(
    config: Arc<Config>,
    features: &[Arc<dyn Feature>],
    (record, dir): (Record, VmDir),
    process: Arc<dyn VmmProcess>,
) -> Result<Supervisor, Error> {
    let backing = record.open_ram(&*process)?;
    let pager =
        block_in_place(|| paging::resume_pager(&config, &record, process.clone(), &backing))?;
    let managed = async {
        let (machine, events) =
            connect(config, (record, dir), process, backing, pager.clone()).await?;
        let (machine, mut subscribers) = (Arc::new(machine), Vec::new());
        for feature in features {
            subscribers.extend(feature.subscribe(&machine).await?);
        }
        let console = match machine.record().adopted {
            Some(_) => None,
            None => Some(Console::connect(&machine.dir).await?),
        };
        let missed = restore_state(&machine).await.about(machine.name())?;
        let vm = Arc::new(Vm::new(machine, console, subscribers));
        if vm.record().migration.is_none() {
            block_in_place(|| vm.paging.sync_ram_sharing());
            block_in_place(|| vm.paging.start_evicting(0))?;
        }
        vm.refresh_state().await;
        Ok(Supervisor { vm, events, missed })
    };
    // There must never be two pagers, and there may be another attempt.
    managed.await.inspect_err(|_| pager.iter().for_each(|pager| block_in_place(|| pager.stop())))
}

async fn connect(
    config: Arc<Config>,
    (record, dir): (Record, VmDir),
    process: Arc<dyn VmmProcess>,
    backing: Backing,
    pager: Option<Arc<Pager>>,
) -> Result<(Machine, Events), Error> {
    let name = record.spec.name.clone();
    let (vmm, events) = loop {
        let connected = process.clone().connect(record.endpoint(), &dir).await;
        // The pager keeps serving a split domain while libvirt is unreachable.
        let must_retry = connected.is_err() && record.adopted.is_some() && pager.is_some();
        if !must_retry || timeout(Duration::from_secs(1), process.exited()).await.is_ok() {
            break connected.about(&name)?;
        }
    };
    let regions = match &record.adopted {
        Some(adopted) => adopted.memory.regions(),
        None => vmm.ram_regions().await.about(&name)?,
    };
    let ram = match record.spec.is_opaque() {
        true => GuestRam::opaque(backing),
        false => GuestRam::new(backing, regions).about(&name)?,
    };
    // An adopted VM can be given its device later.
    let future_transport = record.adopted.as_ref().map(|_| Transport::Serial(dir.serial_link()));
    let transport = record.transport(&dir).or(future_transport);
    let machine = Machine {
        pauses: Pauses::new(vmm.clone(), PauseJournal::of(&dir)),
        link: transport.map(|transport| Link::start(&name, transport, config.proxy)),
        config,
        name,
        record: Arc::new(record).into(),
        is_stopped: false.into(),
        dir,
        process,
        vmm,
        ram: ram.into(),
        pager: pager.into(),
        hardware: Hardware::default(),
        inhibitor: Inhibitor::default(),
        state: State::Running.into(),
        resets: AtomicU64::new(0),
        migration_attempts: AtomicUsize::new(0),
    };
    Ok((machine, events))
}

/// Ends the pauses that are due to end, and reads the VM's state. Returns an event that occurred
/// while no daemon was running.
async fn restore_state(vm: &Machine) -> yagura_vmm::Result<Option<Event>> {
    vm.pauses.replay().await?;
    let awaits_boot = vm.pauses.journal.contains(Reason::Boot);
    match vm.vmm.state().await? {
        RunState::NotStarted if awaits_boot => vm.pauses.resume(Reason::Boot).await?,
        // The hypervisor does not keep the cause. A reboot taken for a power-off would be the worse
        // error.
        RunState::ShutDown if vm.record().adopted.is_none() => {
            return Ok(Some(Event::Shutdown { reset: awaits_boot }));
        }
        state => *lock(&vm.state) = State::of(Some(&state)),
    }
    Ok(None)
}
