//! The life cycle of the daemon, and of VMs started from files.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};
use yagura_testkit::{Lab, Mode, Run, Running, eventually, is_alive, signal};

use crate::lifetimes::{assert_disconnected, start_map_holder, wait_until_workers_exit};
use crate::{YAGURA, assert_contains, new_lab, with_test_tools};

const NOBODY: u32 = 65534;

/// A daemon outside the lab, with its config in the lab's scratch folder, started through
/// `wrapper`.
struct Daemon<'a> {
    lab: &'a Lab,
    _process: Running,
}

impl<'a> Daemon<'a> {
    fn start(lab: &'a Lab, more: &str, wrapper: &[&str]) -> Self {
        let config = "run_dir = 'run'\nstate_dir = 'state'\nram_dir = 'ram'\n";
        fs::write(lab.scratch().join("daemon.toml"), format!("{config}{more}")).unwrap();
        let words = [wrapper, &[YAGURA, "daemon", "--config", "daemon.toml"]].concat();
        let process = Command::new(words[0]).args(&words[1..]).current_dir(lab.scratch()).start();
        let daemon = Self { lab, _process: process };
        eventually("the daemon serves", || daemon.yagura("vm list").start().finish().0.success());
        daemon
    }

    fn yagura(&self, line: &str) -> Command {
        let mut command = self.lab.yagura(&format!("--host ./run {line}"));
        command.current_dir(self.lab.scratch());
        command
    }

    /// Returns the error from starting this VM file, and checks that nothing is left behind.
    fn start_error(&self, file: &str) -> String {
        fs::write(self.lab.scratch().join("web.toml"), file).unwrap();
        let error = self.yagura("vm start web.toml").fails();
        assert_eq!(self.yagura("vm list --json").ok().trim(), "[]");
        for dir in ["state/vms", "ram"] {
            assert_eq!(fs::read_dir(self.lab.scratch().join(dir)).unwrap().count(), 0, "{dir}");
        }
        error
    }
}

#[test]
fn invalid_input_gives_clear_errors_and_leaves_no_files() {
    let lab = new_lab();
    assert_contains(lab.yagura("vm list").fails(), "no daemon is running");
    let daemon = Daemon::start(&lab, "", &[]);
    for line in ["vm show db", "vm stop db", "vm console db", "bpf db -- true"] {
        assert_contains(daemon.yagura(line).fails(), "db: no such VM");
    }
    let typo = daemon.start_error("memory = '64M'\n\nkernal = 'x'\n");
    assert_contains(typo, "web.toml, line 3: unknown field `kernal`");
    for (args, stderr) in
        [("'-device', 'no-such-thing'", "not a valid device model"), ("'-oops'", "invalid option")]
    {
        let failed =
            daemon.start_error(&format!("memory = '64M'\naccel = 'tcg'\nqemu_args = [{args}]"));
        assert_contains(&failed, "web: QEMU failed to start");
        assert_contains(&failed, stderr);
    }
    let spaced = daemon.start_error("memory\u{a0}= '64M'\n");
    assert_contains(spaced, "U+00A0");
    fs::File::create(lab.scratch().join("disk.img")).unwrap().set_len(1500 << 20).unwrap();
    for line in ["vm start", "daemon --config", "sched apply", "migrate web --to b --policy"] {
        let error = daemon.yagura(&format!("{line} disk.img")).fails();
        assert!(
            error.contains("disk.img") && error.contains("larger than 1 MiB"),
            "{line}: {error}"
        );
    }
    assert_contains(daemon.yagura("daemon --config daemon.toml").fails(), "another daemon holds");
}

#[test]
fn full_tmpfs_is_reported_with_the_space_needed() {
    let lab = new_lab();
    let script = "mkdir ram; mount -t tmpfs -o size=80m,mode=700 ram ram; head -c 30M /dev/zero >ram/x; exec \"$@\"";
    let daemon = Daemon::start(&lab, "", &["unshare", "-rm", "sh", "-ec", script, "sh"]);
    let error = daemon.start_error("memory = '64M'\nkernel = 'daemon.toml'");
    assert_contains(&error, "web: its memory needs 64 MiB");
    assert_contains(&error, "ram has room for 50 MiB");
}

#[test]
fn only_the_owner_and_the_group_can_use_the_sockets() {
    for (config, mode, group_has_access) in [("", 0o600, false), ("group = 'nogroup'", 0o660, true)]
    {
        let lab = new_lab();
        if !geteuid().is_root() && group_has_access {
            // Bypasses the test runner's output capture.
            return fs::write("/dev/stderr", "\nNOT CHECKED: access by group needs root\n")
                .unwrap();
        }
        let _daemon = Daemon::start(&lab, config, &[]);
        for socket in ["run/control.sock", "run/tool.sock"] {
            assert_eq!(lab.scratch().join(socket).metadata().unwrap().mode() & 0o777, mode);
        }
        if geteuid().is_root() {
            fs::set_permissions(lab.scratch(), fs::Permissions::from_mode(0o755)).unwrap();
            Command::new("cp").arg(YAGURA).arg(lab.scratch()).ok();
            let list = |gid| {
                let mut list = Command::new(lab.scratch().join("yagura"));
                list.args(["--host", "./run", "vm", "list"]).current_dir(lab.scratch());
                list.uid(NOBODY).gid(gid).start().finish()
            };
            assert_eq!(list(NOBODY).0.success(), group_has_access);
            assert_contains(list(NOBODY - 1).2, "may only be used by the daemon's owner");
        }
    }
}

#[test]
fn vm_with_disk_and_network_runs_unprivileged_until_stopped() {
    let lab = new_lab();
    let template = lab.up("template", "");
    let (kernel, _) = template.boot_files();
    fs::write(lab.scratch().join("disk.img"), format!("{:512}", "on the disk")).unwrap();
    let file = format!(
        "memory = '256 mb'\ncpus = 2\nkernel = '{kernel}'\ninitrd = 'lab/guests/template/initramfs'\n\
         append = 'console=ttyS0 quiet no_timer_check'\n[link]\nkind = 'serial'\n\
         [[disk]]\npath = 'disk.img'\nformat = 'raw'\n\
         [[network]]\nkind = 'user'\nmac = '52:54:00:ab:cd:ef'\n"
    );
    fs::write(lab.scratch().join("web.toml"), file).unwrap();
    let start = || lab.yagura(&format!("vm start {}/web.toml", lab.scratch().display()));
    assert_contains(start().ok(), "web is running under ");
    assert_contains(start().fails(), "web: a VM of this name exists");

    let vm = lab.guest("web");
    eventually("its proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let mut console = lab.yagura("vm console web").start();
    console.expect("BusyBox");
    console.send(r"printf '\033]0;title\007'; echo $(head -c 11 /dev/vda) $(nproc) $(cat /sys/class/net/eth0/address)");
    console.expect("on the disk 2 52:54:00:ab:cd:ef");
    assert!(!console.succeeds().contains("\x1b]"));

    let (report, qemu) = (vm.show(), vm.qemu_pid());
    let status = fs::read_to_string(format!("/proc/{qemu}/status")).unwrap();
    assert!(
        !status.contains("Uid:\t0\t") && status.contains("CapEff:\t0000000000000000"),
        "{status}"
    );
    let ram_file = Path::new(report["ram_file"].as_str().unwrap());
    assert_eq!(
        (ram_file.metadata().unwrap().len(), ram_file.metadata().unwrap().mode() & 0o777),
        (256 << 20, 0o600)
    );
    assert!(report["paging"]["resident_bytes"].as_u64().unwrap() > 16 << 20, "{report}");

    assert_eq!(lab.yagura("vm stop web --timeout 200 --json").json()["forced"], false);
    assert!(!is_alive(qemu) && !ram_file.exists() && !lab.dir().join("a/vms/web").exists());

    // A VM whose QEMU dies stays listed, but its RAM file is removed.
    let ram_file = template.show()["ram_file"].take();
    signal(template.qemu_pid(), Signal::KILL);
    eventually("the VM is reported as stopped", || template.show()["state"] == "stopped");
    assert!(!Path::new(ram_file.as_str().unwrap()).exists());
    assert_contains(template.bpf(Mode::Mapped, "true").fails(), "stopped (QEMU was killed)");
}

#[test]
fn vms_survive_a_daemon_restart() {
    for (link, how, why) in [
        ("vsock", Signal::KILL, "the daemon closed the connection"),
        ("serial", Signal::TERM, "the daemon stopped"),
    ] {
        let lab = new_lab();
        let vm = lab.up("web", &with_test_tools(&format!("--link {link}")));
        let (qemu, tool) = (vm.qemu_pid(), start_map_holder(&vm, Mode::Mapped, "orphan"));

        signal(lab.node_pid("a").unwrap(), how);
        eventually("the daemon is dead", || lab.node_pid("a").is_none());
        assert_disconnected(tool, why);
        assert_eq!(vm.sh("echo alive").ok(), "alive\n");

        lab.yagura("lab start a").ok();
        assert_eq!(vm.qemu_pid(), qemu);
        start_map_holder(&vm, Mode::Mapped, "adopted");
        wait_until_workers_exit(&vm);
        eventually("the old tool's map is gone", || {
            !vm.sh("bpftool map list").ok().contains("orphan")
        });
    }
}

#[test]
fn deferred_reboot_completes_after_the_daemon_dies() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
    for new_daemon in [true, false] {
        let boot_id = vm.sh("cat /proc/sys/kernel/random/boot_id").ok();
        let tool = start_map_holder(&vm, Mode::Mapped, "stuck");
        signal(tool.tool_pid(), Signal::STOP);
        let _rebooting = vm.sh("reboot -f").start();
        eventually("the reboot is deferred", || vm.show()["state"] == "rebooting");
        signal(lab.node_pid("a").unwrap(), Signal::KILL);
        eventually("the daemon is dead", || lab.node_pid("a").is_none());

        if new_daemon {
            // The new daemon has never seen the tool, but still knows that it has guest RAM mapped.
            lab.yagura("lab start a").ok();
            eventually("the reboot is still deferred", || vm.show()["state"] == "rebooting");
        }
        drop(tool);
        eventually("the guest is back", || {
            let (status, now, _) = vm.sh("cat /proc/sys/kernel/random/boot_id").start().finish();
            status.success() && now != boot_id
        });
    }
}

#[test]
fn unresponsive_qemu_is_listed_as_unknown_until_it_responds() {
    let lab = new_lab();
    let vm = lab.up("web", "");
    let qemu = vm.qemu_pid();
    signal(lab.node_pid("a").unwrap(), Signal::TERM);
    eventually("the daemon is dead", || lab.node_pid("a").is_none());
    signal(qemu, Signal::STOP);
    lab.yagura("lab start a").ok();
    assert_eq!((vm.show()["state"].as_str(), vm.qemu_pid()), (Some("unknown"), qemu));
    signal(qemu, Signal::CONT);
    eventually("the daemon has reconnected to the VM", || vm.show()["proxy"]["connected"] == true);
}
