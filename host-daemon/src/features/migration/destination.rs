//! Receives a VM's disks, memory and devices, for the protocol's destination side.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use yagura_api::channel::Channel;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::{
    Capacity, Definition, DeviceState, Digests, Disk, ImageData, JoinDisk, Load, Offer,
};
use yagura_libvirt::{Hypervisor, IncomingMigration};
use yagura_migration::pager::Split;
use yagura_migration::protocol::{self, Destination, Reception, Result};
use yagura_migration::{PageKeys, Receiver, Secret, Sink};
use yagura_vmm::spec::{AccelChoice, VmSpec, is_valid_name};
use yagura_vmm::{Accel, IncomingStream};

use super::admission::Admission;
use super::disks::{Finding, IncomingDisks};
use super::domain::DomainOffer;
use super::host::{Migrations, Receivers};
use super::{capacity, disks};
use crate::host::config::Config;
use crate::host::error::{About, Context, Error};
use crate::host::preflight;
use crate::host::sync::{block_on, lock};
use crate::vm::feature::parse_offered;
use crate::vm::instance::Vm;
use crate::vm::introspector::KernelHint;
use crate::vm::qemu::launch::IncomingVm;

/// How much of the hypervisor's stream may be buffered until the last pages have arrived.
const MAX_BUFFERED_BYTES: usize = 512 << 20;

impl Migrations {
    /// Serves one connection from another daemon. It blocks.
    pub fn serve_peer(&self, channel: Channel, peer: SocketAddr) {
        if let Err(error) = protocol::serve_peer(self, channel) {
            tracing::info!(%peer, %error, "an incoming migration was interrupted");
        }
    }
}

fn violation(what: &'static str) -> Error {
    Error::Migration("the source".into(), yagura_migration::Error::Protocol(what))
}

fn other_image(vm: &str, index: u32, disk: &Disk) -> protocol::Error {
    let refusal = Error::Refused(format!("{vm}: {}", disks::mismatch_message(disk))).into();
    match disk.copy {
        Some(_) => protocol::Error::OtherImage { disk: index, refusal: Box::new(refusal) },
        // Release 0.1.0 understands only a plain refusal.
        None => refusal,
    }
}

impl Destination for Migrations {
    type Reception = Checked;

    fn check_offer(&self, offer: &Offer, link: &Channel) -> Result<Checked> {
        let config = &self.registry.config;
        let secret = offer.secret[..].try_into().map(Secret);
        let secret = secret.map_err(|_| violation("the secret is not 32 bytes long"))?;
        let mut spec: VmSpec = parse_offered(&offer.spec)?;
        let split = offer.split.as_deref().map(parse_offered).transpose()?;
        let domain = offer.domain.as_deref().map(parse_offered).transpose()?;
        if !is_valid_name(&spec.name) {
            return Err(violation("the VM's name is invalid").into());
        }
        spec.accel =
            if offer.accel == Accel::Kvm.name() { AccelChoice::Kvm } else { AccelChoice::Tcg };

        let refuse = |why| Error::Refused(format!("{}: {why}", spec.name));
        let pages_in_ram_dir = split.is_some() && domain.is_none();
        obstacle(config, offer, &spec, pages_in_ram_dir)?.map_or(Ok(()), |why| Err(refuse(why)))?;
        // Before any image is copied for nothing.
        self.registry.check_name(&spec.name)?;
        domain
            .iter()
            .try_for_each(|it: &DomainOffer| it.check_memory(&spec.name, split.as_ref()))?;
        let whole = domain.as_ref().map_or(Ok(spec.memory_bytes()), DomainOffer::counted_bytes)?;
        let bytes = split.as_ref().map_or(whole, |split: &Split| split.keep_bytes);
        let _admission = self.admissions.admit(&self.registry, &spec.name, bytes)?;
        let (mut copies, mut missing) = (Vec::new(), BTreeMap::new());
        for (index, disk) in (0..).zip(offer.disks.iter().chain(&offer.nvram)) {
            if disk.read_only_inode.is_some() {
                disks::claim(disk.path.as_ref())?;
            }
            match disks::check(disk).map_err(refuse)? {
                Finding::Usable => {}
                Finding::OtherFile => copies.push(index),
                Finding::OtherContents => return Err(other_image(&spec.name, index, disk)),
                Finding::Missing => _ = missing.insert(index, disk.clone()),
            }
        }
        let owner = match domain.is_some() && !missing.is_empty() {
            true => {
                block_on(Hypervisor::new(config.libvirt.clone()).daemon_uid()).about(&spec.name)?
            }
            false => rustix::process::geteuid().as_raw(),
        };
        let disks = IncomingDisks::new(&spec.name, &offer.id, missing, owner)?;
        offer.watch.iter().try_for_each(|watch| self.watch.check(config, &spec.name, watch))?;
        let (host, offer, peer) = (self.clone(), offer.clone(), link.peer().ok());
        Ok(Checked {
            host,
            offer,
            peer,
            secret,
            spec,
            split,
            domain,
            copies,
            started: None,
            disks,
            _admission,
        })
    }

    fn capacity(&self) -> Result<Capacity> {
        Ok(capacity::of_this_host(&self.registry)?)
    }

    fn receive_pages(&self, id: &str, channel: Channel) -> Option<Channel> {
        let Some(receivers) = lock(&self.receivers).get(id).cloned() else { return Some(channel) };
        receivers.pages.serve(channel);
        None
    }

    fn receive_disk(&self, JoinDisk { id, disk }: &JoinDisk, channel: Channel) -> Option<Channel> {
        let Some(receivers) = lock(&self.receivers).get(id).cloned() else { return Some(channel) };
        receivers.disks.serve(*disk, channel, &|| receivers.pages.note_activity())
    }
}

/// Why this host cannot run the VM, apart from its disks.
fn obstacle(
    config: &Config,
    offer: &Offer,
    spec: &VmSpec,
    pages_in_ram_dir: bool,
) -> Result<Option<String>, Error> {
    if let Some(file) = spec.kernel.iter().chain(&spec.initrd).find(|file| !file.exists()) {
        return Ok(Some(format!(
            "{} does not exist on the destination. Copy it to the same path there",
            file.display()
        )));
    }
    let ours = preflight::cpu_flags();
    let lacking: Vec<_> =
        offer.cpu_flags.iter().filter(|flag| !ours.contains(flag)).cloned().collect();
    if !lacking.is_empty() {
        return Ok(Some(format!(
            "the destination's CPU lacks {}. Give the VM a `cpu` model that both hosts support",
            lacking.join(", ")
        )));
    }
    let why = pages_in_ram_dir.then(|| preflight::ram_dir_obstacle(&config.ram_dir, true));
    Ok(why.transpose()?.flatten().map(|why| {
        format!(
            "{why}. Set `ram_dir` in the destination daemon's config to a directory on a tmpfs \
             without huge pages"
        )
    }))
}

/// An offer that this host can accept.
pub struct Checked {
    host: Migrations,
    offer: Offer,
    peer: Option<SocketAddr>,
    secret: Secret,
    spec: VmSpec,
    split: Option<Split>,
    domain: Option<DomainOffer>,
    /// The indexes of the disks that must be compared by digest.
    copies: Vec<u32>,
    started: Option<Started>,
    disks: IncomingDisks,
    _admission: Admission,
}

/// A hypervisor that waits for the VM.
struct Started {
    vm: Arc<Vm>,
    target: StreamTarget,
    buffered: Vec<u8>,
    pages: PageStreams,
}

/// Where the hypervisor's stream is written.
enum StreamTarget {
    Direct(UnixStream),
    Libvirt(IncomingMigration, Arc<dyn IncomingStream>),
}

/// While this lives, the source can open connections that carry pages or disks.
struct PageStreams {
    host: Migrations,
    id: String,
    receiver: Arc<Receiver>,
}

impl Drop for PageStreams {
    fn drop(&mut self) {
        lock(&self.host.receivers).remove(&self.id);
        self.receiver.close();
    }
}

const NOT_STARTED: &str = "`start` comes first";

impl Checked {
    fn start_hypervisor(&mut self) -> Result<(Arc<Vm>, Option<IncomingMigration>), Error> {
        let (registry, offer, spec) = (&self.host.registry, &self.offer, self.spec.clone());
        if let Some(domain) = self.domain.take() {
            if !self.disks.missing().0.is_empty() {
                let libvirt = Hypervisor::new(registry.config.libvirt.clone());
                block_on(libvirt.refresh_pools_of(&domain.params.xml)).about(&spec.name)?;
            }
            let (vm, incoming) =
                block_on(domain.admit(registry, offer, spec, self.split.as_ref()))?;
            return Ok((vm, Some(incoming)));
        }
        let incoming = IncomingVm {
            id: offer.id.clone(),
            machine_type: offer.machine_type.clone(),
            qemu_version: (offer.qemu_major, offer.qemu_minor),
            keep_bytes: self.split.as_ref().map(|split| split.keep_bytes),
        };
        Ok((block_on(registry.clone().start(spec, Some(incoming)))?, None))
    }
}

fn failed_load(vm: &Vm, symptom: impl Into<yagura_vmm::Cause>) -> Error {
    Error::Vmm(vm.name().into(), block_on(vm.vmm.explain_failed_load(symptom.into())))
}

impl Reception for Checked {
    fn disks_to_compare(&self) -> Vec<u32> {
        self.copies.clone()
    }

    fn digests(&self) -> Result<(Digests, Duration)> {
        let copies: Vec<&Disk> =
            self.copies.iter().map(|&index| &self.offer.disks[index as usize]).collect();
        let sha256 = disks::digests(&self.spec.name, &copies, || Ok(()))?;
        Ok((Digests { sha256 }, disks::digest_timeout(&copies)))
    }

    fn disk_mismatch(&self, disk: u32) -> protocol::Error {
        other_image(&self.spec.name, disk, &self.offer.disks[disk as usize])
    }

    fn missing_disks(&self) -> (Vec<u32>, Vec<PathBuf>) {
        self.disks.missing()
    }

    fn add_image_data(&mut self, data: ImageData) -> Result<()> {
        Ok(self.disks.add(data)?)
    }

    fn start(&mut self) -> Result<Reply> {
        self.disks.publish()?;
        let (vm, incoming) = self.start_hypervisor()?;
        let (Self { host, offer, secret, .. }, name) = (&*self, vm.name());
        offer.watch.iter().try_for_each(|watch| host.watch.import(&vm, watch))?;
        let peer = self.peer.map(tracing::field::display);
        tracing::info!(target: "audit", vm = name, peer, what = "arrive", "audit");

        let split = |split| vm.paging.split(split, secret, offer.epoch);
        let pager = self.split.clone().map(split).transpose()?;
        let (accepted, target) = match incoming {
            Some(incoming) => {
                let record = vm.record();
                let memory =
                    record.adopted.iter().map(|it| &it.memory).find(|it| it.unshared.is_some());
                let ram = memory.map(|memory| (&*offer.machine_type, &memory.blocks[..]));
                let stream = vm.process.incoming_stream(ram).about(name)?;
                (Reply::Cookie(incoming.cookie.clone()), StreamTarget::Libvirt(incoming, stream))
            }
            None => {
                // A paused VM must activate its disks now, since nothing would activate them later.
                let stream = block_on(vm.vmm.start_incoming(!offer.paused)).about(name)?;
                (Reply::Ok(true), StreamTarget::Direct(stream))
            }
        };
        let sink = match (vm.ram.shared(), &target) {
            (Err(_), StreamTarget::Libvirt(_, stream)) => Sink::Stream(stream.clone()),
            (file, _) => Sink::File { file: file.about(name)?.clone(), pager },
        };
        let receiver = Receiver::new(PageKeys::new(secret, &offer.space), offer.epoch, sink);
        let receiver = Arc::new(receiver.about(name)?);
        let receivers = Receivers { pages: receiver.clone(), disks: self.disks.servers.clone() };
        lock(&host.receivers).insert(offer.id.clone(), receivers);
        let pages = PageStreams { host: host.clone(), id: offer.id.clone(), receiver };
        self.started = Some(Started { vm, target, buffered: Vec::new(), pages });
        Ok(accepted)
    }

    fn idle_time(&self) -> Duration {
        self.started.as_ref().expect(NOT_STARTED).pages.receiver.idle_time()
    }

    fn add_baseline(&mut self, piece: &[u8]) -> Result<()> {
        let vm = &self.started.as_ref().expect(NOT_STARTED).vm;
        let Some(path) = self.host.watch.file(vm) else { return Ok(()) };
        let file = File::options().append(true).create(true).open(&path);
        Ok(file.and_then(|mut file| file.write_all(piece)).at(&path)?)
    }

    fn add_device_state(&mut self, DeviceState { data, held }: DeviceState) -> Result<()> {
        let Started { vm, target, buffered, .. } = self.started.as_mut().expect(NOT_STARTED);
        match target {
            StreamTarget::Direct(stream) if !held && buffered.is_empty() => {
                stream.write_all(&data).map_err(|error| failed_load(vm, error))?
            }
            StreamTarget::Libvirt(_, stream) if !held && buffered.is_empty() => {
                stream.write_state(&data).about(vm.name())?
            }
            _ if buffered.len() < MAX_BUFFERED_BYTES => buffered.extend(data),
            _ => return Err(violation("the state of the devices is too large").into()),
        }
        Ok(())
    }

    fn load(mut self, load: Load) -> Result<()> {
        let Load { cookie, kernel_hint, verification, holds, definition, .. } = load;
        let Started { vm, target, buffered, pages } = self.started.expect(NOT_STARTED);
        pages.receiver.finish().about(vm.name())?;
        drop(pages);
        self.disks.finish()?;
        vm.pager().zip(verification).inspect(|(pager, known)| pager.set_verification(known));
        holds.iter().try_for_each(|holds| self.host.holds.import(&vm, holds))?;
        kernel_hint.into_iter().for_each(|offset| KernelHint { offset }.save(&vm.dir));
        if let Some(Definition { xml, autostart }) = definition {
            vm.change_record(|record| {
                if let Some(adopted) = &mut record.adopted {
                    (adopted.definition, adopted.autostart) = (xml, autostart);
                }
            })?;
        }
        match target {
            StreamTarget::Direct(mut stream) => {
                stream.write_all(&buffered).map_err(|error| failed_load(&vm, error))?;
                block_on(vm.vmm.wait_until_migrated()).map_err(|error| failed_load(&vm, error))?
            }
            StreamTarget::Libvirt(incoming, stream) => {
                let (written, timeout) =
                    (stream.write_state(&buffered), vm.config.switchover_timeout.get().0);
                drop(stream);
                // libvirt's error takes precedence, since it includes QEMU's message.
                block_on(incoming.finish(&cookie, timeout)).about(vm.name())?;
                written.about(vm.name())?
            }
        }
        Ok(())
    }
}
