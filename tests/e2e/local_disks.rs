//! Copying the disks of a VM from `vm start`, and the disks that are refused.

use std::fs;
use std::process::Command;

use serde_json::json;
use yagura_testkit::{LocalStorage, Relay, Run};

use crate::workload::{MIB, as_u64, verify_workload};
use crate::{assert_contains, new_lab, with_test_tools};

#[test]
fn disks_of_a_vm_are_checked_first_and_copied_encrypted() {
    let lab = new_lab();
    lab.up("seed", "--link none --no-proxy --memory 128M");
    lab.yagura("vm stop seed --force").ok();
    let [a, b] = ["a", "b"].map(|host| {
        let storage = LocalStorage::new();
        lab.kill(host);
        storage.enter(&lab.yagura(&format!("lab start {host}"))).ok();
        storage
    });
    a.sh("mkdir vm; yes '[in the base image]' | head -c 8M >base
        qemu-img create -f qcow2 -F raw -b /var/opt/base vm/top 64M
        qemu-io -c 'write -c -P 0x5a 32M 16M' vm/top; qemu-img snapshot -c first vm/top")
        .ok();
    let disk =
        "-drive id=d,if=none,format=qcow2,file=/var/opt/vm/top -device virtio-blk-pci,drive=d";
    let vm = lab.up("web", &with_test_tools(&format!("--link serial --memory 256M -- {disk}")));
    vm.sh("client churn 16 5000; client scribble /dev/vda 4 2000").ok();
    let contents = || vm.sh("dd if=/dev/vda bs=1M skip=4 iflag=direct status=none | md5sum").ok();
    let (before, refusal) = (contents(), || vm.migrate_command("b", "").fails());

    // The image's compressed clusters would not be compressed in its copy.
    b.sh("mkdir vm; mount -t tmpfs -o size=12M full vm").ok();
    assert_contains(refusal(), "/var/opt/vm on the destination has room for 12 MiB");
    b.sh("umount vm; echo precious >vm/top").ok();
    assert_contains(refusal(), "/var/opt/vm/top is another file on the destination");
    let overwrite = vm.migrate_command("b", "--overwrite-disk /var/opt/vm/top").fails();
    assert_contains(overwrite, "not a block device");
    assert_eq!(fs::read_to_string(b.path("vm/top")).unwrap(), "precious\n");
    // Another VM's disk is locked too.
    b.sh("qemu-img create -f qcow2 -o preallocation=falloc vm/top 64M").ok();
    let mut other = Command::new("qemu-io").arg(b.path("vm/top")).start();
    other.send("length\n");
    other.expect("64 MiB");
    assert_contains(refusal(), "/var/opt/vm/top is another file on the destination");
    drop(other);
    b.sh("rm -r vm").ok();

    let relay = Relay::to(lab.address("b"));
    let has = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|it| it == part);
    relay.reconnect(move |frame| {
        [frame.tls, frame.bulk]
            .iter()
            .all(|it| !has(it, b"the base image") && !has(it, &[0x5a; 16]))
    });
    let report = vm.migrate_via(&relay.address, "--delete-old-disks");
    assert!((24 * MIB..44 * MIB).contains(&as_u64(&report["disk_bytes"])), "{report}");
    verify_workload(&vm);
    assert_eq!((contents(), &*b.list()), (before.clone(), "base vm vm/top"));
    // Its snapshot exists nowhere else.
    assert_contains(report["warnings"][0].as_str().unwrap(), "internal snapshots");
    let old = report["old_disks"][0].as_str().unwrap().strip_prefix("/var/opt/").unwrap();
    assert_eq!(a.list(), format!("base vm {old}"));

    // A base image with other contents is neither used nor replaced.
    a.sh("truncate -s 0 base; truncate -s 8M base").ok();
    let report = vm.migrate("--keep 96M");
    assert_eq!(report["copied_disks"], json!(["/var/opt/vm/top"]));
    assert_contains(report["changes"].to_string(), "/var/opt/vm/top is copied with the data");
    verify_workload(&vm);
    assert_eq!(contents(), before);
    a.sh("cmp -n 8M base /dev/zero; test $(stat -c %s vm/top) -lt 30000000").ok();

    // The destination's QEMU would get the same arguments, and so use its own base image.
    a.sh("qemu-img create -f qcow2 second 8M").ok();
    let disk = "if=none,format=qcow2,file=/var/opt/second,backing.file.filename=/var/opt/base";
    let options =
        format!("--link none --no-proxy --memory 128M -- -drive {disk},backing.driver=raw");
    assert_contains(lab.up("db", &options).migrate_command("b", "").fails(), "other contents");
}
