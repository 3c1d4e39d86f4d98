//! Authorizes a request to migrate, adopts its domain if necessary, and starts the job.

use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::migrate_request::Keep;
use yagura_api::{Job, MigrateRequest};
use yagura_migration::Progress;

use super::access::Caller;
use super::daemon::Daemon;
use crate::features::migration::{self, MigrateOptions, stores};
use crate::host::config::{AdoptAll, Config};
use crate::host::error::Error;
use crate::host::sync::block_on;
use crate::vm::adopt;
use crate::vm::instance::Vm;
use crate::vm::record::Owner;
use crate::vm::registry::Registry;

pub async fn start(
    daemon: Arc<Daemon>,
    caller: Caller,
    request: MigrateRequest,
) -> Result<Job, Error> {
    let (registry, config) = (&daemon.registry, &daemon.config);
    authorize(&caller, config, &request)?;
    let (vm, is_new) = match registry.live(&request.name) {
        Err(error) if caller.is_operator => {
            config.host_address(&request.to)?;
            adopt_domain(registry, &caller, &request.name).await?.ok_or(error)?
        }
        vm => (vm?, false),
    };
    // A dry run leaves the domain as it found it.
    let forgets = is_new && request.dry_run && *config.adopt_all.get() == AdoptAll::No;
    // It reads the programs that a policy names.
    let mut options = match block_in_place(|| check_options(registry, &vm, request)) {
        Err(error) if forgets => return adopt::undo(registry, vm.name()).await.and(Err(error)),
        options => options?,
    };
    let kind = if options.dry_run { "dry-run" } else { "migrate" }.into();
    let job = Job { kind, vm: vm.name().into(), to: Some(options.host.clone()), ..Job::default() };
    daemon.registry.clone().jobs.start(job, move |progress: &Arc<Progress>| {
        options.choose_stores(&daemon.config, progress);
        let outcome = migration::migrate(&daemon.migrations, vm.clone(), &options, progress);
        if forgets && let Err(error) = block_on(adopt::undo(&daemon.registry, vm.name())) {
            progress.warn(format!("the domain stays adopted after the dry run: {error}"));
        }
        outcome
    })
}

fn authorize(caller: &Caller, config: &Config, request: &MigrateRequest) -> Result<(), Error> {
    let what = describe(request, config);
    let is_unrestricted = config.hosts.get().contains_key(&request.to)
        && request.stores.iter().all(|store| config.stores.get().contains_key(store))
        && matches!(&*request.protect, "" | "all");
    if !request.overwrite_disks.is_empty() {
        caller.restrict_to_operator(&request.name, &what, "which overwrites a block device")?;
    }
    if !is_unrestricted {
        caller.restrict_to_operator(
            &request.name,
            &what,
            "with a host or store that is not in the config, or without --protect all",
        )?;
    }
    caller.authorize_change(config, &request.name, &what)
}

/// Describes where a migration sends memory, and with what protection, for the audit log.
fn describe(request: &MigrateRequest, config: &Config) -> String {
    let mut words = vec![format!("migrate --to {}", request.to)];
    words.extend(request.keep.map(|keep| match keep {
        Keep::KeepBytes(bytes) => format!("--keep {bytes}"),
        Keep::KeepPercent(percent) => format!("--keep {percent}%"),
    }));
    words.extend(request.stores.iter().map(|it| format!("--store {}", config.store_name(it))));
    words.extend((!request.protect.is_empty()).then(|| format!("--protect {}", request.protect)));
    words.extend(request.delete_old_disks.then(|| "--delete-old-disks".into()));
    words.extend(request.copy_shared_disks.then(|| "--copy-shared-disks".into()));
    words.extend(request.overwrite_disks.iter().map(|path| format!("--overwrite-disk {path}")));
    words.extend(request.dry_run.then(|| "--dry-run".into()));
    words.join(" ")
}

/// Adopts the running domain of this name as-is, if there is one. Also returns whether the daemon
/// knew no VM of its name before.
async fn adopt_domain(
    registry: &Arc<Registry>,
    caller: &Caller,
    name: &str,
) -> Result<Option<(Arc<Vm>, bool)>, Error> {
    let is_managed = registry.show(name).is_ok_and(|vm| vm.qemu_pid.is_some());
    let Some(uri) = adopt::domains::own_libvirt(&registry.config).filter(|_| !is_managed) else {
        return Ok(None);
    };
    let domain = match adopt::find(uri, name).await {
        Ok(domain) => domain,
        Err(Error::NoDomain(..) | Error::Libvirt(_, yagura_libvirt::Error::Unreachable(..))) => {
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    let (name, owner) = (adopt::name_of(&domain), Owner::Libvirt { uri: uri.clone(), domain });
    if let Some(vm) = registry.adopted(&owner) {
        return Ok(Some((registry.live(vm.name())?, false)));
    }
    caller.authorize_operator(Some(&name), "vm adopt")?;
    let is_new = registry.record(&name).is_err();
    Ok(Some((adopt::adopt(registry, &name, owner).await?, is_new)))
}

fn check_options(
    registry: &Registry,
    vm: &Vm,
    request: MigrateRequest,
) -> Result<MigrateOptions, Error> {
    let options = MigrateOptions::new(request, &registry.config, &vm.record())?;
    if let Some(split) = &vm.record().split {
        let mut new = options.stores.iter().skip(split.stores.len());
        new.try_for_each(|address| stores::check_no_pending_delete(registry, split, address))?;
    }
    Ok(options)
}
