//! The hypervisor's sockets and logs in a VM's folder.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use yagura_wire::text::printable;

/// The files in a VM's folder.
#[derive(Clone, Debug)]
pub struct VmDir(pub PathBuf);

impl VmDir {
    pub fn monitor(&self) -> PathBuf {
        self.0.join("qmp.sock")
    }

    pub fn console(&self) -> PathBuf {
        self.0.join("tty.sock")
    }

    pub fn console_log(&self) -> PathBuf {
        self.0.join("console.log")
    }

    pub fn serial_link(&self) -> PathBuf {
        self.0.join("link.sock")
    }

    pub fn qtest_socket(&self) -> PathBuf {
        self.0.join("bell.sock")
    }

    pub fn stderr(&self) -> PathBuf {
        self.0.join("qemu.log")
    }

    /// The last lines that the hypervisor wrote to its standard error.
    pub fn stderr_tail(&self) -> String {
        let log = tail(&self.stderr(), 4096);
        let lines: Vec<_> = String::from_utf8_lossy(&log).lines().map(printable).collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }
}

/// At most the last `len` bytes of a log.
pub fn tail(log: &Path, len: usize) -> Vec<u8> {
    let mut tail = Vec::new();
    if let Ok(mut file) = File::open(log) {
        let _ = file.seek(SeekFrom::End(-(len as i64)));
        let _ = file.take(len as u64).read_to_end(&mut tail);
    }
    tail
}

/// Cuts a log down to its last `len` bytes once it is four times as long. Its writer must append.
pub fn trim(log: &Path, len: usize) {
    if log.metadata().is_ok_and(|log| log.len() > 4 * len as u64) {
        let _ = fs::write(log, tail(log, len));
    }
}
