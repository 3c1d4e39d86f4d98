//! The sessions of tools with one VM, and the revocation of their mappings of guest RAM.
//!
//! ```text
//! admit -> attached --tool exits, or is revoked--> ending --RAM is unmapped--> worker released
//! ```
//!
//! The guest frees a session's pages only when its worker is released, and may reuse them only then
//! or after a reboot. So while any tool maps guest RAM, QEMU is told to defer resets. Both the
//! release and the reset wait until the host's kernel confirms that the RAM is unmapped.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::sync::{MutexGuard, Notify, watch};
use tokio::time::{sleep, timeout};
use yagura_guest_ram::{MappingGrant, Pin};
use yagura_vmm::RunState;
use yagura_wire::backoff::Backoff;

use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::inhibitor::UNMAP_TIMEOUT;
use crate::vm::machine::Machine;
use crate::vm::pause_journal::Reason;

/// The limit of a well-behaved proxy. Each tool costs the daemon four descriptors.
const MAX_TOOLS: usize = 256;

/// A tool's process, held by a pidfd so that a reused PID is never killed in its place.
pub struct ToolProcess {
    pid: u32,
    pidfd: OwnedFd,
}

impl ToolProcess {
    pub fn open(pid: u32) -> Option<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, pidfd })
    }
}

/// What must be kept after a session ends, until the tool has unmapped guest RAM.
#[derive(Default)]
pub struct SessionResources {
    pub pins: BTreeMap<u64, Pin>,
    pub tool: Option<ToolProcess>,
}

#[derive(Default)]
struct SessionTable {
    last_id: u64,
    attached: BTreeSet<u64>,
    ending: BTreeMap<u64, SessionResources>,
    closed: Option<&'static str>,
}

pub struct ToolSessions {
    machine: Arc<Machine>,
    table: Mutex<SessionTable>,
    /// Locked while QEMU's reboot action changes, and throughout a reboot.
    rebooting: tokio::sync::Mutex<()>,
    revocations: watch::Sender<&'static str>,
    work: Notify,
}

/// Permission to attach. It must be returned with [`ToolSessions::finish`].
pub struct Ticket {
    pub id: u64,
    /// Receives the reason when the session must end.
    pub revoked: watch::Receiver<&'static str>,
}

impl ToolSessions {
    pub fn new(machine: Arc<Machine>) -> Self {
        // Workers and mapping grants outlive a daemon, so their ids must not repeat.
        let last_id = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Self {
            table: Mutex::new(SessionTable { last_id, ..SessionTable::default() }),
            machine,
            rebooting: Default::default(),
            revocations: watch::Sender::new(""),
            work: Notify::new(),
        }
    }

    pub fn tool_count(&self) -> u32 {
        lock(&self.table).attached.len() as u32
    }

    pub fn admit(&self) -> Result<Ticket, Error> {
        let vm = &self.machine;
        let mut table = lock(&self.table);
        if let Some(why) = table.closed.or(vm.inhibitor.reason()) {
            return Err(Error::NotRunning {
                vm: vm.name().into(),
                state: format!(
                    "not accepting tools: {why}. Run the tool again once `yagura vm list` shows \
                     the VM as running"
                ),
            });
        }
        if table.attached.len() >= MAX_TOOLS {
            return Err(Error::TooManyTools(vm.name().into(), MAX_TOOLS));
        }
        table.last_id += 1;
        let id = table.last_id;
        table.attached.insert(id);
        Ok(Ticket { id, revoked: self.revocations.subscribe() })
    }

    /// Grants a mapping of the RAM file. Must be called before the session's worker starts, so that
    /// the guest cannot reboot unnoticed after it has named a frame.
    pub async fn grant_mapping(&self, ticket: &Ticket) -> Result<MappingGrant, Error> {
        let vm = &self.machine;
        let _guard = self.rebooting.lock().await;
        if vm.record().adopted.is_none() {
            vm.pauses.journal.add(Reason::Boot)?;
            vm.vmm.defer_reboots(true).await.about(vm.name())?;
        }
        vm.ram.shared().and_then(|file| file.grant_mapping(ticket.id)).about(vm.name())
    }

    pub fn finish(&self, ticket: Ticket, resources: SessionResources) {
        let mut table = lock(&self.table);
        table.attached.remove(&ticket.id);
        table.ending.insert(ticket.id, resources);
        self.work.notify_one();
    }

    /// Receives the reason each time all sessions are revoked.
    pub fn revocations(&self) -> watch::Receiver<&'static str> {
        self.revocations.subscribe()
    }

    /// Why no tool is admitted just now.
    pub fn obstacle(&self) -> Option<&'static str> {
        let vm = &self.machine;
        lock(&self.table).closed.or(vm.inhibitor.reason())
    }

    /// Ends every session.
    pub fn revoke_all(&self, why: &'static str) {
        self.revocations.send_replace(why);
    }

    /// Ends every session, and admits no more.
    pub fn close(&self, why: &'static str) {
        lock(&self.table).closed = Some(why);
        self.revoke_all(why);
    }

    /// Ends every session for a migration, and admits none until [`Self::reopen`]. Afterwards no
    /// tool maps guest memory, and no deferred reset is pending, which would resume the VM when
    /// carried out.
    pub async fn close_for_migration(&self) -> Result<(), Error> {
        let vm = &self.machine;
        self.close("the VM is migrating to another host");
        let all_unmapped = async {
            drop(self.reclaim().await);
            while self.clean_up().await || self.tool_count() > 0 || self.defers_reboots().await {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(3 * vm.config.release_timeout.get().0, all_unmapped)
            .await
            .map_err(|_| Error::StillMapped(vm.name().into()))
    }

    /// Waits for a reboot that is under way.
    async fn defers_reboots(&self) -> bool {
        let _guard = self.rebooting.lock().await;
        self.machine.pauses.journal.contains(Reason::Boot)
    }

    pub fn reopen(&self) {
        lock(&self.table).closed = None;
    }

    pub async fn wait_until_unmapped(&self) {
        let vm = &self.machine;
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        while is_mapped(vm, None) {
            sleep(backoff.next_delay()).await;
        }
    }

    /// Waits until every revoked mapping is gone, and kills tools that do not unmap in time. No new
    /// mapping is granted while the guard lives.
    pub async fn reclaim(&self) -> MutexGuard<'_, ()> {
        let vm = &self.machine;
        let guard = self.rebooting.lock().await;
        while timeout(vm.config.release_timeout.get().0, self.wait_until_unmapped()).await.is_err()
        {
            tracing::warn!(vm = vm.name(), "waiting for a process to unmap the VM's RAM file");
            self.kill_mapping_tools();
        }
        guard
    }

    /// For a VM whose reset or copy cannot be deferred: kills revoked tools that do not unmap at
    /// once.
    pub async fn reclaim_now(&self) {
        for _ in 0..3 {
            if timeout(UNMAP_TIMEOUT, self.wait_until_unmapped()).await.is_err() {
                self.kill_mapping_tools();
            }
        }
    }

    fn kill_mapping_tools(&self) {
        let vm = &self.machine;
        for (&id, resources) in &lock(&self.table).ending {
            if let Some(tool) = resources.tool.as_ref().filter(|_| is_mapped(vm, Some(id))) {
                tracing::warn!(
                    vm = vm.name(),
                    pid = tool.pid,
                    "killing a tool that did not unmap guest memory in time"
                );
                let _ = pidfd_send_signal(&tool.pidfd, Signal::KILL);
            }
        }
    }

    /// Releases the workers of tools that have unmapped guest RAM, and stops deferring resets after
    /// the last. Returns whether to call this again soon.
    pub async fn clean_up(&self) -> bool {
        let vm = &self.machine;
        let (waiting, attached) = {
            let mut table = lock(&self.table);
            for (id, _) in table.ending.extract_if(.., |&id, _| !is_mapped(vm, Some(id))) {
                vm.link.iter().for_each(|link| link.release(id));
            }
            (!table.ending.is_empty(), !table.attached.is_empty())
        };
        // A reboot removes the journal entry itself.
        let Ok(_guard) = self.rebooting.try_lock() else { return true };
        if !vm.pauses.journal.contains(Reason::Boot) {
            return waiting;
        }
        if is_mapped(vm, None) {
            // If no tool is attached, the mapping was granted by an earlier daemon.
            return waiting || !attached;
        }
        // A reset that is deferred at this moment still needs the journal entry.
        if vm.vmm.defer_reboots(vm.record().spec.never_reboots()).await.is_ok()
            && vm.vmm.state().await.is_ok_and(|state| state != RunState::ShutDown)
        {
            vm.pauses.journal.remove(Reason::Boot);
        }
        waiting
    }

    /// Cleans up ended sessions for as long as the VM lives.
    pub async fn run(&self) {
        let vm = &self.machine;
        let Some(mut status) = vm.link.as_ref().map(|link| link.status()) else {
            self.clean_up().await;
            return std::future::pending().await;
        };
        status.mark_changed();
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(1));
        loop {
            let again = self.clean_up().await;
            tokio::select! {
                () = sleep(backoff.next_delay()), if again => continue,
                () = self.work.notified() => {}
                _ = status.changed() => {
                    // Workers that we do not know were left by an earlier daemon, or missed their
                    // release while the link was down.
                    let welcome = status.borrow_and_update().clone();
                    let SessionTable { attached, ending, .. } = &mut *lock(&self.table);
                    for id in welcome.iter().flat_map(|welcome| &welcome.sessions) {
                        if !attached.contains(id) {
                            ending.entry(*id).or_default();
                        }
                    }
                }
            }
            backoff.reset();
        }
    }
}

/// Whether a tool maps the VM's RAM. An error counts as yes.
fn is_mapped(vm: &Machine, id: Option<u64>) -> bool {
    vm.ram.shared().is_ok_and(|file| file.has_open_grant(id).unwrap_or(true))
}
