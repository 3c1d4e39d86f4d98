//! Times page faults that we trigger in a QEMU by reading its memory from the host, so that the
//! times include no emulation.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek};
use yagura_migration::PAGE;

use crate::median;

const MAX_FAULTS: usize = 2000;
const MAX_TIME: Duration = Duration::from_secs(2);

pub fn run(qemu: i32, ram: &Path) -> Result<()> {
    let (maps, file) = (fs::read_to_string(format!("/proc/{qemu}/maps"))?, File::open(ram)?);
    let name = ram.to_string_lossy();
    let line = maps
        .lines()
        .find(|line| line.ends_with(&*name))
        .context("QEMU has not mapped the RAM file")?;
    let base = u64::from_str_radix(line.split('-').next().unwrap_or_default(), 16)?;
    let mut offsets: Vec<u64> = (0..file.metadata()?.len()).step_by(PAGE).collect();
    fastrand::shuffle(&mut offsets);

    let (mut times, mut page, end) = (Vec::new(), [0u8; PAGE], Instant::now() + MAX_TIME);
    for offset in offsets.into_iter().filter(|&at| seek(&file, SeekFrom::Data(at)) != Ok(at)) {
        let local = libc::iovec { iov_base: page.as_mut_ptr().cast(), iov_len: PAGE };
        let remote = libc::iovec { iov_base: (base + offset) as *mut _, iov_len: PAGE };
        let start = Instant::now();
        // SAFETY: it writes only to `page`.
        let read = unsafe { libc::process_vm_readv(qemu, &local, 1, &remote, 1, 0) };
        let time = start.elapsed();
        ensure!(read == PAGE as isize, "cannot read QEMU's memory: {}", io::Error::last_os_error());
        // A page of zeros need not be fetched.
        times.extend((page != [0; PAGE]).then_some(time));
        if times.len() == MAX_FAULTS || start > end && times.len() >= 5 {
            break;
        }
    }
    ensure!(times.len() >= 5, "too few samples: only {} pages were still remote", times.len());
    println!("fault {}", median(times));
    Ok(())
}
