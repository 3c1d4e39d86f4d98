//! The devices and settings of a running VM that decide whether it can be migrated or split.

use std::path::PathBuf;

use serde_json::{Value, json};
use yagura_libvirt::Domain;
use yagura_wire::text::printable;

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

pub struct DeviceInventory {
    /// With its version, such as `pc-q35-7.2`.
    pub machine_type: String,
    pub version: (u32, u32),
    /// The files and devices behind its disks, each with whether it is read-only. Firmware and NVRAM are
    /// not among them, since QEMU migrates their contents.
    pub disks: Vec<(PathBuf, bool)>,
    /// Whether the guest can have holes punched in its memory.
    pub balloon: bool,
    /// Why the VM cannot be migrated.
    pub migration_blocker: Option<String>,
    /// Why the VM cannot be split.
    pub split_blocker: Option<String>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn device_blocker(devices: &[(String, String)]) -> Option<String> {
    devices.iter().filter(|(id, _)| id != "yagura-link").find_map(|(_, kind)| {
        let (_, why) = DEVICES.iter().find(|(start, _)| kind.starts_with(start))?;
        Some(format!("its device {kind} {why}"))
    })
}

/// Whether an image of `query-block` is this file, or is stacked on it. Where QEMU cannot give an image
/// a plain name, it gives its options in JSON.
fn has_file(image: &Value, file: &str) -> bool {
    let name = text(&image["filename"]);
    let is_among_options = || name.starts_with("json:") && name.contains(&json!(file).to_string());
    !image.is_null()
        && (name == file || is_among_options() || has_file(&image["backing-image"], file))
}

/// Whether the file is a backing file of this image. What lies under a filter, such as copy-on-read, is
/// reported in the same way, and is written to.
fn is_backing(image: &Value, file: &str) -> bool {
    match text(&image["format"]) {
        "qcow2" | "qcow" | "qed" | "vmdk" => has_file(&image["backing-image"], file),
        _ => !image.is_null() && is_backing(&image["backing-image"], file),
    }
}

fn files(nodes: &Value) -> impl Iterator<Item = &str> {
    let is_local = |node: &&Value| ["file", "host_device"].contains(&text(&node["drv"]));
    list(nodes).filter(is_local).map(|node| text(&node["file"]))
}

/// The files behind a domain's disks, firmware and NVRAM.
pub async fn image_files(domain: &Domain) -> Result<Vec<PathBuf>, Error> {
    let query = json!({ "execute": "query-named-block-nodes", "arguments": { "flat": true } });
    Ok(files(&domain.monitor(&query).await?["return"]).map(Into::into).collect())
}

/// `nodes` are from `query-named-block-nodes`, and `drives` from `query-block`.
fn disks(nodes: &Value, drives: &Value) -> Vec<(PathBuf, bool)> {
    let is_flash = |drive: &Value| text(&drive["qdev"]).starts_with("/machine/system.flash");
    let describe = |file: &str| {
        let users = || list(drives).filter(|drive| has_file(&drive["inserted"]["image"], file));
        let only_reads = |drive: &Value| {
            drive["inserted"]["ro"] == true || is_backing(&drive["inserted"]["image"], file)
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
            for child in list(&self.execute("qom-list", json!({ "path": path })).await?) {
                let kind =
                    text(&child["type"]).strip_prefix("child<").and_then(|k| k.strip_suffix('>'));
                devices.extend(kind.map(|kind| (text(&child["name"]).into(), kind.into())));
            }
        }
        Ok(devices)
    }

    /// `qemu_args` are those from the VM file.
    pub async fn device_inventory(&self, qemu_args: &[String]) -> Result<DeviceInventory, Error> {
        let (devices, backends) = (self.devices().await?, self.run("query-memdev").await?);
        let nodes = self.execute("query-named-block-nodes", json!({ "flat": true })).await?;
        let (networks, migration) =
            (self.hmp("info network").await?, self.run("query-migrate").await?);
        let machine =
            self.execute("qom-get", json!({ "path": "/machine", "property": "type" })).await?;
        let (version, drives) = (self.run("query-version").await?, self.run("query-block").await?);
        let number = |part| version["qemu"][part].as_u64().unwrap_or(0) as u32;
        let version = (number("major"), number("minor"));

        let network = NETWORKS.iter().find(|(sign, _)| networks.contains(sign));
        let disk = DISKS.iter().find(|(driver, _)| list(&nodes).any(|node| node["drv"] == *driver));
        let shared = list(&backends).filter(|b| b["share"] == true).count() > 1;
        // The link's own device is swapped for one that can migrate.
        let blocker = list(&migration["blocked-reasons"]).map(text).find(|why| {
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
        let preallocates = list(&backends).any(|b| b["share"] == true && b["prealloc"] == true);
        let setting = preallocates.then_some("prealloc=on").or(locks.then_some("mem-lock=on"));

        Ok(DeviceInventory {
            machine_type: text(&machine).trim_end_matches("-machine").into(),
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
        let nodes = Value::from_iter(files.map(|file| json!({ "drv": "file", "file": file })));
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
            disks(&nodes, &drives),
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
