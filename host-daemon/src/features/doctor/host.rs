//! Checks of the host, independent of any VM.

use std::fs::{self, File};
use std::path::Path;

use tokio::task::block_in_place;
use yagura_api::Check;
use yagura_config::Size;
use yagura_libvirt::Hypervisor;
use yagura_qemu::{Program, accel};

use super::trials;
use super::verdict::{Problem, Verdict, check};
use crate::host::config::Config;
use crate::host::preflight;
use crate::vm::registry::Registry;

pub struct Host {
    pub daemon: Option<Problem>,
    qemu: Option<Problem>,
    kvm: Option<Problem>,
    ram_dir: Verdict,
    libvirt: Option<Problem>,
    pub ptrace: Option<Problem>,
    pub tracking: Option<Problem>,
    pub certificate: Option<Problem>,
    outgoing: Verdict,
    incoming: Verdict,
    stores: Verdict,
}

/// Checks a RAM file, or a folder of them, that must still be able to grow by `needed` bytes.
/// `setting` names the setting that selects the folder.
pub fn ram_dir_problem(place: &Path, needed: u64, paging: bool, setting: &str) -> Option<Problem> {
    let place = place.ancestors().find(|place| place.exists())?;
    let free = yagura_guest_ram::free_bytes(place).unwrap_or(0);
    match preflight::ram_dir_obstacle(place, paging).unwrap_or_else(|error| Some(error.to_string()))
    {
        Some(why) => Some(
            Problem::new(
                why,
                format!(
                    "Point {setting} at a tmpfs with huge=never, such as a directory in /dev/shm"
                ),
            )
            .with_cost("The change applies to each VM from its next start"),
        ),
        None => (free < needed).then(|| {
            let why = format!(
                "{} has room for {}, but up to {} may be needed",
                preflight::folder_of(place),
                Size(free),
                Size(needed)
            );
            Problem::new(why, "Enlarge that tmpfs with `mount -o remount,size=SIZE`")
        }),
    }
}

fn ptrace() -> Option<Problem> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    const SYS_PTRACE: u64 = 1 << 19;
    match scope.trim() {
        "3" => Some(
            Problem::new(
                "kernel.yama.ptrace_scope is 3, which denies ptrace to everyone",
                "Set it to 2 or less in /etc/sysctl.d",
            )
            .with_cost("The host must reboot"),
        ),
        _ if capabilities.unwrap_or(0) & SYS_PTRACE != 0 => None,
        _ => Some(Problem::new(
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
            (Ok(qemu), Some(cache)) => accel::kvm_unusable_reason(qemu, cache)
                .await
                .unwrap_or_else(|error| Some(error.to_string())),
            // The probe leaves files.
            (Ok(qemu), None) => match tempfile::tempdir() {
                Ok(scratch) => accel::kvm_unusable_reason(qemu, scratch.path())
                    .await
                    .unwrap_or_else(|error| Some(error.to_string())),
                Err(error) => Some(error.to_string()),
            },
            (Err(_), _) => Some("KVM cannot be tested without QEMU".into()),
        };
        let certificate = config.identity().err().map(|error| {
            Problem::new(
                error,
                "Run `yagura setup` on the first host, and the command that it prints on each \
                 other host",
            )
        });
        let not_listening = || {
            Problem::new(
                "the daemon does not listen for incoming migrations",
                "Run `yagura setup`, or add listen = \"0.0.0.0:7471\" to the daemon's config",
            )
        };
        let device = File::options().read(true).write(true).open("/dev/userfaultfd");
        let tracking = device.err().map(|error| {
            Problem::new(
                format!("/dev/userfaultfd: {error}"),
                "Run the daemon as root, on Linux 6.1 or later",
            )
        });
        let reserved = daemon.map_or(0, Registry::reserved).max(256 << 20);
        let ram_dir = match ram_dir_problem(
            &config.ram_dir,
            reserved,
            true,
            "`ram_dir` in the daemon's config",
        ) {
            None if tempfile::tempfile_in(&config.ram_dir).is_ok() => Verdict::Works,
            problem => Verdict::untried(problem),
        };
        let outgoing = match certificate.clone() {
            None => block_in_place(|| trials::hosts(config, config.hosts.get().values())),
            problem => Verdict::untried(problem),
        };
        let incoming = match certificate.clone().or(config.listen.is_none().then(not_listening)) {
            None if daemon.is_some() => block_in_place(|| trials::hosts(config, &config.listen)),
            problem => Verdict::untried(problem),
        };
        let stores = match config.stores.get().is_empty() {
            true => Verdict::No(Problem::new(
                "no page store is configured",
                "Run `yagura setup --store-capacity SIZE`. Or run `yagura store serve` somewhere, \
                 and add stores.NAME = \"ADDRESS:PORT\" to the config",
            )),
            false => block_in_place(|| trials::stores(config)),
        };
        Self {
            daemon: daemon
                .is_none()
                .then(|| Problem::new("no daemon is running", "Start `yagura daemon`")),
            qemu: program.err().map(|error| {
                Problem::new(error, "Install QEMU, or set `qemu` in the daemon's config")
            }),
            kvm: kvm.map(|why| {
                Problem::new(
                    why,
                    "Turn virtualisation on in the firmware, or in the outer hypervisor, and \
                     load kvm_intel or kvm_amd",
                )
            }),
            ram_dir,
            libvirt: Hypervisor::new(config.libvirt.clone()).running().await.err().map(|error| {
                Problem::new(
                    error,
                    "Start libvirtd or virtqemud, if this host should run libvirt domains",
                )
            }),
            ptrace: ptrace(),
            incoming,
            stores,
            tracking,
            certificate,
            outgoing,
        }
    }

    /// `has_tracked` is whether a userfaultfd has just been created in a VM's QEMU, which needs
    /// ptrace.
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
            ("migrate-out", self.outgoing.clone()),
            ("migrate-in", self.incoming.clone()),
            ("stores", self.stores.clone()),
        ];
        all.into_iter().map(|(feature, verdict)| check("host", feature, verdict)).collect()
    }
}
