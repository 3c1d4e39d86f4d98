//! A write that does not start after its deadline, even if the thread is stopped just before it.
//!
//! Comparing a clock and then making the call would leave a gap between the two. So both are in one
//! restartable sequence, which the kernel aborts if it preempts, stops or freezes the thread there.

use std::arch::asm;
use std::arch::x86_64::_rdtsc;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::LazyLock;

/// 10 ms at 1 GHz. Any reboot or kexec of a guest takes far longer.
const CYCLES: u64 = 10_000_000;
/// glibc registers each thread with this, and the kernel expects it before an abort handler.
const SIGNATURE: u32 = 0x5305_3053;

/// Where glibc keeps a thread's `struct rseq`, relative to the thread pointer.
static RSEQ_OFFSET: LazyLock<Option<isize>> = LazyLock::new(|| {
    // SAFETY: lookups by valid names, of constants that glibc declares with these types.
    unsafe {
        let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let size = *find(c"__rseq_size").cast::<u32>().as_ref()?;
        find(c"__rseq_offset").cast::<isize>().as_ref().copied().filter(|_| size > 0)
    }
});

#[derive(Clone, Copy)]
pub struct WriteDeadline {
    start: u64,
    rseq_offset: isize,
}

impl WriteDeadline {
    /// A deadline a few milliseconds from now. `None` before glibc 2.35, or without rseq().
    pub fn soon() -> Option<Self> {
        // SAFETY: it only reads the time stamp counter.
        RSEQ_OFFSET.map(|rseq_offset| Self { start: unsafe { _rdtsc() }, rseq_offset })
    }

    /// pwrite() of all of `bytes`. Returns false if it was not started.
    pub(crate) fn write_at(self, file: BorrowedFd, bytes: &[u8], offset: u64) -> io::Result<bool> {
        const NOT_STARTED: i64 = i64::MIN;
        let result: i64;
        // SAFETY: the kernel only reads `bytes`. The thread's `rseq_cs` field is ours to set, and
        // points to a static descriptor.
        unsafe {
            asm!(
                ".pushsection .data.rel.ro, \"aw\"",
                ".balign 32",
                "2: .long 0, 0",
                ".quad 3f, 4f - 3f, 5f",
                ".popsection",
                "lea rax, [rip + 2b]",
                "mov fs:[{rseq} + 8], rax",
                "3: rdtsc",
                "shl rdx, 32",
                "or rax, rdx",
                "sub rax, {start}",
                "cmp rax, {cycles}",
                "ja 5f",
                "mov eax, {pwrite}",
                "mov rdx, {len}",
                "syscall",
                "4: jmp 6f",
                ".long {signature}",
                "5: movabs rax, {not_started}",
                "6:",
                rseq = in(reg) self.rseq_offset,
                start = in(reg) self.start,
                len = in(reg) bytes.len(),
                cycles = const CYCLES,
                pwrite = const libc::SYS_pwrite64,
                signature = const SIGNATURE,
                not_started = const NOT_STARTED,
                in("rdi") file.as_raw_fd(), in("rsi") bytes.as_ptr(), in("r10") offset,
                out("rax") result, out("rdx") _, out("rcx") _, out("r11") _,
                options(nostack),
            );
        }
        match result {
            NOT_STARTED => Ok(false),
            -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
            _ if result as usize == bytes.len() => Ok(true),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_write_is_made_before_its_deadline_and_not_after_it() {
        let file = tempfile::tempfile().unwrap();
        let soon = || WriteDeadline::soon().expect("glibc has registered this thread for rseq");
        while !soon().write_at(file.as_fd(), b"early", 0).unwrap() {}
        let deadline = soon();
        std::thread::sleep(Duration::from_millis(50));
        assert!(!deadline.write_at(file.as_fd(), b"late", 5).unwrap());
        assert_eq!(io::read_to_string(file).unwrap(), "early");
    }
}
