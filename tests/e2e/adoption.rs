//! Adopting VMs that are already running, and restoring their original state afterwards.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use yagura_testkit::{Domain, Image, Lab, Libvirt, Mode, Run, Virsh, eventually, kill_all, signal};

use crate::sched::parse_spin_counters;
use crate::workload::as_u64;
use crate::{assert_contains, client, new_lab, with_test_tools};

/// Returns the problem that `doctor` reports for a feature, with the remedy and its cost. Empty if
/// the feature works.
#[track_caller]
pub fn doctor_problem(lab: &Lab, vm: &str, feature: &str) -> String {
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

/// Whether `client spin job` makes progress within 1.2 seconds.
pub fn job_makes_progress(domain: &Domain) -> bool {
    let text = domain.sh("client turns job; sleep 1.2; client turns job");
    let (before, after) = text.split_once('\n').unwrap();
    parse_spin_counters(after)[..2] != parse_spin_counters(before)[..2]
}

fn check_watch_does_not_resume_a_suspended_domain(lab: &Lab, libvirt: &Libvirt) {
    for delay in (0..200).step_by(20).map(Duration::from_millis) {
        lab.yagura("watch stop web-1").ok();
        // The watch pauses the guest to take its baseline.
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
fn unmodified_domain_can_be_adopted_introspected_given_a_proxy_and_forgotten() {
    let lab = new_lab();
    let image = Image::new(&lab, &with_test_tools(""));
    let mut libvirt = Libvirt::for_host(&lab, "a", "");
    libvirt.start("web 1", &image.xml("web 1", "", ""));
    libvirt.domain("web 1").sh("client spin job");
    let xml = |libvirt: &Libvirt| libvirt.virsh("dumpxml --migratable").arg("web 1").ok();
    let (before, vm) = (xml(&libvirt), lab.guest("web-1"));

    assert_contains(lab.yagura("vm adopt wbe").fails(), "wbe: libvirt has no such domain");
    assert_contains(doctor_problem(&lab, "web 1", "adopt"), "yagura vm adopt web-1");
    assert_contains(
        lab.yagura("vm adopt --all --dry-run").ok(),
        "web-1 can be adopted; its RAM is not shared",
    );
    assert_eq!(lab.yagura("vm list --json").json(), Value::Array(Vec::new()));
    lab.yagura("vm adopt").arg("web 1").ok();
    assert_eq!(xml(&libvirt), before);
    assert_contains(lab.yagura("ps web-1").ok(), "qemu-ga -p");
    assert_contains(lab.yagura("dmesg web-1").ok(), "Linux version");
    assert!(as_u64(&lab.yagura("mem web-1 --json").json()["free_bytes"]) > 100 << 20);
    assert_contains(
        vm.bpf(Mode::Mapped, "bpftool btf list").fails(),
        "yagura vm adopt web-1 --proxy",
    );
    assert_eq!(doctor_problem(&lab, "web-1", "split"), "");
    for part in ["<access mode='shared'/>", "memory_backing_dir", "KSM"] {
        assert_contains(doctor_problem(&lab, "web-1", "repair"), part);
    }
    assert_contains(lab.yagura("watch start web-1 --on-anomaly repair").fails(), "not shared");
    assert_contains(lab.yagura("vm console web-1 --log").fails(), "virsh console");
    lab.yagura("watch start web-1 --period 200ms").ok();

    lab.yagura("vm adopt web-1 --proxy").ok();
    let assert_bpf_works =
        || assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
    assert_bpf_works();
    assert_eq!(doctor_problem(&lab, "web-1", "bpf"), "");
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    lab.yagura("hold web-1 job").ok();
    eventually("the process is held", || !job_makes_progress(&libvirt.domain("web 1")));
    lab.yagura("release web-1 job").ok();
    eventually("the process runs", || job_makes_progress(&libvirt.domain("web 1")));
    libvirt.domain("web 1").sh(&kill_all("TERM", "job"));

    // The adoption survives a restart of Yagura or libvirt, and the proxy returns after a reboot.
    lab.kill("a");
    assert_eq!(doctor_problem(&lab, "web-1", "ps"), "");
    lab.yagura("lab start a").ok();
    libvirt.while_stopped(|| assert_contains(lab.yagura("ps web-1").ok(), "yagura-proxy"));
    let is_ready = || vm.show()["detail"].is_null() && vm.show()["proxy"]["connected"] == true;
    eventually("the VM is ready again", is_ready);
    signal(libvirt.pid(), Signal::STOP);
    eventually("the hang is noticed", || lab.log("a").matches("or does not answer").count() == 2);
    signal(libvirt.pid(), Signal::CONT);
    eventually("the VM is ready again", is_ready);
    check_watch_does_not_resume_a_suspended_domain(&lab, &libvirt);
    eventually("the VM is ready again", is_ready);
    libvirt.virsh("reset").arg("web 1").ok();
    eventually("the proxy is reported as disconnected", || !is_ready());
    eventually("the proxy is installed again", is_ready);
    assert_bpf_works();
    let watch = || lab.yagura("watch status web-1 --json").json();
    eventually("the new boot is watched", || watch()["state"] == "watching");
    assert_eq!(watch()["total_findings"], 0, "{}", watch());

    assert_eq!(lab.yagura("vm forget web-1 --json").json()["warnings"], Value::Array(Vec::new()));
    eventually("its devices are as before", || xml(&libvirt) == before);
    let find_leftovers = "pidof yagura-proxy; find /run /dev /tmp -name '*yagura*'";
    eventually("no Yagura file or process is left in the guest", || {
        libvirt.domain("web 1").sh(find_leftovers).is_empty()
    });
    assert_contains(lab.yagura("ps web-1").fails(), "no such VM");

    libvirt.domain("web 1").sh("mount -t securityfs none /sys/kernel/security; echo confidentiality >/sys/kernel/security/lockdown");
    assert_contains(doctor_problem(&lab, "web-1", "bpf"), "lockdown=integrity");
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
fn qemu_with_two_numa_nodes_can_be_adopted_over_qmp() {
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
    eventually("the VM is adopted", || adopt("").start().finish().0.success());
    eventually("the guest has booted", || {
        lab.yagura("ps db").start().finish().1.contains("yagura-proxy --vsock")
    });
    assert_contains(doctor_problem(&lab, "db", "bpf-mapped"), "several back ends");
    assert_contains(doctor_problem(&lab, "db", "bpf"), &format!("adopt db --qmp {socket} --link"));
    assert_contains(
        lab.yagura("migrate db --to b").fails(),
        "cannot migrate: the VM was adopted with --qmp",
    );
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
