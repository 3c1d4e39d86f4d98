//! Credentials that were changed other than by the kernel's rules.
//!
//! The kernel never changes credentials in place, but a new set can reuse an old one's address, so
//! a change alone proves nothing. These do prove tampering: the thread has not run since; it has
//! gained privileges that it could not obtain, without an exec; the uid is not that of the user who
//! is charged; two processes share one set.

use bytemuck::{Pod, Zeroable};
use yagura_walk::{Kernel, Memory, Result};

use crate::input::{Credentials, Plan};
use crate::report::{Cause, Report};
use crate::{digest, hash_64, tasks};

const SLOTS: usize = 1 << 16;
const PROBES: usize = 8;
const CAP_SETGID: u64 = 1 << 6;
const CAP_SETUID: u64 = 1 << 7;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Privileges {
    real: u64,
    acting: u64,
    /// Real, saved, effective and filesystem ids; a uid and a gid each.
    ids: [[u32; 2]; 4],
    /// Permitted and effective.
    capabilities: [u64; 2],
    namespace: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Thread {
    /// The last pass that saw it.
    pass: u64,
    /// Its pid, start time and address.
    identity: [u64; 3],
    execs: u64,
    /// Its context switch count plus one, or zero if it was running.
    switch_stamp: u64,
    privileges: Privileges,
    /// A digest of privileges that appeared while it slept. They stay suspect after it has run.
    suspect_digest: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Owner {
    pass: u64,
    credentials: u64,
    process: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CredentialTracker {
    pass: u64,
    threads: [Thread; SLOTS],
    owners: [Owner; SLOTS],
}

fn slots(first: u64) -> impl Iterator<Item = usize> + Clone {
    (0..PROBES).map(move |step| (first as usize % SLOTS + step) % SLOTS)
}

impl Privileges {
    fn read<M: Memory>(kernel: &Kernel<M>, o: &Credentials, task: u64) -> Result<Self> {
        let (real, acting) = (kernel.u64(task, o.real)?, kernel.u64(task, o.acting)?);
        let mut privileges =
            Self { real, acting, namespace: kernel.u64(real, o.namespace)?, ..Self::zeroed() };
        for (index, id) in privileges.ids.as_flattened_mut().iter_mut().enumerate() {
            *id = kernel.u32(real, o.ids + 4 * index as u64)?;
        }
        for (set, at) in privileges.capabilities.iter_mut().zip(o.capabilities) {
            *set = u64::from(kernel.u32(real, at)?) | u64::from(kernel.u32(real, at + 4)?) << 32;
        }
        Ok(privileges)
    }

    /// Whether system calls other than exec could lead from these to `new`.
    fn allow(&self, new: &Self, first_namespace: u64) -> bool {
        // A new user namespace grants every capability, but only within itself.
        if new.namespace != self.namespace {
            return new.namespace != first_namespace;
        }
        let permitted = self.capabilities[0];
        let had = |kind: usize, id: &[u32; 2]| self.ids.iter().any(|old| old[kind] == id[kind]);
        let may_have =
            |kind, right| permitted & right != 0 || new.ids.iter().all(|id| had(kind, id));
        (new.capabilities[0] | new.capabilities[1]) & !permitted == 0
            && may_have(0, CAP_SETUID)
            && may_have(1, CAP_SETGID)
    }
}

impl CredentialTracker {
    pub fn begin(&mut self) {
        self.pass += 1;
    }

    pub fn check<M: Memory>(
        &mut self,
        kernel: &Kernel<M>,
        plan: &Plan,
        task: u64,
        report: &mut Report,
    ) -> Result<()> {
        let o = &plan.credentials;
        let switch_stamp = || -> Result<u64> {
            let is_running = o.on_cpu == 0 || kernel.u32(task, o.on_cpu)? & 0xff != 0;
            let count =
                kernel.u64(task, o.switches[0])?.wrapping_add(kernel.u64(task, o.switches[1])?);
            Ok(if is_running { 0 } else { count.wrapping_add(1) })
        };
        let identity = || -> Result<[u64; 3]> {
            Ok([
                kernel.u32(task, plan.tasks.pid)?.into(),
                kernel.u64(task, plan.tasks.start_time)?,
                task,
            ])
        };
        let (who, before) = (identity()?, switch_stamp()?);
        let earlier = (kernel.u64(task, o.execs)?, o.is_in_exec(kernel, task)?);
        let privileges = Privileges::read(kernel, o, task)?;
        let charged = kernel.u32(kernel.u64(privileges.real, o.user)?, o.user_id)?;
        let (execs, in_exec) = (kernel.u64(task, o.execs)?, o.is_in_exec(kernel, task)?);
        // An exec increments the counter some time before it changes the credentials.
        let in_exec = in_exec || earlier != (execs, false);
        let switch_stamp = if switch_stamp()? == before { before } else { 0 };
        if identity()? != who
            || switch_stamp == 0 && Privileges::read(kernel, o, task)? != privileges
        {
            return Ok(());
        }
        let execs = if in_exec { u64::MAX } else { execs };
        let now = Thread {
            pass: self.pass,
            identity: who,
            execs,
            switch_stamp,
            privileges,
            suspect_digest: 0,
        };

        let known = slots(who[0]).find(|&slot| self.threads[slot].identity == who);
        let old = known.map(|slot| &mut self.threads[slot]);
        let mut fault = old.and_then(|old| {
            let mark = digest(bytemuck::cast::<_, [u64; 9]>(privileges));
            let has_slept = switch_stamp != 0 && switch_stamp == old.switch_stamp;
            let cause = if privileges == old.privileges {
                return None;
            } else if has_slept || old.suspect_digest == mark {
                old.suspect_digest = mark;
                Cause::ChangedAsleep
            } else if !in_exec
                && execs == old.execs
                && !old.privileges.allow(&privileges, o.first_namespace)
            {
                Cause::Escalated
            } else {
                return None;
            };
            old.pass = now.pass;
            Some((cause, Some((old.privileges, has_slept))))
        });
        if fault.is_none() {
            let oldest = || slots(who[0]).min_by_key(|&slot| self.threads[slot].pass).unwrap_or(0);
            self.threads[known.unwrap_or_else(oldest)] = now;
            fault = (charged != privileges.ids[0][0]).then_some((Cause::WrongUser, None));
        }

        let Some((cause, past)) = fault else {
            let process = kernel.u32(task, plan.tasks.tgid)?.into();
            if let Some(other) = self.claim(privileges.real, process) {
                let mut finding = tasks::finding_for(kernel, &plan.tasks, Cause::Shared, task);
                finding.len = other;
                report.add(finding);
            }
            return Ok(());
        };
        let mut finding = tasks::finding_for(kernel, &plan.tasks, cause, task);
        finding.len = privileges.ids[0][0].into();
        match past {
            Some((old, _))
                if old.real == privileges.real
                    && (old.ids, old.capabilities) != (privileges.ids, privileges.capabilities) =>
            {
                let ids =
                    (0..4).map(|index| (o.ids + 8 * index as u64, bytemuck::cast(old.ids[index])));
                for (at, value) in ids.chain(o.capabilities.into_iter().zip(old.capabilities)) {
                    finding = finding.write(old.real.wrapping_add(at), 8, value);
                }
            }
            // Only the thread itself gives up its credentials, so it still has a reference to the old.
            Some((old, true)) => {
                finding = finding.write(task.wrapping_add(o.real), 8, old.real);
                finding = finding.write(task.wrapping_add(o.acting), 8, old.acting);
            }
            _ => {}
        }
        report.add(finding);
        Ok(())
    }

    /// Returns the other process that has these credentials, if there is one.
    fn claim(&mut self, credentials: u64, process: u64) -> Option<u64> {
        let is_match = |owner: &Owner| owner.pass != self.pass || owner.credentials == credentials;
        let slot = slots(hash_64(credentials) >> 48).find(|&slot| is_match(&self.owners[slot]))?;
        let owner = &mut self.owners[slot];
        if owner.pass != self.pass {
            *owner = Owner { pass: self.pass, credentials, process };
        }
        (owner.process != process).then_some(owner.process)
    }
}

impl Credentials {
    fn is_in_exec<M: Memory>(&self, kernel: &Kernel<M>, task: u64) -> Result<bool> {
        Ok(kernel.u32(task, self.in_exec / 32 * 4)? >> (self.in_exec % 32) & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn privileges_may_grow_only_by_the_kernels_rules() {
        let user = Privileges {
            ids: [[1000, 100], [7, 100], [1000, 100], [1000, 100]],
            namespace: 1,
            ..Privileges::zeroed()
        };
        let root = Privileges { ids: [[0; 2]; 4], capabilities: [!0; 2], ..user };
        let nested = Privileges { namespace: 2, ..root };
        for (old, new, allowed) in [
            (root, user, true),
            (user, Privileges { ids: [[7, 100]; 4], ..user }, true),
            (user, nested, true),
            (user, root, false),
            (nested, root, false),
            (user, Privileges { ids: [[1000, 0]; 4], ..user }, false),
            (user, Privileges { capabilities: [0, CAP_SETUID], ..user }, false),
        ] {
            assert_eq!(old.allow(&new, 1), allowed, "{:?} to {:?}", old.ids, new.ids);
        }
    }
}
