//! Adds the sandbox's own processes to the guest's /proc, for a tool that looks for its instance there.

use yagura_wire::tables::tools;

use super::with_description;
use crate::session::Session;
use crate::settings::settings;
use crate::{Args, Result, installation, memory};

/// Handles a getdents64() for which the guest has no more entries.
pub fn append_own_processes(session: &Session, &[fd, buffer, room, ..]: &Args) -> Result<i64> {
    let is_wanted = settings().is_sandboxed
        && tools::find(installation::program()).is_some_and(|tool| tool.finds_instance_in_proc);
    let is_due = with_description(session, fd as i32, |description| {
        is_wanted
            && description.path == b"/proc"
            && !std::mem::replace(&mut description.has_listed_host, true)
    })?;
    let names =
        is_due.then(|| std::fs::read_dir("/proc")).into_iter().flatten().flatten().flatten();
    let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse::<u64>().ok());
    let entries =
        pids.filter(|&pid| pid != 1).take(room as usize / ENTRY_BYTES).flat_map(directory_entry);
    let entries: Vec<u8> = entries.collect();
    // SAFETY: within the buffer that the tool passed.
    unsafe { memory::write(buffer, &entries) }.map(|()| entries.len() as i64)
}

const ENTRY_BYTES: usize = 32;

/// A `struct linux_dirent64`.
fn directory_entry(pid: u64) -> Vec<u8> {
    let (inode, offset, len) = (pid.to_le_bytes(), i64::MAX.to_le_bytes(), ENTRY_BYTES as u16);
    let mut entry =
        [&inode[..], &offset, &len.to_le_bytes(), &[libc::DT_DIR], pid.to_string().as_bytes()]
            .concat();
    entry.resize(ENTRY_BYTES, 0);
    entry
}
