//! Starting a VM, so that a failure at any step leaves nothing behind.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use yagura_migration::protocol::PendingMigration;
use yagura_qemu::args::Launch;
use yagura_qemu::{Process, Program, accel};
use yagura_vmm::spec::{AccelChoice, LinkKind, VmSpec};
use yagura_vmm::{Accel, VmDir, VmmProcess};

use super::initramfs;
use crate::host::config::Config;
use crate::host::error::{About, Context, Error};
use crate::host::preflight;
use crate::vm::pause_journal::{PauseJournal, Reason};
use crate::vm::record::Record;

/// The vsock CIDs that Yagura chooses start here. Other VM managers count up from 3.
const FIRST_CID: u32 = 1 << 30;

/// A VM that is being migrated to this host.
pub struct IncomingVm {
    /// The migration's id.
    pub id: String,
    pub machine_type: String,
    pub qemu_version: (u32, u32),
    pub keep_bytes: Option<u64>,
}

/// A QEMU that has been started, and waits to be resumed.
pub struct Launched {
    pub record: Record,
    process: Arc<Process>,
}

impl Launched {
    pub fn process(&self) -> Arc<dyn VmmProcess> {
        self.process.clone()
    }

    /// Undoes the launch after `error`. If QEMU has exited by itself, returns its reason instead.
    pub async fn undo(self, dir: &VmDir, error: Error) -> Error {
        let output = self.process.exit_message(dir).await;
        self.process.terminate().await;
        remove_files(&self.record, dir);
        let failed = |output| yagura_qemu::Error::Failed(output).into();
        output.map_or(error, |output| Error::Vmm(self.record.spec.name, failed(output)))
    }
}

/// `reserved` is the space in the RAM folder that other VMs may still fill.
pub async fn launch(
    config: &Config,
    mut spec: VmSpec,
    dir: &VmDir,
    reserved: u64,
    incoming: Option<&IncomingVm>,
) -> Result<Launched, Error> {
    let name = spec.name.clone();
    preflight::check_socket_path(&dir.serial_link())?;
    let table = yagura_migration::Table::bytes_for(spec.memory_bytes() / yagura_guest_ram::PAGE);
    let needed =
        incoming.and_then(|new| new.keep_bytes).map_or(spec.memory_bytes(), |keep| keep + table);
    preflight::check_space(&config.ram_dir, &spec, needed, reserved)?;
    let qemu = Program::find(&config.qemu).await.about(&name)?;
    if let Some((major, minor)) =
        incoming.map(|new| new.qemu_version).filter(|&theirs| theirs > qemu.version)
    {
        let (ours_major, ours_minor) = qemu.version;
        let why = format!(
            "{name}: cannot migrate from QEMU {major}.{minor} to the older QEMU \
             {ours_major}.{ours_minor}. Upgrade QEMU on the destination"
        );
        return Err(Error::Refused(why));
    }
    let obstacle = match spec.accel {
        AccelChoice::Tcg => None,
        _ => accel::kvm_unusable_reason(&qemu, config.cache_dir()).await.about(&name)?,
    };
    let accel = match (spec.accel, obstacle.clone()) {
        (AccelChoice::Kvm, Some(why)) => return Err(Error::NoKvm { vm: name, why }),
        (AccelChoice::Tcg, _) | (_, Some(_)) => Accel::Tcg,
        (_, None) => Accel::Kvm,
    };
    // The old CID may be in use on this host, and the guest is told of the new one.
    spec.link.cid.take_if(|cid| incoming.is_some() && *cid >= FIRST_CID);
    choose_link(&mut spec);

    let ram_file = config.ram_file(&name);
    if ram_file.symlink_metadata().is_ok() {
        // Recovery would have removed a file of this daemon's, so it may belong to another daemon's
        // VM.
        return Err(Error::Io(
            ram_file,
            std::io::Error::new(
                std::io::ErrorKind::AlreadyExists,
                "the RAM file already exists, and may belong to another daemon's VM. Use another \
                 VM name, or give each daemon its own `ram_dir`",
            ),
        ));
    }
    let migration = incoming.map(|new| PendingMigration::In(new.id.clone()));
    let record = Record { migration, ..Record::new(spec, accel, obstacle, ram_file) };
    let _ = fs::remove_dir_all(&dir.0);
    match start(config, &qemu, &record, dir, incoming) {
        Ok(process) => Ok(Launched { record, process: process.into() }),
        Err(error) => {
            remove_files(&record, dir);
            Err(error)
        }
    }
}

fn remove_files(record: &Record, dir: &VmDir) {
    let _ = fs::remove_file(&record.ram_file);
    let _ = fs::remove_dir_all(&dir.0);
}

fn choose_link(spec: &mut VmSpec) {
    let link = &mut spec.link;
    if link.kind == LinkKind::Auto {
        link.kind =
            if yagura_qemu::args::has_kernel_vsock() { LinkKind::Vsock } else { LinkKind::Serial };
    }
    if link.kind == LinkKind::Vsock && link.cid.is_none() {
        link.cid = Some(FIRST_CID | RandomState::new().hash_one(&spec.name) as u32 >> 2);
    }
}

fn start(
    config: &Config,
    qemu: &Program,
    record: &Record,
    dir: &VmDir,
    incoming: Option<&IncomingVm>,
) -> Result<Process, Error> {
    let Record { spec, accel, ram_file, .. } = record;
    let name = spec.name.clone();
    fs::create_dir(&dir.0).at(&dir.0)?;
    record.save(dir)?;
    if incoming.is_none() {
        PauseJournal::of(dir).add(Reason::Boot)?;
    }
    // A split VM's file must have small pages, and `overcommit` relies on the limit of `ram_dir`.
    let may_be_huge = !spec.overcommit && incoming.is_none_or(|new| new.keep_bytes.is_none());
    let huge = if may_be_huge { create_huge_file(config, spec)? } else { None };
    if huge.is_none() {
        yagura_guest_ram::create_file(ram_file, spec.memory_bytes()).about(&name)?;
    }

    let spec = &initramfs::prepare(spec, dir, config.proxy)?;
    let user = config.qemu_user(&name)?;
    let launch = Launch {
        spec,
        accel: *accel,
        dir,
        ram_file,
        inherited_ram: huge.as_ref().map(AsFd::as_fd),
        user: user.as_deref(),
        incoming: incoming.map(|new| &*new.machine_type),
    };
    let process = Process::spawn(qemu, &launch).about(&name)?;
    // If this fails, `Record::open_ram` tries again and reports it.
    huge.inspect(|file| _ = symlink(process.fd_path(file.as_raw_fd()), ram_file));
    Ok(process)
}

/// A RAM file like one in `ram_dir`, but with huge pages, if that is a tmpfs and the daemon can mount one.
fn create_huge_file(config: &Config, spec: &VmSpec) -> Result<Option<File>, Error> {
    let Some(options) = preflight::tmpfs_options(&config.ram_dir)? else { return Ok(None) };
    let is_kept = |option: &&str| option.starts_with("mpol=") || *option == "noswap";
    let options = options.iter().map(String::as_str).filter(is_kept);
    let file = yagura_guest_ram::create_huge_file(spec.memory_bytes(), options)
        .inspect_err(|error| tracing::debug!(vm = spec.name, %error, "the VM gets no huge pages"));
    Ok(file.ok())
}
