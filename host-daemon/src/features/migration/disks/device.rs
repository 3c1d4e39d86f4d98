//! Tells whether two hosts mean the same block device by a path.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

pub fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_block_device())
}

/// The names of block devices that only one host can reach, and that have no id.
const LOCAL_DEVICES: [&str; 6] = ["bcache", "loop", "pmem", "ram", "zd", "zram"];

/// What tells a block device from all others, and is the same on every host that reaches it.
pub fn device_id(metadata: &Metadata) -> Option<String> {
    let (major, minor) = (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
    let dir = Path::new(&format!("/sys/dev/block/{major}:{minor}")).canonicalize().ok()?;
    let read = |path: PathBuf| {
        let text = fs::read_to_string(path).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let partition = read(dir.join("partition"));
    let whole = if partition.is_some() { dir.parent()? } else { &dir };
    // Another host may reach the same device by a single path.
    let is_multipath = read(whole.join("dm/uuid")).is_some_and(|uuid| uuid.starts_with("mpath-"));
    let first_path = || fs::read_dir(whole.join("slaves")).ok()?.next()?.ok();
    let whole = if is_multipath { &first_path()?.path() } else { whole };
    let name = whole.file_name()?.to_str()?;
    let id = match LOCAL_DEVICES.iter().any(|kind| name.starts_with(kind)) {
        true => read("/proc/sys/kernel/random/boot_id".into())? + name,
        false => ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial"]
            .iter()
            .find_map(|file| read(whole.join(file)))?,
    };
    Some(id + &partition.unwrap_or_default())
}
