//! Finds out, for each VM that runs on this host, whether it can be migrated and split.

use std::path::PathBuf;
use std::sync::Arc;

use yagura_api::Job;
use yagura_migration::protocol::PendingMigration;

use super::planner::Guest;
use crate::features::migration::plan::{HAS_DUPLICATE, UNFINISHED_MIGRATION};
use crate::features::migration::running::RunningVm;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::vm::migration_method::Method;
use crate::vm::qemu::examine;
use crate::vm::record::{Owner, Record};
use crate::vm::registry::Registry;

pub enum Candidate {
    /// With the job that must end before it can be migrated, and its record as that will leave it.
    Movable {
        guest: Guest,
        record: Arc<Record>,
        disks: Vec<PathBuf>,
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
        job => job,
    };
    let (record, split_blocker, disks) = match check(&registry, &vm, job.as_ref()).await {
        Ok(checked) => checked,
        Err(error) => return Candidate::Stuck(error.to_string()),
    };
    let adopted = record.adopted.as_ref();
    // A whole migration restores the backing that a split has replaced.
    let before_split = adopted.and_then(|adopted| adopted.before_split.as_ref());
    let guest = Guest {
        name: vm.name,
        uuid: adopted.and_then(|it| it.owner.domain()).map(|domain| domain.listed.uuid_text()),
        memory: vm.memory_bytes,
        huge_pages: before_split.map_or(vm.huge_pages, |it| it.xml.huge_pages()),
        split_blocker,
        ..Guest::default()
    };
    Candidate::Movable { guest, record, disks, job: job.map(|job| job.id) }
}

/// What a VM's record will be once its job has succeeded.
fn after_job(record: &Record, job: &Job, config: &Config) -> Record {
    let mut record = record.clone();
    match (&*job.kind, &mut record.split) {
        ("unsplit", _) => (record.split, record.has_duplicate) = (None, false),
        ("keep", Some(split)) => split.keep_bytes = job.main_bytes,
        ("drain", Some(split)) => {
            let drained = split.stores.iter_mut().filter(|it| config.store_name(it) == job.to());
            drained.for_each(String::clear);
        }
        _ => {}
    }
    record
}

/// Returns the VM's record, why it cannot be split, and its disks. The migration itself checks more.
async fn check(
    registry: &Registry,
    vm: &RunningVm,
    job: Option<&Job>,
) -> Result<(Arc<Record>, Option<String>, Vec<PathBuf>), Error> {
    let (name, config) = (&vm.name, &registry.config);
    let refuse = |why: &str| Err(Error::CannotMigrate(name.clone(), why.into()));
    let (record, vmm, ram_file, _events) = match vm.unadopted.clone() {
        Some(domain) => {
            registry.check_name(name)?;
            let owner = Owner::Libvirt { uri: config.libvirt.clone(), domain };
            let (record, process) = examine::examine(config, name, owner).await?;
            let ram_file = process.shared_file(record.spec.memory_bytes()).unwrap_or_default();
            let (vmm, events) =
                process.connect(record.endpoint(), &registry.dir(name)).await.about(name)?;
            (Arc::new(record), vmm, ram_file, Some(events))
        }
        None => {
            let live = registry.live(name)?;
            (live.record(), live.vmm.clone(), live.record().ram_file.clone(), None)
        }
    };
    let future = job.map_or(record.clone(), |job| after_job(&record, job, config).into());
    if record.spec.is_opaque() {
        return Err(Error::Opaque(name.clone()));
    }
    if record.adopted.as_ref().is_some_and(|adopted| matches!(adopted.owner, Owner::Qmp(_))) {
        return refuse(
            "the VM was adopted with --qmp. Move it with the program that started it, or stop it",
        );
    }
    if let Some(PendingMigration::Out(_)) = record.migration {
        return refuse(UNFINISHED_MIGRATION);
    }
    if future.has_duplicate {
        return refuse(HAS_DUPLICATE);
    }
    let inventory = vmm.inventory(&record.spec).await.about(name)?;
    let has_dimms =
        record.adopted.is_some() && !vmm.hotplugged_memory().await.about(name)?.is_empty();
    let method = Method::of(&record, &ram_file, &inventory, has_dimms)?;
    let doctor = |why: String| format!("{why}. See `yagura doctor {name}`");
    if let Some(why) = method.migration_obstacle {
        return refuse(&doctor(why));
    }
    let disks = inventory.disks.into_iter().map(|disk| disk.path).collect();
    Ok((future, method.split_obstacle.map(doctor), disks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_is_planned_as_its_job_will_leave_it() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/vm-format-1-split.json");
        let record: Record = crate::host::stored::load(file.as_ref(), 1).unwrap();
        let store = record.stores().next().unwrap();
        let after = |kind: &str| {
            let job =
                Job { kind: kind.into(), to: Some(store.into()), main_bytes: 7, ..Job::default() };
            after_job(&record, &job, &Config::default())
        };
        assert!(after("unsplit").split.is_none());
        assert_eq!(after("keep").split.unwrap().keep_bytes, 7);
        assert!(after("drain").stores().eq(record.stores().skip(1)));
        assert!(after("dry-run").stores().eq(record.stores()));
    }
}
