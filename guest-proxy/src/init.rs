//! The proxy as a guest's first process: it runs the real init, and keeps a proxy running, either
//! beside init or outside init's PID namespace.
//!
//! The daemon sets `yagura_init`, `yagura_doors` and `yagura_outside` on the kernel's command line.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::fs::{AtFlags, Mode, OFlags, mkdir, open, openat, rmdir, statat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::process::{Pid, Signal, WaitOptions, chroot, fchdir, kill_process, wait, waitpid};
use rustix::system::{RebootCommand, reboot};

use crate::options::Options;
use crate::{launch, supervisor};

/// After this long, init is no longer expected to switch to another root.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// `None` in the child.
fn fork(flags: libc::c_int) -> io::Result<Option<Pid>> {
    // SAFETY: there is no other thread, and with no stack given the child has a copy of ours. A child
    // of the raw clone() only executes a program.
    match unsafe {
        if flags == 0 {
            libc::fork().into()
        } else {
            libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0)
        }
    } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

fn mount_pseudo_fs(kind: &str, at: &str) -> rustix::io::Result<()> {
    mount(kind, at, kind, MountFlags::empty(), None::<&CStr>)
}

/// A detached mount of /proc, which does not get in the way when init switches the root.
fn private_proc() -> io::Result<OwnedFd> {
    const MOUNT_POINT: &str = "/.yagura";
    mkdir(MOUNT_POINT, Mode::RWXU).and_then(|()| mount_pseudo_fs("proc", MOUNT_POINT))?;
    let proc = open(MOUNT_POINT, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    Ok(unmount(MOUNT_POINT, UnmountFlags::DETACH).and_then(|()| rmdir(MOUNT_POINT)).and(proc)?)
}

pub fn run() -> io::Error {
    let [init, transports, outside] = ["yagura_init", "yagura_doors", "yagura_outside"]
        .map(|key| env::var(key).unwrap_or_default());
    let start = || {
        let proc = private_proc()?;
        if fork(0)?.is_none() {
            supervise_proxy(&proc, &transports, !outside.is_empty());
        }
        // It shares our root, so that the kernel's helpers follow it to the real one.
        let contained = (!outside.is_empty()).then(|| fork(libc::CLONE_NEWPID | libc::CLONE_FS));
        contained.transpose().map(|pid| pid.flatten().zip(Some(proc)))
    };
    match start() {
        Ok(Some((contained, proc))) => return wait_then_reboot(contained, &proc),
        Ok(None) => {}
        Err(error) => eprintln!("yagura-proxy: booting without the proxy: {error}"),
    }
    let path = CString::new(&*init).unwrap_or_default();
    // SAFETY: the path and the list end in null.
    let execute = |argv| _ = unsafe { libc::execv(path.as_ptr(), argv) };
    launch::exec_with([init.into()].into_iter().chain(env::args_os().skip(1)), execute)
}

/// Waits for init to exit, then reboots or powers off the guest. Inside a PID namespace, reboot() only
/// kills that namespace's init, with a signal that says which of the two was requested.
fn wait_then_reboot(init: Pid, proc: &OwnedFd) -> io::Error {
    let status = loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == init => break status,
            Ok(Some(_)) => continue,
            _ => sleep(Duration::from_millis(500)),
        }
        // Init is exiting and waits for every process in its namespace. Those that the proxy holds
        // cannot finish, so stop the proxy.
        if statat(proc, format!("{}/root", init.as_raw_pid()), AtFlags::empty()).is_err() {
            // SAFETY: no pointers.
            unsafe { libc::kill(-1, libc::SIGTERM) };
        }
    };
    rustix::fs::sync();
    let is_off = status.terminating_signal() == Some(libc::SIGINT);
    let ended = reboot(if is_off { RebootCommand::PowerOff } else { RebootCommand::Restart });
    ended.map_or_else(io::Error::from, |()| io::ErrorKind::Other.into())
}

/// Keeps one proxy running in init's root, wherever that is.
fn supervise_proxy(proc: &OwnedFd, transports: &str, is_outside: bool) -> ! {
    unsafe extern "C" {
        static program_invocation_name: *mut u8;
    }
    // SAFETY: it points to the first argument, which is not empty. With this prefix, systemd spares a process
    // when it switches the root.
    unsafe { program_invocation_name.write(b'@') };
    let _ = rustix::process::setsid();
    let (started, root) = (Instant::now(), || {
        let is_ready = statat(proc, "1/root/sys/class", AtFlags::empty());
        is_ready
            .and(statat(proc, "1/root", AtFlags::empty()))
            .ok()
            .map(|root| (root.st_dev, root.st_ino))
    });
    loop {
        sleep(Duration::from_millis(500));
        let Some(ours) = root() else { continue };
        let proxy = match fork(0) {
            Ok(Some(proxy)) => proxy,
            Ok(None) => std::process::exit(serve(proc, transports, is_outside).is_err().into()),
            Err(_) => continue,
        };
        let wait_options = || {
            if started.elapsed() < BOOT_TIMEOUT {
                WaitOptions::NOHANG
            } else {
                WaitOptions::empty()
            }
        };
        while let Ok(None) = waitpid(Some(proxy), wait_options()) {
            if root().is_some_and(|now| now != ours) {
                let _ = kill_process(proxy, Signal::TERM);
            }
            sleep(Duration::from_millis(500));
        }
    }
}

fn serve(proc: &OwnedFd, transports: &str, is_outside: bool) -> io::Result<()> {
    fchdir(openat(proc, "1/root", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
        .and_then(|()| chroot("."))?;
    if is_outside {
        // SAFETY: it shares no descriptor table.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS)? };
        mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
        // The guest's /proc does not show us, and it may not have mounted the others yet.
        mount_pseudo_fs("proc", "/proc")?;
        for (kind, at) in [
            ("cgroup2", "fs/cgroup"),
            ("bpf", "fs/bpf"),
            ("tracefs", "kernel/tracing"),
            ("debugfs", "kernel/debug"),
        ] {
            let _ = mount_pseudo_fs(kind, &format!("/sys/{at}"));
        }
    }
    let arguments = transports.split(',').map(|transport| format!("--{transport}")).collect();
    supervisor::run(&Options::parse(arguments).map_err(io::Error::other)?)
}
