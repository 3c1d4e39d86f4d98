//! How much space a disk's copy needs, and whether the destination has that. Every function here blocks.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use yagura_config::Size;
use yagura_vmm::TopImage;

use crate::host::error::{Context, Error};
use crate::host::sync::lock;

/// The copies of all incoming migrations, by the migration's id.
static RESERVED: Mutex<BTreeMap<String, Vec<PlannedCopy>>> = Mutex::new(BTreeMap::new());

/// How much data a mirror would write. For an image that qcow2 or its file system compresses, that is
/// more than it takes up. `None` without `qemu-img`, if the guest's writes have disturbed it, or at the
/// deadline.
pub fn mirrored_bytes(path: &Path, image: &TopImage, deadline: Instant) -> Option<u64> {
    let seconds = deadline.checked_duration_since(Instant::now())?.as_secs() + 1;
    let mut options = serde_json::json!({
        "driver": image.format,
        "file": { "driver": "file", "filename": path.to_str()? },
    });
    if image.format == "qcow2" && !image.is_flattened {
        options["backing"] = serde_json::Value::Null;
    }
    let mut command = Command::new("timeout");
    command.args([&seconds.to_string(), "qemu-img"]);
    command.args(["measure", "--force-share", "--output=json", "-O", "qcow2"]);
    let output = command.arg(format!("json:{options}")).output().ok()?;
    serde_json::from_slice::<serde_json::Value>(&output.stdout).ok()?["required"].as_u64()
}

pub struct PlannedCopy {
    pub vm: String,
    /// The file that is written.
    pub file: PathBuf,
    /// The nearest directory above that which exists.
    pub dir: PathBuf,
    pub device: u64,
    pub bytes: u64,
}

impl PlannedCopy {
    fn unwritten_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.file.metadata().map_or(0, |file| file.blocks() * 512))
    }
}

/// While this lives, other migrations cannot count on the space that its copies have yet to fill.
pub struct Reservation(String);

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&RESERVED).remove(&self.0);
    }
}

pub fn reserve(id: &str, copies: Vec<PlannedCopy>) -> Result<Reservation, Error> {
    let mut reserved = lock(&RESERVED);
    for PlannedCopy { vm, dir, device, .. } in &copies {
        let ours = copies.iter().filter(|copy| copy.device == *device);
        let needed = ours.map(|copy| copy.bytes).fold(0, u64::saturating_add);
        // The destination may not have noticed yet that a dry run for this VM has ended.
        let others = reserved.values().flatten().filter(|it| it.device == *device && it.vm != *vm);
        let others = others.map(PlannedCopy::unwritten_bytes).fold(0, u64::saturating_add);
        let free = yagura_guest_ram::free_bytes(dir).at(dir)?.saturating_sub(others);
        if free < needed {
            let beside = if others > 0 { " beside the disks of other incoming VMs" } else { "" };
            return Err(Error::Refused(format!(
                "{vm}: its disks need {}, but {} on the destination has room for {}{beside}. Free \
                 some space there",
                Size(needed),
                dir.display(),
                Size(free)
            )));
        }
    }
    reserved.insert(id.into(), copies);
    Ok(Reservation(id.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_migrations_cannot_count_on_the_same_space() {
        let dir = tempfile::tempdir().unwrap();
        let bytes = yagura_guest_ram::free_bytes(dir.path()).unwrap() / 3 * 2;
        let reserve_for = |id: &str, vm: &str| {
            let (vm, file, dir) = (vm.into(), dir.path().join(id), dir.path().into());
            reserve(id, vec![PlannedCopy { vm, file, dir, device: 0, bytes }])
        };
        let first = reserve_for("1", "db").unwrap();
        let refusal = reserve_for("2", "web").err().unwrap().to_string();
        assert!(refusal.contains("beside the disks of other incoming VMs"), "{refusal}");
        assert!(reserve_for("3", "db").is_ok());
        drop(first);
        assert!(reserve_for("4", "web").is_ok());
    }
}
