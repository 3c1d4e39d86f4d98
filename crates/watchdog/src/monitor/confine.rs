//! Confines a monitor's process, so that it can only talk to the daemon and run its micro-VM.

use std::collections::BTreeMap;
use std::io;

use rustix::process::{
    DumpableBehavior, Gid, Signal, Uid, geteuid, set_dumpable_behavior,
    set_parent_process_death_signal,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use crate::error::{Context, Result};

const KVM_RUN: u64 = 0xae80;

/// The process must have one thread, and its socket as standard input.
pub fn confine(user_id: u32, runs_vm: bool) -> Result<()> {
    if geteuid().is_root() {
        let (user, group) = (Uid::from_raw(user_id), Gid::from_raw(user_id));
        (set_thread_groups(&[]).and_then(|()| set_thread_res_gid(group, group, group)))
            .and_then(|()| set_thread_res_uid(user, user, user))
            .context("drop its privileges")?;
    }
    // A core dump would contain the guest's memory.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("disable core dumps")?;
    set_parent_process_death_signal(Some(Signal::KILL)).context("set its parent-death signal")?;
    let install = || -> Result<(), seccompiler::Error> {
        let with = |argument, value| {
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)?;
            SeccompRule::new(vec![condition]).map(|rule| vec![rule])
        };
        let mut allowed =
            BTreeMap::from([(libc::SYS_sendmsg, with(0, 0)?), (libc::SYS_recvmsg, with(0, 0)?)]);
        // The last two let a fault kill the process with the fault's own signal, through the
        // runtime's handler.
        allowed.extend(
            [libc::SYS_exit_group, libc::SYS_rt_sigaction, libc::SYS_rt_sigreturn]
                .map(|call| (call, Vec::new())),
        );
        allowed.extend(runs_vm.then_some((libc::SYS_ioctl, with(1, KVM_RUN)?)));
        let filter = SeccompFilter::new(
            allowed,
            SeccompAction::KillProcess,
            SeccompAction::Allow,
            TargetArch::x86_64,
        )?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    };
    install().map_err(io::Error::other).context("install its seccomp filter")
}
