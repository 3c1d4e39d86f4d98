//! The destination's side of copying disks: creates the files that it lacks.
//!
//! The hypervisor that waits for the VM leaves its disks alone until it is resumed, as on shared storage.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use yagura_api::peer::disk::Copy;
use yagura_api::peer::{Disk, Image, ImageData};

use super::compare::{digest, mismatch_message};
use super::files::{claim, discard, hidden_name, mark_complete, sync_and_uncache, sync_dir_of};
use super::nbd::{DiskServers, create_image};
use super::space::{self, PlannedCopy, Reservation};
use crate::host::error::{Context, Error};

/// Syncing this often keeps the last sync, and any stall of a write, short.
const SYNC_BYTES: u64 = 32 << 20;

/// The disks that this host lacks. Unless [`Self::finish`] has succeeded, dropping it discards them.
pub struct IncomingDisks {
    vm: String,
    id: String,
    /// By their indexes in the offer.
    missing: BTreeMap<u32, Disk>,
    /// What it creates, with each directory before its contents.
    files: Vec<PathBuf>,
    /// The user that the hypervisor is started as.
    owner: u32,
    created: BTreeMap<u32, File>,
    unsynced_bytes: u64,
    pub servers: Arc<DiskServers>,
    _space: Reservation,
}

fn image_of(disk: &Disk) -> Option<&Image> {
    if let Some(Copy::AsImage(image)) = &disk.copy { Some(image) } else { None }
}

fn refuse(vm: &str, why: impl std::fmt::Display) -> Error {
    Error::Refused(format!("{vm}: {why}"))
}

impl IncomingDisks {
    /// Fails if a file system has too little room. It changes no file.
    pub fn new(
        vm: &str,
        id: &str,
        missing: BTreeMap<u32, Disk>,
        owner: u32,
    ) -> Result<Self, Error> {
        let (mut files, mut copies) = (Vec::<PathBuf>::new(), Vec::new());
        for disk in missing.values().filter(|disk| !disk.overwrites) {
            let path = Path::new(&disk.path);
            let existing = path.ancestors().skip(1).find(|dir| dir.exists());
            let existing = existing.filter(|_| path.is_absolute());
            let existing = existing.ok_or_else(|| {
                refuse(
                    vm,
                    format!(
                        "the path of the disk {} is not absolute, so it cannot be copied",
                        disk.path
                    ),
                )
            })?;
            files.extend(path.ancestors().take_while(|it| *it != existing).map(PathBuf::from));
            copies.push(PlannedCopy {
                vm: vm.into(),
                names: [hidden_name(path, id), path.into()],
                dir: existing.into(),
                device: existing.metadata().at(existing)?.dev(),
                bytes: disk.allocated_bytes,
            });
        }
        let _space = space::reserve(id, copies)?;
        files.sort();
        files.dedup();
        let (created, servers) = Default::default();
        let (vm, id) = (vm.into(), id.into());
        Ok(Self { vm, id, missing, files, owner, created, unsynced_bytes: 0, servers, _space })
    }

    /// The indexes of the disks, and what is created for them.
    pub fn missing(&self) -> (Vec<u32>, Vec<PathBuf>) {
        (self.missing.keys().copied().collect(), self.files.clone())
    }

    /// A disk's file, which is created under its hidden name when it is first needed.
    fn file(&mut self, index: u32) -> Result<(&File, &Path), Error> {
        let disk = self.missing.get(&index).filter(|disk| !disk.overwrites);
        let disk = disk.ok_or_else(|| refuse(&self.vm, "received a disk that is not missing"))?;
        let path = Path::new(&disk.path);
        if !self.created.contains_key(&index) {
            for dir in self.files.iter().filter(|dir| *dir != path && path.starts_with(dir)) {
                if fs::create_dir(dir).is_ok() {
                    let opened = fs::set_permissions(dir, Permissions::from_mode(0o711));
                    opened.and_then(|()| chown(dir, Some(self.owner), None)).at(dir)?;
                    sync_dir_of(dir)?;
                }
            }
            let mut options = File::options();
            let file =
                options.write(true).create_new(true).mode(0o600).open(hidden_name(path, &self.id));
            let file = file
                .and_then(|file| fchown(&file, Some(self.owner), None).map(|()| file))
                .at(path)?;
            if disk.is_world_readable && matches!(disk.copy, Some(Copy::AsFile(_))) {
                file.set_permissions(Permissions::from_mode(0o644)).at(path)?;
            }
            self.created.insert(index, file);
        }
        Ok((&self.created[&index], path))
    }

    pub fn add(&mut self, ImageData { disk, offset, data }: ImageData) -> Result<(), Error> {
        self.unsynced_bytes += data.len() as u64;
        let must_sync = self.unsynced_bytes >= SYNC_BYTES;
        self.unsynced_bytes %= SYNC_BYTES;
        let (file, path) = self.file(disk)?;
        file.write_all_at(&data, offset).at(path)?;
        if must_sync { sync_and_uncache(file).at(path) } else { Ok(()) }
    }

    /// Creates the writable images, and gives every file its real name.
    pub fn publish(&mut self) -> Result<(), Error> {
        for (index, disk) in self.missing.clone() {
            let (path, image) = (Path::new(&disk.path), image_of(&disk));
            let hidden = if disk.overwrites { path.into() } else { hidden_name(path, &self.id) };
            if !disk.overwrites {
                let len = if image.is_some() { 0 } else { disk.len };
                self.file(index)?.0.set_len(len).at(path)?;
            }
            if let Some(image) = image {
                if !disk.overwrites || image.format != "raw" {
                    create_image(&hidden, image).map_err(|why| refuse(&self.vm, why))?;
                }
                self.servers.expect(index, &hidden, image, disk.overwrites);
            }
            if disk.overwrites {
                continue;
            }
            sync_and_uncache(self.file(index)?.0).at(path)?;
            match fs::hard_link(&hidden, path) {
                // Another VM with the same base image was faster.
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists
                        && disk.read_only_inode.is_some() =>
                {
                    claim(path)?;
                    if digest(path, &|| true)? != digest(&hidden, &|| true)? {
                        return Err(refuse(&self.vm, mismatch_message(&disk)));
                    }
                }
                linked => linked.at(path).and_then(|()| sync_dir_of(path))?,
            }
        }
        self.created.clear();
        Ok(())
    }

    /// Once the source has completed its mirrors: returns when the images are closed.
    pub fn finish(&mut self) -> Result<(), Error> {
        if self.servers.is_waiting() {
            return Err(refuse(&self.vm, "the source has not sent all of the missing disks"));
        }
        self.servers.stop_all().map_err(|why| refuse(&self.vm, why))?;
        mark_complete(&self.id, &self.files)?;
        self.files.clear();
        Ok(())
    }
}

impl Drop for IncomingDisks {
    fn drop(&mut self) {
        let _ = self.servers.stop_all();
        self.created.clear();
        // The protocol does this again, and retries.
        let _ = discard(&self.id, &self.files);
    }
}
