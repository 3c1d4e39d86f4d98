//! Large guest files that rarely change, which the daemon caches for all of a guest's tools.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{Mode, OFlags, SealFlags, fcntl_add_seals, fcntl_get_seals};
use rustix::io::Errno;

use super::guest_files;
use crate::Result;
use crate::session::Session;

const MAX_FILE_BYTES: usize = 128 << 20;
const SYMBOLS: &[u8] = b"/proc/kallsyms";
/// Each path, and whether the file changes when a module is loaded or unloaded.
const FILES: &[(&[u8], bool)] = &[
    (b"/sys/kernel/btf/vmlinux", false),
    (SYMBOLS, true),
    (b"/sys/kernel/tracing/available_filter_functions", true),
    (b"/sys/kernel/debug/tracing/available_filter_functions", true),
];

/// The cached kallsyms omits the symbols of eBPF programs, which change often. A tool that inspects
/// programs or stacks needs them, and so bypasses the cache.
pub static NEEDS_BPF_SYMBOLS: AtomicBool = AtomicBool::new(false);

/// Opens the cached copy of a file. Returns `None` if the file must be opened in the guest.
pub fn open(session: &Session, path: &[u8], flags: i32) -> Option<Result<i64>> {
    let &(_, has_modules) = FILES.iter().find(|(known, _)| *known == path)?;
    if flags & (libc::O_ACCMODE | libc::O_PATH | libc::O_DIRECTORY) != libc::O_RDONLY
        || session.facts.boot_id.is_empty()
        || path == SYMBOLS && NEEDS_BPF_SYMBOLS.load(Relaxed)
    {
        return None;
    }
    // The guest's owner may have denied access since the file was cached.
    guest_files::exists(path.into()).ok()?;
    let mut version = DefaultHasher::new();
    version.write(session.facts.boot_id.as_bytes());
    if has_modules {
        let modules = guest_files::read_all(b"/proc/modules", MAX_FILE_BYTES).ok()?;
        for line in modules.split(|&byte| byte == b'\n') {
            // Name, size and address, but not the reference count.
            let words = line.split(|&byte| byte == b' ').enumerate();
            words
                .filter(|(index, _)| matches!(index, 0 | 1 | 5))
                .for_each(|(_, word)| version.write(word));
        }
    }
    let mut file = File::from(session.attachment().lease.cached_file(path, version.finish()).ok()?);
    if !fcntl_get_seals(&file).ok()?.contains(SealFlags::WRITE) {
        let mut contents = guest_files::read_all(path, MAX_FILE_BYTES).ok()?;
        if path == SYMBOLS {
            let lines = contents.split_inclusive(|&byte| byte == b'\n');
            contents =
                lines.filter(|line| !line.ends_with(b"\t[bpf]\n")).flatten().copied().collect();
        }
        file.write_all(&contents).ok()?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK).ok()?;
    }
    // Reopen it, to get a separate file offset and the lowest free descriptor number.
    let moved = rustix::io::fcntl_dupfd_cloexec(file, 100).ok()?;
    let flags = OFlags::from_bits_retain((flags & libc::O_CLOEXEC) as u32);
    let opened =
        rustix::fs::open(format!("/proc/self/fd/{}", moved.as_raw_fd()), flags, Mode::empty());
    opened
        .map(|fd| fd.into_raw_fd().into())
        .map_or_else(|errno| (errno == Errno::MFILE).then_some(Err(errno)), |fd| Some(Ok(fd)))
}
