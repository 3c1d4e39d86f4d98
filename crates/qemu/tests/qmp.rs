//! Checks the declared commands against a real QEMU, since a misspelt reply field would read as its default.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};

use tempfile::TempDir;
use yagura_qemu::commands::*;
use yagura_qemu::{Error, Qmp};
use yagura_vmm::{DiskFile, DiskRole, Event, Events, VmDir};

const MIB: u64 = 1 << 20;
/// QEMU's standard input is the monitor's listening socket, so there is no need to wait for it to appear.
const ARGUMENTS: &str = "-S -nodefaults -display none -machine pc,accel=tcg,memory-backend=ram -smp 2
    -cpu qemu64,svm=on -chardev socket,id=qmp,fd=0,server=on,wait=off -mon chardev=qmp,mode=control
    -m 64M,slots=2,maxmem=1G -object memory-backend-memfd,id=ram,size=64M,share=on,prealloc=on
    -object memory-backend-ram,id=dimm-ram,size=2M -device pc-dimm,memdev=dimm-ram,addr=0x100000000
    -object memory-backend-ram,id=mem-ram,size=4M -device virtio-mem-pci,memdev=mem-ram,memaddr=0x110000000
    -blockdev file,node-name=base,filename=base
    -blockdev raw,node-name=raw,file=base
    -blockdev copy-on-read,node-name=top,file=raw -device virtio-blk-pci,id=disk,drive=top,share-rw=on
    -blockdev null-co,node-name=empty,read-only=on -device virtio-blk-pci,drive=empty";

struct Qemu {
    child: Child,
    dir: TempDir,
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

async fn start(extra: &str) -> (Qemu, Qmp, Events) {
    let dir = tempfile::tempdir().unwrap();
    File::create(dir.path().join("base")).unwrap().set_len(MIB).unwrap();
    let socket = dir.path().join("qmp.sock");
    let child = Command::new("qemu-system-x86_64")
        .args(ARGUMENTS.split_whitespace().chain(extra.split_whitespace()))
        .current_dir(&dir)
        .stdin(OwnedFd::from(UnixListener::bind(&socket).unwrap()))
        .spawn();
    let qemu = Qemu { child: child.expect("cannot run qemu-system-x86_64"), dir };
    let (qmp, events) = Qmp::connect(&socket).await.unwrap();
    (qemu, qmp, events)
}

#[tokio::test]
async fn queries_return_what_qemu_was_started_with() -> Result<(), Error> {
    let (qemu, qmp, _events) = start("").await;
    assert_eq!(qmp.status().await?, "prelaunch");
    assert!(!qmp.uses_kvm().await?);
    let Version { major, minor } = qmp.call(QueryVersion {}).await?.qemu;
    let version = qmp.call(HumanMonitorCommand { command_line: "info version" }).await?;
    assert!(version.starts_with(&format!("{major}.{minor}.")), "{version}");
    let devices = qmp.call(QomList { path: "/machine/peripheral" }).await?;
    assert!(devices.iter().any(|one| one.name == "disk" && one.kind == "child<virtio-blk-pci>"));

    let cpus = qmp.call(QueryCpusFast {}).await?;
    assert_eq!(qmp.vcpus().await?.len(), 2);
    assert_eq!(qmp.process().await?.pid(), qemu.child.id());
    let get = |property| qmp.call(QomGet { path: &cpus[1].qom_path, property });
    assert_eq!(get("svm").await?, Scalar::Bool(true));
    assert_eq!(get("apic-id").await?, Scalar::Number(1));
    // Only KVM has these statistics.
    let providers = &[StatsRequest { provider: "kvm", names: &["guest_mode"] }];
    assert!(qmp.call(QueryStats { target: "vcpu", providers }).await?.is_empty());

    let backends = qmp.call(QueryMemdev {}).await?;
    let backend = |id| backends.iter().find(|b| b.id == id).map(|b| (b.size, b.share, b.prealloc));
    assert_eq!(backend("ram"), Some((64 * MIB, true, true)));
    assert_eq!(backend("dimm-ram"), Some((2 * MIB, false, false)));
    let devices = qmp.call(QueryMemoryDevices {}).await?;
    let (dimm, virtio) = (&devices[0].data, &devices[1].data);
    assert_eq!(dimm.memdev, "/objects/dimm-ram");
    assert_eq!((dimm.addr, dimm.size), (Some(4096 * MIB), Some(2 * MIB)));
    assert_eq!((virtio.memaddr, virtio.max_size), (Some(4352 * MIB), Some(4 * MIB)));

    let nodes = qmp.call(QueryNamedBlockNodes { flat: true }).await?;
    assert!(nodes.iter().any(|node| node.node_name == "top" && node.drv == "copy-on-read"));
    assert!(nodes.iter().all(|node| node.ro == (node.node_name == "empty")));
    let drive = qmp.call(QueryBlock {}).await?.remove(0);
    assert_eq!(drive.qdev, "/machine/peripheral/disk/virtio-backend");
    let image = drive.inserted.image.unwrap();
    assert_eq!((&*image.format, &*image.backing_image.unwrap().filename), ("copy-on-read", "base"));
    let inventory = qmp.device_inventory(&[]).await?;
    assert_eq!(inventory.machine_type, format!("pc-i440fx-{major}.{minor}"));
    let role = DiskRole::Writable(Err("it is shareable, so other VMs may write to it".into()));
    assert_eq!(
        inventory.disks,
        [DiskFile { path: "base".into(), role, drives: vec!["top".into()] }]
    );
    Ok(())
}

#[tokio::test]
async fn migration_settings_and_blockers_are_read_back() -> Result<(), Error> {
    let ivshmem = "-object memory-backend-ram,id=shm,size=1M -device ivshmem-plain,memdev=shm";
    let (_qemu, qmp, _events) = start(ivshmem).await;
    qmp.call(MigrateSetParameters { parameter: Parameter::TlsCreds("none") }).await?;
    assert_eq!(qmp.call(QueryMigrateParameters {}).await?.tls_creds, "none");
    assert!(
        matches!(qmp.start_outgoing().await, Err(Error::Refused { command, .. }) if command == "migrate")
    );
    let capabilities = qmp.call(QueryMigrateCapabilities {}).await?;
    assert!(capabilities.iter().any(|one| one.capability == "x-ignore-shared" && one.state));
    let blockers = qmp.call(QueryMigrate {}).await?.blocked_reasons;
    assert!(blockers.iter().any(|why| why.contains("ivshmem")), "{blockers:?}");
    qmp.roll_back().await?;
    assert!(qmp.call(QueryMigrateCapabilities {}).await?.iter().all(|one| !one.state));
    Ok(())
}

#[tokio::test]
async fn qemu_accepts_the_commands_and_its_events_arrive() -> Result<(), Error> {
    let (qemu, qmp, mut events) = start("").await;
    qmp.resume().await?;
    assert!(qmp.pause().await?);
    assert!(matches!(events.recv().await, Some(Event::Resume)));
    assert!(matches!(events.recv().await, Some(Event::Stop { ours: true })));
    assert!(qmp.last_stop().unwrap().elapsed().unwrap().as_secs() < 60);
    qmp.drain_disks().await?;
    qmp.call(BlockdevDel { node_name: "yagura-drain" }).await?;
    qmp.add_link(&VmDir(qemu.dir.path().into())).await?;
    qmp.announce_self().await?;
    qmp.press_power_button().await?;
    qmp.defer_reboots(false).await?;
    qmp.reset().await
}

#[tokio::test]
async fn a_failed_migration_reports_its_cause() -> Result<(), Error> {
    let (_qemu, qmp, _events) = start("").await;
    qmp.call(MigrateSetParameters { parameter: Parameter::TlsCreds("missing") }).await?;
    let _stream = qmp.start_outgoing().await;
    let error = qmp.wait_until_stopped().await.unwrap_err();
    assert!(matches!(&error, Error::Migration(why) if why.contains("missing")), "{error}");
    Ok(())
}
