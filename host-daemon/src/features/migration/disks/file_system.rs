//! What a file's file system says about whether another host can have the same file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use yagura_api::peer::Storage;

use crate::host::error::{Context, Error};

const NFS: u32 = 0x6969;
/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS and tmpfs.
const LOCAL: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994];
/// Those of NFS, CIFS, SMB2, CephFS, GFS2, OCFS2, Lustre, GPFS, and FUSE, which GlusterFS uses.
const SHARED: [u32; 9] = [
    NFS,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x0116_1970,
    0x7461_636f,
    0x0bd0_0bd0,
    0x4750_4653,
    0x6573_5546,
];

pub fn storage_of(path: &Path) -> Result<Storage, Error> {
    let (kind, file) =
        (rustix::fs::statfs(path).at(path)?.f_type as u32, path.metadata().at(path)?);
    let boot_id = Path::new("/proc/sys/kernel/random/boot_id");
    let device = format!("{} {}", fs::read_to_string(boot_id).at(boot_id)?.trim(), file.dev());
    Ok(Storage {
        local_device: LOCAL.contains(&kind).then_some(device),
        // Others, such as CIFS and FUSE, may make up their inode numbers on each host.
        inode: (LOCAL.contains(&kind) || kind == NFS).then_some(file.ino()),
        is_shared: SHARED.contains(&kind),
    })
}

/// Whether two hosts' files are certainly different ones.
pub fn differ(ours: &Storage, theirs: &Storage) -> bool {
    ours.inode.zip(theirs.inode).is_some_and(|(ours, theirs)| ours != theirs)
        || ours.local_device.iter().zip(&theirs.local_device).any(|(ours, theirs)| ours != theirs)
}

/// Whether a new file at this path would be on a file system that only this host has.
pub fn would_be_local(path: &Path) -> bool {
    let storage = path.ancestors().find_map(|dir| storage_of(dir).ok());
    storage.is_some_and(|storage| storage.local_device.is_some())
}
