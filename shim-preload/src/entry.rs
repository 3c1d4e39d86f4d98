//! The entry point from a hooked `syscall` instruction into the dispatcher.

use yagura_forward::{INTEREST, Interest, OWNERS, TIMED_WAITS};

use crate::exec::Exec;
use crate::{gate, signals, timeouts};

#[repr(C)]
struct Outcome {
    result: i64,
    handled: u64,
}

unsafe extern "C" fn enter(number: i64, args: &mut [u64; 6]) -> Outcome {
    // SAFETY: the registers of a call that the program is making.
    let outcome = unsafe {
        match number {
            // libc's first call in every new thread.
            libc::SYS_set_robust_list => {
                gate::enable_trapping();
                None
            }
            _ if TIMED_WAITS.contains(&number) => {
                if timeouts::may_need_conversion(number, args)
                    && let Some((index, timeout)) = timeouts::convert(number, args)
                {
                    args[index] = timeout;
                }
                None
            }
            libc::SYS_execve | libc::SYS_execveat => {
                let exec = Exec::prepare(number, args);
                let errno = exec.run();
                exec.undo();
                Some(errno)
            }
            libc::SYS_rt_sigaction | libc::SYS_rt_sigprocmask => {
                signals::protect_sigsys(number, args)
            }
            _ => signals::protect_sigsys(number, args)
                .or_else(|| yagura_forward::dispatch(number, args)),
        }
    };
    match outcome {
        Some(result) => Outcome { result, handled: 1 },
        None => Outcome { result: number, handled: 0 },
    }
}

/// Called with the registers of a system call. Returns with `rcx` non-zero and the result in `rax`,
/// or with `rcx` zero for the caller to make the call itself.
///
/// Like `syscall`, it keeps every register but `rax`, `rcx`, `r11` and a converted timeout's. Of the vector state only the
/// SSE registers are saved: compilers keep nothing wider alive across libc's system calls.
#[unsafe(naked)]
pub unsafe extern "C" fn hook() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        // The trampoline has no unwind table, so a backtrace must end here.
        ".cfi_undefined rip",
        "cmp rax, {numbers}",
        "jae 2f",
        "lea r11, [rip + {interest}]",
        "movzx ecx, byte ptr [r11 + rax]",
        "cmp ecx, {by_descriptor}",
        "jb 2f",
        "ja 3f",
        "mov ecx, edi",
        "cmp ecx, {descriptors}",
        "jae 2f",
        "lea r11, [rip + {owners}]",
        "cmp byte ptr [r11 + rcx], 0",
        "jne 3f",
        "2:",
        "xor ecx, ecx",
        "ret",
        "3:",
        "push rbp",
        "mov rbp, rsp",
        ".irp register, r9, r8, r10, rdx, rsi, rdi",
        "push \\register",
        ".endr",
        "mov rdi, rax",
        "mov rsi, rsp",
        "and rsp, -16",
        "sub rsp, 256",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "call {enter}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "mov rcx, rdx",
        "lea rsp, [rbp - 48]",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp",
        "pop \\register",
        ".endr",
        "ret",
        ".cfi_endproc",
        numbers = const INTEREST.len(),
        descriptors = const yagura_wire::FD_LIMIT,
        by_descriptor = const Interest::ByDescriptor as u8,
        interest = sym INTEREST,
        owners = sym OWNERS,
        enter = sym enter,
    );
}

/// The code on page 0 jumps here, after a `call rax` that replaced a `syscall`.
#[unsafe(naked)]
pub unsafe extern "C" fn from_page_zero() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "call {hook}",
        "test ecx, ecx",
        "jnz 2f",
        "jmp qword ptr [rip + {gate}]",
        "2:",
        "ret",
        ".cfi_endproc",
        hook = sym hook,
        gate = sym gate::GATE,
    );
}
