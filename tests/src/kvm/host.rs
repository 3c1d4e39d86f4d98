//! One KVM host: its QEMU, and the ssh connection to it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use super::image::host_image;
use super::{KvmLab, Release};
use crate::{Domain, Run, Running, Virsh, eventually, eventually_within};

/// Also for a shutdown, which waits for the guests.
const BOOT_TIMEOUT: Duration = Duration::from_secs(900);

const KERNEL_OPTIONS: &str = "root=/dev/vda rw console=ttyS0 quiet mitigations=off no_timer_check \
     cryptomgr.notests nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 fsck.mode=skip";

/// The emulator aborts if a guest of the host writes CR8 while an interrupt is pending, as OVMF does at
/// the end of each timer tick. OVMF boots without those, and Linux uses the TSC deadline timer.
const NO_PERIODIC_TIMER: &str = "kvm.min_timer_period_us=2000000000";

/// Where a host has its own copy of the guests' base image.
const LOCAL_IMAGES: &str = "/var/lib/libvirt/images";

/// When dropped, checks that the host's kernel did not crash.
pub struct Host {
    pub name: &'static str,
    /// The master that all other ssh commands share. It also forwards libvirt's socket.
    connection: Mutex<Option<Running>>,
    qemu: Mutex<Running>,
    image: PathBuf,
    ssh_port: u16,
    scratch: TempDir,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A command that is killed if the test process ends, however it does.
fn killed_with_parent(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program.as_ref());
    command
}

/// QEMU 10, from Debian 13's image, whatever the machine has: the emulated SVM is tested with that.
fn emulator(lab: &KvmLab) -> Command {
    let qemu = host_image(&lab.cache, Release::Debian13).join("qemu");
    let mut command = killed_with_parent(qemu.join("lib/ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(qemu.join("lib")).arg(qemu.join("qemu-system-x86_64"));
    command.arg("-L").arg(qemu.join("qemu")).arg("-L").arg(qemu.join("seabios"));
    command.env("QEMU_MODULE_DIR", qemu.join("lib/qemu"));
    command
}

impl Host {
    /// Starts host 1, or host 2 with a network link to its `peer`. Does not wait for the boot.
    pub(super) fn start(lab: &KvmLab, release: Release, number: u8, peer: Option<&Self>) -> Self {
        let (name, image) = (["a", "b"][usize::from(number) - 1], host_image(&lab.cache, release));
        let scratch = tempfile::Builder::new().prefix("yagura-kvm-").tempdir().unwrap();
        let mut overlay = Command::new("qemu-img");
        overlay.args(["create", "-f", "qcow2", "-F", "raw", "-b"]).arg(image.join("disk"));
        overlay.arg(scratch.path().join("disk")).ok();

        let ssh_port = free_port();
        let cable = peer.map_or(scratch.path(), Self::scratch).join("cable");
        if peer.is_some() {
            eventually("the first host listens for the second", || cable.exists());
        }
        let (cpu, workaround) = match lab.has_nested_kvm {
            true => ("-accel kvm -cpu host -smp 2", ""),
            false => ("-accel tcg,tb-size=1024 -cpu EPYC,+svm,+npt,check=off", NO_PERIODIC_TIMER),
        };
        let options = format!(
            "-nodefaults -display none -machine q35 {cpu} -m 4G -uuid 00000000-0000-4000-8000-10000000000{number}
            -serial file:console -drive file=disk,if=virtio,cache=unsafe -device virtio-rng-pci
            -netdev user,id=control,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-10.0.2.15:22
            -device virtio-net-pci,netdev=control,mac=52:54:00:00:00:10,romfile=
            -netdev stream,id=cable,server={},addr.type=unix,addr.path={}
            -device virtio-net-pci,netdev=cable,mac=52:54:00:00:00:0{number},romfile=,host_mtu=16000",
            if peer.is_some() { "off" } else { "on" },
            cable.display()
        );
        let identity = format!("systemd.hostname={name} systemd.machine_id={number:032}");
        let mut qemu = emulator(lab);
        qemu.current_dir(&scratch).args(options.split_whitespace());
        qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd"));
        let qemu = qemu
            .arg("-append")
            .arg(format!("{KERNEL_OPTIONS} {workaround} {identity}"))
            .start()
            .into();
        Self { name, connection: None.into(), qemu, image, ssh_port, scratch }
    }

    /// A place for files on this machine.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn ssh(&self) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &self.ssh_port.to_string(), "-i"])
            .arg(self.image.join("key"));
        ssh.args([
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oLogLevel=ERROR",
        ]);
        ssh.args(["-oBatchMode=yes", "-oConnectTimeout=30", "-oStreamLocalBindUnlink=yes", "-S"]);
        ssh.arg(self.scratch().join("ssh")).arg("root@127.0.0.1");
        ssh
    }

    fn libvirt_socket(&self) -> PathBuf {
        self.scratch().join("libvirt")
    }

    pub(super) fn wait_for_boot(&self) {
        eventually_within(BOOT_TIMEOUT, "the host answers ssh", || {
            self.sh("true").start().finish().0.success()
        });
        let forward = format!("{}:/run/libvirt/libvirt-sock", self.libvirt_socket().display());
        let mut master = self.ssh().args(["-M", "-L", &forward, "echo connected; cat"]).start();
        master.expect("connected");
        *self.connection.lock().unwrap() = Some(master);
        self.sh("systemctl is-system-running --wait || { systemctl --failed; exit 1; }")
            .ok_within(BOOT_TIMEOUT);
    }

    pub(super) fn install_package(&self, package: &Path) {
        self.upload(package, "cat >/tmp/yagura.deb; dpkg -i /tmp/yagura.deb");
    }

    /// Reboots it as its operator would, and waits until it is back.
    pub fn reboot(&self) {
        let boots = || self.console().matches("reboot: Restarting system").count();
        let before = boots();
        self.sh("systemctl reboot").start().finish();
        eventually_within(BOOT_TIMEOUT, "the host has shut down", || boots() > before);
        self.connection.lock().unwrap().take();
        let _ = fs::remove_file(self.scratch().join("ssh"));
        self.wait_for_boot();
    }

    /// A script in root's shell, which ends at the first command that fails.
    pub fn sh(&self, script: &str) -> Command {
        let mut ssh = self.ssh();
        ssh.arg(format!("set -e; {script}"));
        ssh
    }

    pub fn yagura(&self, line: &str) -> Command {
        self.sh(&format!("exec yagura {line}"))
    }

    /// The output of `yagura vm show`.
    #[track_caller]
    pub fn show(&self, vm: &str) -> Value {
        self.yagura(&format!("vm show {vm} --json")).json()
    }

    /// Makes one of its ports reachable on this machine's loopback, and returns that address.
    pub fn forward_from_local(&self, port: u16) -> String {
        let address = format!("127.0.0.1:{}", free_port());
        self.ssh().args(["-O", "forward", "-L", &format!("{address}:127.0.0.1:{port}")]).ok();
        address
    }

    /// Makes an address of this machine reachable on the host's loopback, and returns that address.
    pub fn forward_to_local(&self, address: &str) -> String {
        let port = self.ssh().args(["-O", "forward", "-R", &format!("0:{address}")]).ok();
        format!("127.0.0.1:{}", port.trim())
    }

    /// Runs a script with a file of this machine as its input.
    #[track_caller]
    pub fn upload(&self, file: &Path, script: &str) {
        let output = self.sh(script).stdin(File::open(file).unwrap()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Saves a script's output on this machine.
    #[track_caller]
    pub fn download(&self, script: &str, file: &Path) {
        let status = self.sh(script).stdout(File::create(file).unwrap()).status().unwrap();
        assert!(status.success(), "{script} failed");
    }

    /// Makes a Debian 12 domain with virt-install, and waits for its guest agent. Its disk is an overlay
    /// on the base image, both in `folder`, or else in libvirt's own. `disk` is more for that `--disk`.
    pub fn virt_install<'a>(
        &'a self,
        name: &'a str,
        (folder, disk): (Option<&str>, &str),
        options: &str,
    ) -> Domain<'a> {
        let folder = folder.unwrap_or(LOCAL_IMAGES);
        self.sh(&format!(
            "cd {folder}; qemu-img create -f qcow2 -F qcow2 -b {folder}/base.qcow2 {name}.qcow2
            virt-install --name {name} --import --osinfo debian11 --noautoconsole \
                --serial pty,log.file=/var/log/libvirt/qemu/{name}.console,log.append=on \
                --disk {folder}/{name}.qcow2{disk} {options}"
        ))
        .ok();
        let domain = self.domain(name);
        domain.wait_for_boot();
        domain
    }

    pub fn domain<'a>(&'a self, name: &'a str) -> Domain<'a> {
        Domain::new(self, name)
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch().join("console")).unwrap_or_default())
            .into()
    }
}

impl Virsh for Host {
    fn virsh(&self, line: &str) -> Command {
        let uri = format!("qemu+unix:///system?socket={}", self.libvirt_socket().display());
        let mut virsh = Command::new("virsh");
        virsh.args(["--quiet", "--keepalive-interval", "0", "--connect", &uri]);
        virsh.args(line.split_whitespace());
        virsh
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let console = self.console();
        if thread::panicking() {
            let logs = "timeout 60 journalctl --no-pager -u yagura -u libvirtd -u libvirt-guests |
                grep -v 'agent is not' | tail -n 80
                dmesg | grep -i denied | tail || :; tail -n 30 /var/log/libvirt/qemu/*";
            let logs = self.sh(logs).output().map(|output| output.stdout).unwrap_or_default();
            let emulator = self.qemu.get_mut().unwrap().kill();
            eprintln!(
                "host {}: {emulator}\n{console}\n{}",
                self.name,
                String::from_utf8_lossy(&logs)
            );
        } else {
            assert!(
                !["Kernel panic", "BUG:", "Oops"].iter().any(|sign| console.contains(sign)),
                "{console}"
            );
        }
    }
}
