//! Taking on VMs that run already, and leaving them as they were.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use yagura_testkit::{Domain, Image, Lab, Libvirt, Mode, Run, Virsh, eventually, signal};

use crate::sched::tally;
use crate::workload::number;
use crate::{assert_contains, client, equipped, new_lab};

/// What `doctor` has against a feature, with the remedy and its cost. Empty if it works.
#[track_caller]
pub fn lack(lab: &Lab, vm: &str, feature: &str) -> String {
    let checks = lab.yagura("doctor --json").arg(vm).json();
    let check = checks
        .as_array()
        .unwrap()
        .iter()
        .find(|one| one["subject"] != "host" && one["feature"] == feature);
    let check = check.unwrap_or_else(|| panic!("{checks}"));
    ["why", "remedy", "cost"]
        .map(|key| check[key].as_str().unwrap_or_default())
        .join(" ")
        .trim()
        .into()
}

/// Whether `client spin job` gets anywhere in a while.
pub fn job_moves(domain: &Domain) -> bool {
    let text = domain.sh("client turns job; sleep 1.2; client turns job");
    let (before, after) = text.split_once('\n').unwrap();
    tally(after)[..2] != tally(before)[..2]
}

fn suspends_outlast_the_pauses_of_a_watch(lab: &Lab, libvirt: &Libvirt) {
    for delay in (0..200).step_by(20).map(Duration::from_millis) {
        lab.yagura("watch stop web-1").ok();
        // It pauses the guest for its baseline.
        let mut start = lab.yagura("watch start web-1 --period 200ms").start();
        std::thread::sleep(delay);
        libvirt.virsh("suspend").arg("web 1").ok();
        start.succeeds();
        std::thread::sleep(Duration::from_millis(200));
        assert_eq!(libvirt.domain("web 1").state(), "paused (user)");
        libvirt.virsh("resume").arg("web 1").ok();
    }
}

#[test]
fn an_unmodified_domain_is_seen_into_given_a_proxy_and_left_as_it_was() {
    let lab = new_lab();
    let image = Image::new(&lab, &equipped(""));
    let mut libvirt = Libvirt::for_host(&lab, "a", "");
    libvirt.start("web 1", &image.xml("web 1", "", ""));
    libvirt.domain("web 1").sh("client spin job");
    let xml = |libvirt: &Libvirt| libvirt.virsh("dumpxml --migratable").arg("web 1").ok();
    let (before, vm) = (xml(&libvirt), lab.guest("web-1"));

    assert_contains(lab.yagura("vm adopt wbe").fails(), "wbe: libvirt has no such domain");
    assert_contains(lack(&lab, "web 1", "adopt"), "yagura vm adopt web-1");
    assert_contains(
        lab.yagura("vm adopt --all --dry-run").ok(),
        "web-1 can be adopted; its RAM is not shared",
    );
    assert_eq!(lab.yagura("vm list --json").json(), Value::Array(Vec::new()));
    lab.yagura("vm adopt").arg("web 1").ok();
    assert_eq!(xml(&libvirt), before);
    assert_contains(lab.yagura("ps web-1").ok(), "qemu-ga -p");
    assert_contains(lab.yagura("dmesg web-1").ok(), "Linux version");
    assert!(number(&lab.yagura("mem web-1 --json").json()["free_bytes"]) > 100 << 20);
    assert_contains(
        vm.bpf(Mode::Mapped, "bpftool btf list").fails(),
        "yagura vm adopt web-1 --proxy",
    );
    assert_contains(vm.migrating("b", "").fails(), "its RAM is not shared");
    for part in ["<access mode='shared'/>", "memory_backing_dir", "KSM"] {
        assert_contains(lack(&lab, "web-1", "migrate"), part);
    }
    assert_contains(lab.yagura("watch start web-1 --on-anomaly repair").fails(), "not shared");
    assert_contains(lab.yagura("vm console web-1 --log").fails(), "virsh console");
    lab.yagura("watch start web-1 --period 200ms").ok();

    lab.yagura("vm adopt web-1 --proxy").ok();
    let traces = || assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
    traces();
    assert_eq!(lack(&lab, "web-1", "bpf"), "");
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    lab.yagura("hold web-1 job").ok();
    eventually("it is held", || !job_moves(&libvirt.domain("web 1")));
    lab.yagura("release web-1 job").ok();
    eventually("it runs", || job_moves(&libvirt.domain("web 1")));
    libvirt.domain("web 1").sh("killall job");

    // It outlasts either daemon, and the proxy comes back after a reboot.
    lab.kill("a");
    assert_eq!(lack(&lab, "web-1", "ps"), "");
    lab.yagura("lab start a").ok();
    libvirt.while_dead(|| assert_contains(lab.yagura("ps web-1").ok(), "yagura-proxy"));
    let is_ready = || vm.show()["detail"].is_null() && vm.show()["proxy"]["connected"] == true;
    eventually("all is as before", is_ready);
    signal(libvirt.pid(), Signal::STOP);
    eventually("the hang is noticed", || lab.log("a").matches("or does not answer").count() == 2);
    signal(libvirt.pid(), Signal::CONT);
    eventually("all is as before", is_ready);
    suspends_outlast_the_pauses_of_a_watch(&lab, &libvirt);
    eventually("all is as before", is_ready);
    libvirt.virsh("reset").arg("web 1").ok();
    eventually("the proxy is missed", || !is_ready());
    eventually("it is delivered again", is_ready);
    traces();
    let watch = || lab.yagura("watch status web-1 --json").json();
    eventually("the new boot is watched", || watch()["state"] == "watching");
    assert_eq!(watch()["total_findings"], 0, "{}", watch());

    assert_eq!(lab.yagura("vm forget web-1 --json").json()["warnings"], Value::Array(Vec::new()));
    eventually("its devices are as before", || xml(&libvirt) == before);
    let left = "pidof yagura-proxy; find /run /dev /tmp -name '*yagura*'";
    eventually("nothing of ours is in the guest", || libvirt.domain("web 1").sh(left).is_empty());
    assert_contains(lab.yagura("ps web-1").fails(), "no such VM");

    libvirt.domain("web 1").sh("mount -t securityfs none /sys/kernel/security; echo confidentiality >/sys/kernel/security/lockdown");
    assert_contains(lack(&lab, "web-1", "bpf"), "lockdown=integrity");
    lab.yagura("vm adopt --all").ok();
    lab.yagura("watch start web-1 --period 200ms --isolation thread").ok();
    libvirt.domain("web 1").spawn("sleep 1; echo c >/proc/sysrq-trigger");
    eventually("the panic is found", || {
        watch()["findings"].to_string().contains("sysrq triggered crash")
    });
    lab.yagura("vm stop web-1 --force").ok();
    assert_eq!(libvirt.domain("web 1").state(), "shut off (destroyed)");
}

#[test]
fn any_qemu_is_adopted_by_its_monitor_even_with_two_numa_nodes() {
    let lab = new_lab();
    let seed = lab.up("seed", "--link serial");
    assert_contains(lab.yagura("vm forget seed").fails(), "it was not adopted");
    let ((kernel, initrd), socket) =
        (seed.boot_files(), lab.scratch().join("qmp").display().to_string());
    let nodes = [0, 1].map(|n| {
        format!("-object memory-backend-ram,id=node{n},size=160M -numa node,memdev=node{n}")
    });
    let line = format!(
        "-nodefaults -display none -machine q35 -cpu max,cx16=off -m 320M {} -kernel {kernel} -initrd {initrd} -append no_timer_check \
         -device pcie-root-port,id=spare,chassis=1 -qmp unix:{socket},server=on,wait=off",
        nodes.join(" ")
    );
    let _qemu = Command::new("qemu-system-x86_64").args(line.split_whitespace()).start();
    let adopt = |options| lab.yagura(&format!("vm adopt db --qmp {socket} {options}"));
    eventually("it is adopted", || adopt("").start().finish().0.success());
    eventually("it has booted", || {
        lab.yagura("ps db").start().finish().1.contains("yagura-proxy --vsock")
    });
    assert_contains(lack(&lab, "db", "bpf-mapped"), "several back ends");
    assert_contains(lab.yagura("migrate db --to b").fails(), "nobody could start its QEMU");
    for _ in 0..2 {
        adopt("--link").ok();
        eventually("its proxy answers", || {
            lab.yagura("vm show db --json").json()["proxy"]["connected"] == true
        });
        assert_contains(lab.yagura("bpf db -- bpftool btf list").ok(), "vmlinux");
        assert_eq!(lab.yagura("vm forget db --json").json()["warnings"], Value::Array(Vec::new()));
        let mut monitor = yagura_testkit::Monitor::connect(socket.as_ref());
        let devices = serde_json::json!({ "path": "/machine/peripheral" });
        eventually("our devices are gone", || {
            !monitor.run("qom-list", devices.clone()).to_string().contains("yagura")
        });
    }
}
