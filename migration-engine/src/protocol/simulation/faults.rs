//! What can go wrong, and what an operator can do about it.

use std::time::Duration;

use super::daemon::Daemon;
use super::scheduler::{kill, sleep, spawn};
use super::world::{DESTINATION, Event, SOURCE, World, world};
use crate::protocol::phase::{DestinationPhase, SourcePhase};
use crate::protocol::{Incoming, resolve};

/// Shorter than every timeout, longer than a read may take, and longer than every timeout.
pub const OUTAGES: [Duration; 3] =
    [Duration::from_millis(300), Duration::from_secs(40), Duration::from_secs(400)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    KillDaemon {
        host: usize,
        keeper_runs: bool,
    },
    Reboot {
        host: usize,
        lost_writes: usize,
    },
    QemuExits {
        host: usize,
    },
    ForceStop {
        host: usize,
    },
    FailWrite {
        host: usize,
        is_late: bool,
    },
    CutLink {
        is_silent: bool,
    },
    StoreDown(&'static str),
    Cancel,
    RefuseResume,
    /// `vm resolve`, by an operator who knows what became of the other host.
    Resolve {
        host: usize,
        keep: bool,
    },
    /// `vm resolve --keep`, although the other host is only cut off.
    KeepWrongly {
        host: usize,
    },
}

impl Fault {
    /// All but the wrong operator.
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self::Cancel, Self::RefuseResume];
        all.extend(["s1", "s3"].map(Self::StoreDown));
        all.extend([false, true].map(|is_silent| Self::CutLink { is_silent }));
        for host in [SOURCE, DESTINATION] {
            all.extend([Self::QemuExits { host }, Self::ForceStop { host }]);
            all.extend([false, true].map(|keeper_runs| Self::KillDaemon { host, keeper_runs }));
            all.extend([0, 1, 2].map(|lost_writes| Self::Reboot { host, lost_writes }));
            all.extend([false, true].map(|is_late| Self::FailWrite { host, is_late }));
            all.extend([false, true].map(|keep| Self::Resolve { host, keep }));
        }
        all
    }

    /// Whether it would do anything now that no other fault does.
    pub fn applies(self, w: &World) -> bool {
        let history = &w.history;
        match self {
            Self::KillDaemon { host, keeper_runs } => !keeper_runs || host == SOURCE,
            Self::Reboot { host, lost_writes } => {
                let files = w.hosts[host].journal.iter();
                lost_writes <= files.map(|file| file.unsynced_writes()).max().unwrap_or(0)
            }
            Self::QemuExits { host } => w.hosts[host].qemu.is_some(),
            Self::ForceStop { host } => w.hosts[host].qemu.is_some() && w.hosts[host].is_listening,
            Self::StoreDown(_) => !history.epochs.is_empty(),
            Self::Cancel => w.job.is_some(),
            Self::FailWrite { .. } | Self::CutLink { .. } | Self::RefuseResume => true,
            Self::KeepWrongly { host } => w.awaits_other_host(host),
            Self::Resolve { host, keep } => {
                w.awaits_other_host(host)
                    && match host {
                        SOURCE if keep => !w.destination_owns_vm(),
                        SOURCE => {
                            w.destination_owns_vm()
                                && (history.destination_has_run || history.paused_by_user)
                        }
                        _ => {
                            let has_disk = history.has_local_disk && w.hosts[SOURCE].disk.is_some();
                            !keep || !history.source_went_on && !has_disk && w.source_may_commit()
                        }
                    }
            }
        }
    }

    /// Whatever it takes away comes back after `outage`.
    pub fn inject(self, outage: Duration) {
        world(|w| w.trace.push(Event::Fault(self, outage)));
        let until = world(|w| w.now + outage);
        match self {
            Self::KillDaemon { host, keeper_runs } => restart(host, keeper_runs, outage),
            Self::Reboot { host, lost_writes } => {
                world(|w| w.reboot(host, lost_writes, until));
                restart(host, false, outage);
            }
            Self::QemuExits { host } => world(|w| w.end_qemu(host)),
            Self::ForceStop { host } => {
                world(|w| w.end_qemu(host));
                spawn(host, move || Daemon(host).remove_vm());
            }
            Self::FailWrite { host, is_late } => {
                world(|w| w.hosts[host].failing_write = Some(is_late))
            }
            Self::CutLink { is_silent } => world(|w| w.cut_link(is_silent, until)),
            Self::StoreDown(store) => {
                world(|w| _ = w.stores_down_until.insert(store.into(), until))
            }
            Self::Cancel => world(|w| _ = w.cancel_job()),
            Self::RefuseResume => world(|w| w.hosts[DESTINATION].refuses_resume_until = until),
            Self::Resolve { host, keep } => {
                let other = match keep {
                    true => {
                        Self::Reboot { host: 1 - host, lost_writes: world(|w| w.rng.usize(..3)) }
                    }
                    false => Self::CutLink { is_silent: false },
                };
                other.inject(OUTAGES[2]);
                if world(|w| self.applies(w)) {
                    run_resolve(host, keep);
                }
            }
            Self::KeepWrongly { host } => {
                world(|w| w.history.operator_was_wrong = true);
                Self::CutLink { is_silent: false }.inject(OUTAGES[2]);
                run_resolve(host, true);
            }
        }
    }
}

pub fn run_resolve(host: usize, keep: bool) {
    let Some(migration) = world(|w| w.hosts[host].migration()) else { return };
    spawn(host, move || {
        if resolve(&Daemon(host), &migration, keep).unwrap_or(false) {
            let outcomes = [
                ["the source's copy was discarded", "the source's copy was kept"],
                ["the destination's copy was discarded", "the destination's copy was kept"],
            ];
            world(|w| w.trace.push(Event::Outcome(outcomes[host][usize::from(keep)])));
        }
    });
}

fn restart(host: usize, keeper_runs: bool, outage: Duration) {
    kill(host);
    world(|w| {
        w.history.deletion_was_lost |= w.history.deletion_was_not_journaled[host];
        w.job.take_if(|_| host == SOURCE);
        let host = &mut w.hosts[host];
        (host.is_listening, host.is_locked, host.is_record_locked) = (false, false, false);
        host.qemu.iter_mut().for_each(|qemu| qemu.is_evicting = false);
    });
    spawn(host, move || {
        if keeper_runs {
            Daemon(host).run_keeper();
        }
        sleep(outage);
        Daemon(host).start();
    });
}

impl World {
    pub fn destination_owns_vm(&self) -> bool {
        self.history.destination_phase == Some(DestinationPhase::Running)
    }

    fn source_may_commit(&self) -> bool {
        matches!(self.history.source_phase, Some(SourcePhase::Stopped | SourcePhase::Committed))
    }

    pub fn awaits_other_host(&self, host: usize) -> bool {
        let is_waiting = match host {
            SOURCE => self.history.source_phase == Some(SourcePhase::Committed),
            _ => self.history.destination_phase == Some(DestinationPhase::Ready),
        };
        is_waiting && self.hosts[host].is_listening && self.hosts[host].qemu.is_some()
    }

    fn end_qemu(&mut self, host: usize) {
        self.history.destroyed_by_fault[host] |= self.hosts[host].qemu.take().is_some();
    }

    fn reboot(&mut self, host: usize, lost_writes: usize, until: Duration) {
        self.end_qemu(host);
        self.cut_link(true, until);
        self.hosts[host].boot += 1;
        let was_ready = self.history.destination_phase != Some(DestinationPhase::Receiving);
        for file in &mut self.hosts[host].journal {
            file.lose_unsynced_writes(lost_writes);
            if let Some(Incoming { phase, .. }) = file.read() {
                // It may be back from before a `Dropped` whose sync failed.
                if phase == DestinationPhase::Running {
                    self.history.destination_phase = Some(phase);
                }
                self.history.outcome_was_lost |= was_ready
                    && matches!(phase, DestinationPhase::Receiving | DestinationPhase::Ready);
            }
        }
    }

    fn cut_link(&mut self, is_silent: bool, until: Duration) {
        self.cut_until = self.cut_until.max(until);
        for connection in &mut self.connections {
            if is_silent {
                connection.silent_until = self.cut_until;
            } else {
                (connection.messages, connection.is_closed_by) = (Default::default(), [true; 2]);
            }
        }
    }
}
