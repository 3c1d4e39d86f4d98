//! A monitor that installs itself runs with no options, on a guest that has none of its files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use yagura_testkit::{Guest, Lab, Mode, Run, Running, eventually};

use crate::{CLIENT, YAGURA, assert_contains, client, new_lab, with_test_tools};

/// A host on which the test client is installed as Sysmon, in a mount namespace of its own.
struct SysmonHost<'a> {
    lab: &'a Lab,
    root: PathBuf,
}

impl<'a> SysmonHost<'a> {
    fn new(lab: &'a Lab) -> Self {
        let root = lab.scratch().join("host");
        let installation = root.join("opt/sysinternalsEBPF");
        for dir in ["opt/sysinternalsEBPF", "opt/sysmon", "etc", "work"] {
            fs::create_dir_all(root.join(dir)).unwrap();
        }
        fs::create_dir_all(root.join("etc/systemd/system")).unwrap();
        fs::copy(&CLIENT.program, root.join("sysmon")).unwrap();
        let object = CLIENT.object.replace("client.bpf", "sentry.bpf");
        fs::copy(object, installation.join("sentry.bpf.o")).unwrap();
        // As Sysmon's own installer leaves it.
        fs::set_permissions(installation, fs::Permissions::from_mode(0o700)).unwrap();
        for (file, rules) in [("opt/sysmon/config.xml", "host"), ("one", "one"), ("two", "two")] {
            fs::write(root.join(file), format!("{rules}\n")).unwrap();
        }
        Self { lab, root }
    }

    /// A shell command, in the folder that has `sysmon` and its configs.
    fn sh(&self, script: &str) -> Command {
        let mounts = "mount --bind opt /opt
            mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=work,index=off none /etc";
        let mut command = self.lab.command("unshare");
        command.args(["--mount", "sh", "-ec", &format!("{mounts}\n{script}")]);
        command.current_dir(&self.root).env("yagura", YAGURA);
        command
    }

    fn sysmon(&self, vm: &str, arguments: &str) -> Command {
        self.sh(&format!("exec $yagura bpf {vm} -- ./sysmon {arguments}"))
    }

    #[track_caller]
    fn assert_unchanged(&self) {
        let listing = Command::new("find")
            .args(["opt", "etc", "!", "-type", "d"])
            .current_dir(&self.root)
            .ok();
        let mut files: Vec<_> = listing.lines().collect();
        files.sort_unstable();
        assert_eq!(files, ["opt/sysinternalsEBPF/sentry.bpf.o", "opt/sysmon/config.xml"]);
        assert_eq!(fs::read_to_string(self.root.join("opt/sysmon/config.xml")).unwrap(), "host\n");
    }
}

/// Runs a program that only the guest has, and returns the start of the line that should report it.
fn run_guest_program(vm: &Guest, name: &str) -> String {
    vm.sh(&format!(
        "mkdir -p /srv/{name}; cp /bin/busybox /srv/{name}/sleep; /srv/{name}/sleep 30 >/dev/null &"
    ))
    .ok();
    format!("/srv/{name}/sleep on web by root: sum")
}

#[track_caller]
fn assert_monitors(sysmon: &mut Running, vm: &Guest, name: &str) {
    let line = sysmon.expect(&run_guest_program(vm, name));
    assert!(
        line.ends_with("there, just now, created just now") && !line.contains("sum 0,"),
        "{line}"
    );
}

#[test]
fn monitor_that_installs_itself_runs_in_every_form_and_leaves_the_host_unchanged() {
    let lab = new_lab();
    let (host, vm) = (SysmonHost::new(&lab), lab.up("web", ""));
    let _other = lab.up("other", "--memory 128M");
    // A guest must not be able to supply the tool's own files.
    vm.sh("date -s 2001-02-03; mkdir -p /opt/sysinternalsEBPF; echo junk >/opt/sysinternalsEBPF/sentry.bpf.o").ok();

    let mut sysmon = host.sysmon("web", "-i one").start();
    sysmon.expect("rules: one");
    assert_monitors(&mut sysmon, &vm, "sandboxed");
    assert_eq!(host.sysmon("web", "-c").ok(), "rules: one\n");
    assert_contains(host.sysmon("other", "-c").start().finish().1, "Sysmon is not running");
    host.sysmon("web", "-c two").ok();
    sysmon.expect("rules: two");
    // The tool's time of day follows the guest's.
    vm.sh("date -s 2030-02-03; sleep 1").ok();
    assert_monitors(&mut sysmon, &vm, "after-a-clock-change");
    host.sysmon("web", "-u").ok();
    sysmon.succeeds();

    let preloaded = "export YAGURA_VM=web LD_PRELOAD=$($yagura shim-path)";
    let mut sysmon = host.sh(&format!("{preloaded}; ./sysmon -i one; echo returned")).start();
    sysmon.expect("returned");
    assert_monitors(&mut sysmon, &vm, "preloaded");
    assert_eq!(host.sh(&format!("{preloaded}; ./sysmon -c; ./sysmon -u")).ok(), "rules: one\n");
    sysmon.succeeds();
    for install in ["touch /etc/systemd/system/a.service", "cd /etc; ln -s a systemd/system/b"] {
        assert_contains(
            host.sh(&format!("{preloaded}; sh -c '{install}'")).fails(),
            "No such file",
        );
    }

    lab.kill("a");
    host.sh("$yagura lab start a").ok();
    let [program, config] = ["sysmon", "one"].map(|file| host.root.join(file));
    lab.configure(
        "a",
        &format!(
            "[[tool]]\nname = 'sysmon'\nvm = 'web'\ncommand = [{program:?}, '-i', {config:?}]"
        ),
    );
    eventually("the standing tool runs", || lab.log("a").contains("[web sysmon] rules: one"));
    let line = run_guest_program(&vm, "standing");
    host.sysmon("web", "-c two").ok();
    eventually("it reports the program and its new rules", || {
        [&line, "[web sysmon] rules: two"].iter().all(|text| lab.log("a").contains(text))
    });
    host.assert_unchanged();
}

#[test]
fn tool_sees_the_guests_time_mounts_and_namespaces() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12"));
    let inner = "unshare -n sh -c 'ip link set lo name inner0; echo $$ >/tmp/pid; exec sleep 999' >/dev/null &
        until test -s /tmp/pid; do sleep 0.1; done; cat /tmp/pid";
    let interfaces = format!("interfaces {}", vm.sh(inner).ok().trim());
    let expected = "lo 1, inner0 0\nlo 0, inner0 1\nlo 1, inner0 0\n";
    assert_eq!(vm.sh(&format!("client {interfaces}")).ok(), expected);
    assert_eq!(vm.bpf(Mode::Mapped, &client(&interfaces)).ok(), expected);

    vm.sh("umount /sys/kernel/security /sys/fs/cgroup; true").ok();
    assert_eq!(vm.bpf(Mode::Mapped, &client("mounts")).ok(), "mounted\n");
    assert_contains(vm.sh("cat /proc/mounts").ok(), "securityfs /sys/kernel/security");

    let falco = lab.scratch().join("falco");
    fs::copy(&CLIENT.program, &falco).unwrap();
    assert_eq!(
        vm.bpf(Mode::Mapped, &format!("{} calibration", falco.display())).ok(),
        "1 socket\n"
    );

    for year in ["2001", "2037"] {
        vm.sh(&format!("date -s {year}-02-03")).ok();
        for program in [&CLIENT.program, &CLIENT.static_program] {
            assert_eq!(vm.bpf(Mode::Mapped, &format!("{program} deadlines")).ok().trim(), year);
        }
    }

    let (_, sums, note) = vm.bpf(Mode::Mapped, "md5sum /proc/1/exe /bin/sleep").start().finish();
    assert_contains(note, "/bin/sleep is the host's. The guest's is /proc/1/root/bin/sleep.");
    let guests = vm.bpf(Mode::Mapped, "md5sum /proc/1/root/bin/sleep").ok();
    assert!(
        guests[..32] == sums[..32] && sums.matches(&guests[..32]).count() == 1,
        "{sums}{guests}"
    );
}

#[test]
fn uprobe_on_a_program_in_a_container_fires() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
    let container =
        "mkdir /inner; unshare -m sh -c 'mount -t tmpfs none /inner; cp /usr/bin/client /inner
        echo $$ >/tmp/pid; while sleep 0.2; do /inner/client poke; done' >/dev/null &
        until test -s /tmp/pid; do sleep 0.1; done; cat /tmp/pid";
    let probe = format!("u:/proc/{}/root/inner/client:probed", vm.sh(container).ok().trim());
    let mut bpftrace = vm.bpf(Mode::Mapped, "bpftrace -e");
    assert_contains(
        bpftrace.arg(probe + r#"{ printf("hit by %s\n", comm); exit(); }"#).ok(),
        "hit by client",
    );
}
