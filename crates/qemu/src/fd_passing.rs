//! Passing descriptors to a running QEMU, and closing them there, by ptrace. Every function here blocks.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{MutexGuard, PoisonError};

use yagura_wire::fds::{self, SendFlags};

use crate::Process;
use crate::trace::{inject, inject_with};

impl Process {
    /// Keep the guard for a whole series of injected system calls.
    pub(crate) fn lock_tracer(&self) -> MutexGuard<'_, ()> {
        self.tracing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn close(&self, number: u64) -> io::Result<()> {
        inject(self.pid(), libc::SYS_close, [number, 0, 0]).map(drop)
    }

    /// Gives QEMU a copy of a descriptor, and returns its number in QEMU. The monitor could do this, but
    /// libvirt blocks the monitor during an incoming migration.
    pub(crate) fn inject_fd(&self, fd: BorrowedFd) -> io::Result<u64> {
        let (pid, kind) = (self.pid(), (libc::SOCK_DGRAM | libc::SOCK_CLOEXEC) as u64);
        let (_, [pair]) = inject_with(pid, libc::SYS_socketpair, |at| {
            ([libc::AF_UNIX as u64, kind, 0, at], [0])
        })?;
        let ends = [pair as u32 as u64, pair >> 32];
        let pass = || {
            fds::send(self.take_fd(ends[0] as i32)?, &[], &[fd], SendFlags::empty())?;
            // A `msghdr` with no data, and after it room for the control message.
            let flags = (libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC) as u64;
            let receive = |at| ([ends[1], at, flags, 0], [0, 0, 0, 0, at + 56, 24, 0, 0, 0, 0]);
            match inject_with(pid, libc::SYS_recvmsg, receive)?.1 {
                [.., 20, _, number] => Ok(number as u32 as u64),
                _ => Err(io::Error::from_raw_os_error(libc::EPERM)),
            }
        };
        let passed = pass();
        ends.into_iter().try_for_each(|end| self.close(end)).and(passed)
    }
}
