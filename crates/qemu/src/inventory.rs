//! The devices and settings of a running VM that decide whether it can be migrated or split.

use yagura_vmm::{DeviceInventory, DiskFile, DiskRole};
use yagura_wire::text::printable;

use crate::commands::{self, Memdev, QueryNamedBlockNodes, Scalar};
use crate::disk_files::disks;
use crate::{Error, Qmp};

const DMA: &str = "lets hardware write to guest memory, so that memory cannot be tracked or paged";
const MAPPED_BY_OTHER_PROCESS: &str =
    "lets another process map guest memory, so that memory cannot be tracked or paged";

/// By the start of their type's name.
const DEVICES: &[(&str, &str)] = &[
    ("vhost-vdpa", DMA),
    ("vhost-scsi", DMA),
    ("vhost-user", MAPPED_BY_OTHER_PROCESS),
    ("x-pci-proxy", MAPPED_BY_OTHER_PROCESS),
];
/// These migrate more than their registers, in parts of the stream that only QEMU can read.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("vfio", DMA),
    ("virtio-mem", "discards guest memory while the destination loads the device state"),
];
const NETWORKS: &[(&str, &str)] =
    &[("type=vhost-user", MAPPED_BY_OTHER_PROCESS), ("type=vhost-vdpa", DMA)];
const DISKS: &[(&str, &str)] = &[
    ("nvme", DMA),
    ("virtio-blk-vfio-pci", DMA),
    ("virtio-blk-vhost-vdpa", DMA),
    ("virtio-blk-vhost-user", MAPPED_BY_OTHER_PROCESS),
];

fn device_blocker(table: &[(&str, &str)], devices: &[(String, String)]) -> Option<String> {
    devices.iter().filter(|(id, _)| id != "yagura-link").find_map(|(_, kind)| {
        let (_, why) = table.iter().find(|(start, _)| kind.starts_with(start))?;
        Some(format!("its device {kind} {why}"))
    })
}

impl Qmp {
    /// The type of a device that needs another process to map guest memory, if it has one.
    pub async fn vhost_user_device(&self) -> Result<Option<String>, Error> {
        let mut kinds = self.devices().await?.into_iter().map(|(_, kind)| kind);
        Ok(kinds.find(|kind| kind.starts_with("vhost-user")).map(|kind| printable(&kind)))
    }

    /// Why nested guests could write to the VM's memory without being tracked.
    async fn nesting_blocker(&self, version: (u32, u32)) -> Result<Option<String>, Error> {
        let why = match () {
            () if !self.can_nest().await? => return Ok(None),
            () if version < (7, 1) => "QEMU before 7.1 does not report when one is running",
            () if self.cpu_has("hv-evmcs").await? || self.cpu_has("hv-passthrough").await? => {
                "with hv-evmcs, KVM keeps pages pinned for them"
            }
            () => return Ok(None),
        };
        Ok(Some(format!("its CPU has vmx or svm, so it can run nested guests, and {why}")))
    }

    /// The id and type of each device that was added with `-device` or `device_add`.
    pub(crate) async fn devices(&self) -> Result<Vec<(String, String)>, Error> {
        let mut devices = Vec::new();
        for path in ["/machine/peripheral", "/machine/peripheral-anon"] {
            for child in self.call(commands::QomList { path }).await? {
                let kind = child.kind.strip_prefix("child<").and_then(|k| k.strip_suffix('>'));
                devices.extend(kind.map(|kind| (child.name, kind.into())));
            }
        }
        Ok(devices)
    }

    /// `x-ignore-shared` applies to every shared back end, but from QEMU 8.1 on not to a memfd.
    async fn can_leave_out(&self, backends: &[Memdev], version: (u32, u32)) -> Result<bool, Error> {
        let [backend] = backends.iter().filter(|backend| backend.share).collect::<Vec<_>>()[..]
        else {
            return Ok(false);
        };
        let path = &format!("/objects/{}", backend.id);
        let kind = self.call(commands::QomGet { path, property: "type" }).await?;
        Ok(version < (8, 1) || kind == Scalar::Text("memory-backend-file".into()))
    }

    /// `qemu_args` are those from the VM file.
    pub async fn device_inventory(&self, qemu_args: &[String]) -> Result<DeviceInventory, Error> {
        let devices = self.devices().await?;
        let backends = self.call(commands::QueryMemdev {}).await?;
        let nodes = self.call(QueryNamedBlockNodes { flat: true }).await?;
        let networks = self.hmp("info network").await?;
        let migration = self.call(commands::QueryMigrate {}).await?;
        let machine =
            match self.call(commands::QomGet { path: "/machine", property: "type" }).await? {
                Scalar::Text(machine) => machine,
                _ => String::new(),
            };
        let version = self.call(commands::QueryVersion {}).await?.qemu;
        let version = (version.major, version.minor);
        let drives = self.call(commands::QueryBlock {}).await?;

        let network = NETWORKS.iter().find(|(sign, _)| networks.contains(sign));
        let disk = DISKS.iter().find(|(driver, _)| nodes.iter().any(|node| node.drv == *driver));
        // The link's own device is swapped for one that can migrate.
        let blocker = migration.blocked_reasons.iter().find(|why| {
            !["vhost-user-vsock", "VHOST_USER_PROTOCOL_F_LOG_SHMFD"]
                .iter()
                .any(|ours| why.contains(ours))
        });
        let shorthand =
            qemu_args.iter().find(|arg| ["-hda", "-hdb", "-hdc", "-hdd"].contains(&arg.as_str()));
        let obstacle = device_blocker(UNSUPPORTED, &devices)
            .or(shorthand.map(|flag| {
                format!("QEMU would have to reopen the {flag} disk after dropping its privileges. Declare the disk as a [[disk]] in the VM file")
            }))
            .or(blocker.map(|why| format!("QEMU reports a migration blocker: {why}")));
        let untrackable = device_blocker(DEVICES, &devices)
            .or(network.map(|(sign, why)| format!("its network back end ({sign}) {why}")))
            .or(disk.map(|(driver, why)| format!("its {driver} disk {why}")))
            .or(self.nesting_blocker(version).await?);

        let locks = qemu_args.iter().any(|arg| arg.contains("mem-lock=on"));
        let preallocates = backends.iter().any(|b| b.share && b.prealloc);
        let setting = preallocates.then_some("prealloc=on").or(locks.then_some("mem-lock=on"));

        let mut disks = disks(&nodes, &drives);
        for DiskFile { role, .. } in &mut disks {
            let DiskRole::Writable(Ok(image)) = role else { continue };
            let drive = drives.iter().find(|drive| drive.inserted.node_name == image.node);
            let path = drive.map_or("", |drive| &drive.qdev);
            let shares = self.call(commands::QomGet { path, property: "share-rw" }).await;
            if shares.is_ok_and(|shares| shares == Scalar::Bool(true)) {
                *role =
                    DiskRole::Writable(Err("it is shareable, so other VMs may write to it".into()));
            }
        }

        Ok(DeviceInventory {
            machine_type: machine.trim_end_matches("-machine").into(),
            version,
            disks,
            balloon: devices.iter().any(|(_, kind)| kind.starts_with("virtio-balloon")),
            migration_blocker: obstacle.map(|why| printable(&why)),
            tracking_blocker: untrackable.map(|why| printable(&why)),
            can_leave_out_ram: self.can_leave_out(&backends, version).await?,
            residency_setting: setting,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_that_bypass_qemus_page_tables_block_migration() {
        let all = [DEVICES, UNSUPPORTED].concat();
        let with = |id: &str, kind: &str| device_blocker(&all, &[(id.into(), kind.into())]);
        for kind in ["vfio-pci", "vhost-vdpa-device-pci", "vhost-user-fs-pci", "virtio-mem-pci"] {
            assert!(with("x", kind).unwrap().contains(kind));
        }
        assert_eq!(with("yagura-link", "vhost-user-vsock-pci"), None);
        assert_eq!(with("x", "vhost-vsock-pci"), None);
    }
}
