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
use yagura_migration::protocol::phase::{DestinationPhase, DestinationState};
use yagura_migration::{PageKeys, Receiver, Secret, Sink};
use yagura_qemu::accel::Accel;
use yagura_qemu::spec::{AccelChoice, VmSpec, is_valid_name};
use yagura_watchdog::History;

use super::domain::{self, DomainOffer};
use super::journal::Incoming;
use super::{disks, in_background, retry_with_backoff};
use crate::error::{About, Context, Error};
use crate::introspection::KernelHint;
use crate::launch::IncomingVm;
use crate::record::Record;
use crate::registry::Registry;
use crate::sched::StoredHolds;
use crate::vm::Vm;
use crate::{block_on, lock, preflight, watch};

/// How much of QEMU's migration stream may be buffered until the last pages have arrived.
const MAX_BUFFERED_BYTES: usize = 512 << 20;
/// For how long a source that is still connected may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const SOURCE: &str = "the source";

#[derive(Default)]
pub struct IncomingMigrations {
    receivers: Mutex<HashMap<String, Arc<Receiver>>>,
    locks: Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl IncomingMigrations {
    /// The lock that is held while a migration's journal entry is read, changed and acted on.
    pub(super) fn lock_for(&self, id: &str) -> Arc<Mutex<()>> {
        let mut locks = lock(&self.locks);
        locks.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.into(), Arc::downgrade(&mutex));
        mutex
    }
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn receive_request(channel: &mut Channel) -> Result<Request, Error> {
    let request = channel.receive::<peer::Request>().map_err(yagura_migration::Error::from);
    request.and_then(|request| request.request.ok_or(Protocol("unknown request"))).about(SOURCE)
}

fn reply(channel: &mut Channel, reply: Reply) -> Result<(), Error> {
    channel
        .send(&peer::Reply { reply: Some(reply) }, &[])
        .map_err(yagura_migration::Error::from)
        .about(SOURCE)
}

/// Validates a migration id, which is used as a file name.
fn validate_id(id: &str) -> Result<&str, Error> {
    let is_name = (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_name
        .then_some(id)
        .ok_or(Protocol("the migration id is not 1 to 64 hexadecimal digits"))
        .about(SOURCE)
}

/// Serves one connection from another daemon.
pub fn serve_peer(registry: &Arc<Registry>, mut channel: Channel, peer: SocketAddr) {
    let outcome = match receive_request(&mut channel) {
        Ok(Request::Offer(offer)) => validate_id(&offer.id).and_then(|id| {
            let received = receive(registry, &offer, &mut channel, peer)
                .and_then(|verdict| handle_verdict(registry, &verdict, &mut channel));
            lock(&registry.migrations.receivers).remove(id).inspect(|receiver| receiver.close());
            received.inspect_err(|_| finish_later(registry, id))
        }),
        Ok(Request::Verdict(verdict)) => validate_id(&verdict.id).and_then(|id| {
            handle_verdict(registry, &verdict, &mut channel)
                .inspect_err(|_| finish_later(registry, id))
        }),
        Ok(Request::Join(id)) => {
            let receiver = lock(&registry.migrations.receivers).get(&id).cloned();
            match receiver {
                Some(receiver) => return receiver.serve(channel),
                None => Err(Protocol("no migration with that id is in progress")).about(SOURCE),
            }
        }
        Ok(_) => Err(Protocol("unexpected first request on a connection")).about(SOURCE),
        // `doctor` only tests whether its connection is accepted.
        Err(Error::Migration(_, Link(channel::Error::Closed))) => return,
        Err(error) => Err(error),
    };
    if let Err(error) = outcome {
        tracing::info!(%peer, %error, "an incoming migration was interrupted");
        let _ = reply(&mut channel, Reply::Refused(error.to_string()));
    }
}

/// Where QEMU's migration stream is written.
enum StreamTarget {
    Qemu(UnixStream),
    Libvirt(yagura_libvirt::IncomingMigration),
}

type Admitted = (Arc<Vm>, Option<Split>, Option<yagura_libvirt::IncomingMigration>);

/// Waits for the source's next request, for as long as `idle_time` stays below the timeout.
fn receive_request_within(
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
    receive_request(channel)
}

/// Refuses disks that this host does not have, and asks for the digests of those that it has copies
/// of.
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
    let wait =
        (IDLE_TIMEOUT + disks::digest_timeout(&copies), "the digests of the read-only images");
    let Request::Digests(theirs) = receive_request_within(channel, wait, || Duration::MAX)? else {
        return Err(Protocol("expected the digests of the read-only images")).about(SOURCE);
    };
    match (0..ours.len()).find(|&index| theirs.sha256.get(index) != Some(&ours[index])) {
        Some(index) => Err(refuse(disks::mismatch_message(copies[index]))),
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
            "the destination cannot parse the VM's description, and may need a newer Yagura: {error}"
        ))
    };
    let mut spec: VmSpec = serde_json::from_str(&offer.spec).map_err(too_new)?;
    let split: Option<Split> =
        offer.split.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    let domain_offer: Option<DomainOffer> =
        offer.domain.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    if !is_valid_name(&spec.name) {
        return Err(Protocol("the VM's name is invalid")).about(SOURCE);
    }
    spec.accel = if offer.accel == Accel::Kvm.name() { AccelChoice::Kvm } else { AccelChoice::Tcg };

    let ours = preflight::cpu_flags();
    let lacking: Vec<_> =
        offer.cpu_flags.iter().filter(|flag| !ours.contains(flag)).cloned().collect();
    let mut boot_files = spec.kernel.iter().chain(&spec.initrd);
    let obstacle = boot_files
        .find(|file| !file.exists())
        .map(|file| format!("{} does not exist on the destination", file.display()))
        .or((!lacking.is_empty()).then(|| {
            format!(
                "the destination's CPU lacks {}. Give the VM a `cpu` model that both hosts support",
                lacking.join(", ")
            )
        }))
        .or(split
            .as_ref()
            .filter(|_| domain_offer.is_none())
            .map_or(Ok(None), |_| preflight::ram_dir_obstacle(&registry.config.ram_dir, true))?
            .map(|why| format!("{why}. See `ram_dir` in the daemon's config")));
    obstacle.map_or(Ok(()), |why| Err(Error::Refused(format!("{}: {why}", spec.name))))?;

    check_disks(&spec.name, &offer.disks, channel)?;

    let watched: Option<History> =
        offer.watch.as_deref().map(serde_json::from_str).transpose().map_err(too_new)?;
    watched.iter().try_for_each(|history| {
        watch::probe(&registry.config, &spec.name, &history.settings, registry.monitor)
    })?;

    let entry =
        Incoming { phase: DestinationPhase::Receiving, resume: false, epoch: 0, boot: boot_id() };
    registry.journal.save(&offer.id, &entry)?;
    let incoming = IncomingVm {
        id: offer.id.clone(),
        machine_type: offer.machine_type.clone(),
        qemu_version: (offer.qemu_major, offer.qemu_minor),
        keep_bytes: split.as_ref().map(|split| split.keep_bytes),
    };
    let (vm, arrival) = match domain_offer {
        Some(domain_offer) => block_on(domain_offer.admit(registry, offer, spec, split.as_ref()))
            .map(|(vm, arrival)| (vm, Some(arrival)))?,
        None => (block_on(registry.clone().start(spec, Some(incoming)))?, None),
    };
    watched.iter().try_for_each(|history| watch::save(&vm.dir, history))?;
    Ok((vm, split, arrival))
}

/// Receives the VM's memory and device state, and returns the source's verdict.
fn receive(
    registry: &Arc<Registry>,
    offer: &Offer,
    channel: &mut Channel,
    peer: SocketAddr,
) -> Result<Verdict, Error> {
    let secret = offer.secret[..]
        .try_into()
        .map(Secret)
        .map_err(|_| Protocol("the secret is not 32 bytes long"))
        .about(SOURCE)?;
    let (vm, split, arrival) = admit(registry, offer, channel)?;
    tracing::info!(target: "audit", vm = vm.name(), %peer, what = "arrive", "audit");
    let pager = split.map(|split| vm.split(split, &secret, offer.epoch)).transpose()?;
    let (accepted, mut target) = match arrival {
        Some(arrival) => (Reply::Cookie(arrival.cookie.clone()), StreamTarget::Libvirt(arrival)),
        // A paused VM must activate its disks now, since nothing would activate them later.
        None => (
            Reply::Ok(true),
            StreamTarget::Qemu(block_on(vm.qmp.start_incoming(!offer.paused)).about(vm.name())?),
        ),
    };
    let sink = Sink { file: vm.ram.shared().about(vm.name())?.clone(), pager };
    let receiver = Arc::new(Receiver::new(PageKeys::new(&secret, &offer.space), offer.epoch, sink));
    lock(&registry.migrations.receivers).insert(offer.id.clone(), receiver.clone());
    reply(channel, accepted)?;

    let timeout = IDLE_TIMEOUT.saturating_add(Duration::from_millis(offer.observe_ms));
    let mut buffered = Vec::new();
    let Load { resume, epoch, cookie, kernel_hint, verification, holds } = loop {
        let wait = (timeout, "pages or the state of the devices");
        match (receive_request_within(channel, wait, || receiver.idle_time())?, &mut target) {
            (
                Request::DeviceState(DeviceState { data, held: false }),
                StreamTarget::Qemu(devices),
            ) if buffered.is_empty() => {
                devices
                    .write_all(&data)
                    .map_err(|error| block_on(vm.prefer_qemu_error(error.into())))?;
            }
            (Request::DeviceState(DeviceState { data, .. }), _)
                if buffered.len() < MAX_BUFFERED_BYTES =>
            {
                buffered.extend(data)
            }
            (Request::Baseline(piece), _) => {
                let path = watch::baseline(&vm.dir);
                let file = File::options().append(true).create(true).open(&path);
                file.and_then(|mut file| file.write_all(&piece)).at(&path)?;
            }
            (Request::Load(load), _) => break load,
            _ => return Err(Protocol("expected the state of the devices")).about(SOURCE),
        }
    };
    receiver.close();
    vm.paging.pager().zip(verification).inspect(|(pager, known)| pager.set_verification(known));
    if let Some(holds) = holds {
        let holds = serde_json::from_str::<StoredHolds>(&holds)
            .map_err(|_| Protocol("the list of held processes is malformed"));
        holds.about(SOURCE)?.save(&vm.dir)?;
    }
    kernel_hint.into_iter().for_each(|offset| KernelHint { offset }.save(&vm.dir));
    match target {
        StreamTarget::Qemu(mut devices) => {
            let written = devices.write_all(&buffered).map_err(yagura_qemu::Error::from);
            written
                .and_then(|()| block_on(vm.qmp.wait_until_migrated()))
                .map_err(|error| block_on(vm.prefer_qemu_error(error)))?
        }
        StreamTarget::Libvirt(arrival) => {
            let time = registry.config.switchover_timeout.get().0;
            block_on(arrival.finish(&buffered, &cookie, time)).about(vm.name())?
        }
    }
    {
        let mutex = registry.migrations.lock_for(&offer.id);
        let _guard = lock(&mutex);
        let entry = registry
            .journal
            .load::<Incoming>(&offer.id)?
            .filter(|entry| entry.phase == DestinationPhase::Receiving);
        let entry = entry.ok_or(yagura_migration::Error::Cancelled).about(vm.name())?;
        registry.journal.save(
            &offer.id,
            &Incoming { phase: DestinationPhase::Ready, resume, epoch, ..entry },
        )?;
    }
    reply(channel, Reply::Ok(true))?;
    match receive_request_within(
        channel,
        (IDLE_TIMEOUT, "the decision to commit or abort"),
        || Duration::MAX,
    )? {
        Request::Verdict(verdict) => Ok(verdict),
        _ => Err(Protocol("expected the decision to commit or abort")).about(SOURCE),
    }
}

fn handle_verdict(
    registry: &Arc<Registry>,
    verdict: &Verdict,
    channel: &mut Channel,
) -> Result<(), Error> {
    let id = validate_id(&verdict.id)?;
    // The source is told as soon as the guest runs, and may be gone by then.
    let mut told = Ok(());
    advance(
        registry,
        id,
        |phase| phase.after_verdict(verdict.commit),
        |state| told = reply(channel, Reply::Fate(state.into())),
    )?;
    let wait = (IDLE_TIMEOUT, "confirmation that the migration is finished");
    if let Request::Done(_) =
        told.and_then(|()| receive_request_within(channel, wait, || Duration::MAX))?
    {
        registry.journal.remove::<Incoming>(id);
    }
    reply(channel, Reply::Ok(true))
}

/// After an error, a lost connection or a crash: takes, in the background, every step that does not
/// need the source's verdict.
pub fn finish_later(registry: &Arc<Registry>, id: &str) {
    let id = id.to_owned();
    in_background(registry, move |registry| {
        retry_with_backoff("finish an incoming migration", || {
            advance(registry, &id, DestinationPhase::interrupted, drop)
        });
    });
}

/// Applies the operator's verdict in place of the source's. Returns whether a verdict was awaited.
pub fn resolve(registry: &Arc<Registry>, id: &str, keep: bool) -> Result<bool, Error> {
    let mut was_ready = false;
    let step = |phase: DestinationPhase| {
        was_ready = phase == DestinationPhase::Ready;
        if was_ready { phase.after_verdict(keep) } else { phase }
    };
    advance(registry, id, step, drop).map(|()| was_ready)
}

/// Journals the phase that `step` returns, and brings the VM into line with it.
fn advance(
    registry: &Arc<Registry>,
    id: &str,
    step: impl FnOnce(DestinationPhase) -> DestinationPhase,
    announce: impl FnOnce(DestinationState),
) -> Result<(), Error> {
    let mutex = registry.migrations.lock_for(id);
    let _guard = lock(&mutex);
    let entry = registry.journal.load::<Incoming>(id)?;
    let Some(entry) = entry.filter(|entry| {
        entry.boot == boot_id() || entry.phase.state() != DestinationState::Unknown
    }) else {
        // It may have been dropped while its QEMU was still starting.
        block_on(registry.remove_migrating_vm(id))?;
        announce(DestinationState::Unknown);
        return Ok(());
    };
    let mut phase = step(entry.phase);
    let vm = if phase == DestinationPhase::Dropped { None } else { registry.migrating_vm(id)? };
    if vm.is_none() {
        phase = entry.phase.after_qemu_exit();
    }
    let enter = |phase| registry.journal.save(id, &Incoming { phase, ..entry.clone() });
    if phase != entry.phase {
        enter(phase)?;
    }
    if let Some(vm) = vm.as_ref().filter(|_| phase == DestinationPhase::Running && entry.resume) {
        match block_on(vm.qmp.run("cont")) {
            // For example, QEMU cannot activate the disks. The guest has then not run, so the
            // source's copy is still valid.
            Err(error @ yagura_qemu::Error::Refused { .. })
                if entry.phase != DestinationPhase::Running
                    && block_on(vm.qmp.status()).is_ok_and(|status| status == "paused") =>
            {
                tracing::error!(vm = vm.name(), %error, "cannot resume an incoming VM, so this host's copy is discarded");
                phase = DestinationPhase::Dropped;
                enter(phase)?;
            }
            resumed => resumed.map(drop).about(vm.name())?,
        }
    }
    if phase == DestinationPhase::Dropped {
        block_on(registry.remove_migrating_vm(id))?;
        // The source cannot have committed before the destination was ready, so it needs no answer.
        if entry.phase == DestinationPhase::Receiving {
            registry.journal.remove::<Incoming>(id);
        }
    }
    announce(phase.state());
    if phase != DestinationPhase::Running {
        return Ok(());
    }
    if entry.resume {
        // Any later pause is another program's, and a retry must not undo it.
        registry.journal.save(id, &Incoming { phase, resume: false, ..entry.clone() })?;
    }
    // Define the domain even if it has stopped by now, since the source undefines it.
    if let Some(record) = registry.record_of_migration(id) {
        block_on(domain::define(registry, &record))?;
    }
    vm.map_or_else(|| registry.clear_migration_if_stopped(id), |vm| finish_incoming(&vm, &entry))
}

fn finish_incoming(vm: &Arc<Vm>, entry: &Incoming) -> Result<(), Error> {
    tracing::info!(vm = vm.name(), "the VM was migrated to this host");
    if let Some(link) = &vm.link {
        // The link has backed off during the migration, so reconnect now.
        link.retry_now();
    }
    if entry.resume && (!vm.record().spec.networks.is_empty() || vm.record().adopted.is_some()) {
        // Tell network switches where the guest is now. QEMU's own announcement came before the
        // guest ran.
        let rounds = serde_json::json!({ "initial": 50, "max": 550, "rounds": 5, "step": 100 });
        let _ = block_on(vm.qmp.execute("announce-self", rounds));
    }
    block_on(vm.qmp.end_migration()).about(vm.name())?;
    vm.start_evicting(entry.epoch)?;
    vm.change_record(Record::clear_migration)
}
