//! Emulates the privileges that tools check for and exit without, although only their worker needs
//! them.

use rustix::io::Errno;

use crate::{Args, Result, host_syscall, memory};

pub fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    let (resource, sets) = match number {
        libc::SYS_capget => return Some(capabilities(args)),
        libc::SYS_setrlimit => (args[0], true),
        _ => (args[1], args[0] as i32 == 0 && args[2] != 0),
    };
    (sets && resource as u32 == libc::RLIMIT_MEMLOCK).then(|| {
        // SAFETY: the tool's own call.
        match unsafe { host_syscall(number, *args) } {
            Err(Errno::PERM) => Ok(0),
            outcome => outcome,
        }
    })
}

/// Reports all capabilities, since the worker has them all.
fn capabilities(args: &Args) -> Result<i64> {
    const ONE_WORD: u32 = 0x1998_0330;
    // Effective, permitted and inheritable, for the first 32 and the last 9.
    const ALL: [u32; 6] = [u32::MAX, u32::MAX, 0, 0x1ff, 0x1ff, 0];
    // SAFETY: the tool's own call, and no more bytes than that has written.
    unsafe {
        host_syscall(libc::SYS_capget, *args)?;
        if args[1] != 0 {
            let len = if memory::read_u32(args[0])? == ONE_WORD { 12 } else { 24 };
            memory::write(args[1], &ALL.map(u32::to_le_bytes).as_flattened()[..len])?;
        }
    }
    Ok(0)
}
