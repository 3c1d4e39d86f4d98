//! The lab, and the demo, clean up after themselves.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use yagura_testkit::{Lab, Mode, Run, eventually, is_alive, signal};

use crate::{assert_contains, new_lab};

/// Whether any process has `dir` on its command line, as all of a lab's processes do.
fn anything_runs_in(dir: &Path) -> bool {
    fs::read_dir("/proc").unwrap().flatten().any(|process| {
        let line = fs::read(process.path().join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&line).contains(dir.to_str().unwrap())
    })
}

fn assert_all_gone(lab: &Lab) {
    eventually("the lab is gone", || !lab.dir().exists() && !anything_runs_in(lab.scratch()));
}

#[test]
fn lab_shell_needs_no_proxy_and_the_lab_is_removed_when_its_owner_exits() {
    let lab = new_lab();
    let owner = Command::new("sleep").arg("1000").start();
    lab.yagura(&format!(
        "lab up web --link none --no-proxy --owner {} --append lab.test=1",
        owner.pid()
    ))
    .ok();
    let vm = lab.guest("web");
    assert_contains(vm.sh("cat /proc/cmdline").ok(), "lab.test=1");
    assert_contains(vm.bpf(Mode::Mapped, "true").fails(), "web: the VM has no link to a proxy");
    assert_contains(lab.up_command("web", "").fails(), "already has a guest");
    assert_contains(lab.guest("db").sh("true").fails(), "db: the lab has no running guest");
    assert_eq!(lab.yagura("--host b vm list --json").ok().trim(), "[]");

    let (status, stdout, stderr) = vm.sh("echo out; echo err >&2; exit 3").start().finish();
    assert_eq!((status.code(), &*stdout, &*stderr), (Some(3), "out\n", "err\n"));
    assert_eq!(vm.sh("seq 100000").ok().lines().count(), 100_000);
    vm.sh("(sleep 1; echo late; touch /tmp/done) &").ok();
    eventually("the background job finishes", || vm.sh("ls /tmp").ok().contains("done"));

    let (qemu, ram_file) = (vm.qemu_pid(), vm.show()["ram_file"].take());
    signal(lab.node_pid("a").unwrap(), Signal::KILL);
    drop(owner);
    assert_all_gone(&lab);
    assert!(
        !is_alive(qemu)
            && !Path::new(ram_file.as_str().unwrap()).ancestors().nth(2).unwrap().exists()
    );
}

#[test]
fn program_finds_a_library_that_the_host_has_outside_the_usual_places() {
    let lab = new_lab();
    let build = "echo 'int answer(void) { return 42; }' | clang -shared -xc - -o libanswer.so
        echo 'int answer(void); int main(void) { return answer() != 42; }' | clang -xc - -L. -lanswer -o ask";
    lab.command("sh").args(["-ec", build]).current_dir(lab.scratch()).ok();
    let options = format!("--memory 128M --with {}/ask", lab.scratch().display());
    lab.up_command("web", &options).env("LD_LIBRARY_PATH", lab.scratch()).ok();
    lab.guest("web").sh("ask").ok();
}

#[test]
fn failed_or_interrupted_boot_is_cleaned_up() {
    let lab = new_lab();
    for (options, why) in [
        ("--kernel 4.4", "give 6.1, 6.12 or a .deb file"),
        ("--with no-such-program", "there is no program called no-such-program"),
        ("--memory lots", "is not a size"),
        ("-- -device no-such-thing", "not a valid device model"),
        ("--append rdinit=/missing", "Kernel panic"),
    ] {
        assert_contains(lab.up_command("web", options).fails(), why);
        assert_all_gone(&lab);
    }

    fs::create_dir(lab.dir()).unwrap();
    fs::set_permissions(lab.dir(), Permissions::from_mode(0o777)).unwrap();
    assert_contains(lab.up_command("web", "").fails(), "others can write to it");
    fs::remove_dir(lab.dir()).unwrap();

    let mut booting = lab.up_command("web", "--append rdinit=/bin/busybox -- -S").start();
    eventually("QEMU runs", || lab.dir().join("a/vms/web/qmp.sock").exists());
    signal(booting.pid(), Signal::INT);
    assert_contains(booting.fails(), "interrupted");
    assert_all_gone(&lab);
}

#[test]
fn demo_traces_and_migrates_a_guest_that_has_no_tools() {
    let lab = new_lab();
    check_demo(&lab);

    let mut demo = lab.yagura("demo").env("TMPDIR", lab.scratch()).start();
    demo.expect("yagura bpf demo -- execsnoop");
    signal(demo.pid(), Signal::INT);
    assert_contains(demo.fails(), "interrupted");
    assert_all_gone(&lab);
    assert_eq!(fs::read_dir(lab.scratch()).unwrap().count(), 0);
}

pub fn check_demo(lab: &Lab) {
    let shown = lab.yagura("demo").env("TMPDIR", lab.scratch()).current_dir("/").ok();
    assert_contains(&shown, "\nno bpftool, no execsnoop");
    let traced = |line: &str| line.starts_with("echo ") && line.ends_with("hello from the guest");
    assert!(shown.lines().any(|line| traced(line.trim_end())), "{shown}");
    assert_contains(&shown, ": tracepoint  name tracepoint__syscalls__sys_enter_execve");
    let busy = shown.split("\n== ").find(|part| part.contains("gets busy")).unwrap_or_default();
    assert!(busy.lines().any(|line| line.contains("md5sum") && line.contains("held")), "{shown}");
    assert_contains(&shown, "\ndemo migrated to b in");
    assert_contains(&shown, "\nevery file is good");
    assert!(!shown.contains("no proxy answers"), "{shown}");
    assert_all_gone(lab);
}
