//! The guest's namespaces that a tool's threads have entered with setns().
//!
//! A call from such a thread runs on a short-lived thread that enters them first. So no lane ever has
//! to find its way back, which from a mount namespace would lose the proxy's root directory.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::io::Errno;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use yagura_wire::session::EnterNamespace;

use crate::sys::{self, lock};

/// A PID namespace is missing because it only affects children, and those are the host's.
const KINDS: [(i32, &str); 5] = [
    (libc::CLONE_NEWCGROUP, "cgroup"),
    (libc::CLONE_NEWIPC, "ipc"),
    (libc::CLONE_NEWNET, "net"),
    (libc::CLONE_NEWNS, "mnt"),
    (libc::CLONE_NEWUTS, "uts"),
];

/// By the ID of the tool's thread, and the kind's flag.
#[derive(Default)]
pub struct Namespaces(Mutex<BTreeMap<(u32, i32), Arc<OwnedFd>>>);

impl Namespaces {
    pub fn enter(&self, request: EnterNamespace) -> Result<i64, Errno> {
        const NS_GET_NSTYPE: u64 = 0xb703;
        let fd = sys::tool_fd(request.fd)?;
        let args = [fd.as_raw_fd() as u64, NS_GET_NSTYPE, 0, 0, 0, 0];
        // SAFETY: no pointers.
        let flag = unsafe { yagura_wire::syscall(libc::SYS_ioctl, args) } as i32;
        let kind = KINDS.iter().find(|kind| kind.0 == flag && [0, flag].contains(&request.r#type));
        let own = rustix::fs::stat(format!("/proc/self/ns/{}", kind.ok_or(Errno::INVAL)?.1))?;
        let mut entered = lock(&self.0);
        match rustix::fs::fstat(fd)?.st_ino == own.st_ino {
            true => entered.remove(&(request.thread, flag)),
            false => entered.insert((request.thread, flag), sys::dup_above_tool_fds(fd)?.into()),
        };
        let flags = entered.keys().filter(|(thread, _)| *thread == request.thread);
        Ok(flags.fold(1, |all, (_, flag)| all | i64::from(*flag)))
    }

    pub fn run_in<T: Send>(&self, id: u32, work: impl FnOnce() -> T + Send) -> Result<T, Errno> {
        let entered: Vec<_> =
            lock(&self.0).range((id, 0)..(id, i32::MAX)).map(|(_, fd)| fd.clone()).collect();
        let enter_and_work = || {
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::FS)? };
            entered.iter().try_for_each(|fd| move_into_link_name_space(fd.as_fd(), None))?;
            Ok(work())
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, enter_and_work);
            thread.map_err(|_| Errno::NOMEM)?.join().map_err(|_| Errno::NOMEM)?
        })
    }
}
