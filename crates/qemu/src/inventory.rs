//! The devices and settings of a running VM that decide whether it can be migrated or split.

use std::path::PathBuf;

use serde_json::json;
use yagura_libvirt::Domain;
use yagura_vmm::DeviceInventory;
use yagura_wire::text::printable;

use crate::commands::{self, BlockInfo, BlockNode, Command, Image, QueryNamedBlockNodes, Scalar};
use crate::{Error, Qmp};

const DMA: &str = "lets hardware write to guest memory, so that memory cannot be tracked or paged";
const MAPPED_BY_OTHER_PROCESS: &str =
    "lets another process map guest memory, so that memory cannot be tracked or paged";

/// By the start of their type's name.
const DEVICES: &[(&str, &str)] = &[
    ("vfio", DMA),
    ("vhost-vdpa", DMA),
    ("vhost-scsi", DMA),
    ("vhost-user", MAPPED_BY_OTHER_PROCESS),
    ("x-pci-proxy", MAPPED_BY_OTHER_PROCESS),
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

fn device_blocker(devices: &[(String, String)]) -> Option<String> {
    devices.iter().filter(|(id, _)| id != "yagura-link").find_map(|(_, kind)| {
        let (_, why) = DEVICES.iter().find(|(start, _)| kind.starts_with(start))?;
        Some(format!("its device {kind} {why}"))
    })
}

/// Whether an image of `query-block` is this file, or is stacked on it. Where QEMU cannot give an image
/// a plain name, it gives its options in JSON.
fn has_file(image: Option<&Image>, file: &str) -> bool {
    let Some(Image { filename: name, backing_image, .. }) = image else { return false };
    let is_among_options = || name.starts_with("json:") && name.contains(&json!(file).to_string());
    name == file || is_among_options() || has_file(backing_image.as_deref(), file)
}

/// Whether the file is a backing file of this image. What lies under a filter, such as copy-on-read, is
/// reported in the same way, and is written to.
fn is_backing(image: Option<&Image>, file: &str) -> bool {
    let Some(Image { format, backing_image, .. }) = image else { return false };
    match format.as_str() {
        "qcow2" | "qcow" | "qed" | "vmdk" => has_file(backing_image.as_deref(), file),
        _ => is_backing(backing_image.as_deref(), file),
    }
}

fn files(nodes: &[BlockNode]) -> impl Iterator<Item = &str> {
    let is_local = |node: &&BlockNode| ["file", "host_device"].contains(&&*node.drv);
    nodes.iter().filter(is_local).map(|node| &*node.file)
}

/// The files behind a domain's disks, firmware and NVRAM.
pub async fn image_files(domain: &Domain) -> Result<Vec<PathBuf>, Error> {
    let arguments = QueryNamedBlockNodes { flat: true }.arguments();
    let query = json!({ "execute": QueryNamedBlockNodes::NAME, "arguments": arguments });
    let nodes: Vec<BlockNode> = commands::parse(&domain.monitor(&query).await?["return"]);
    Ok(files(&nodes).map(Into::into).collect())
}

fn disks(nodes: &[BlockNode], drives: &[BlockInfo]) -> Vec<(PathBuf, bool)> {
    let is_flash = |drive: &BlockInfo| drive.qdev.starts_with("/machine/system.flash");
    let describe = |file: &str| {
        let users = || drives.iter().filter(|drive| has_file(drive.inserted.image.as_ref(), file));
        let only_reads = |drive: &BlockInfo| {
            drive.inserted.ro || is_backing(drive.inserted.image.as_ref(), file)
        };
        let is_read_only = users().count() > 0 && users().all(only_reads);
        (!users().any(is_flash)).then(|| (file.into(), is_read_only))
    };
    files(nodes).filter_map(describe).collect()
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
        let shared = backends.iter().filter(|b| b.share).count() > 1;
        // The link's own device is swapped for one that can migrate.
        let blocker = migration.blocked_reasons.iter().find(|why| {
            !["vhost-user-vsock", "VHOST_USER_PROTOCOL_F_LOG_SHMFD"]
                .iter()
                .any(|ours| why.contains(ours))
        });
        let shorthand =
            qemu_args.iter().find(|arg| ["-hda", "-hdb", "-hdc", "-hdd"].contains(&arg.as_str()));
        let obstacle = device_blocker(&devices)
            .or(shorthand.map(|flag| {
                format!("QEMU would have to reopen the {flag} disk after dropping its privileges. Declare the disk as a [[disk]] in the VM file")
            }))
            .or(network.map(|(sign, why)| format!("its network back end ({sign}) {why}")))
            .or(disk.map(|(driver, why)| format!("its {driver} disk {why}")))
            .or(shared.then(|| "it has a second shared memory back end, whose contents would not be migrated".into()))
            .or(self.nesting_blocker(version).await?)
            .or(blocker.map(|why| format!("QEMU reports a migration blocker: {why}")));

        let locks = qemu_args.iter().any(|arg| arg.contains("mem-lock=on"));
        let preallocates = backends.iter().any(|b| b.share && b.prealloc);
        let setting = preallocates.then_some("prealloc=on").or(locks.then_some("mem-lock=on"));

        Ok(DeviceInventory {
            machine_type: machine.trim_end_matches("-machine").into(),
            version,
            disks: disks(&nodes, &drives),
            balloon: devices.iter().any(|(_, kind)| kind.starts_with("virtio-balloon")),
            migration_blocker: obstacle.map(|why| printable(&why)),
            split_blocker: setting
                .map(|setting| format!("{setting} keeps all of its memory resident")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backing_files_are_read_only_and_flash_is_not_listed() {
        let files = ["/top", "/middle", "/base", "/iso", "/vars", "/data"];
        let nodes = files.map(|file| commands::parse(&json!({ "drv": "file", "file": file })));
        let base = json!({ "filename": "/base" });
        let middle = json!({ "filename": r#"json:{"file": {"filename": "/middle"}}"#, "backing-image": base });
        let top = json!({ "filename": "/top", "format": "qcow2", "backing-image": middle });
        let drives = json!([
            { "inserted": { "ro": false, "image": { "format": "copy-on-read", "backing-image": top } } },
            { "inserted": { "ro": true, "image": { "filename": "/iso" } } },
            { "qdev": "/machine/system.flash1", "inserted": { "image": { "filename": "/vars" } } },
            { "qdev": "an empty drive" },
        ]);
        let expected =
            [("/top", false), ("/middle", true), ("/base", true), ("/iso", true), ("/data", false)];
        assert_eq!(
            disks(&nodes, &commands::parse::<Vec<_>>(&drives)),
            expected.map(|(file, read_only)| (file.into(), read_only))
        );
    }

    #[test]
    fn devices_that_bypass_qemus_page_tables_block_migration() {
        let with = |id: &str, kind: &str| device_blocker(&[(id.into(), kind.into())]);
        for kind in ["vfio-pci", "vhost-vdpa-device-pci", "vhost-user-fs-pci", "virtio-mem-pci"] {
            assert!(with("x", kind).unwrap().contains(kind));
        }
        assert_eq!(with("yagura-link", "vhost-user-vsock-pci"), None);
        assert_eq!(with("x", "vhost-vsock-pci"), None);
    }
}
