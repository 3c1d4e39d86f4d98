//! The parts of a migration that are specific to libvirt domains. Each host's own libvirt stops or
//! starts its QEMU.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use yagura_api::peer::Offer;
use yagura_libvirt::{Domain, IncomingMigration, MigrationParams, State};
use yagura_migration::pager::Split;
use yagura_migration::protocol::{PendingMigration, START_TIMEOUT};
use yagura_vmm::spec::VmSpec;
use yagura_vmm::{Accel, Memory, UnsharedReason};

use super::ownership::OwnershipGuard;
use crate::host::config::Config;
use crate::host::error::{About, Context, Error};
use crate::host::preflight;
use crate::vm::instance::Vm;
use crate::vm::qemu::examine;
use crate::vm::record::{AdoptOptions, Owner, Record};
use crate::vm::registry::Registry;

/// The part of the offer that describes a libvirt domain.
#[derive(Deserialize, Serialize)]
pub struct DomainOffer {
    #[serde(rename = "passport")]
    pub params: MigrationParams,
    /// The destination's QEMU cannot be queried before it has loaded the VM, and will have the same
    /// layout.
    memory: Memory,
    #[serde(rename = "wishes")]
    options: AdoptOptions,
}

impl DomainOffer {
    /// `None` for a VM that Yagura started.
    pub async fn of(vm: &Vm) -> Result<Option<Self>, Error> {
        let (name, Some(adopted)) = (vm.name(), vm.record().adopted.clone()) else {
            return Ok(None);
        };
        let unsupported =
            |why: String| Error::Unsupported { vm: name.into(), action: "migrate", why };
        let domain = vm.vmm.domain().ok_or_else(|| {
            unsupported(
                "the VM was adopted with --qmp. Only libvirt domains and VMs from `yagura \
                 vm start` can be migrated"
                    .into(),
            )
        })?;
        // Memory may have been added since the domain was adopted.
        if let Some(why) = vm.vmm.ram_layout().await.about(name)?.unshared {
            return Err(unsupported(why.to_string()));
        }
        if !vm.vmm.hotplugged_memory().await.about(name)?.is_empty() {
            return Err(unsupported(UnsharedReason::SeveralBackEnds.to_string()));
        }
        Ok(Some(Self {
            params: domain.begin().await.about(name)?,
            memory: adopted.memory,
            options: adopted.options,
        }))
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
        let file = process.shared_file(self.memory.bytes).about(&name)?;
        if let Some(why) = split.map_or(Ok(None), |_| preflight::ram_dir_obstacle(&file, true))? {
            return Err(Error::Refused(format!(
                "{name}: {why}. Set memory_backing_dir in the destination's \
                 /etc/libvirt/qemu.conf to a directory on a tmpfs without huge pages, and \
                 restart libvirt there"
            )));
        }
        preflight::check_space(
            &file,
            &spec,
            split.map_or(self.memory.bytes, |split| split.keep_bytes),
            0,
        )?;

        let accel = if offer.accel == Accel::Kvm.name() { Accel::Kvm } else { Accel::Tcg };
        let owner = Owner::Libvirt { uri: config.libvirt.clone(), domain: incoming.listed.clone() };
        let inventory = domain.config().await.about(&name)?;
        let record =
            examine::record(config, spec, accel, (owner, &*process, self.memory), inventory)?;
        let mut record =
            Record { migration: Some(PendingMigration::In(offer.id.clone())), ..record };
        if let Some(adopted) = &mut record.adopted {
            (adopted.options, adopted.definition) = (self.options, self.params.definition);
            adopted.autostart = self.params.autostart;
        }
        Ok((registry.add_adopted(record, process).await?, incoming))
    }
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
    let files = examine::image_files(name, domain).await.unwrap_or_default();
    let _guard = block_in_place(|| OwnershipGuard::new(files));
    match state {
        // libvirt still knows that the domain is an incoming migration.
        State::InTransit if is_incoming => domain.destroy().await,
        _ => domain.stop_as_migrated().await,
    }
}
