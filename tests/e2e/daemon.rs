//! VMs from files, their life cycle, and the daemon's own.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};
use yagura_testkit::{Lab, Mode, Run, Running, eventually, is_alive, signal};

use crate::lifetimes::{assert_cut_off, holder, only_the_supervisor_is_left};
use crate::{YAGURA, assert_contains, equipped, new_lab};

const NOBODY: u32 = 65534;

/// A daemon of a user's own making, in the lab's scratch folder, started through `wrapper`.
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

    /// The error for a VM file, after which nothing may be left.
    fn refusal(&self, file: &str) -> String {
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
fn mistakes_give_clear_errors_and_leave_nothing_behind() {
    let lab = new_lab();
    assert_contains(lab.yagura("vm list").fails(), "no daemon is running");
    let daemon = Daemon::start(&lab, "", &[]);
    for line in ["vm show db", "vm stop db", "vm console db", "bpf db -- true"] {
        assert_contains(daemon.yagura(line).fails(), "db: no such VM");
    }
    let typo = daemon.refusal("memory = '64M'\n\nkernal = 'x'\n");
    assert_contains(typo, "web.toml, line 3: unknown field `kernal`");
    for (args, stderr) in
        [("'-device', 'no-such-thing'", "not a valid device model"), ("'-oops'", "invalid option")]
    {
        let failed =
            daemon.refusal(&format!("memory = '64M'\naccel = 'tcg'\nqemu_args = [{args}]"));
        assert_contains(&failed, "web: QEMU failed to start");
        assert_contains(&failed, stderr);
    }
    let spaced = daemon.refusal("memory\u{a0}= '64M'\n");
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
fn a_full_tmpfs_is_named() {
    let lab = new_lab();
    let script = "mkdir ram; mount -t tmpfs -o size=80m,mode=700 ram ram; head -c 30M /dev/zero >ram/x; exec \"$@\"";
    let daemon = Daemon::start(&lab, "", &["unshare", "-rm", "sh", "-ec", script, "sh"]);
    let error = daemon.refusal("memory = '64M'\nkernel = 'daemon.toml'");
    assert_contains(&error, "web: its memory needs 64 MiB");
    assert_contains(&error, "ram has room for 50 MiB");
}

#[test]
fn only_the_owner_and_the_group_can_use_the_sockets() {
    for (config, mode, outsider_gets_in) in [("", 0o600, false), ("group = 'nogroup'", 0o660, true)]
    {
        let lab = new_lab();
        if !geteuid().is_root() && outsider_gets_in {
            // Written past the test runner's capture.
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
            assert_eq!(list(NOBODY).0.success(), outsider_gets_in);
            assert_contains(list(NOBODY - 1).2, "may only be used by the daemon's owner");
        }
    }
}

#[test]
fn a_vm_with_a_disk_and_a_network_runs_unprivileged_until_it_is_stopped() {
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

    // One that dies stays listed, without its memory.
    let ram_file = template.show()["ram_file"].take();
    signal(template.qemu_pid(), Signal::KILL);
    eventually("it is seen to have stopped", || template.show()["state"] == "stopped");
    assert!(!Path::new(ram_file.as_str().unwrap()).exists());
    assert_contains(template.bpf(Mode::Mapped, "true").fails(), "stopped (QEMU was killed)");
}

#[test]
fn vms_outlive_the_daemon_and_are_found_again() {
    for (link, how, why) in [
        ("vsock", Signal::KILL, "the daemon went away"),
        ("serial", Signal::TERM, "the daemon stopped"),
    ] {
        let lab = new_lab();
        let vm = lab.up("web", &equipped(&format!("--link {link}")));
        let (qemu, tool) = (vm.qemu_pid(), holder(&vm, Mode::Mapped, "orphan"));

        signal(lab.daemon("a").unwrap(), how);
        eventually("the daemon is dead", || lab.daemon("a").is_none());
        assert_cut_off(tool, why);
        assert_eq!(vm.sh("echo alive").ok(), "alive\n");

        lab.yagura("lab start a").ok();
        assert_eq!(vm.qemu_pid(), qemu);
        holder(&vm, Mode::Mapped, "adopted");
        only_the_supervisor_is_left(&vm);
        eventually("the old tool's map is gone", || {
            !vm.sh("bpftool map list").ok().contains("orphan")
        });
    }
}

#[test]
fn a_reboot_that_was_held_when_the_daemon_died_is_carried_out_all_the_same() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped(""));
    for new_daemon in [true, false] {
        let boot_id = vm.sh("cat /proc/sys/kernel/random/boot_id").ok();
        let tool = holder(&vm, Mode::Mapped, "stuck");
        signal(tool.tool_pid(), Signal::STOP);
        let _rebooting = vm.sh("reboot -f").start();
        eventually("the reboot waits", || vm.show()["state"] == "rebooting");
        signal(lab.daemon("a").unwrap(), Signal::KILL);
        eventually("the daemon is dead", || lab.daemon("a").is_none());

        if new_daemon {
            // It has never heard of the tool, and still knows that it maps the guest.
            lab.yagura("lab start a").ok();
            eventually("the reboot still waits", || vm.show()["state"] == "rebooting");
        }
        drop(tool);
        eventually("the guest is back", || {
            let (status, now, _) = vm.sh("cat /proc/sys/kernel/random/boot_id").start().finish();
            status.success() && now != boot_id
        });
    }
}

#[test]
fn a_silent_qemu_is_listed_until_it_can_be_taken_over() {
    let lab = new_lab();
    let vm = lab.up("web", "");
    let qemu = vm.qemu_pid();
    signal(lab.daemon("a").unwrap(), Signal::TERM);
    eventually("the daemon is dead", || lab.daemon("a").is_none());
    signal(qemu, Signal::STOP);
    lab.yagura("lab start a").ok();
    assert_eq!((vm.show()["state"].as_str(), vm.qemu_pid()), (Some("unknown"), qemu));
    signal(qemu, Signal::CONT);
    eventually("it is taken over", || vm.show()["proxy"]["connected"] == true);
}
