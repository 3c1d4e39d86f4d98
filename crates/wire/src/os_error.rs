//! The operating system's errors, worded for the operator.

use std::io;

/// An error from the operating system, followed by what to do about it if its kind suggests that.
pub fn with_remedy(error: &io::Error) -> String {
    let remedy = match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR | libc::EISDIR) => "Check the path",
        Some(libc::EACCES | libc::EPERM) => {
            "Check the permissions, and the kernel's log for an AppArmor or SELinux denial"
        }
        Some(libc::ENOSPC | libc::EDQUOT) => "Free some space on that file system",
        Some(libc::EROFS) => "Remount that file system for writing",
        Some(libc::EMFILE | libc::ENFILE) => "Raise the limit on open files",
        Some(libc::ENOMEM | libc::EAGAIN) => "Check the host's free memory and process limits",
        Some(libc::EIO) => "Check the storage, and the kernel's log",
        _ if error.kind() == io::ErrorKind::AlreadyExists => "Remove it, if nothing uses it",
        _ => return error.to_string(),
    };
    format!("{error}. {remedy}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_of_a_known_kind_gets_a_remedy() {
        let full = with_remedy(&io::Error::from_raw_os_error(libc::ENOSPC));
        assert!(full.ends_with("(os error 28). Free some space on that file system"), "{full}");
        assert_eq!(with_remedy(&io::Error::other("too large")), "too large");
    }
}
