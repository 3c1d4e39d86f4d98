//! Intercepts a program's system calls in its own process, and passes them to the dispatcher.
//!
//! Overriding libc's functions would miss the calls that libc makes for itself, in fopen(),
//! opendir(), realpath() and many more. So the `syscall` instructions inside libc are hooked
//! instead ([`rewrite`]), which costs nanoseconds. Any other `syscall`, whether inline, in code
//! that is loaded later or in a static program ([`load`]), raises a signal through Syscall User
//! Dispatch and is handled there ([`trap`]). The seccomp backstop catches what both miss.

mod breakpoints;
mod clock;
mod drop_in;
mod entry;
mod exec;
mod gate;
mod handlers;
mod heap;
mod image;
mod load;
mod rewrite;
mod signals;
mod sites;
mod stacks;
mod timeouts;
mod trap;
mod vdso;

use std::env;
use std::ffi::c_char;

use yagura_forward::{ShimGuard, names, print_message};

use crate::image::Image;

type Args = [u64; 6];

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(
        "the program does not use glibc, or glibc's unwind table cannot be read. Use a glibc or \
         static build."
    )]
    NoLibc,
    #[error("the system call at {0:#x} in libc cannot be hooked. Use --hook trap.")]
    Unhookable(u64),
    #[error("there is no free address space near libc for the hooks. Use --hook trap.")]
    NoAddressSpace,
    #[error("libc's code cannot be rewritten: {0}. Use --hook trap.")]
    Protected(#[from] rustix::io::Errno),
    #[error(
        "the seccomp filter cannot be installed: {0}. Run the tool outside the container or sandbox that forbids seccomp."
    )]
    Backstop(std::io::Error),
    #[error(
        "the host's kernel does not support Syscall User Dispatch. Upgrade it to Linux 5.14 or \
         later."
    )]
    NoDispatch,
    #[error(
        "--hook zpoline needs page 0, which this host does not allow the program to map. Set the \
         sysctl vm.mmap_min_addr to 0, or use --hook auto."
    )]
    NoPageZero,
    #[error(
        "there is no hook named {0}. Set YAGURA_HOOK to auto, rewrite, zpoline, trap or \
         preload."
    )]
    NoSuchHook(String),
    #[error(
        "the program is statically linked, and loading it failed: {0}. Try a dynamically linked \
         build."
    )]
    Unloadable(String),
    #[error(
        "the program's file cannot be read: {0}. Let all users read the file and enter its \
         directories, or choose the tool's user with --user."
    )]
    Unreadable(std::io::Error),
    #[error("it needs `yagura bpf`, but {0} cannot be run: {1}. Run `yagura shim-path` again.")]
    NoLauncher(String, std::io::Error),
}

#[cfg_attr(not(test), used, unsafe(link_section = ".init_array"))]
#[cfg_attr(test, expect(dead_code))]
static ON_LOAD: unsafe extern "C" fn(i32, *mut *mut c_char) = on_load;

/// glibc passes the arguments where the kernel left them.
unsafe extern "C" fn on_load(_: i32, arguments: *mut *mut c_char) {
    let guard = ShimGuard::enter();
    match hook() {
        Ok(None) => {}
        Ok(Some(program)) => {
            drop(guard);
            // SAFETY: none of the carrier program's code has run, or will run.
            unsafe { program.start(arguments) }
        }
        // A partly hooked tool would mix up host and guest, so it must not run.
        Err(error) => {
            print_message(format_args!("cannot run this program under the shim: {error}"));
            // SAFETY: ends the process.
            unsafe { libc::_exit(126) }
        }
    }
}

/// Writing to this file changes even the pages that are mapped read-only.
fn own_memory() -> Option<std::fs::File> {
    std::fs::File::options().read(true).write(true).open("/proc/self/mem").ok()
}

/// Installs the hooks. Returns the static program to run in place of this one, if any.
fn hook() -> Result<Option<load::Program>, Error> {
    let libc = Image::libc().ok_or(Error::NoLibc)?;
    let gate = gate::find(&libc).ok_or(Error::NoLibc)?;
    let shim = exec::remember_environment();
    let static_program = env::var_os(names::LOAD).filter(|path| !path.is_empty());
    let path = std::fs::canonicalize(static_program.unwrap_or("/proc/self/exe".into()))
        .unwrap_or_default();
    drop_in::restart_if_needed(&shim, &path)?;
    let program = load::map_requested()?;
    trap::install(&libc).map_err(Error::Backstop)?;
    let exempt = match &*env::var(names::HOOK).unwrap_or_default() {
        _ if program.is_some() => Some(libc.text),
        "" | "auto" | "rewrite" => rewrite::libc(&libc, false).map(|()| Some(libc.text))?,
        "zpoline" => rewrite::libc(&libc, true).map(|()| Some(libc.text))?,
        "preload" => rewrite::libc(&libc, false).map(|()| None)?,
        "trap" => Some(gate),
        other => return Err(Error::NoSuchHook(other.into())),
    };
    yagura_forward::init(path);
    heap::register_fork_handlers();
    clock::init();
    breakpoints::init();
    if exempt.is_some_and(|exempt| !gate::trap_all_except(exempt)) {
        return Err(Error::NoDispatch);
    }
    Ok(program)
}
