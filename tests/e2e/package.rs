//! The Debian package, in a guest whose init is systemd, and which is the host of a guest of its own.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use yagura_testkit::{Lab, Run, debian_mirror, eventually};

use crate::{YAGURA, assert_contains, new_lab, source_path};

const LONG_TIMEOUT: Duration = Duration::from_secs(1800);

const AGENT_UNIT: &str = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/sbin/yagura-lab-agent\nRestart=always\nKillMode=process\n";

const SWITCH_ROOT: &str = "
    mkdir /new && mount /dev/vda /new && cp /sbin/yagura-lab-agent /new/usr/sbin || exit
    echo ::restart:/sbin/switch_root /new /lib/systemd/systemd >>/etc/inittab
    (sleep 1; kill -HUP 1; sleep 1; kill -QUIT 1) >/dev/null 2>&1 &";

const INNER_VM: &str = r#"
memory = "256MiB"
accel = "tcg"
cpu = "qemu64"
kernel = "kernel"
initrd = "initramfs"
append = "console=ttyS0 quiet no_timer_check"
"#;

const CONFIG: &str = r#"
listen = "127.0.0.1:7471"
[[tool]]
name = "maps"
command = ["sh", "-c", "logger -t probe $(bpftool map list); sleep 9999"]
"#;

/// A second daemon on the same machine, which migrates a split VM to the service.
const SOURCE_CONFIG: &str = r#"
run_dir = "/run/source"
state_dir = "source"
ram_dir = "/dev/shm/source"
"#;

/// A disk with Debian, two versions of the package, and the files of a VM.
fn make_disk(lab: &Lab, disk: &Path) {
    let root = lab.scratch().join("root");
    let mut debian = Command::new("mmdebstrap");
    debian.args(["--variant=essential", "--include=systemd,qemu-system-x86,bpftool", "bookworm"]);
    debian.arg(&root).arg(debian_mirror()).ok_within(LONG_TIMEOUT);
    for version in ["1", "2"] {
        let mut build = Command::new(source_path("packaging/build-deb"));
        build.args([YAGURA, version]).arg(root.join(format!("srv/{version}.deb")));
        build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").ok();
    }
    let (kernel, initramfs) = lab.up("inner", "").boot_files();
    fs::copy(kernel, root.join("srv/kernel"))
        .and(fs::copy(initramfs, root.join("srv/initramfs")))
        .unwrap();
    lab.yagura("vm stop inner --force").ok();
    for (file, text) in [
        ("srv/web.toml", INNER_VM),
        ("srv/more.toml", CONFIG),
        ("srv/source.toml", SOURCE_CONFIG),
        ("etc/systemd/system/agent.service", AGENT_UNIT),
    ] {
        fs::write(root.join(file), text).unwrap();
    }
    let systemctl =
        |line: &str| Command::new("chroot").arg(&root).arg("systemctl").args(line.split(' ')).ok();
    systemctl("add-wants multi-user.target agent.service");
    // There is no udev to announce the serial device.
    systemctl("mask serial-getty@ttyS0.service");
    Command::new("mke2fs").args(["-t", "ext4", "-d"]).arg(root).arg(disk).arg("2G").ok();
}

#[test]
#[ignore = "installs Debian, and boots a guest inside it; run by `cargo xtask test --all`"]
fn package_starts_restarts_and_upgrades_under_systemd() {
    let lab = new_lab();
    let disk = lab.scratch().join("disk");
    make_disk(&lab, &disk);
    let drive = format!("-drive file={},format=raw,if=virtio", disk.display());
    let host = lab.up(
        "host",
        &format!("--memory 2GiB --link none --no-proxy --module vhost_vsock -- {drive}"),
    );
    host.sh(SWITCH_ROOT).ok();
    eventually("systemd is up", || {
        host.sh("systemctl is-active multi-user.target").start().finish().0.success()
    });
    let sh = |script: &str| {
        let logged =
            "trap '[ $? = 0 ] || journalctl -n 60 >&2' EXIT; set -e; export HOME=/root; cd /srv";
        host.sh(&format!("{logged}\n{script}")).ok_within(LONG_TIMEOUT)
    };
    assert_eq!(sh("cat /proc/1/comm"), "systemd\n");

    sh(
        "dpkg -i 1.deb; systemctl is-enabled yagura; yagura vm list; ! systemctl is-active yagura-store",
    );
    sh("ls /usr/share/man/man1/yagura-vm-start.1.gz /usr/share/bash-completion/completions/yagura");
    assert_eq!(sh("systemd-analyze verify --man=no yagura.service yagura-store.service 2>&1"), "");
    assert_contains(sh("! yagura demo 2>&1"), "sudo apt-get install busybox-static libbpf-tools");

    sh("yagura enrol me --out /etc/yagura/host.pem; yagura enrol s1 --store --out /etc/yagura/store.pem
        systemctl start yagura-store
        echo lisen = 1 >>/etc/yagura/daemon.toml; if systemctl reload yagura; then exit 1; fi
        sed -i /lisen/d /etc/yagura/daemon.toml; cat more.toml >>/etc/yagura/daemon.toml
        systemctl reload yagura; systemctl restart yagura");
    assert_contains(sh("journalctl -u yagura"), "The nearest is `listen`");

    sh("yagura daemon --config source.toml >source.log 2>&1 &
        source=$!; export YAGURA_RUN_DIR=/run/source
        until yagura vm list; do sleep 1; done
        yagura vm start web.toml
        until yagura vm list | grep vsock; do sleep 5; done
        yagura bpf web -- bpftool map create /sys/fs/bpf/m type hash key 4 value 4 entries 1 name nested
        yagura migrate web --to 127.0.0.1:7471 --keep 64M --replicas 1 --store 127.0.0.1:7472 --downtime 5s
        kill $source");
    let show =
        || serde_json::from_str::<serde_json::Value>(&sh("yagura vm show web --json")).unwrap();
    let before = show();
    assert_eq!(before["proxy"]["link"], "vsock");
    assert!(before["paging"]["remote_bytes"].as_u64() > Some(0), "{before}");
    sh(
        "until journalctl -t yagura-tool YAGURA_VM=web | grep '.web maps.*probe:.*name nested'; do sleep 5; done",
    );

    let pids = || sh("systemctl show --value -p MainPID yagura yagura-store");
    for change in ["systemctl restart yagura-store yagura", "dpkg -i 2.deb"] {
        let earlier = pids();
        sh(change);
        assert!(
            pids()
                .split_whitespace()
                .all(|pid| pid != "0" && !earlier.lines().any(|old| old == pid))
        );
        assert_eq!(show()["qemu_pid"], before["qemu_pid"]);
    }
    // Each page is verified as it is fetched.
    sh("yagura unsplit web; until yagura vm list | grep vsock; do sleep 5; done");
    assert_contains(sh("yagura bpf web -- bpftool map list"), "name nested");
    assert_contains(sh("journalctl -t yagura-audit YAGURA_UID=0"), "what=\"unsplit\"");

    // Both services have kept systemd's watchdog satisfied for longer than its period.
    let properties =
        sh("sleep 65; systemctl show -p NRestarts -p WatchdogUSec yagura yagura-store");
    assert_eq!(
        (
            properties.matches("NRestarts=0").count(),
            properties.matches("WatchdogUSec=1min").count()
        ),
        (2, 2),
        "{properties}"
    );
    sh(&format!(
        "dpkg --purge yagura; kill -0 {}; ls /etc/yagura/host.pem /var/lib/yagura/vms/web",
        before["qemu_pid"]
    ));
}
