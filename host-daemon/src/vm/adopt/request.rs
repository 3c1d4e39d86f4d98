//! `yagura vm adopt` and `yagura vm forget`.

use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::{AdoptVmRequest, Adoption};
use yagura_libvirt::{DomainRef, Hypervisor, Uri};
use yagura_vmm::spec::{LinkKind, NAME_RULE, is_valid_name};

use crate::host::error::{About, Error};
use crate::vm::deliver;
use crate::vm::events::Intent;
use crate::vm::inhibitor::Cause;
use crate::vm::instance::Vm;
use crate::vm::qemu::examine;
use crate::vm::record::{AdoptOptions, Adopted, Owner, Record};
use crate::vm::registry::Registry;

/// The VM name for a domain. Unlike a VM name, a domain's name may contain any character.
pub fn name_of(domain: &DomainRef) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
    let name: String = domain.name.chars().map(plain).take(48).collect();
    if is_valid_name(&name) { name } else { domain.uuid_text() }
}

/// Finds a running domain by its libvirt name, its VM name or its UUID.
pub async fn find(uri: &Uri, name: &str) -> Result<DomainRef, Error> {
    let hypervisor = Hypervisor::new(uri.clone());
    let mut running = hypervisor.running().await.about(name)?;
    running.sort_by_key(|domain| domain.name != name);
    let is_match = |domain: &DomainRef| {
        [&domain.name, &name_of(domain), &domain.uuid_text()].iter().any(|alias| *alias == name)
    };
    match running.into_iter().find(is_match) {
        Some(domain) => Ok(domain),
        None if hypervisor.find(name).await.is_ok() => Err(Error::NotRunning {
            vm: name.into(),
            state: "shut off. Start it with `virsh start`, and try again".into(),
        }),
        None => Err(Error::NoDomain(yagura_wire::text::printable(name), uri.clone().into())),
    }
}

pub async fn handle_request(
    registry: Arc<Registry>,
    request: AdoptVmRequest,
) -> Result<Vec<Adoption>, Error> {
    let uri = request
        .libvirt
        .map_or(Ok(registry.config.libvirt.clone()), Uri::try_from)
        .about("--connect")?;
    let of_libvirt =
        |domain: DomainRef| (name_of(&domain), Owner::Libvirt { uri: uri.clone(), domain });
    let wanted = match (request.name, request.qmp) {
        (Some(name), Some(_)) if !is_valid_name(&name) => {
            return Err(Error::InvalidRequest(format!("{name:?}: {NAME_RULE}")));
        }
        (Some(name), Some(socket)) if socket.starts_with('/') => {
            vec![(name, Owner::Qmp(socket.into()))]
        }
        (_, Some(_)) => {
            return Err(Error::InvalidRequest(
                "--qmp needs a name for the VM and an absolute path to the socket".into(),
            ));
        }
        (Some(name), None) => vec![of_libvirt(find(&uri, &name).await?)],
        (None, None) => Hypervisor::new(uri.clone())
            .running()
            .await
            .about("--all")?
            .into_iter()
            .map(of_libvirt)
            .collect(),
    };
    let (options, mut adoptions) =
        (AdoptOptions { link: request.link || request.proxy, proxy: request.proxy }, Vec::new());
    for (name, owner) in wanted {
        let attempt = async {
            if request.dry_run {
                let known = registry.adopted(&owner).map(|vm| Record::clone(&vm.record()));
                return match known {
                    Some(record) => Ok((record, Ok(()))),
                    None => {
                        registry.check_name(&name)?;
                        Ok((examine::examine(&registry.config, &name, owner).await?.0, Ok(())))
                    }
                };
            }
            let vm = adopt(&registry, &name, owner).await?;
            Ok::<_, Error>((Record::clone(&vm.record()), set_up_link_and_proxy(&vm, options).await))
        };
        adoptions.push(match attempt.await {
            Ok((record, setup)) => Adoption {
                name: record.spec.name,
                adopted: true,
                problem: setup.err().map(|error| error.to_string()),
                unshared: record
                    .adopted
                    .and_then(|adopted| adopted.memory.unshared)
                    .map(|why| why.to_string()),
            },
            Err(error) => {
                Adoption { name, adopted: false, problem: Some(error.to_string()), unshared: None }
            }
        });
    }
    Ok(adoptions)
}

/// A VM that is already adopted is returned unchanged.
pub async fn adopt(registry: &Arc<Registry>, name: &str, owner: Owner) -> Result<Arc<Vm>, Error> {
    let _guard = registry.adopting.lock().await;
    if let Some(vm) = registry.adopted(&owner) {
        return registry.live(vm.name());
    }
    registry.check_name(name)?;
    let (record, process) = examine::examine(&registry.config, name, owner).await?;
    if let Some(vm) = registry.all_live().iter().find(|vm| vm.process.pid() == process.pid()) {
        return Err(Error::Refused(format!(
            "{name}: cannot adopt this QEMU: the daemon already manages it as {}. Use that name",
            vm.name()
        )));
    }
    registry.add_adopted(record, process).await
}

/// Sets up the link and the proxy as `more` asks, in addition to the options given earlier.
pub(super) async fn set_up_link_and_proxy(vm: &Arc<Vm>, more: AdoptOptions) -> Result<(), Error> {
    let change = |change: &dyn Fn(&mut Adopted)| {
        block_in_place(|| vm.change_record(|record| record.adopted.iter_mut().for_each(change)))
    };
    if vm.record().migration.is_some() && more.link {
        return Err(Error::NotRunning {
            vm: vm.name().into(),
            state: "migrating. Try again after the migration".into(),
        });
    }
    change(&|adopted| adopted.options.link |= more.link)?;
    if more.link && vm.record().spec.link.kind == LinkKind::None {
        let hotplug_error =
            |error: &dyn ToString| Error::HotplugLink(vm.name().into(), error.to_string());
        let socket = match vm.vmm.domain() {
            Some(domain) => {
                if domain.config().await.about(vm.name())?.link.is_none() {
                    domain.plug_link().await.map_err(|error| hotplug_error(&error))?;
                }
                domain.config().await.about(vm.name())?.link
            }
            None => {
                vm.vmm.add_link().await.map(|()| None).map_err(|error| hotplug_error(&error))?
            }
        };
        change(&|adopted| adopted.link = socket.clone())?;
        block_in_place(|| vm.change_record(|record| record.spec.link.kind = LinkKind::Serial))?;
        vm.link
            .iter()
            .zip(vm.record().transport(&vm.dir))
            .for_each(|(link, transport)| link.switch_to(transport));
    }
    if more.proxy {
        deliver::agent::require(vm).await?;
        // The agent may not have started yet, so the option is saved even if the delivery fails.
        change(&|adopted| adopted.options.proxy = true)?;
        deliver::agent::deliver(vm).await?;
    }
    Ok(())
}

/// Undoes the adoption. Returns a warning for each step that could not be undone.
pub async fn forget(registry: Arc<Registry>, name: String) -> Result<Vec<String>, Error> {
    let (_guard, record) = (registry.adopting.lock().await, registry.record(&name)?);
    let refuse = |why: &str| Err(Error::Refused(format!("{name}: cannot forget the VM: {why}")));
    if record.adopted.is_none() {
        return refuse(
            "it was not adopted, so no other program would manage it. `yagura vm stop` shuts it \
             down and removes it from the list, but keeps its disks",
        );
    }
    if record.migration.is_some() || registry.jobs.is_busy(&name) {
        return refuse(
            "a migration or another job is in progress. Find it with `yagura job list`, and wait \
             for it to finish. If no job is running, see `yagura vm resolve --help`",
        );
    }
    if record.split.is_some() {
        return refuse(
            "it is split, and would stall without the daemon. Run `yagura unsplit` first",
        );
    }
    undo(&registry, &name).await
}

/// Like [`forget`], for a caller that knows that the VM is adopted, not split and not migrating.
pub async fn undo(registry: &Registry, name: &str) -> Result<Vec<String>, Error> {
    let (record, mut warnings) = (registry.record(name)?, Vec::new());
    if let Ok(vm) = registry.live(name) {
        vm.announce(Intent::Forget).await?;
        vm.sessions.close("the VM is no longer adopted");
        vm.set_inhibited(Cause::Forgotten, true).await;
        vm.sessions.clean_up().await;
        warnings.extend(deliver::agent::stop_proxy(&vm).await.err().map(|error| error.to_string()));
        let has_plugged = record.adopted.as_ref().is_some_and(|adopted| adopted.options.link);
        if has_plugged && record.spec.link.kind == LinkKind::Serial {
            let unplugged = match vm.vmm.domain() {
                Some(domain) => domain.unplug_link().await.about(name),
                None => vm.vmm.remove_link().await.about(name),
            };
            warnings.extend(unplugged.err().map(|error| {
                format!(
                    "cannot unplug the device of the proxy's link: {error}. The device stays \
                     until the VM stops"
                )
            }));
        }
        vm.vmm.end_drain().await;
    }
    registry.release(name).await.map(|()| warnings)
}
