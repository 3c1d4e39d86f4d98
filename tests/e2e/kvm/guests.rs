//! Proxy installation, holds under systemd, tools on a host that restricts namespaces, and host
//! shutdown.

use yagura_testkit::{Release, Run};

use super::*;
use crate::assert_contains;

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn cloud_init_installs_the_proxy_and_tools_run_without_unprivileged_namespaces() {
    let host = kvm_lab().host(Release::Debian13);
    let options = format!("{SMALL} {SHARED_MEMFD} --vsock cid.auto=yes");
    let web = host.virt_install("web", LOCAL_DISK, &options);
    host.yagura("vm adopt web").ok();
    let user_data = host.yagura("cloud-init").ok();
    web.sh(&format!("cat >/tmp/user-data <<'END'\n{user_data}END\n"));
    for module in ["write_files", "runcmd"] {
        web.sh(&format!(
            "cloud-init --file /tmp/user-data single --name {module} --frequency always"
        ));
    }
    web.sh("sh /var/lib/cloud/instances/*/scripts/runcmd");
    let is_connected = |link: &str| {
        let proxy = host.show("web")["proxy"].take();
        proxy["connected"] == true && proxy["link"] == link
    };
    poll("the proxy is installed over vsock", || is_connected("vsock"));

    step("before the guest's services");
    let boot = || web.sh("cat /proc/sys/kernel/random/boot_id");
    let first_boot = boot();
    web.spawn("systemctl reboot");
    poll("the guest goes down", || !is_connected("vsock"));
    poll("the proxy is back", || is_connected("vsock"));
    web.wait_for_boot();
    assert_ne!(boot(), first_boot);
    let [proxy, services] = ["yagura-proxy", "sysinit.target"].map(|unit| {
        let time =
            web.sh(&format!("systemctl show --value -p ActiveEnterTimestampMonotonic {unit}"));
        time.trim().parse::<u64>().unwrap()
    });
    assert!(0 < proxy && proxy < services, "{proxy} µs, {services} µs");

    step("over a serial port");
    host.yagura("vm forget web").ok();
    let port = "<channel type='unix'><target type='virtio' name='org.yagura.proxy'/></channel>";
    host.sh(&format!("echo \"{port}\" | virsh attach-device web /dev/stdin --live")).ok();
    web.sh("rm /usr/local/sbin/yagura-proxy; systemctl restart yagura-proxy");
    host.yagura("vm adopt web").ok();
    poll("the proxy is installed over the serial port", || is_connected("serial"));

    step("a tool");
    // Debian's switch asks for the same capability, at the same moment, as Ubuntu's AppArmor rule.
    host.sh("sysctl kernel.unprivileged_userns_clone=0").ok();
    assert_contains(host.yagura("bpf web -- bpftool btf list").ok(), "vmlinux");
    assert_contains(
        host.yagura("bpf web -- grep CapEff /proc/self/status").ok(),
        "0000000000000000",
    );

    step("sshd, read from the memfd");
    web.sh("systemctl start ssh");
    let (title, ram) =
        (web.sh("tr -d '\\0' </proc/$(pidof sshd)/cmdline"), host.show("web")["ram_file"].take());
    assert_contains(&title, "[listener]");
    assert_contains(host.yagura(&format!("ps --ram {}", ram.as_str().unwrap())).ok(), &title);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn systemd_restarts_a_held_service_and_watch_repairs_without_a_libvirt_pause_event() {
    let host = kvm_lab().host(Release::Debian13);
    let web = host.virt_install("web", LOCAL_DISK, &format!("{SMALL} {SHARED_MEMFD}"));
    host.yagura("vm adopt web --proxy").ok();
    web.sh("systemctl start ssh");
    let property = |name: &str| web.sh(&format!("systemctl show --value -p {name} ssh"));
    let is_held =
        |pid: &str| web.sh(&format!("cat /proc/{}/status", pid.trim())).contains("(tracing stop)");
    let first = property("MainPID");
    host.yagura("hold web sshd").ok();
    poll("the process is held", || is_held(&first));
    web.sh("systemctl daemon-reload");
    host.sh("virsh suspend web; sleep 3; virsh resume web; sleep 3").ok();
    assert!(is_held(&first));
    assert_eq!(web.sh("cat /sys/fs/cgroup/system.slice/ssh.service/cgroup.type"), "domain\n");

    step("a restart");
    web.sh("systemctl restart ssh");
    assert_ne!(property("MainPID"), first);
    let journal = web.sh("journalctl -u ssh");
    assert_contains(&journal, "Received signal 15");
    assert!(!journal.contains("timed out"), "{journal}");
    poll("the end is logged", || {
        host.sh("journalctl -t yagura").ok().contains("manual hold has ended")
    });

    step("a tool's sandbox");
    let vsock = "-- /usr/bin/perl -e 'socket(my $s, 40, 1, 0) or die $!'";
    assert_contains(host.sh(&format!("yagura bpf web {vsock}")).fails(), "not permitted");

    step("a repair");
    host.sh("virsh event web lifecycle --loop >/run/events 2>&1 &").ok();
    host.yagura("watch start web --period 2s --stall 120s --budget 30% --on-anomaly repair").ok();
    poll("the watch is running", || hotplug::watch_status(&host)["state"] == "watching");
    // The banner is read-only data, and /proc/version shows it.
    let ram = host.show("web")["ram_file"].take();
    host.sh(&format!(
        "grep -abo '%s version %s (debian-kernel' {ram} | cut -d: -f1 | while read at; do
            printf V | dd of={ram} bs=1 seek=$((at + 3)) conv=notrunc status=none; done"
    ))
    .ok();
    poll("the change is found", || hotplug::watch_status(&host)["total_findings"] != 0);
    assert_contains(hotplug::watch_status(&host).to_string(), "repaired");
    assert_contains(web.sh("cat /proc/version"), "Linux version");
    assert!(!host.sh("cat /run/events").ok().contains("Suspended"));
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn vm_from_a_file_survives_a_daemon_restart_and_shuts_down_with_the_host() {
    let host = kvm_lab().host(Release::Debian13);
    host.sh(r#"cd /srv; qemu-img create -f qcow2 -F qcow2 -b /var/lib/libvirt/images/base.qcow2 own.qcow2
        printf 'memory = "512MiB"\n[[disk]]\npath = "own.qcow2"\nformat = "qcow2"\n' >own.toml; yagura vm start own.toml"#)
        .ok();
    assert_eq!(host.show("own")["accel"], "kvm");
    // logind is what answers the power button.
    let has_booted = || {
        let processes = host.yagura("ps own").start().finish().1;
        processes.contains("systemd-logind") && !processes.contains("(udev-worker)")
    };
    poll("the guest has booted", has_booted);
    let qemu = host.show("own")["qemu_pid"].take();
    host.sh("systemctl restart yagura").ok();
    assert_eq!(host.show("own")["qemu_pid"], qemu);

    host.reboot();
    assert_contains(host.yagura("vm console own --log").ok(), "reboot: Power down");
}
