//! Real libvirt daemons, each an unprivileged session in a folder of its own, and domains with a real agent.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Domain, Lab, LocalStorage, Run, Virsh, eventually};

const NOBODY: u32 = 65534;

const INITTAB: &str = "::sysinit:/etc/rc\n::respawn:/bin/sh /etc/agent\n";
const AGENT: &str = "rm -f /sbin/yagura-proxy
port=$(grep -l guest_agent /sys/class/virtio-ports/*/name | cut -d/ -f5)
exec qemu-ga -p /dev/$port";

pub(crate) fn dir_owned_by_nobody(within: &Path) -> TempDir {
    let dir = tempfile::Builder::new().prefix("yagura-").tempdir_in(within).unwrap();
    chown(&dir, Some(NOBODY), Some(NOBODY)).expect("these tests run as root");
    dir
}

/// A lab guest's boot files, with qemu-guest-agent in place of Yagura's programs. Every libvirt
/// daemon can read them.
pub struct Image {
    dir: TempDir,
    /// More for the kernel's command line.
    pub append: &'static str,
    /// QEMU's path.
    pub emulator: String,
}

impl Image {
    /// `options` are for `lab up`.
    pub fn new(lab: &Lab, options: &str) -> Self {
        let qemu = Command::new("sh").args(["-c", "command -v qemu-system-x86_64"]).ok();
        // Only unpack the agent, since installing it would start it on this machine.
        let (image, packages) = (
            Self {
                dir: dir_owned_by_nobody(&std::env::temp_dir()),
                append: "",
                emulator: qemu.trim().into(),
            },
            lab.scratch().join("agent"),
        );
        fs::create_dir(&packages).unwrap();
        Command::new("apt-get").args(["download", "qemu-guest-agent"]).current_dir(&packages).ok();
        crate::apt::unpack_all(&packages);
        let agent = packages.join("usr/sbin/qemu-ga");
        let seed =
            lab.up("seed", &format!("--link none --no-proxy --with {} {options}", agent.display()));
        let (kernel, initrd) = seed.boot_files();
        fs::copy(kernel, image.path("kernel")).and(fs::copy(initrd, image.path("initrd"))).unwrap();
        drop(seed);
        lab.yagura("vm stop seed --force").ok();

        let mut initrd = File::options().append(true).open(image.path("initrd")).unwrap();
        for (name, text) in [("etc/inittab", INITTAB), ("etc/agent", AGENT)] {
            let mut entry =
                cpio::NewcBuilder::new(name).mode(0o100_644).write(&mut initrd, text.len() as u32);
            entry.write_all(text.as_bytes()).and_then(|()| entry.finish()).unwrap();
        }
        cpio::newc::trailer(initrd).unwrap();
        ["kernel", "initrd"].into_iter().for_each(|file| image.share(file));
        image
    }

    pub fn path(&self, file: &str) -> String {
        self.dir.path().join(file).display().to_string()
    }

    /// Gives domains access to a file in the image's folder.
    pub fn share(&self, file: &str) {
        fs::set_permissions(self.path(file), Permissions::from_mode(0o666)).unwrap();
    }

    /// Domain XML with what virt-install would give it. `more` goes at the top level.
    ///
    /// It has room for a second vCPU, since QEMU 7.2 otherwise emulates no memory barriers, and a busy
    /// virtio disk then hangs about once in a million requests.
    pub fn xml(&self, name: &str, more: &str, devices: &str) -> String {
        format!(
            "<domain type='qemu'><name>{name}</name><memory unit='MiB'>320</memory>{more}
              <vcpu current='1'>2</vcpu>
              <os><type arch='x86_64' machine='q35'>hvm</type><kernel>{}</kernel><initrd>{}</initrd>
                <cmdline>console=ttyS0 quiet no_timer_check {}</cmdline></os>
              <features><acpi/></features>
              <cpu><model>qemu64</model><feature policy='disable' name='cx16'/></cpu>
              <devices><emulator>{}</emulator>{devices}
                <serial type='file'><source path='{}' append='on'/></serial>
                <channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>
              </devices></domain>",
            self.path("kernel"),
            self.path("initrd"),
            self.append,
            self.emulator,
            self.path("console"),
        )
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let console = fs::read_to_string(self.path("console")).unwrap_or_default();
        if std::thread::panicking() {
            eprintln!("console:\n{console}");
        }
    }
}

pub struct Libvirt {
    daemon: Child,
    home: TempDir,
    /// The host whose daemon uses it.
    host: String,
    pub storage: LocalStorage,
}

fn as_nobody(program: &str, home: &Path) -> Command {
    let mut command = Command::new("/usr/bin/setpriv");
    command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    command.args(["--clear-groups", program]);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin").current_dir("/");
    command.envs(
        ["HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"].map(|key| (key, home)),
    );
    command.env("LIBVIRT_AUTOSTART", "0");
    command
}

fn spawn_daemon(home: &Path, storage: &LocalStorage) -> Child {
    let log = File::options().append(true).create(true).open(home.join("log")).unwrap();
    let daemon = storage
        .enter(&as_nobody("/usr/sbin/libvirtd", home))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log)
        .spawn();
    let daemon = daemon.expect("libvirtd is installed");
    let mut list = as_nobody("virsh", home);
    list.args(["--connect", "qemu:///session", "list"]);
    eventually("libvirt answers", || list.start().finish().0.success());
    daemon
}

impl Libvirt {
    /// Starts a libvirt daemon, and restarts a lab's host to use it, with the extra lines in
    /// `config`.
    pub fn for_host(lab: &Lab, host: &str, config: &str) -> Self {
        let (home, storage) = (dir_owned_by_nobody(&std::env::temp_dir()), LocalStorage::new());
        let (dir, uuid) = (
            home.path().join("libvirt"),
            fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap(),
        );
        fs::create_dir(&dir).and(chown(&dir, Some(NOBODY), Some(NOBODY))).unwrap();
        fs::write(dir.join("libvirtd.conf"), format!("host_uuid = \"{}\"\n", uuid.trim())).unwrap();
        fs::write(dir.join("qemu.conf"), "stdio_handler = \"file\"\nmax_core = 0\n").unwrap();
        let daemon = spawn_daemon(home.path(), &storage);
        let libvirt = Self { daemon, home, host: host.into(), storage };

        let mut file =
            File::options().append(true).open(lab.dir().join(host).join("daemon.toml")).unwrap();
        writeln!(file, "libvirt = \"{}\"\n{config}", libvirt.uri()).unwrap();
        lab.kill(host);
        libvirt.start_host(lab);
        libvirt
    }

    /// Starts its host's daemon, with the same local storage.
    pub fn start_host(&self, lab: &Lab) {
        self.storage.enter(&lab.yagura(&format!("lab start {}", self.host))).ok();
    }

    /// Has its shared RAM files made on a tmpfs, where the daemon can track their writes itself.
    pub fn keep_ram_files_on_tmpfs(&self) {
        let dir = self.home.path().join("libvirt/qemu/ram");
        fs::create_dir_all(&dir).unwrap();
        let mut mount = Command::new("mount");
        self.storage.enter(mount.args(["-t", "tmpfs", "-o", "mode=1777", "ram"]).arg(dir)).ok();
    }

    /// Adds a line to qemu.conf, and restarts the libvirt daemon.
    pub fn configure_qemu(&mut self, line: &str) {
        let file = File::options().append(true).open(self.home.path().join("libvirt/qemu.conf"));
        self.while_stopped(|| writeln!(file.unwrap(), "{line}").unwrap());
    }

    pub fn uri(&self) -> String {
        format!(
            "qemu+unix:///session?socket={}",
            self.home.path().join("libvirt/libvirt-sock").display()
        )
    }

    pub fn pid(&self) -> u32 {
        self.daemon.id()
    }

    /// Kills the libvirt daemon, runs `meanwhile`, and starts the daemon again.
    pub fn while_stopped(&mut self, meanwhile: impl FnOnce()) {
        self.daemon.kill().and_then(|()| self.daemon.wait()).unwrap();
        meanwhile();
        self.daemon = spawn_daemon(self.home.path(), &self.storage);
    }

    /// Defines and starts a domain, and waits for its agent.
    pub fn start(&self, name: &str, xml: &str) {
        let file: PathBuf = self.home.path().join("domain.xml");
        fs::write(&file, xml).unwrap();
        self.virsh("define").arg(file).ok();
        self.virsh("start").arg(name).ok();
        self.domain(name).sh("true");
    }

    pub fn domain<'a>(&'a self, name: &'a str) -> Domain<'a> {
        Domain::new(self, name)
    }
}

impl Virsh for Libvirt {
    fn virsh(&self, line: &str) -> Command {
        let mut virsh = as_nobody("virsh", self.home.path());
        virsh.args(["--quiet", "--connect", &self.uri()]).args(line.split_whitespace());
        virsh
    }
}

impl Drop for Libvirt {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "libvirt:\n{}",
                fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
            );
        }
        for name in
            self.virsh("list --name").start().finish().1.lines().filter(|name| !name.is_empty())
        {
            self.virsh("destroy").arg(name).start().finish();
        }
        let _ = self.daemon.kill().and_then(|()| self.daemon.wait());
    }
}
