//! Reading the files that users give us, up to a limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// For VM files, configs, policies, certificates and keys. Real ones have a few KiB.
pub const MOST_BYTES: u64 = 1 << 20;

/// Reads a file of up to [`MOST_BYTES`].
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_up_to(path, MOST_BYTES)
}

/// `limit` is a whole number of MiB. A pipe or a device, which has no length, is read only that far.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit
    {
        return Ok(bytes);
    }
    let why = format!("it is larger than {} MiB, the limit for such a file", limit >> 20);
    Err(io::Error::new(io::ErrorKind::FileTooLarge, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_without_an_end_is_refused() {
        assert_eq!(read("/dev/zero".as_ref()).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        assert_eq!(read("/dev/null".as_ref()).unwrap(), b"");
    }
}
