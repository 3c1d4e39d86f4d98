//! What does not depend on any one VM.

use std::fs::{self, File};
use std::path::Path;

use tokio::task::block_in_place;
use yagura_api::Check;
use yagura_libvirt::Hypervisor;
use yagura_qemu::files::Size;
use yagura_qemu::{Program, accel};

use super::{Lack, Verdict, check, trials};
use crate::registry::Registry;
use crate::{Config, preflight};

pub struct Host {
    pub daemon: Option<Lack>,
    qemu: Option<Lack>,
    kvm: Option<Lack>,
    ram_dir: Verdict,
    libvirt: Option<Lack>,
    pub ptrace: Option<Lack>,
    pub tracking: Option<Lack>,
    pub certificate: Option<Lack>,
    leaving: Verdict,
    arriving: Verdict,
    stores: Verdict,
}

/// Of a RAM file, or a folder of them, that is still to grow by `needed`. `setting` is what names the folder.
pub fn ram_place(place: &Path, needed: u64, paging: bool, setting: &str) -> Option<Lack> {
    let place = place.ancestors().find(|place| place.exists())?;
    let free = yagura_guest_ram::free_bytes(place).unwrap_or(0);
    match preflight::ram_dir_obstacle(place, paging).unwrap_or_else(|error| Some(error.to_string()))
    {
        Some(why) => Some(
            Lack::new(
                why,
                format!("Point {setting} at a tmpfs with huge=never, such as a folder in /dev/shm"),
            )
            .costing("It counts for a VM from its next start"),
        ),
        None => (free < needed).then(|| {
            let why = format!(
                "{} has room for {}, and {} may be needed",
                preflight::folder_of(place),
                Size(free),
                Size(needed)
            );
            Lack::new(why, "Enlarge it: mount -o remount,size=SIZE on that tmpfs")
        }),
    }
}

fn ptrace() -> Option<Lack> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    const SYS_PTRACE: u64 = 1 << 19;
    match scope.trim() {
        "3" => Some(
            Lack::new(
                "kernel.yama.ptrace_scope is 3, which denies ptrace to everyone",
                "Set it to 2 or less in /etc/sysctl.d",
            )
            .costing("The host must reboot"),
        ),
        _ if capabilities.unwrap_or(0) & SYS_PTRACE != 0 => None,
        _ => Some(Lack::new(
            "ptrace of another user's QEMU is denied without CAP_SYS_PTRACE",
            "Run the daemon as root",
        )),
    }
}

impl Host {
    pub async fn examine(config: &Config, daemon: Option<&Registry>) -> Self {
        let program = Program::find(&config.qemu).await;
        let cache = Some(config.cache_dir()).filter(|_| daemon.is_some());
        let kvm = match (&program, cache) {
            (Ok(qemu), Some(cache)) => accel::kvm_obstacle(qemu, cache)
                .await
                .unwrap_or_else(|error| Some(error.to_string())),
            // The probe leaves files.
            (Ok(qemu), None) => match tempfile::tempdir() {
                Ok(scratch) => accel::kvm_obstacle(qemu, scratch.path())
                    .await
                    .unwrap_or_else(|error| Some(error.to_string())),
                Err(error) => Some(error.to_string()),
            },
            (Err(_), _) => Some("there is no QEMU to try it with".into()),
        };
        let certificate = config.identity().err().map(|error| {
            Lack::new(error, "Make an identity with `yagura enrol NAME`, and put it where `identity` in the daemon's config says")
        });
        let deaf = || {
            Lack::new(
                "the daemon listens on no address",
                "Add listen = \"0.0.0.0:7471\" to its config",
            )
        };
        let device = File::options().read(true).write(true).open("/dev/userfaultfd");
        let tracking = device.err().map(|error| {
            Lack::new(
                format!("/dev/userfaultfd: {error}"),
                "Run the daemon as root, on Linux 6.1 or later",
            )
        });
        let promised = daemon.map_or(0, Registry::promised).max(256 << 20);
        let ram_dir =
            match ram_place(&config.ram_dir, promised, true, "`ram_dir` in the daemon's config") {
                None if tempfile::tempfile_in(&config.ram_dir).is_ok() => Verdict::Works,
                lack => Verdict::untried(lack),
            };
        let leaving = match certificate.clone() {
            None => block_in_place(|| trials::hosts(config, config.hosts.get().values())),
            lack => Verdict::untried(lack),
        };
        let arriving = match certificate.clone().or(config.listen.is_none().then(deaf)) {
            None if daemon.is_some() => block_in_place(|| trials::hosts(config, &config.listen)),
            lack => Verdict::untried(lack),
        };
        let stores = match config.stores.get().is_empty() {
            true => Verdict::No(Lack::new(
                "the daemon knows no store",
                "Run `yagura store serve` somewhere, and add stores.NAME = \"ADDRESS:PORT\" to the config",
            )),
            false => block_in_place(|| trials::stores(config)),
        };
        Self {
            daemon: daemon.is_none().then(|| Lack::new("no daemon is running", "Start `yagura daemon`")),
            qemu: program.err().map(|error| Lack::new(error, "Install it, or set `qemu` in the daemon's config")),
            kvm: kvm.map(|why| {
                Lack::new(why, "Turn virtualisation on in the firmware, or in the outer hypervisor, and load kvm_intel or kvm_amd")
            }),
            ram_dir,
            libvirt: Hypervisor::new(config.libvirt.clone()).running().await.err().map(|error| {
                Lack::new(error, "Start libvirtd or virtqemud, if this host is to have libvirt")
            }),
            ptrace: ptrace(),
            arriving,
            stores,
            tracking,
            certificate,
            leaving,
        }
    }

    /// `has_tracked` is whether a VM's QEMU has just been given a userfaultfd, which takes ptrace.
    pub fn checks(&self, has_tracked: bool) -> Vec<Check> {
        let by_a_vm = if has_tracked { Verdict::tried } else { Verdict::untried };
        let all = [
            ("daemon", Verdict::tried(self.daemon.clone())),
            ("qemu", Verdict::tried(self.qemu.clone())),
            ("kvm", Verdict::tried(self.kvm.clone())),
            ("ram-dir", self.ram_dir.clone()),
            ("libvirt", Verdict::tried(self.libvirt.clone())),
            ("ptrace", by_a_vm(self.ptrace.clone())),
            ("userfaultfd", by_a_vm(self.tracking.clone())),
            ("migrate-out", self.leaving.clone()),
            ("migrate-in", self.arriving.clone()),
            ("stores", self.stores.clone()),
        ];
        all.into_iter().map(|(feature, verdict)| check("host", feature, verdict)).collect()
    }
}
