//! The parts of a migration that are specific to libvirt domains. Each host's own libvirt stops or
//! starts its QEMU.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use yagura_api::peer::{Definition, Offer};
use yagura_config::Size;
use yagura_libvirt::{
    Domain, DomainMemory, IncomingMigration, MemoryXml, MigrationParams, State,
    without_backing_chains,
};
use yagura_migration::pager::Split;
use yagura_migration::protocol::{PendingMigration, START_TIMEOUT};
use yagura_vmm::spec::VmSpec;
use yagura_vmm::{Accel, Memory, RamBlock, VmmProcess};

use super::capacity::meminfo_bytes;
use super::ownership::OwnershipGuard;
use crate::host::config::Config;
use crate::host::error::{About, Context, Error};
use crate::host::preflight;
use crate::vm::instance::Vm;
use crate::vm::qemu::examine;
use crate::vm::record::{AdoptOptions, MemoryBacking, Owner, Record};
use crate::vm::registry::Registry;

/// The part of the offer that describes a libvirt domain.
#[derive(Deserialize, Serialize)]
pub struct DomainOffer {
    #[serde(rename = "passport")]
    pub params: MigrationParams,
    /// The layout on the destination, whose QEMU cannot be queried before it has loaded the VM.
    memory: Memory,
    #[serde(rename = "wishes")]
    options: AdoptOptions,
    #[serde(default)]
    before_split: Option<MemoryBacking>,
    /// How much memory it takes up now, apart from huge pages.
    #[serde(default)]
    used_bytes: u64,
}

/// What the source needs to know of a domain besides its offer.
pub struct OutgoingDomain {
    /// As it runs on this host.
    pub xml: String,
    pub blocks: Vec<RamBlock>,
    pub has_dimms: bool,
    /// Whether the destination's RAM can only be filled through QEMU's stream.
    pub is_loaded_by_stream: bool,
    /// How the domain will differ on the destination.
    pub changes: Vec<String>,
    /// As it was offered.
    definition: Definition,
    flattened_bases: Vec<PathBuf>,
}

impl OutgoingDomain {
    /// The domain's persistent definition, if it was edited since the offer. Copying disks can take hours.
    pub async fn new_definition(&self, vm: &Vm) -> Result<Option<Definition>, Error> {
        let Some(domain) = vm.vmm.domain() else { return Ok(None) };
        let now = definition_of(domain, &self.flattened_bases).await.about(vm.name())?;
        Ok(Some(now).filter(|now| *now != self.definition))
    }
}

async fn definition_of(
    domain: &Domain,
    flattened_bases: &[PathBuf],
) -> Result<Definition, yagura_libvirt::Error> {
    let xml = domain.definition().await?.map(|xml| without_backing_chains(&xml, flattened_bases));
    Ok(Definition {
        xml: xml.transpose()?.map(|(xml, _)| xml),
        autostart: domain.has_autostart().await?,
    })
}

impl DomainOffer {
    /// `None` for a VM that Yagura started. `flattened_bases` has the backing file of each disk that is
    /// copied together with its base images.
    pub async fn of(
        vm: &Vm,
        splits: bool,
        flattened_bases: Vec<PathBuf>,
    ) -> Result<Option<(Self, OutgoingDomain)>, Error> {
        let (name, Some(adopted)) = (vm.name(), vm.record().adopted.clone()) else {
            return Ok(None);
        };
        let unsupported =
            |why: &str| Error::Unsupported { vm: name.into(), action: "migrate", why: why.into() };
        let domain = vm.vmm.domain().ok_or_else(|| {
            unsupported(
                "the VM was adopted with --qmp. Only libvirt domains and VMs from `yagura \
                 vm start` can be migrated",
            )
        })?;
        let here = vm.vmm.ram_layout().await.about(name)?;
        // Release 0.1.0 put more than ten NUMA nodes in another order.
        if here.pieces != adopted.memory.pieces {
            return Err(unsupported(
                "its memory is not laid out as it was when it was adopted. Run `yagura vm forget`, \
                 and adopt it again",
            ));
        }
        let mut params = domain.begin().await.about(name)?;
        let (xml, blocks) = (params.xml.clone(), here.blocks.clone());
        let layout = Memory { blocks: here.blocks, ..adopted.memory };
        let (mut before_split, mut changes) = (adopted.before_split, Vec::new());
        let mut memory = layout.clone();
        if splits {
            let paged;
            (paged, changes) = MemoryXml::for_paging(&xml, layout.bytes).about(name)?;
            if !changes.is_empty() {
                params.xml = paged.apply(&xml).about(name)?;
                memory = Memory { unshared: None, pieces: Vec::new(), ..memory };
                before_split
                    .get_or_insert(MemoryBacking { xml: MemoryXml::of(&xml).about(name)?, layout });
            }
        } else if let Some(before) = before_split.take() {
            (params.xml, memory) = (before.xml.apply(&xml).about(name)?, before.layout);
            changes.push("its RAM is backed as it was before it was split".into());
        }
        if !flattened_bases.is_empty() {
            // Only the live XML has the backing chains that libvirt has read from the images.
            let live = domain.live_xml().await.about(name)?;
            let (_, found) = without_backing_chains(&live, &flattened_bases).about(name)?;
            if found != flattened_bases.len() {
                let why = "a base image has other contents on the destination, and the domain's XML \
                    does not name it by its path. Put the source's base images at the same paths there";
                return Err(Error::CannotMigrate(name.into(), why.into()));
            }
            (params.xml, _) = without_backing_chains(&params.xml, &flattened_bases).about(name)?;
        }
        let definition = definition_of(domain, &flattened_bases).await.about(name)?;
        (params.definition, params.autostart) = (definition.xml.clone(), definition.autostart);
        memory.pieces.iter_mut().for_each(|[address, ..]| *address = 0);
        let has_dimms = !vm.vmm.hotplugged_memory().await.about(name)?.is_empty();
        let remote_bytes = vm.pager().map_or(0, |pager| pager.stats().remote_bytes);
        let used_bytes = vm.report().paging.map_or(0, |it| it.resident_bytes) + remote_bytes;
        let has_huge_pages = DomainMemory::parse(&params.xml).about(name)?.huge_pages.is_some();
        let used_bytes = if has_huge_pages { 0 } else { used_bytes };
        let is_loaded_by_stream = memory.unshared.is_some();
        Ok(Some((
            Self { params, memory, options: adopted.options, before_split, used_bytes },
            OutgoingDomain {
                xml,
                blocks,
                has_dimms,
                is_loaded_by_stream,
                changes,
                definition,
                flattened_bases,
            },
        )))
    }

    /// How much it counts against `max_vm_memory`, if it is not split.
    pub fn counted_bytes(&self) -> Result<u64, Error> {
        let memory = DomainMemory::parse(&self.params.xml).about(&self.params.name)?;
        Ok(if memory.huge_pages.is_some() { 0 } else { memory.bytes })
    }

    /// Refuses a domain for which this host would have to kill a process. Like libvirt, it allows
    /// overcommitment.
    pub fn check_memory(&self, name: &str, split: Option<&Split>) -> Result<(), Error> {
        let needed = split.map_or(self.used_bytes, |split| split.keep_bytes);
        let (path, keys) = (Path::new("/proc/meminfo"), ["MemAvailable:", "SwapFree:"]);
        let meminfo = std::fs::read_to_string(path).at(path)?;
        match keys.iter().filter_map(|key| meminfo_bytes(&meminfo, key)).sum::<u64>() {
            free if free < needed => Err(Error::Refused(format!(
                "{name}: its memory needs {}, but the destination has only {} available. Pass a \
                 smaller --keep, or free some memory there",
                Size(needed),
                Size(free)
            ))),
            _ => Ok(()),
        }
    }

    /// Has libvirt start a QEMU that waits for the domain. That QEMU exits if the returned handle
    /// is dropped.
    pub async fn admit(
        self,
        registry: &Arc<Registry>,
        offer: &Offer,
        spec: VmSpec,
        split: Option<&Split>,
    ) -> Result<(Arc<Vm>, IncomingMigration), Error> {
        let (config, name) = (&registry.config, spec.name.clone());
        registry.check_name(&name)?;
        let incoming = IncomingMigration::prepare(&config.libvirt, &self.params, START_TIMEOUT)
            .await
            .about(&name)?;
        let domain = Domain::new(config.libvirt.clone(), incoming.listed.clone());
        let process = examine::domain_process(&name, &domain)?;
        if self.memory.unshared.is_none() {
            block_in_place(|| prepare_ram_file(&process, &spec, split))?;
        }

        let accel = if offer.accel == Accel::Kvm.name() { Accel::Kvm } else { Accel::Tcg };
        let owner = Owner::Libvirt { uri: config.libvirt.clone(), domain: incoming.listed.clone() };
        let inventory = domain.config().await.about(&name)?;
        let record =
            examine::record(config, spec, accel, (owner, &*process, self.memory), inventory)?;
        let mut record =
            Record { migration: Some(PendingMigration::In(offer.id.clone())), ..record };
        if let Some(adopted) = &mut record.adopted {
            (adopted.options, adopted.definition) = (self.options, self.params.definition);
            (adopted.autostart, adopted.before_split) = (self.params.autostart, self.before_split);
        }
        Ok((registry.add_adopted(record, process).await?, incoming))
    }
}

/// Makes sure that the shared RAM of a QEMU that waits for a domain has room, and for a split can be
/// paged.
fn prepare_ram_file(
    process: &Arc<dyn VmmProcess>,
    spec: &VmSpec,
    split: Option<&Split>,
) -> Result<(), Error> {
    let (name, bytes) = (&spec.name, spec.memory_bytes());
    let mut file = process.shared_file(bytes).about(name)?;
    if split.is_some() && preflight::ram_dir_obstacle(&file, true)?.is_some() {
        process.clone().ram_mapping(&file).and_then(|it| it.replace_with_memfd()).about(name)?;
        file = process.shared_file(bytes).about(name)?;
        if let Some(why) = preflight::ram_dir_obstacle(&file, true)? {
            return Err(Error::Refused(format!(
                "{name}: {why}. On the destination, write `never` to \
                 /sys/kernel/mm/transparent_hugepage/shmem_enabled"
            )));
        }
    }
    preflight::check_space(&file, spec, split.map_or(bytes, |split| split.keep_bytes), 0)
}

/// Once the domain runs on this host for good, restores its persistent definition and autostart
/// flag.
pub async fn define(config: &Config, record: &Record) -> Result<(), Error> {
    let (vm, Some(adopted)) = (&record.spec.name, &record.adopted) else { return Ok(()) };
    let Some((domain, xml)) = adopted.owner.domain().zip(adopted.definition.as_ref()) else {
        return Ok(());
    };
    match domain.define(xml).await {
        Err(error @ yagura_libvirt::Error::Refused { .. }) => {
            let file = config.state_dir.join(format!("{vm}.xml"));
            std::fs::write(&file, xml).at(&file)?;
            tracing::error!(vm, %error, definition = %file.display(), "libvirt refused to define a migrated domain, so it stays transient. Its XML was \
                 saved for `virsh define`. Correct that file, and run `virsh define` on it");
            Ok(())
        }
        Ok(()) => domain.set_autostart(adopted.autostart).await.about(vm),
        failed => failed.about(vm),
    }
}

/// Stops this host's copy of a domain, and leaves the disks to the other host's copy. It is
/// idempotent.
pub async fn stop_copy(
    name: &str,
    domain: &Domain,
    is_incoming: bool,
) -> Result<(), yagura_libvirt::Error> {
    let state = match domain.state().await {
        Err(yagura_libvirt::Error::Refused { .. }) | Ok(State::Off) => return Ok(()),
        state => state?,
    };
    // QEMU's monitor is unreachable only during an incoming migration, when no file needs the
    // guard.
    let files = examine::image_files(name, domain).await.unwrap_or_else(|error| {
        if !is_incoming {
            tracing::warn!(%error, "cannot list the disks of a domain that has migrated. Check that \
                 those on shared storage still belong to QEMU's user");
        }
        Vec::new()
    });
    let _guard = block_in_place(|| OwnershipGuard::new(files));
    match state {
        // libvirt still knows that the domain is an incoming migration.
        State::InTransit if is_incoming => domain.destroy().await,
        _ => domain.stop_as_migrated().await,
    }
}
