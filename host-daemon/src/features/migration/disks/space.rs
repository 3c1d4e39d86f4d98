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

/// The copies of all incoming migrations, by the migration's id. It is never locked during I/O, since
/// storage can hang.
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

#[derive(Clone)]
pub struct PlannedCopy {
    pub vm: String,
    /// The file's hidden name and its real one. It has either or both, once it is created.
    pub names: [PathBuf; 2],
    /// The nearest directory above the file that exists.
    pub dir: PathBuf,
    pub device: u64,
    pub bytes: u64,
}

impl PlannedCopy {
    fn unwritten_bytes(&self) -> u64 {
        let file = self.names.iter().find_map(|name| name.metadata().ok());
        self.bytes.saturating_sub(file.map_or(0, |file| file.blocks() * 512))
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
    let reserved = {
        let mut reserved = lock(&RESERVED);
        let earlier = reserved.clone();
        reserved.insert(id.into(), copies.clone());
        earlier
    };
    let reservation = Reservation(id.into());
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
    Ok(reservation)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_migrations_cannot_count_on_the_same_space() {
        let dir = tempfile::tempdir().unwrap();
        let bytes = yagura_guest_ram::free_bytes(dir.path()).unwrap() / 3 * 2;
        let reserve_for = |id: &str, vm: &str| {
            let names = ["hidden", id].map(|name| dir.path().join(name));
            let (vm, dir) = (vm.into(), dir.path().into());
            reserve(id, vec![PlannedCopy { vm, names, dir, device: 0, bytes }])
        };
        let first = reserve_for("1", "db").unwrap();
        let refusal = reserve_for("2", "web").err().unwrap().to_string();
        assert!(refusal.contains("beside the disks of other incoming VMs"), "{refusal}");
        assert!(reserve_for("3", "db").is_ok());
        drop(first);
        assert!(reserve_for("4", "web").is_ok());
    }

    #[test]
    fn a_copy_that_has_lost_its_hidden_name_needs_no_further_space() {
        let dir = tempfile::tempdir().unwrap();
        let names = ["hidden", "real"].map(|name| dir.path().join(name));
        let copy = PlannedCopy { vm: "db".into(), names, dir: "/".into(), device: 0, bytes: 1 };
        assert_eq!(copy.unwritten_bytes(), 1);
        std::fs::write(&copy.names[1], [1; 8192]).unwrap();
        std::fs::File::open(&copy.names[1]).unwrap().sync_all().unwrap();
        assert_eq!(copy.unwritten_bytes(), 0);
    }
}
