//! Builds a record for a QEMU that is already running, without changing anything.

use std::num::NonZeroU16;
use std::sync::Arc;

use yagura_config::Size;
use yagura_libvirt::{DomainConfig, State};
use yagura_qemu::accel::Accel;
use yagura_qemu::ram_layout::Memory;
use yagura_qemu::spec::{self, Link, LinkKind, VmSpec};
use yagura_qemu::{Process, Qmp};

use super::{AdoptOptions, Adopted, Owner};
use crate::Config;
use crate::error::{About, Context, Error};
use crate::record::Record;

impl Owner {
    pub async fn monitor(&self) -> Result<(Qmp, yagura_qemu::Events), yagura_qemu::Error> {
        match self {
            Self::Qmp(socket) => Qmp::connect(socket).await,
            Self::Libvirt { uri, domain } => {
                Qmp::via_libvirt(Arc::new(yagura_libvirt::Domain::new(uri.clone(), domain.clone())))
                    .await
            }
        }
    }
}

pub async fn examine(
    config: &Config,
    name: &str,
    owner: Owner,
) -> Result<(Record, Process), Error> {
    let (qmp, _events) = owner.monitor().await.about(name)?;
    let (process, inventory) = match qmp.domain() {
        Some(domain) if domain.state().await.about(name)? == State::InTransit => {
            let state = "starting, migrating or being saved. Try again later".into();
            return Err(Error::NotRunning { vm: name.into(), state });
        }
        Some(domain) => {
            let process =
                Process::with_pid(domain.pid().about(name)?).map_err(yagura_qemu::Error::from);
            (process.about(name)?, domain.config().await.about(name)?)
        }
        None => (qmp.process().await.about(name)?, DomainConfig::default()),
    };
    process.check_access().map_err(yagura_guest_ram::Error::Process).about(name)?;
    let (memory, cpus) =
        (qmp.memory(&process).await.about(name)?, qmp.vcpus().await.about(name)?.len());
    let cpus = NonZeroU16::new(cpus as u16).unwrap_or(NonZeroU16::MIN);
    let (mut spec, arguments) =
        (VmSpec::bare(name.into(), Size(memory.bytes), cpus), process.arguments());
    // Keep only the arguments that affect the daemon's decisions.
    spec.cpu = arguments
        .iter()
        .skip_while(|argument| *argument != "-cpu")
        .nth(1)
        .cloned()
        .or(Some("qemu64".into()));
    spec.qemu_args = arguments
        .into_iter()
        .filter(|argument| argument == "-no-reboot" || argument.contains("mem-lock=on"))
        .collect();
    spec.qemu_args.extend(inventory.never_reboots.then(|| "-no-reboot".into()));
    if inventory.is_opaque {
        (spec.memory, spec.memory_size) = (spec::Memory::Opaque, Some(Size(memory.bytes)));
    }
    let accel = if qmp.uses_kvm().await.about(name)? { Accel::Kvm } else { Accel::Tcg };
    Ok((record(config, spec, accel, (owner, &process, memory), inventory)?, process))
}

pub fn record(
    config: &Config,
    mut spec: VmSpec,
    accel: Accel,
    (owner, process, memory): (Owner, &Process, Memory),
    inventory: DomainConfig,
) -> Result<Record, Error> {
    spec.link = match inventory.vsock_cid.filter(|_| yagura_qemu::args::has_kernel_vsock()) {
        _ if inventory.link.is_some() => Link { kind: LinkKind::Serial, ..Link::default() },
        cid @ Some(_) => Link { kind: LinkKind::Vsock, cid, ..Link::default() },
        None => Link { kind: LinkKind::None, ..Link::default() },
    };
    let (pid, birth) = (process.pid(), process.start_stamp().at("/proc".as_ref())?);
    let adopted = Adopted {
        owner,
        pid,
        birth,
        memory,
        link: inventory.link,
        options: AdoptOptions::default(),
        definition: None,
        autostart: false,
    };
    let ram_file = config.ram_file(&spec.name);
    Ok(Record { adopted: Some(adopted), ..Record::new(spec, accel, None, ram_file) })
}
