//! The files behind a running VM's disks, and what each is to the guest.

use std::path::PathBuf;

use serde_json::json;
use yagura_libvirt::Domain;
use yagura_vmm::{DiskFile, DiskRole, TopImage};
use yagura_wire::text::printable;

use crate::Error;
use crate::commands::{self, BlockInfo, BlockNode, Command, Image, QueryNamedBlockNodes};

/// Drivers that store nothing, and that QEMU reports as images above the real one.
const FILTERS: [&str; 4] = ["copy-on-read", "throttle", "mirror_top", "copy-before-write"];

/// The drivers for local files and block devices.
const PROTOCOLS: [&str; 2] = ["file", "host_device"];

/// Where QEMU cannot give an image a plain name, it gives its options in JSON.
fn is_file(image: &Image, file: &str) -> bool {
    let options = image.filename.strip_prefix("json:").and_then(|it| serde_json::from_str(it).ok());
    let below = std::iter::successors(options.as_ref(), |it: &&serde_json::Value| it.get("file"));
    image.filename == file || below.last().is_some_and(|options| options["filename"] == file)
}

/// Whether an image of `query-block` is this file, or is stacked on it.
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
    let is_local = |node: &&BlockNode| PROTOCOLS.contains(&&*node.drv);
    nodes.iter().filter(is_local).map(|node| &*node.file)
}

/// The files behind a domain's disks, firmware and NVRAM.
pub async fn image_files(domain: &Domain) -> Result<Vec<PathBuf>, Error> {
    let arguments = QueryNamedBlockNodes { flat: true }.arguments();
    let query = json!({ "execute": QueryNamedBlockNodes::NAME, "arguments": arguments });
    let nodes: Vec<BlockNode> = commands::parse(&domain.monitor(&query).await?["return"]);
    Ok(files(&nodes).map(Into::into).collect())
}

/// Where QEMU allows it, libvirt opens a raw image with the driver for its file or device alone.
fn format_of(image: &Image) -> &str {
    if PROTOCOLS.contains(&&*image.format) { "raw" } else { &image.format }
}

/// Describes the image that a drive writes to, if a mirror can copy it into a new one like it.
fn top_image(drive: &BlockNode, file: &str, nodes: &[BlockNode]) -> Result<TopImage, String> {
    let mut chain = std::iter::successors(drive.image.as_ref(), |it| it.backing_image.as_deref());
    let image = chain.find(|image| !FILTERS.contains(&&*image.format));
    let image = image.filter(|image| is_file(image, file));
    let image = image.ok_or("it is not the image of a disk")?;
    let qcow2 = &image.format_specific.data;
    match format_of(image) {
        _ if image.encrypted => return Err("it is encrypted".into()),
        _ if qcow2.data_file.is_some() => return Err("it has an external data file".into()),
        _ if image.filename.contains(r#""offset""#) => return Err("it is a slice of a file".into()),
        "raw" | "qcow2" => {}
        other => return Err(format!("its format is {}, not raw or qcow2", printable(other))),
    }
    let backing = chain.next().map(|backing| {
        let file = files(nodes).find(|file| is_file(backing, file) && !backing.encrypted);
        let file = file.ok_or("its backing image is encrypted, or is not a file")?;
        Ok::<_, String>((file.into(), format_of(backing).into()))
    });
    Ok(TopImage {
        node: drive.node_name.clone(),
        format: format_of(image).into(),
        virtual_size: image.virtual_size,
        cluster_size: image.cluster_size,
        backing: backing.transpose()?,
        has_snapshots: !image.snapshots.is_empty() || !qcow2.bitmaps.is_empty(),
        is_flattened: false,
    })
}

/// Firmware is not among them. QEMU migrates its contents, and its path may differ between hosts.
pub(crate) fn disks(nodes: &[BlockNode], drives: &[BlockInfo]) -> Vec<DiskFile> {
    let is_flash = |drive: &BlockInfo| drive.qdev.starts_with("/machine/system.flash");
    let describe = |file: &str| {
        let users = || drives.iter().filter(|drive| has_file(drive.inserted.image.as_ref(), file));
        let writes = |drive: &&BlockInfo| {
            !drive.inserted.ro && !is_backing(drive.inserted.image.as_ref(), file)
        };
        let role = match (users().find(writes), users().any(is_flash)) {
            (Some(_), true) => DiskRole::Nvram,
            (None, true) => return None,
            (Some(drive), _) => DiskRole::Writable(top_image(&drive.inserted, file, nodes)),
            (None, _) if users().count() > 0 => DiskRole::ReadOnly,
            (None, _) => DiskRole::Writable(Err("it is not the image of a disk".into())),
        };
        let drives = users().map(|drive| drive.inserted.node_name.clone()).collect();
        Some(DiskFile { path: file.into(), role, drives })
    };
    let mut files: Vec<_> = files(nodes).collect();
    // Two disks may have the same base image.
    files.sort_unstable();
    files.dedup();
    files.into_iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn image_without_a_format_driver_is_raw() {
        for protocol in PROTOCOLS {
            let nodes = [commands::parse(&json!({ "drv": protocol, "file": "/raw" }))];
            let raw = json!({ "filename": "/raw", "format": protocol });
            let top = json!({ "filename": "/top", "format": "qcow2", "backing-image": raw });
            let describe = |image, file| {
                top_image(&commands::parse(&json!({ "image": image })), file, &nodes).unwrap()
            };
            assert_eq!(describe(raw, "/raw").format, "raw");
            assert_eq!(describe(top, "/top").backing, Some(("/raw".into(), "raw".into())));
        }
    }

    #[test]
    fn each_file_gets_its_role_and_firmware_is_not_listed() {
        let files =
            ["/top", "/middle", "/base", "/iso", "/code", "/vars", "/data", "/luks", "/base"];
        let nodes = files.map(|file| commands::parse(&json!({ "drv": "file", "file": file })));
        let base = json!({ "filename": "/base" });
        let name =
            r#"json:{"backing": {"file": {"filename": "/base"}}, "file": {"filename": "/middle"}}"#;
        let middle = json!({ "filename": name, "format": "qcow2", "backing-image": base });
        let top = json!({ "filename": "/top", "format": "qcow2", "backing-image": middle, "snapshots": [{}] });
        let drives = json!([
            { "inserted": { "node-name": "cor", "image": { "format": "copy-on-read", "backing-image": top } } },
            { "inserted": { "ro": true, "image": { "filename": "/iso" } } },
            { "inserted": { "image": { "filename": "/luks", "format": "luks", "encrypted": true } } },
            { "qdev": "/machine/system.flash0", "inserted": { "ro": true, "image": { "filename": "/code" } } },
            { "qdev": "/machine/system.flash1", "inserted": { "image": { "filename": "/vars" } } },
            { "qdev": "an empty drive" },
        ]);
        let top = TopImage {
            node: "cor".into(),
            format: "qcow2".into(),
            backing: Some(("/middle".into(), "qcow2".into())),
            has_snapshots: true,
            ..TopImage::default()
        };
        let expected = [
            ("/base", DiskRole::ReadOnly),
            ("/data", DiskRole::Writable(Err("it is not the image of a disk".into()))),
            ("/iso", DiskRole::ReadOnly),
            ("/luks", DiskRole::Writable(Err("it is encrypted".into()))),
            ("/middle", DiskRole::ReadOnly),
            ("/top", DiskRole::Writable(Ok(top))),
            ("/vars", DiskRole::Nvram),
        ];
        let found = disks(&nodes, &commands::parse::<Vec<_>>(&drives));
        assert_eq!(found[0].drives, ["cor"]);
        let found: Vec<_> = found.into_iter().map(|file| (file.path, file.role)).collect();
        assert_eq!(found, expected.map(|(file, role)| (file.into(), role)));
    }
}
