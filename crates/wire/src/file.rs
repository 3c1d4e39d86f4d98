//! Reads user-supplied files, up to a size limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// For VM files, configs, policies, certificates and keys. Real ones have a few KiB.
pub const MAX_BYTES: u64 = 1 << 20;

/// Reads a file of up to [`MAX_BYTES`].
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_up_to(path, MAX_BYTES)
}

/// `limit` is a whole number of MiB. A pipe or a device, which has no length, is read only that far.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit
    {
        return Ok(bytes);
    }
    let message = format!(
        "the file is larger than {} MiB, the limit for this kind of file. Check that it is the \
         right file",
        limit >> 20
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_file_is_rejected() {
        assert_eq!(read("/dev/zero".as_ref()).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        assert_eq!(read("/dev/null".as_ref()).unwrap(), b"");
    }
}
