//! A file on a tmpfs of its own, which is mounted nowhere and ends with the file.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

/// Creates a sparse file in which a mapping with `MADV_HUGEPAGE` allocates huge pages. `options` are
/// more mount options, such as `noswap`. It needs `CAP_SYS_ADMIN`. The file cannot be paged, since the
/// kernel may fill its holes.
pub fn create_file<'a>(len: u64, options: impl IntoIterator<Item = &'a str>) -> io::Result<File> {
    let tmpfs = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // The file's length is limit enough.
    for option in ["huge=advise", "size=0"].into_iter().chain(options) {
        match option.split_once('=') {
            Some((key, value)) => mount::fsconfig_set_string(&tmpfs, key, value)?,
            None => mount::fsconfig_set_flag(&tmpfs, option)?,
        }
    }
    mount::fsconfig_create(&tmpfs)?;
    let root = mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(openat(&root, ".", flags, Mode::RUSR | Mode::WUSR)?);
    file.set_len(len).map(|()| file)
}
