//! Decides whether a system call runs on the host or in the guest, and picks its handler.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use yagura_wire::tables::syscalls::{self, Arg};

use crate::calls::{
    bpf, calibration, descriptors, files, mapping, mounts, namespaces, paths, perf, privilege,
    signals, sockets, tickets, waits,
};
use crate::owners::is_guest;
use crate::reentrancy::run_as_shim;
use crate::report::{explain, syscall_name};
use crate::settings::settings;
use crate::{Args, Result, current};

/// When a system call needs [`dispatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Interest {
    Never = 0,
    /// If its first argument has a non-zero entry in [`OWNERS`](crate::owners::OWNERS).
    ByDescriptor = 1,
    Always = 2,
}

/// Indexed by system call number. Higher numbers never need [`dispatch`].
pub static INTEREST: [Interest; 512] = {
    const fn mark(table: &mut [Interest; 512], mut numbers: &[i64], interest: Interest) {
        while let [number, rest @ ..] = numbers {
            table[*number as usize] = interest;
            numbers = rest;
        }
    }
    let mut table = [Interest::Never; 512];
    let mut calls = syscalls::SYSCALLS;
    while let [call, rest @ ..] = calls {
        let by_fd = matches!(call.args[0], Arg::Fd);
        table[call.number as usize] = if by_fd { Interest::ByDescriptor } else { Interest::Always };
        calls = rest;
    }
    let mut refused = files::REFUSED;
    while let [call, rest @ ..] = refused {
        table[call.0 as usize] = Interest::Always;
        refused = rest;
    }
    let by_fd = [
        libc::SYS_close,
        libc::SYS_dup,
        libc::SYS_fcntl,
        libc::SYS_readv,
        libc::SYS_setns,
        libc::SYS_writev,
    ];
    mark(&mut table, &by_fd, Interest::ByDescriptor);
    mark(&mut table, &[libc::SYS_dup2, libc::SYS_dup3, libc::SYS_close_range], Interest::Always);
    mark(
        &mut table,
        &[libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_mprotect],
        Interest::Always,
    );
    mark(&mut table, &[libc::SYS_mount, libc::SYS_epoll_ctl], Interest::Always);
    mark(&mut table, WAITS, Interest::Always);
    mark(&mut table, OTHERS, Interest::Always);
    mark(&mut table, NEEDED_BY_HOOKS, Interest::Always);
    mark(&mut table, TIMED_WAITS, Interest::Always);
    table
};

const OTHERS: &[i64] = &[
    libc::SYS_capget,
    libc::SYS_chdir,
    libc::SYS_copy_file_range,
    libc::SYS_exit_group,
    libc::SYS_fchdir,
    libc::SYS_getcwd,
    libc::SYS_gettid,
    libc::SYS_ioctl,
    libc::SYS_kill,
    libc::SYS_pidfd_open,
    libc::SYS_prlimit64,
    libc::SYS_recvmsg,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_sendfile,
    libc::SYS_sendmsg,
    libc::SYS_setrlimit,
    libc::SYS_setsockopt,
    libc::SYS_splice,
    libc::SYS_tgkill,
];

/// The dispatcher leaves these to the host, but a hook must see them to stay installed.
const NEEDED_BY_HOOKS: &[i64] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigsuspend,
    libc::SYS_set_robust_list,
];

/// The same, to convert a timeout that is a time of day.
pub const TIMED_WAITS: &[i64] = &[
    libc::SYS_clock_nanosleep,
    libc::SYS_futex,
    libc::SYS_mq_timedreceive,
    libc::SYS_mq_timedsend,
    libc::SYS_timer_settime,
    libc::SYS_timerfd_settime,
];

/// Returned by [`dispatch_with_signals_blocked`]: deliver pending signals, then repeat the call.
pub const RESTART_CALL: i64 = -(libc::ERESTART as i64);

const WAITS: &[i64] = &[
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_select,
    libc::SYS_pselect6,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
];

/// Handles a system call. Returns its result as the kernel would, or `None` if the hook must run
/// it on the host. bpf() and perf_event_open() always get a result.
///
/// # Safety
///
/// The arguments must be those of a call that the program is making now, and [`init`](crate::init)
/// must have been called.
pub unsafe fn dispatch(number: i64, args: &Args) -> Option<i64> {
    if is_obviously_host(number, args) {
        return None;
    }
    let explained =
        || route(number, args).inspect(|outcome| explain_outcome(number, args, outcome));
    let outcome = run_as_shim(explained).unwrap_or_else(|| handle_reentrant_call(number, args))?;
    Some(outcome.unwrap_or_else(|errno| -i64::from(errno.raw_os_error())))
}

/// [`dispatch`] for a hook that has signals blocked. Returns [`RESTART_CALL`] instead of waiting
/// long.
///
/// # Safety
///
/// As for [`dispatch`].
pub unsafe fn dispatch_with_signals_blocked(number: i64, args: &Args) -> Option<i64> {
    waits::SIGNALS_BLOCKED.set(true);
    // SAFETY: passed on to the caller.
    let outcome = unsafe { dispatch(number, args) };
    waits::SIGNALS_BLOCKED.set(false);
    outcome
}

/// The fast path: recognises the most common calls that stay on the host.
#[inline]
fn is_obviously_host(number: i64, args: &Args) -> bool {
    match number {
        libc::SYS_ioctl => {
            !is_guest(args[0] as i32)
                && !yagura_wire::tables::sockets::is_interface_query(args[1] as u32)
        }
        _ => syscalls::find(number).is_some_and(|call| {
            let is_host_path =
                |(index, dir)| paths::is_obviously_host(dir, args[index], || call.writes(args));
            matches!(call.args[0], Arg::Dir | Arg::Path)
                && files::path_arguments(call, args).all(is_host_path)
        }),
    }
}

fn explain_outcome(number: i64, args: &Args, outcome: &Result<i64>) {
    if settings().explain {
        let command = yagura_wire::tables::bpf::COMMANDS.get(args[0] as usize);
        let what = command.filter(|_| number == libc::SYS_bpf).map_or("", |command| command.name);
        let outcome = outcome.map_or_else(|errno| errno.to_string(), |result| result.to_string());
        explain(format_args!("{}({what}): guest = {outcome}", syscall_name(number)));
    }
}

fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    match number {
        libc::SYS_bpf => Some(bpf::bpf(args)),
        libc::SYS_perf_event_open => Some(perf::open(args)),
        libc::SYS_ioctl => perf::ioctl(args),
        libc::SYS_close
        | libc::SYS_close_range
        | libc::SYS_dup
        | libc::SYS_dup2
        | libc::SYS_dup3
        | libc::SYS_fcntl => descriptors::route(number, args),
        libc::SYS_mmap | libc::SYS_munmap | libc::SYS_mremap | libc::SYS_mprotect => {
            mapping::route(number, args)
        }
        libc::SYS_sendmsg if !is_guest(args[0] as i32) => tickets::send(args),
        libc::SYS_recvmsg if !is_guest(args[0] as i32) => tickets::receive(args),
        libc::SYS_socket
        | libc::SYS_getsockname
        | libc::SYS_getsockopt
        | libc::SYS_setsockopt
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_sendmsg => sockets::route(number, args),
        libc::SYS_chdir | libc::SYS_fchdir | libc::SYS_getcwd => paths::route_cwd(number, args),
        libc::SYS_kill | libc::SYS_rt_sigqueueinfo => signals::route(args, Some(1)),
        libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => signals::route(args, Some(2)),
        libc::SYS_pidfd_open => signals::route(args, None),
        libc::SYS_capget | libc::SYS_setrlimit | libc::SYS_prlimit64 => {
            privilege::route(number, args)
        }
        libc::SYS_exit_group => {
            mapping::flush();
            None
        }
        libc::SYS_gettid => calibration::thread_id(),
        libc::SYS_setns => is_guest(args[0] as i32).then(|| namespaces::enter(args)),
        libc::SYS_epoll_ctl => waits::before_add(args[2] as i32),
        _ if WAITS.contains(&number) => waits::before_wait(),
        libc::SYS_mount => Some(mounts::mount(args)),
        libc::SYS_umount2 => mounts::unmount(args).or_else(|| files::route(number, args)),
        _ => files::route(number, args),
    }
}

/// Handles a call made by the shim itself, or by the handler of a fault in the shim, which unlike other
/// signals cannot be deferred. The shim's calls never concern the guest. A handler's call that does can
/// be neither forwarded nor run on the host, so it fails.
///
/// This must neither allocate nor wait for a lock.
fn handle_reentrant_call(number: i64, args: &Args) -> Option<Result<i64>> {
    let guest_fd = |index: usize| is_guest(args[index] as i32);
    let names_guest = |(index, arg): (usize, &Arg)| match arg {
        Arg::Fd | Arg::Dir => guest_fd(index),
        Arg::Path => paths::is_special(args[index]),
        _ => false,
    };
    let for_guest = match number {
        libc::SYS_bpf | libc::SYS_perf_event_open => true,
        libc::SYS_dup2 | libc::SYS_dup3 => guest_fd(0) || guest_fd(1),
        libc::SYS_munmap => mapping::is_known_guest_range(args[0], args[1]),
        _ if INTEREST.get(number as usize) == Some(&Interest::ByDescriptor) => guest_fd(0),
        _ if files::is_refused(number, args) => true,
        _ => syscalls::find(number)?.args.iter().enumerate().any(names_guest),
    };
    for_guest.then_some(Err(Errno::DEADLK))
}

/// What to add to the host's CLOCK_BOOTTIME, in nanoseconds, to get the guest's. Programs' load
/// times are given by that clock.
pub fn boot_clock_shift() -> Option<i64> {
    // Reading a clock must stay cheap where the guest cannot be reached.
    static TRIED: AtomicBool = AtomicBool::new(false);
    let attach = || (!TRIED.swap(true, Ordering::Relaxed)).then(current::session)?.ok();
    // Another library's constructor may ask before ours has run.
    if !current::is_initialised() || settings().is_sandboxed {
        return None;
    }
    run_as_shim(|| Some(current::existing_session().or_else(attach)?.boot_clock_shift))?
}
