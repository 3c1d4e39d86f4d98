//! A seccomp filter that keeps bpf() and perf_event_open() from ever reaching the host's kernel.
//!
//! Such a call raises SIGSYS instead. The shim handles that by forwarding the call; a process
//! without the shim, such as a static program, dies of it. The filter outlives exec.

use std::io;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use rustix::io::Errno;

use crate::host_syscall;

/// The `si_errno` of a SIGSYS that this filter raised.
pub const MARK: i32 = 0x5947;
pub const ARCH_X86_64: u32 = 0xc000_003e;

const fn op(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt, jf, k }
}

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const EQUALS: u32 = BPF_JMP | BPF_JEQ | BPF_K;
const X32_BIT: u32 = 0x4000_0000;

/// Tests only the call's number, so the kernel can let other calls pass without running it.
static FILTER: [libc::sock_filter; 11] = [
    op(LOAD, 4, 0, 0), // the architecture
    op(EQUALS, ARCH_X86_64, 0, 4),
    op(LOAD, 0, 0, 0), // the number
    op(BPF_ALU | BPF_AND | BPF_K, !X32_BIT, 0, 0),
    op(EQUALS, libc::SYS_bpf as u32, 5, 0),
    op(EQUALS, libc::SYS_perf_event_open as u32, 4, 3),
    op(LOAD, 0, 0, 0), // the same two calls on i386
    op(EQUALS, 357, 2, 0),
    op(EQUALS, 336, 1, 0),
    op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    op(BPF_RET, libc::SECCOMP_RET_TRAP | MARK as u32, 0, 0),
];

/// Installs the filter for every thread of this process.
pub fn install() -> io::Result<()> {
    let program = libc::sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
    let flags = libc::SECCOMP_FILTER_FLAG_TSYNC
        | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let args = [libc::SECCOMP_SET_MODE_FILTER.into(), flags, &raw const program as u64, 0, 0, 0];
    // SAFETY: the kernel only reads the program.
    let load = || unsafe { host_syscall(libc::SYS_seccomp, args) };
    if let Err(errno) = load() {
        if errno != Errno::ACCESS {
            return Err(errno.into());
        }
        rustix::thread::set_no_new_privs(true)?;
        load()?;
    }
    Ok(())
}
