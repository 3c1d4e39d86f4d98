//! VMs that someone else has started, and goes on owning: libvirt, or whoever made a QEMU's monitor.
//!
//! Their RAM file is a link to QEMU's own descriptor, or else QEMU's memory is read. Their reboots cannot be
//! held, since libvirt would take that for a power-off, and their consoles are left alone.

pub mod aside;
pub mod examine;
pub mod follow;

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use yagura_api::{AdoptVmRequest, Adoption};
use yagura_libvirt::{Domain, Hypervisor, Listed, Uri};
use yagura_qemu::Process;
use yagura_qemu::spec::{LinkKind, NAME_RULE, is_valid_name};
use yagura_qemu::survey::Memory;

use crate::error::{About, Error};
use crate::record::Record;
use crate::registry::Registry;
use crate::vm::Vm;
use crate::{deliver, watch};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    Libvirt { uri: Uri, domain: Listed },
    Qmp(PathBuf),
}

/// What the operator has asked for. It holds for a domain's later runs too.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Wishes {
    pub link: bool,
    pub proxy: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Adopted {
    pub owner: Owner,
    pub pid: u32,
    pub birth: String,
    pub memory: Memory,
    /// QEMU's socket for a serial link.
    pub link: Option<PathBuf>,
    pub wishes: Wishes,
    /// What a domain that is arriving is to be defined as, once it runs here.
    pub definition: Option<String>,
    #[serde(default)]
    pub autostart: bool,
}

impl Owner {
    pub fn domain(&self) -> Option<Domain> {
        match self {
            Self::Libvirt { uri, domain } => Some(Domain::new(uri.clone(), domain.clone())),
            Self::Qmp(_) => None,
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Libvirt { domain, .. }, Self::Libvirt { domain: other, .. }) => {
                domain.uuid == other.uuid
            }
            (Self::Qmp(socket), Self::Qmp(other)) => socket == other,
            _ => false,
        }
    }
}

impl Adopted {
    /// Unless it has ended.
    pub fn process(&self) -> Option<Process> {
        let is_it = |process: &Process| process.birth().is_ok_and(|birth| birth == self.birth);
        Process::with_pid(self.pid).ok().filter(is_it)
    }
}

/// A domain's name may have any character.
pub fn name_of(domain: &Listed) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
    let name: String = domain.name.chars().map(plain).take(48).collect();
    if is_valid_name(&name) { name } else { domain.uuid_text() }
}

/// The running domain that goes by a name, libvirt's or ours, or by a UUID.
pub async fn find(uri: &Uri, name: &str) -> Result<Listed, Error> {
    let hypervisor = Hypervisor::new(uri.clone());
    let mut running = hypervisor.running().await.about(name)?;
    running.sort_by_key(|domain| domain.name != name);
    let is_it = |domain: &Listed| {
        [&domain.name, &name_of(domain), &domain.uuid_text()].iter().any(|its| *its == name)
    };
    match running.into_iter().find(is_it) {
        Some(domain) => Ok(domain),
        None if hypervisor.find(name).await.is_ok() => {
            Err(Error::NotRunning { vm: name.into(), state: "shut off".into() })
        }
        None => Err(Error::NoDomain(yagura_wire::text::printable(name), uri.clone().into())),
    }
}

pub async fn adopt_as_asked(
    registry: Arc<Registry>,
    request: AdoptVmRequest,
) -> Result<Vec<Adoption>, Error> {
    let uri = request
        .libvirt
        .map_or(Ok(registry.config.libvirt.clone()), Uri::try_from)
        .about("--connect")?;
    let of_libvirt =
        |domain: Listed| (name_of(&domain), Owner::Libvirt { uri: uri.clone(), domain });
    let wanted = match (request.name, request.qmp) {
        (Some(name), Some(_)) if !is_valid_name(&name) => {
            return Err(Error::BadOrder(format!("{name:?}: {NAME_RULE}")));
        }
        (Some(name), Some(socket)) if socket.starts_with('/') => {
            vec![(name, Owner::Qmp(socket.into()))]
        }
        (_, Some(_)) => {
            return Err(Error::BadOrder("--qmp needs a name, and an absolute path".into()));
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
    let (wishes, mut adoptions) =
        (Wishes { link: request.link || request.proxy, proxy: request.proxy }, Vec::new());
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
            Ok::<_, Error>((Record::clone(&vm.record()), equip(&vm, wishes).await))
        };
        adoptions.push(match attempt.await {
            Ok((record, equipped)) => Adoption {
                name: record.spec.name,
                adopted: true,
                problem: equipped.err().map(|error| error.to_string()),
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

/// One that is adopted already stays as it is.
async fn adopt(registry: &Arc<Registry>, name: &str, owner: Owner) -> Result<Arc<Vm>, Error> {
    let _turn = registry.adopting.lock().await;
    if let Some(vm) = registry.adopted(&owner) {
        return registry.live(vm.name());
    }
    registry.check_name(name)?;
    let (record, process) = examine::examine(&registry.config, name, owner).await?;
    if let Some(vm) = registry.all_live().iter().find(|vm| vm.process.pid() == process.pid()) {
        return Err(Error::Refused(format!(
            "{name}: that QEMU is known here already, as {}",
            vm.name()
        )));
    }
    registry.take_in(record, process).await
}

/// Adds to what was wished before.
async fn equip(vm: &Arc<Vm>, more: Wishes) -> Result<(), Error> {
    let change = |change: &dyn Fn(&mut Adopted)| {
        block_in_place(|| vm.change_record(|record| record.adopted.iter_mut().for_each(change)))
    };
    if vm.record().moving.is_some() && more.link {
        return Err(Error::NotRunning { vm: vm.name().into(), state: "migrating".into() });
    }
    change(&|adopted| adopted.wishes.link |= more.link)?;
    if more.link && vm.record().spec.link.kind == LinkKind::None {
        let unplugged = |error: &dyn ToString| Error::Plug(vm.name().into(), error.to_string());
        let socket = match vm.qmp.domain() {
            Some(domain) => {
                if domain.makeup().await.about(vm.name())?.link.is_none() {
                    domain.plug_link().await.map_err(|error| unplugged(&error))?;
                }
                domain.makeup().await.about(vm.name())?.link
            }
            None => {
                vm.qmp.add_link(&vm.dir).await.map(|()| None).map_err(|error| unplugged(&error))?
            }
        };
        change(&|adopted| adopted.link = socket.clone())?;
        block_in_place(|| vm.change_record(|record| record.spec.link.kind = LinkKind::Serial))?;
        vm.link
            .iter()
            .zip(vm.record().transport(&vm.dir))
            .for_each(|(link, way)| link.switch_to(way));
    }
    if more.proxy {
        deliver::agent::require(vm).await?;
        // The agent may not have started yet, so the wish stays even if this fails.
        change(&|adopted| adopted.wishes.proxy = true)?;
        deliver::agent::deliver(vm).await?;
    }
    Ok(())
}

/// Undoes all that adoption did. Returns what could not be.
pub async fn forget(registry: Arc<Registry>, name: String) -> Result<Vec<String>, Error> {
    let (_turn, record) = (registry.adopting.lock().await, registry.record(&name)?);
    let refuse = |why: &str| Err(Error::Refused(format!("{name}: {why}")));
    let Some(adopted) = &record.adopted else {
        return refuse("it was not adopted, and would have no owner. See `yagura vm stop`");
    };
    if record.moving.is_some() || registry.jobs.is_busy(&name) {
        return refuse("a migration or another job is at work on it");
    }
    if record.split.is_some() {
        return refuse("it is split, and would stall. Run `yagura unsplit` first");
    }
    let mut warnings = Vec::new();
    if let Ok(vm) = registry.live(&name) {
        watch::Watch::stop(vm.clone()).await?;
        vm.loans.close("the VM is no longer adopted");
        vm.step_aside(aside::Cause::Forgotten, true).await;
        vm.loans.settle(&vm).await;
        warnings.extend(deliver::agent::withdraw(&vm).await.err().map(|error| error.to_string()));
        if adopted.wishes.link && record.spec.link.kind == LinkKind::Serial {
            let unplugged = match vm.qmp.domain() {
                Some(domain) => domain.unplug_link().await.about(&name),
                None => vm.qmp.remove_link().await.about(&name),
            };
            warnings
                .extend(unplugged.err().map(|error| format!("the link's device stays. {error}")));
        }
        vm.qmp.end_drain().await;
    }
    registry.release(&name).await.map(|()| warnings)
}
