//! The destination's side of a migration.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use yagura_api::channel::{self, Channel};
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{self, Compare, DeviceState, Disk, Load, Offer, Verdict};
use yagura_migration::Error::{Link, Protocol};
use yagura_migration::pager::Split;
use yagura_migration::switchover::{Arrival, Fate};
use yagura_migration::{Keys, Receiver, Secret, Sink};
use yagura_qemu::accel::Accel;
use yagura_qemu::spec::{AccelChoice, VmSpec, is_valid_name};
use yagura_watchdog::History;

use super::domain::{self, Traveller};
use super::ledger::Incoming;
use super::{disks, in_background, persevere};
use crate::error::{About, Context, Error};
use crate::launch::Newcomer;
use crate::record::Record;
use crate::registry::Registry;
use crate::sched::StoredHolds;
use crate::sight::Hint;
use crate::vm::Vm;
use crate::{block_on, lock, preflight, watch};

/// How much of QEMU's stream may wait here for the last pages.
const MOST_HELD: usize = 512 << 20;
/// For how long a source that is still connected may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const SOURCE: &str = "the source";

#[derive(Default)]
pub struct Arrivals {
    receivers: Mutex<HashMap<String, Arc<Receiver>>>,
    turns: Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl Arrivals {
    /// The lock that is held while a move's note is read, changed and acted on.
    pub(super) fn turn(&self, id: &str) -> Arc<Mutex<()>> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.into(), Arc::downgrade(&turn));
        turn
    }
}

fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn next(channel: &mut Channel) -> Result<Request, Error> {
    let request = channel.receive::<peer::Request>().map_err(yagura_migration::Error::from);
    request
        .and_then(|request| request.request.ok_or(Protocol("its request is unknown")))
        .about(SOURCE)
}

fn reply(channel: &mut Channel, reply: Reply) -> Result<(), Error> {
    channel
        .send(&peer::Reply { reply: Some(reply) }, &[])
        .map_err(yagura_migration::Error::from)
        .about(SOURCE)
}

/// It names a file.
fn checked(id: &str) -> Result<&str, Error> {
    let is_name = (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_name.then_some(id).ok_or(Protocol("a move's id is in hexadecimal")).about(SOURCE)
}

/// Serves one connection from another daemon.
pub fn attend(registry: &Arc<Registry>, mut channel: Channel, peer: SocketAddr) {
    let outcome = match next(&mut channel) {
        Ok(Request::Offer(offer)) => checked(&offer.id).and_then(|id| {
            let received = receive(registry, &offer, &mut channel, peer)
                .and_then(|verdict| heed(registry, &verdict, &mut channel));
            lock(&registry.arrivals.receivers).remove(id).inspect(|receiver| receiver.close());
            received.inspect_err(|_| finish_later(registry, id))
        }),
        Ok(Request::Verdict(verdict)) => checked(&verdict.id).and_then(|id| {
            heed(registry, &verdict, &mut channel).inspect_err(|_| finish_later(registry, id))
        }),
        Ok(Request::Join(id)) => {
            let receiver = lock(&registry.arrivals.receivers).get(&id).cloned();
            match receiver {
                Some(receiver) => return receiver.serve(channel),
                None => Err(Protocol("no such move is under way")).about(SOURCE),
            }
        }
        Ok(_) => Err(Protocol("that cannot open a connection")).about(SOURCE),
        // `doctor` only tries whether it is let in.
        Err(Error::Migration(_, Link(channel::Error::Closed))) => return,
        Err(error) => Err(error),
    };
    if let Err(error) = outcome {
        tracing::info!(%peer, %error, "an arrival was cut short");
        let _ = reply(&mut channel, Reply::Refused(error.to_string()));
    }
}

/// Where QEMU's stream goes.
enum Inlet {
    Qemu(UnixStream),
    Libvirt(yagura_libvirt::Arrival),
}

type Admitted = (Arc<Vm>, Option<Split>, Option<yagura_libvirt::Arrival>);

/// Waits for the source's next request, for as long as `idle_time` stays below the timeout.
fn next_within(
    channel: &mut Channel,
    (timeout, awaited): (Duration, &'static str),
    idle_time: impl Fn() -> Duration,
) -> Result<Request, Error> {
    let start = Instant::now();
    while !channel.has_message_within(Duration::from_secs(1)) {
        if start.elapsed().min(idle_time()) > timeout {
            return Err(Error::Timeout { vm: SOURCE.into(), timeout, awaited });
        }
    }
    next(channel)
}

/// Refuses disks that this host does not have, and asks for the digests of those that it has copies of.
fn check_disks(vm: &str, offered: &[Disk], channel: &mut Channel) -> Result<(), Error> {
    let (refuse, mut copies) = (|why| Error::Refused(format!("{vm}: {why}")), Vec::new());
    for (place, disk) in (0..).zip(offered) {
        copies.extend(disks::check(disk).map_err(refuse)?.then_some((place, disk)));
    }
    if copies.is_empty() {
        return Ok(());
    }
    let (places, copies): (Vec<u32>, Vec<&Disk>) = copies.into_iter().unzip();
    reply(channel, Reply::Compare(Compare { disks: places }))?;
    let ours = disks::digests(vm, &copies, || Ok(()))?;
    let wait = (IDLE_TIMEOUT + disks::digest_time(&copies), "the digests of its images");
    let Request::Digests(theirs) = next_within(channel, wait, || Duration::MAX)? else {
        return Err(Protocol("digests were expected")).about(SOURCE);
    };
    match (0..ours.len()).find(|&index| theirs.sha256.get(index) != Some(&ours[index])) {
        Some(index) => Err(refuse(disks::differs(copies[index]))),
        None => Ok(()),
    }
}

/// Checks the offer, and starts a QEMU that waits for the VM.
fn admit(
    registry: &Arc<Registry>,
    offer: &Offer,
    channel: &mut Channel,
) -> Result<Admitted, Error> {
    let too_new = |error| {
        Error::Refused(format!(
            "it does not understand the VM's description, and may need an upgrade: {error}"
        ))
    };
    let mut spec: VmSpec = serde_json::from_str(&offer.spec).map_err(too_new)?;
    let split: Option<Split> =
        offer.split.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    let traveller: Option<Traveller> =
        offer.domain.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    if !is_valid_name(&spec.name) {
        return Err(Protocol("the VM's name is not one")).about(SOURCE);
    }
    spec.accel = if offer.accel == Accel::Kvm.name() { AccelChoice::Kvm } else { AccelChoice::Tcg };

    let ours = preflight::cpu_flags();
    let lacking: Vec<_> =
        offer.cpu_flags.iter().filter(|flag| !ours.contains(flag)).cloned().collect();
    let mut boot_files = spec.kernel.iter().chain(&spec.initrd);
    let obstacle = boot_files
        .find(|file| !file.exists())
        .map(|file| format!("{} is not there", file.display()))
        .or((!lacking.is_empty()).then(|| {
            format!(
                "its CPU lacks {}. Give the VM a `cpu` that both hosts have",
                lacking.join(", ")
            )
        }))
        .or(split
            .as_ref()
            .filter(|_| traveller.is_none())
            .map_or(Ok(None), |_| preflight::ram_dir_obstacle(&registry.config.ram_dir, true))?
            .map(|why| format!("{why}. See `ram_dir` in the daemon's config")));
    obstacle.map_or(Ok(()), |why| Err(Error::Refused(format!("{}: {why}", spec.name))))?;

    check_disks(&spec.name, &offer.disks, channel)?;

    let watched: Option<History> =
        offer.watch.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    watched.iter().try_for_each(|history| {
        watch::probe(&registry.config, &spec.name, &history.settings, registry.monitor)
    })?;

    let note = Incoming { phase: Arrival::Receiving, resume: false, epoch: 0, boot: boot() };
    registry.ledger.save(&offer.id, &note)?;
    let newcomer = Newcomer {
        id: offer.id.clone(),
        machine_type: offer.machine_type.clone(),
        qemu_version: (offer.qemu_major, offer.qemu_minor),
        keep_bytes: split.as_ref().map(|split| split.keep_bytes),
    };
    let (vm, arrival) = match traveller {
        Some(traveller) => block_on(traveller.admit(registry, offer, spec, split.as_ref()))
            .map(|(vm, arrival)| (vm, Some(arrival)))?,
        None => (block_on(registry.clone().start(spec, Some(newcomer)))?, None),
    };
    watched.iter().try_for_each(|history| watch::save(&vm.dir, history))?;
    Ok((vm, split, arrival))
}

/// Takes the VM's memory and devices, and returns the source's verdict.
fn receive(
    registry: &Arc<Registry>,
    offer: &Offer,
    channel: &mut Channel,
    peer: SocketAddr,
) -> Result<Verdict, Error> {
    let secret = offer.secret[..]
        .try_into()
        .map(Secret)
        .map_err(|_| Protocol("a secret has 32 bytes"))
        .about(SOURCE)?;
    let (vm, split, arrival) = admit(registry, offer, channel)?;
    tracing::info!(target: "audit", vm = vm.name(), %peer, what = "arrive", "audit");
    let pager = split.map(|split| vm.split(split, &secret, offer.epoch)).transpose()?;
    let (accepted, mut inlet) = match arrival {
        Some(arrival) => (Reply::Cookie(arrival.cookie.clone()), Inlet::Libvirt(arrival)),
        // A paused VM must have its disks in hand, since nothing would take them up later.
        None => (
            Reply::Ok(true),
            Inlet::Qemu(block_on(vm.qmp.start_incoming(!offer.paused)).about(vm.name())?),
        ),
    };
    let sink = Sink { file: vm.ram.file().clone(), pager };
    let receiver = Arc::new(Receiver::new(Keys::new(&secret, &offer.space), offer.epoch, sink));
    lock(&registry.arrivals.receivers).insert(offer.id.clone(), receiver.clone());
    reply(channel, accepted)?;

    let timeout = IDLE_TIMEOUT.saturating_add(Duration::from_millis(offer.observe_ms));
    let mut waiting = Vec::new();
    let Load { resume, epoch, cookie, kernel_hint, verification, holds } = loop {
        let wait = (timeout, "pages or the state of the devices");
        match (next_within(channel, wait, || receiver.idle_time())?, &mut inlet) {
            (Request::DeviceState(DeviceState { data, held: false }), Inlet::Qemu(devices))
                if waiting.is_empty() =>
            {
                devices.write_all(&data).map_err(|error| block_on(vm.last_words(error.into())))?;
            }
            (Request::DeviceState(DeviceState { data, .. }), _) if waiting.len() < MOST_HELD => {
                waiting.extend(data)
            }
            (Request::Baseline(piece), _) => {
                let path = watch::baseline(&vm.dir);
                let file = File::options().append(true).create(true).open(&path);
                file.and_then(|mut file| file.write_all(&piece)).at(&path)?;
            }
            (Request::Load(load), _) => break load,
            _ => return Err(Protocol("the devices were expected")).about(SOURCE),
        }
    };
    receiver.close();
    vm.paging.pager().zip(verification).inspect(|(pager, known)| pager.set_verification(known));
    if let Some(holds) = holds {
        let holds = serde_json::from_str::<StoredHolds>(&holds)
            .map_err(|_| Protocol("its holds are garbled"));
        holds.about(SOURCE)?.save(&vm.dir)?;
    }
    kernel_hint.into_iter().for_each(|offset| Hint { offset }.save(&vm.dir));
    match inlet {
        Inlet::Qemu(mut devices) => {
            let written = devices.write_all(&waiting).map_err(yagura_qemu::Error::from);
            written
                .and_then(|()| block_on(vm.qmp.migrated()))
                .map_err(|error| block_on(vm.last_words(error)))?
        }
        Inlet::Libvirt(arrival) => {
            let time = registry.config.switchover_timeout.get().0;
            block_on(arrival.finish(&waiting, &cookie, time)).about(vm.name())?
        }
    }
    {
        let turn = registry.arrivals.turn(&offer.id);
        let _turn = lock(&turn);
        let note = registry
            .ledger
            .load::<Incoming>(&offer.id)?
            .filter(|note| note.phase == Arrival::Receiving);
        let note = note.ok_or(yagura_migration::Error::Cancelled).about(vm.name())?;
        registry
            .ledger
            .save(&offer.id, &Incoming { phase: Arrival::Ready, resume, epoch, ..note })?;
    }
    reply(channel, Reply::Ok(true))?;
    match next_within(channel, (IDLE_TIMEOUT, "its verdict"), || Duration::MAX)? {
        Request::Verdict(verdict) => Ok(verdict),
        _ => Err(Protocol("a verdict was expected")).about(SOURCE),
    }
}

fn heed(registry: &Arc<Registry>, verdict: &Verdict, channel: &mut Channel) -> Result<(), Error> {
    let id = checked(&verdict.id)?;
    // The source is told as soon as the guest runs, and may be gone by then.
    let mut told = Ok(());
    advance(
        registry,
        id,
        |phase| phase.told(verdict.commit),
        |fate| told = reply(channel, Reply::Fate(fate.into())),
    )?;
    let wait = (IDLE_TIMEOUT, "it to drop its copy");
    if let Request::Done(_) = told.and_then(|()| next_within(channel, wait, || Duration::MAX))? {
        registry.ledger.remove::<Incoming>(id);
    }
    reply(channel, Reply::Ok(true))
}

/// After an error, a lost link or a crash: does all that needs no word from the source.
pub fn finish_later(registry: &Arc<Registry>, id: &str) {
    let id = id.to_owned();
    in_background(registry, move |registry| {
        persevere("finish an arrival", || advance(registry, &id, Arrival::interrupted, drop));
    });
}

/// Gives the verdict that the source owes. Returns whether one was awaited.
pub fn overrule(registry: &Arc<Registry>, id: &str, keep: bool) -> Result<bool, Error> {
    let mut was_ready = false;
    let step = |phase: Arrival| {
        was_ready = phase == Arrival::Ready;
        if was_ready { phase.told(keep) } else { phase }
    };
    advance(registry, id, step, drop).map(|()| was_ready)
}

/// Writes down the phase that `step` leads to, and makes the VM match it.
fn advance(
    registry: &Arc<Registry>,
    id: &str,
    step: impl FnOnce(Arrival) -> Arrival,
    announce: impl FnOnce(Fate),
) -> Result<(), Error> {
    let turn = registry.arrivals.turn(id);
    let _turn = lock(&turn);
    let note = registry.ledger.load::<Incoming>(id)?;
    let Some(note) = note.filter(|note| note.boot == boot() || note.phase.fate() != Fate::Unknown)
    else {
        // It may have been dropped while its QEMU was still starting.
        block_on(registry.remove_moving(id))?;
        announce(Fate::Unknown);
        return Ok(());
    };
    let mut phase = step(note.phase);
    let vm = if phase == Arrival::Dropped { None } else { registry.moving(id)? };
    if vm.is_none() {
        phase = note.phase.died();
    }
    let enter = |phase| registry.ledger.save(id, &Incoming { phase, ..note.clone() });
    if phase != note.phase {
        enter(phase)?;
    }
    if let Some(vm) = vm.as_ref().filter(|_| phase == Arrival::Running && note.resume) {
        match block_on(vm.qmp.run("cont")) {
            // It cannot take up its disks, say. Then it has not run, and the source's copy is good.
            Err(error @ yagura_qemu::Error::Refused { .. })
                if note.phase != Arrival::Running
                    && block_on(vm.qmp.status()).is_ok_and(|status| status == "paused") =>
            {
                tracing::error!(vm = vm.name(), %error, "cannot run a VM that has arrived");
                phase = Arrival::Dropped;
                enter(phase)?;
            }
            resumed => resumed.map(drop).about(vm.name())?,
        }
    }
    if phase == Arrival::Dropped {
        block_on(registry.remove_moving(id))?;
        // Before it was ready, no source can have committed, and none needs an answer.
        if note.phase == Arrival::Receiving {
            registry.ledger.remove::<Incoming>(id);
        }
    }
    announce(phase.fate());
    if phase != Arrival::Running {
        return Ok(());
    }
    if note.resume {
        // A pause from now on is someone else's, which another attempt must not undo.
        registry.ledger.save(id, &Incoming { phase, resume: false, ..note.clone() })?;
    }
    // Also for one that has ended by now: the source forgets its definition.
    if let Some(record) = registry.record_of_move(id) {
        block_on(domain::define(registry, &record))?;
    }
    vm.map_or_else(|| registry.unmark_stopped(id), |vm| settle_in(&vm, &note))
}

fn settle_in(vm: &Arc<Vm>, note: &Incoming) -> Result<(), Error> {
    tracing::info!(vm = vm.name(), "arrived");
    if let Some(link) = &vm.link {
        // It has backed off while the guest was on its way.
        link.hurry();
    }
    if note.resume && (!vm.record().spec.networks.is_empty() || vm.record().adopted.is_some()) {
        // So that switches learn where it is. QEMU's own first announcement came before it ran.
        let rounds = serde_json::json!({ "initial": 50, "max": 550, "rounds": 5, "step": 100 });
        let _ = block_on(vm.qmp.execute("announce-self", rounds));
    }
    block_on(vm.qmp.end_migration()).about(vm.name())?;
    vm.start_evicting(note.epoch)?;
    vm.change_record(Record::settle)
}
