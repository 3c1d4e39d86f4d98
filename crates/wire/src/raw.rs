//! System calls by number, as they cross the wire: no errno variable, and no libc to hook.

/// Runs a system call; a negative result is an errno.
///
/// # Safety
///
/// Every pointer in `args` must be valid for what the call does with it, or unmapped.
#[inline(always)]
pub unsafe fn syscall(number: i64, args: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller guarantees that the arguments are valid; the clobbers are the kernel's.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
