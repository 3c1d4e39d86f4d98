//! Finds out, for each VM that runs on this host, whether it can be migrated and split.

use std::sync::Arc;

use yagura_api::Job;
use yagura_migration::protocol::PendingMigration;

use super::planner::Guest;
use crate::features::migration::running::RunningVm;
use crate::host::error::Error;
use crate::vm::qemu::examine;
use crate::vm::record::{Owner, Record};
use crate::vm::registry::Registry;

pub enum Candidate {
    /// With the job that must end before it can be migrated.
    Movable {
        guest: Guest,
        record: Arc<Record>,
        job: Option<u64>,
    },
    /// This job is migrating it.
    Leaving(Box<Job>),
    Stuck(String),
}

/// It changes nothing.
pub async fn examine(registry: Arc<Registry>, vm: RunningVm) -> Candidate {
    let is_its = |job: &Job| job.vm == vm.name && job.state == "running" && vm.unadopted.is_none();
    let job = match registry.jobs.list().into_iter().find(is_its) {
        Some(job) if job.kind == "migrate" => return Candidate::Leaving(job.into()),
        job => job.map(|job| job.id),
    };
    match check(&registry, &vm).await {
        Ok((record, split_blocker)) => {
            let domain = record.adopted.as_ref().and_then(|adopted| adopted.owner.domain());
            let guest = Guest {
                name: vm.name,
                uuid: domain.map(|domain| domain.listed.uuid_text()),
                memory: vm.memory_bytes,
                has_huge_pages: vm.has_huge_pages,
                keep: record.split.as_ref().map(|split| split.keep_bytes),
                split_blocker,
            };
            Candidate::Movable { guest, record, job }
        }
        Err(error) => Candidate::Stuck(error.to_string()),
    }
}

/// Returns the VM's record, and why it cannot be split. The migration itself checks more.
async fn check(
    registry: &Registry,
    vm: &RunningVm,
) -> Result<(Arc<Record>, Option<String>), Error> {
    let (name, config) = (&vm.name, &registry.config);
    let refuse = |why: &str| Err(Error::CannotMigrate(name.clone(), why.into()));
    let (record, live) = match vm.unadopted.clone() {
        Some(domain) => {
            registry.check_name(name)?;
            let owner = Owner::Libvirt { uri: config.libvirt.clone(), domain };
            (examine::examine(config, name, owner).await?.0.into(), None)
        }
        None => registry.live(name).map(|live| (live.record(), Some(live)))?,
    };
    if record.spec.is_opaque() {
        return Err(Error::Opaque(name.clone()));
    }
    if record.adopted.as_ref().is_some_and(|adopted| matches!(adopted.owner, Owner::Qmp(_))) {
        return refuse(
            "the VM was adopted with --qmp. Move it with the program that started it, or stop it",
        );
    }
    if let Some(PendingMigration::Out(_)) = record.migration {
        return refuse(
            "the VM's previous migration has not finished yet. Bring the other host's daemon \
             back. If that host has rebooted or is gone for good, see `yagura vm resolve --help`",
        );
    }
    if record.has_duplicate {
        return refuse(
            "a second copy of the VM has run and shares its stored pages. Run `yagura unsplit` first",
        );
    }
    let inventory = match live {
        Some(live) => live.vmm.inventory(&record.spec).await.ok(),
        None => None,
    };
    let doctor = |why: String| format!("{why}. See `yagura doctor {name}`");
    let (migration_blocker, split_blocker) =
        inventory.map(|it| (it.migration_blocker, it.split_blocker)).unwrap_or_default();
    match migration_blocker {
        Some(why) => refuse(&doctor(why)),
        None => {
            let locked = vm.is_locked.then(|| "its memory is locked".into());
            Ok((record, split_blocker.or(locked).map(doctor)))
        }
    }
}
