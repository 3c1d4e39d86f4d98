//! Finds a QEMU that is already running, and builds a record for it, without changing anything.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use yagura_config::Size;
use yagura_libvirt::{Domain, DomainConfig, State};
use yagura_qemu::{Process, Qmp};
use yagura_vmm::spec::{self, Link, LinkKind, VmSpec};
use yagura_vmm::{Accel, Memory, VmDir, VmmProcess};

use crate::host::config::Config;
use crate::host::error::{About, Context, Error};
use crate::vm::record::{AdoptOptions, Adopted, Owner, Record};

/// A recorded VM's QEMU, unless that has exited.
pub fn find_process(record: &Record, dir: &VmDir) -> Result<Option<Arc<dyn VmmProcess>>, Error> {
    let process = match &record.adopted {
        None => Process::find(dir).at(&dir.0)?,
        Some(_) if record.stopped.is_some() => None,
        Some(adopted) => Process::with_pid(adopted.pid).ok().filter(|process| {
            process.start_stamp().is_ok_and(|stamp| stamp == adopted.start_stamp)
        }),
    };
    Ok(process.map(|process| Arc::new(process) as _))
}

/// The QEMU of a domain, even while its monitor cannot be reached.
pub fn domain_process(name: &str, domain: &Domain) -> Result<Arc<dyn VmmProcess>, Error> {
    Ok(Arc::new(Process::with_pid(domain.pid().about(name)?).at("/proc".as_ref())?))
}

/// The files behind a domain's disks, firmware and NVRAM.
pub async fn image_files(name: &str, domain: &Domain) -> Result<Vec<PathBuf>, Error> {
    yagura_qemu::image_files(domain).await.about(name)
}

pub async fn examine(
    config: &Config,
    name: &str,
    owner: Owner,
) -> Result<(Record, Arc<dyn VmmProcess>), Error> {
    let connected = match &owner {
        Owner::Qmp(socket) => Qmp::connect(socket).await,
        Owner::Libvirt { uri, domain } => {
            Qmp::via_libvirt(Domain::new(uri.clone(), domain.clone()).into()).await
        }
    };
    let (qmp, _events) = connected.about(name)?;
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
    Ok((record(config, spec, accel, (owner, &process, memory), inventory)?, Arc::new(process)))
}

pub fn record(
    config: &Config,
    mut spec: VmSpec,
    accel: Accel,
    (owner, process, memory): (Owner, &dyn VmmProcess, Memory),
    inventory: DomainConfig,
) -> Result<Record, Error> {
    spec.link = match inventory.vsock_cid.filter(|_| yagura_qemu::args::has_kernel_vsock()) {
        _ if inventory.link.is_some() => Link { kind: LinkKind::Serial, ..Link::default() },
        cid @ Some(_) => Link { kind: LinkKind::Vsock, cid, ..Link::default() },
        None => Link { kind: LinkKind::None, ..Link::default() },
    };

    let adopted = Adopted {
        owner,
        pid: process.pid(),
        start_stamp: process.start_stamp().about(&spec.name)?,
        memory,
        link: inventory.link,
        options: AdoptOptions::default(),
        definition: None,
        autostart: false,
        before_split: None,
    };
    let ram_file = config.ram_file(&spec.name);
    Ok(Record { adopted: Some(adopted), ..Record::new(spec, accel, None, ram_file) })
}
