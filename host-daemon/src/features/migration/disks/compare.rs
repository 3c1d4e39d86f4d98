//! Finds out which of the VM's disks the destination has.
//!
//! A writable disk that it has must be the same file on both hosts, which its inode and the
//! source's lock on it show. A read-only one, such as a base image or an ISO, may be a copy, which is
//! compared by digest. Its lock would prove nothing: an NFSv4 client with a read delegation does not
//! send its locks to the server.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ring::digest::{Context as Hasher, SHA256};
use rustix::process::{Flock, FlockType, fcntl_getlk};
use yagura_api::peer::disk::Copy;
use yagura_api::peer::{Disk, Image};
use yagura_vmm::{DiskFile, DiskRole};

use super::device::{device_id, is_device};
use super::file_system::{differ, storage_of, would_be_local};
use super::space::mirrored_bytes;
use crate::host::error::{Context, Error};
use crate::host::sync::lock;

const STORAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// In bytes per second. Slower storage counts as hung.
const MIN_READ_RATE: u64 = 4 << 20;
const MAX_CACHED: usize = 1024;

/// By device, inode, length and time of modification, so that a base image is read once for all of
/// its VMs.
static DIGESTS: Mutex<BTreeMap<[u64; 5], Vec<u8>>> = Mutex::new(BTreeMap::new());

/// Runs `work` on a thread that is left behind at the timeout, since a call on hung storage never
/// returns. `check` can end the wait sooner. `work` is told whether it is still wanted.
fn run_with_timeout<T: Send + 'static>(
    (vm, timeout): (&str, Duration),
    check: impl Fn() -> Result<(), Error>,
    work: impl FnOnce(&dyn Fn() -> bool) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let ((sender, outcome), start, waiter) = (mpsc::channel(), Instant::now(), Arc::new(()));
    let waiting = Arc::downgrade(&waiter);
    let run = move || sender.send(work(&|| waiting.strong_count() > 0));
    thread::Builder::new().name("disks".into()).spawn(run).map_err(Error::Thread)?;
    while start.elapsed() < timeout {
        if let Ok(outcome) = outcome.recv_timeout(Duration::from_millis(100)) {
            return outcome;
        }
        check()?;
    }
    Err(Error::Timeout {
        vm: vm.into(),
        timeout,
        awaited: "the storage that the VM's disks are on. Check that storage on both hosts",
    })
}

/// The disks as this host sees them. Those in `overwrite` are to replace the destination's devices.
/// With `copies_shared`, a disk may be copied from shared storage to local storage.
pub fn describe_all(
    vm: &str,
    disks: &[DiskFile],
    overwrite: &[PathBuf],
    copies_shared: bool,
) -> Result<Vec<Disk>, Error> {
    let is_writable = |path: &&PathBuf| {
        disks.iter().any(|disk| disk.path == **path && matches!(disk.role, DiskRole::Writable(_)))
    };
    if let Some(path) = overwrite.iter().find(|path| !is_writable(path)) {
        return Err(Error::InvalidRequest(format!(
            "{vm}: --overwrite-disk {}: the VM has no writable disk with that path",
            path.display()
        )));
    }
    let (disks, overwrite) = (disks.to_vec(), overwrite.to_vec());
    let measure_until = Instant::now() + STORAGE_TIMEOUT / 3;
    let describe = move |DiskFile { path, role, .. }: DiskFile| {
        let mut seen = describe(&path, role == DiskRole::ReadOnly)?;
        seen.storage.iter_mut().for_each(|storage| storage.is_shared &= !copies_shared);
        let (overwrites, is_device) = (overwrite.contains(&path), is_device(&path));
        let copy = match role {
            _ if is_device && !overwrites => Copy::Obstacle("it is a block device".into()),
            DiskRole::ReadOnly => Copy::AsFile(true),
            DiskRole::Nvram => Copy::AsNvram(true),
            DiskRole::Writable(Err(why)) => Copy::Obstacle(why),
            DiskRole::Writable(Ok(image)) => {
                // Measuring reads all of an image's tables, and one on shared storage is not copied.
                if seen.storage.as_ref().is_some_and(|storage| !storage.is_shared) {
                    let worst = if image.is_flattened { image.virtual_size } else { 0 };
                    let bytes = mirrored_bytes(&path, &image, measure_until).unwrap_or(worst);
                    seen.allocated_bytes = seen.allocated_bytes.max(bytes);
                }
                seen.is_flattened = image.is_flattened;
                let (backing_path, backing_format) = image.backing_of_copy().cloned().unzip();
                Copy::AsImage(Image {
                    format: image.format,
                    virtual_size: image.virtual_size,
                    cluster_size: image.cluster_size,
                    backing_path: backing_path.map(|path| path.display().to_string()),
                    backing_format: backing_format.unwrap_or_default(),
                })
            }
        };
        Ok(Disk { copy: Some(copy), overwrites, ..seen })
    };
    run_with_timeout(
        (vm, STORAGE_TIMEOUT),
        || Ok(()),
        move |_| disks.into_iter().map(describe).collect(),
    )
}

/// Whether a QEMU, on any host, has this file open.
pub(super) fn is_locked(file: &File) -> bool {
    fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).is_ok_and(|lock| lock.is_some())
}

fn describe(path: &Path, read_only: bool) -> Result<Disk, Error> {
    let mut file = File::open(path).at(path)?;
    let (metadata, len) = (file.metadata().at(path)?, file.seek(SeekFrom::End(0)).at(path)?);
    let stamp = format!("{} {}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
    Ok(Disk {
        path: path.display().to_string(),
        // Hosts that share a block device share neither its locks nor its inode.
        locked: metadata.is_file() && !read_only && is_locked(&file),
        read_only_inode: (metadata.is_file() && read_only).then_some(stamp),
        len,
        allocated_bytes: if metadata.is_file() { metadata.blocks() * 512 } else { len },
        is_world_readable: metadata.mode() & 0o004 != 0,
        device_id: metadata.file_type().is_block_device().then(|| device_id(&metadata)).flatten(),
        storage: metadata.is_file().then(|| storage_of(path)).transpose()?,
        ..Disk::default()
    })
}

/// What this host has at the path of one of the source's disks.
#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Usable,
    /// A read-only image that must still be compared with the source's by digest.
    OtherFile,
    /// A read-only image that differs from the source's.
    OtherContents,
    Missing,
}

/// The error says why the disk can be neither used nor copied.
pub fn check(theirs: &Disk) -> Result<Finding, String> {
    let (path, read_only) = (&theirs.path, theirs.read_only_inode.is_some());
    let ours = match (describe(path.as_ref(), read_only), &theirs.copy) {
        (Ok(ours), _) => ours,
        (Err(Error::Io(_, error)), Some(copy))
            if error.kind() == io::ErrorKind::NotFound && !theirs.overwrites =>
        {
            // A later mount would hide the VM's only current disk.
            let is_shared = theirs.storage.as_ref().is_some_and(|storage| storage.is_shared);
            if is_shared && matches!(copy, Copy::AsImage(_)) && would_be_local(path.as_ref()) {
                return Err(format!(
                    "the disk {path} is on a network or FUSE file system that the destination \
                     has not mounted. Mount it there, or pass --copy-shared-disks to copy the disk to the \
                     destination's local storage"
                ));
            }
            let Copy::Obstacle(why) = copy else { return Ok(Finding::Missing) };
            return Err(format!(
                "the destination lacks the disk {path}, which cannot be copied, because {why}. Put \
                 it on shared storage. For a block device, you can instead create one at that path \
                 on the destination, and pass --overwrite-disk"
            ));
        }
        (Err(error), _) => return Err(format!("the destination cannot reach the disk {error}")),
    };
    let is_other_device = ours.device_id != theirs.device_id;
    let is_other_file = ours.storage.iter().zip(&theirs.storage).any(|(a, b)| differ(a, b));
    let why = match &theirs.copy {
        Some(Copy::AsNvram(_)) => return Ok(Finding::Usable),
        Some(copy) if theirs.overwrites => match copy {
            Copy::Obstacle(why) => &format!("cannot be copied, because {why}"),
            _ if !is_device(path.as_ref()) => "is not a block device, so it is never overwritten",
            _ if ours.len < theirs.len => "is too small on the destination. Enlarge it",
            // Without an id, only the operator's word says that it is not the source's own device.
            _ if ours.device_id.is_some() && !is_other_device => {
                "is the same device on both hosts. Migrate without --overwrite-disk"
            }
            _ => return Ok(Finding::Missing),
        },
        Some(_) if is_other_device => {
            "is another device on the destination. To copy the disk over that device, and lose \
             what is on it, pass --overwrite-disk with that path"
        }
        _ if read_only && ours.len != theirs.len => return Ok(Finding::OtherContents),
        // An image grows as the guest writes to it.
        _ if ours.len < theirs.len
            || theirs.locked && !ours.locked
            || is_other_file && !read_only =>
        {
            "is another file on the destination, or its file system does not share locks. If it is \
             not the source's own file, rename it there, and the disk will be copied"
        }
        _ if theirs.is_flattened => {
            "is on shared storage, but a base image of it has other contents on the destination. \
             Put the source's base images at the same paths there"
        }
        _ if ours.read_only_inode == theirs.read_only_inode => return Ok(Finding::Usable),
        _ => return Ok(Finding::OtherFile),
    };
    Err(format!("the disk {path} {why}"))
}

pub fn mismatch_message(theirs: &Disk) -> String {
    format!(
        "the read-only image {} has other contents on the destination. Rename it there if no VM \
         uses it, and the source's image will be copied",
        theirs.path
    )
}

/// How long a host may take to compute the digests of these disks.
pub fn digest_timeout(disks: &[&Disk]) -> Duration {
    let bytes = disks.iter().fold(0, |sum: u64, disk| sum.saturating_add(disk.len));
    STORAGE_TIMEOUT + Duration::from_secs(bytes / MIN_READ_RATE)
}

/// The SHA-256 of this host's file for each disk. `check` is called meanwhile, and can end the
/// wait.
pub fn digests(
    vm: &str,
    disks: &[&Disk],
    check: impl Fn() -> Result<(), Error>,
) -> Result<Vec<Vec<u8>>, Error> {
    let paths: Vec<PathBuf> = disks.iter().map(|disk| disk.path.clone().into()).collect();
    run_with_timeout((vm, digest_timeout(disks)), check, move |is_wanted| {
        paths.iter().map(|path| digest(path, is_wanted)).collect()
    })
}

pub(super) fn digest(path: &Path, is_wanted: &dyn Fn() -> bool) -> Result<Vec<u8>, Error> {
    let mut file = File::open(path).at(path)?;
    let it = file.metadata().at(path)?;
    let key = [it.dev(), it.ino(), it.len(), it.mtime() as u64, it.mtime_nsec() as u64];
    if let Some(digest) = lock(&DIGESTS).get(&key) {
        return Ok(digest.clone());
    }
    let (mut hasher, mut buffer) = (Hasher::new(&SHA256), vec![0; 256 << 10]);
    while let len @ 1.. = file.read(&mut buffer).at(path)? {
        is_wanted().then_some(()).ok_or(io::ErrorKind::Interrupted).at(path)?;
        hasher.update(&buffer[..len]);
    }
    let mut cache = lock(&DIGESTS);
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    Ok(cache.entry(key).or_insert(hasher.finish().as_ref().into()).clone())
}

#[cfg(test)]
mod tests {
    use yagura_api::peer::Storage;

    use super::*;

    #[test]
    fn a_copy_of_a_writable_disk_is_not_the_disk() {
        let copy = tempfile::NamedTempFile::new().unwrap();
        let seen = describe(copy.path(), false).unwrap();
        assert_eq!(check(&seen), Ok(Finding::Usable));
        let refusal = |theirs: Disk| check(&theirs).unwrap_err();
        assert!(refusal(Disk { locked: true, ..seen.clone() }).contains("is another file"));
        assert!(refusal(Disk { len: 1, ..seen.clone() }).contains("is another file"));
        let copied = Disk { copy: Some(Copy::AsImage(Image::default())), ..seen.clone() };
        assert!(refusal(Disk { overwrites: true, ..copied.clone() }).contains("never overwritten"));
        let device = Disk { device_id: Some("LVM-1".into()), ..copied.clone() };
        assert!(refusal(device).contains("is another device"));
        drop(copy);
        assert_eq!(check(&copied), Ok(Finding::Missing));
        let encrypted = Disk { copy: Some(Copy::Obstacle("it is encrypted".into())), ..copied };
        assert!(refusal(encrypted).contains("because it is encrypted"));
        assert!(refusal(seen).contains("cannot reach the disk"));
    }

    #[test]
    fn a_file_on_another_hosts_local_storage_is_not_the_disk_and_a_missing_mount_is_refused() {
        let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let seen = describe(file.path(), false).unwrap();
        let (ours, copy) = (seen.storage.clone().unwrap(), Some(Copy::AsImage(Image::default())));
        let with = |storage: &Storage| Disk {
            storage: Some(storage.clone()),
            copy: copy.clone(),
            ..seen.clone()
        };
        let nfs = Storage { local_device: None, is_shared: true, ..ours.clone() };
        let cloned_host = Storage { local_device: Some("another boot".into()), ..ours.clone() };
        assert_eq!(check(&with(&nfs)), Ok(Finding::Usable));
        for other in [cloned_host, Storage { inode: Some(0), ..nfs.clone() }] {
            assert!(check(&with(&other)).unwrap_err().contains("is another file"));
        }
        assert!(
            check(&Disk { is_flattened: true, ..with(&nfs) }).unwrap_err().contains("a base image")
        );
        drop(file);
        assert_eq!(check(&with(&ours)), Ok(Finding::Missing));
        assert!(check(&with(&nfs)).unwrap_err().contains("has not mounted"));
    }

    #[test]
    fn a_copy_of_a_read_only_image_is_compared_by_its_digest() {
        let dir = tempfile::tempdir().unwrap();
        let file = |name: &str, text: &str| {
            std::fs::write(dir.path().join(name), text).map(|()| dir.path().join(name)).unwrap()
        };
        let (base, copy, other) = (file("base", "abc"), file("copy", "abc"), file("other", "abd"));
        let seen = describe(&base, true).unwrap();
        let at = |path: &Path| Disk { path: path.display().to_string(), ..seen.clone() };
        assert_eq!(
            [&base, &copy].map(|path| check(&at(path))),
            [Ok(Finding::Usable), Ok(Finding::OtherFile)]
        );
        assert_eq!(check(&at(&file("long", "abcd"))), Ok(Finding::OtherContents));
        let [base, copy, other] = [base, copy, other].map(|path| digest(&path, &|| true).unwrap());
        assert!(base == copy && base != other && base.starts_with(&[0xba, 0x78, 0x16, 0xbf]));
    }
}
