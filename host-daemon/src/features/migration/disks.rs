//! Checks that the destination has the VM's disks.
//!
//! A writable disk must be the same file on both hosts, which the source's lock on it proves. A
//! read-only one, such as a base image or an ISO, may be a copy, which is compared by digest. Its
//! lock would prove nothing: an NFSv4 client with a read delegation does not send its locks to the
//! server.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ring::digest::{Context as Hasher, SHA256};
use rustix::process::{Flock, FlockType, fcntl_getlk};
use yagura_api::peer::Disk;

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

/// The disks as this host sees them. Each comes with whether it is read-only.
pub fn describe_all(vm: &str, disks: Vec<(PathBuf, bool)>) -> Result<Vec<Disk>, Error> {
    run_with_timeout(
        (vm, STORAGE_TIMEOUT),
        || Ok(()),
        move |_| disks.iter().map(|(path, read_only)| describe(path, *read_only)).collect(),
    )
}

fn describe(path: &Path, read_only: bool) -> Result<Disk, Error> {
    let mut file = File::open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    // Hosts that share a block device share neither its locks nor its inode.
    let is_locked =
        || fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).is_ok_and(|lock| lock.is_some());
    let stamp = format!("{} {}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
    Ok(Disk {
        path: path.display().to_string(),
        locked: metadata.is_file() && !read_only && is_locked(),
        read_only_inode: (metadata.is_file() && read_only).then_some(stamp),
        len: file.seek(SeekFrom::End(0)).at(path)?,
    })
}

/// Returns whether this host's file at the same path must still be compared with the source's by
/// digest. The error says why it cannot be the same disk.
pub fn check(theirs: &Disk) -> Result<bool, String> {
    let read_only = theirs.read_only_inode.is_some();
    let why = match describe(theirs.path.as_ref(), read_only) {
        Err(error) => {
            return Err(format!(
                "the destination cannot reach the disk {error}. Disks must be on shared storage, \
                 at the same path on both hosts"
            ));
        }
        Ok(ours) if read_only && ours.len != theirs.len => return Err(mismatch_message(theirs)),
        // An image grows as the guest writes to it.
        Ok(ours) if ours.len < theirs.len => "is shorter on the destination",
        Ok(ours) if theirs.locked && !ours.locked => {
            "is another file on the destination, or its file system does not share locks"
        }
        Ok(ours) => return Ok(ours.read_only_inode != theirs.read_only_inode),
    };
    Err(format!("the disk {} {why}. Disks must be on shared storage", theirs.path))
}

pub fn mismatch_message(theirs: &Disk) -> String {
    format!(
        "the read-only image {} has other contents on the destination. Copy it from the source",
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

fn digest(path: &Path, is_wanted: &dyn Fn() -> bool) -> Result<Vec<u8>, Error> {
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
    use super::*;

    #[test]
    fn a_copy_of_a_writable_disk_is_not_the_disk() {
        let copy = tempfile::NamedTempFile::new().unwrap();
        let seen = describe(copy.path(), false).unwrap();
        assert_eq!(check(&seen), Ok(false));
        let refusal = |theirs: Disk| check(&theirs).unwrap_err();
        assert!(refusal(Disk { locked: true, ..seen.clone() }).contains("is another file"));
        assert!(refusal(Disk { len: 1, ..seen.clone() }).contains("is shorter"));
        drop(copy);
        assert!(refusal(seen).contains("cannot reach the disk"));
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
        assert_eq!([&base, &copy].map(|path| check(&at(path))), [Ok(false), Ok(true)]);
        assert!(check(&at(&file("long", "abcd"))).unwrap_err().contains("other contents"));
        let [base, copy, other] = [base, copy, other].map(|path| digest(&path, &|| true).unwrap());
        assert!(base == copy && base != other && base.starts_with(&[0xba, 0x78, 0x16, 0xbf]));
    }
}
