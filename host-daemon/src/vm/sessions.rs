//! The sessions of tools with one VM, and the revocation of their mappings of guest RAM.
//!
//! ```text
//! admit -> attached --tool exits, or is revoked--> ending --RAM is unmapped--> worker released
//!           ^    '--interrupted--> awaited --RESUME_TIMEOUT-------------------> worker released
//!           '-------------------------'
//! ```
//!
//! A session is interrupted when its access to guest RAM must change, or its streams must be opened
//! anew. The tool then attaches again, and its worker keeps its programs and maps meanwhile.
//!
//! The guest frees a session's pages only when its worker is released, and may reuse them only then
//! or after a reboot. So while any tool maps guest RAM, QEMU is told to defer resets. Both the
//! release and the reset wait until the host's kernel confirms that the RAM is unmapped.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::sync::{MutexGuard, Notify, watch};
use tokio::time::{sleep, timeout};
use yagura_guest_ram::{MappingGrant, PinnedPages};
use yagura_vmm::RunState;
use yagura_wire::RESUME_TIMEOUT;
use yagura_wire::backoff::Backoff;

use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::inhibitor::UNMAP_TIMEOUT;
use crate::vm::machine::Machine;
use crate::vm::pause_journal::Reason;
pub use crate::vm::ticket::{End, Ticket};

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
    pub _pins: BTreeMap<u64, PinnedPages>,
    pub tool: Option<ToolProcess>,
}

#[derive(Default)]
struct SessionTable {
    last_id: u64,
    attached: BTreeSet<u64>,
    ending: BTreeMap<u64, SessionResources>,
    /// The sessions whose tools may attach again, and until when.
    awaited: BTreeMap<u64, Instant>,
    /// How many attached sessions have access to guest RAM.
    ram_users: usize,
    closed: Option<&'static str>,
    /// Why sessions must wait before they attach.
    suspended: Option<&'static str>,
    is_ram_withheld: bool,
    /// The VM may come to run on another host at any moment.
    is_leaving: bool,
    /// The VM is being migrated to this host, and its proxy has not listed its workers yet.
    is_arriving: bool,
    /// When it did, if there were any.
    arrived_with_workers: Option<Instant>,
}

pub struct ToolSessions {
    machine: Arc<Machine>,
    table: Mutex<SessionTable>,
    /// Locked while QEMU's reboot action changes, and throughout a reboot.
    rebooting: tokio::sync::Mutex<()>,
    revocations: watch::Sender<&'static str>,
    interruptions: watch::Sender<&'static str>,
    /// Why no tool may access guest RAM just now.
    ram_obstacle: watch::Sender<Option<&'static str>>,
    has_departed: watch::Sender<bool>,
    work: Notify,
}

const MIGRATING: &str = "the VM is migrating to another host";

impl ToolSessions {
    pub fn new(machine: Arc<Machine>) -> Self {
        // Workers and mapping grants outlive a daemon, so their ids must not repeat.
        let last_id = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let is_arriving = machine.is_incoming();
        Self {
            table: Mutex::new(SessionTable { last_id, is_arriving, ..SessionTable::default() }),
            machine,
            rebooting: Default::default(),
            revocations: watch::Sender::new(""),
            interruptions: watch::Sender::new(""),
            ram_obstacle: watch::Sender::new(None),
            has_departed: watch::Sender::new(false),
            work: Notify::new(),
        }
    }

    pub fn tool_count(&self) -> u32 {
        lock(&self.table).attached.len() as u32
    }

    /// `session` is the one to resume, or zero for a new one.
    pub fn admit(&self, session: u64, wants_ram: bool) -> Result<Ticket, Error> {
        let vm = &self.machine;
        let mut table = lock(&self.table);
        let is_in_use = table.attached.contains(&session)
            || table.ending.contains_key(&session) && is_mapped(vm, Some(session));
        let is_in_use = is_in_use.then_some("the session is still attached");
        if let Some(why) = self.obstacle_in(&table).or(is_in_use) {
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
        let id = if session == 0 { table.last_id } else { session };
        table.attached.insert(id);
        table.ending.remove(&id);
        table.awaited.remove(&id);
        let ram_obstacle = wants_ram.then(|| self.ram_obstacle.subscribe());
        let uses_ram = ram_obstacle.as_ref().is_some_and(|obstacle| obstacle.borrow().is_none());
        table.ram_users += usize::from(uses_ram);
        let (revoked, interrupted) = (self.revocations.subscribe(), self.interruptions.subscribe());
        Ok(Ticket { id, uses_ram, can_resume: true, revoked, interrupted, ram_obstacle })
    }

    /// Grants a mapping of the RAM file. Must be called before the session's worker starts, so that
    /// the guest cannot reboot unnoticed after it has named a frame.
    pub async fn grant_mapping(&self, id: u64) -> Result<MappingGrant, Error> {
        let vm = &self.machine;
        let _guard = self.rebooting.lock().await;
        if vm.record().adopted.is_none() {
            vm.pauses.journal.add(Reason::Boot)?;
            vm.vmm.defer_reboots(true).await.about(vm.name())?;
        }
        vm.ram.shared().and_then(|file| file.grant_mapping(id)).about(vm.name())
    }

    /// With `keeps_worker`, the session can be resumed for a while.
    pub fn finish(&self, ticket: Ticket, resources: SessionResources, keeps_worker: bool) {
        let mut table = lock(&self.table);
        table.attached.remove(&ticket.id);
        table.ram_users -= usize::from(ticket.uses_ram);
        table.ending.insert(ticket.id, resources);
        if keeps_worker {
            table.awaited.insert(ticket.id, Instant::now() + RESUME_TIMEOUT);
        }
        self.work.notify_one();
    }

    /// Releases a session whose tool on another host has exited.
    pub fn abandon(&self, session: u64) {
        lock(&self.table).awaited.remove(&session);
        self.machine.link.iter().for_each(|link| link.release(session));
    }

    /// Receives the reason each time all sessions are revoked.
    pub fn revocations(&self) -> watch::Receiver<&'static str> {
        self.revocations.subscribe()
    }

    /// Why no tool is admitted just now.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.obstacle_in(&lock(&self.table))
    }

    fn obstacle_in(&self, table: &SessionTable) -> Option<&'static str> {
        let inhibited = self.machine.inhibitor.reason_to_end_tools(self.machine.is_migrating());
        table.closed.or(table.suspended).or(inhibited)
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.table).closed.is_some()
    }

    /// Ends every session.
    pub fn revoke_all(&self, why: &'static str) {
        self.revocations.send_replace(why);
    }

    /// Ends every session, and admits no more.
    pub fn close(&self, why: &'static str) {
        let is_leaving = {
            let mut table = lock(&self.table);
            table.closed = Some(why);
            table.is_leaving
        };
        if is_leaving { self.depart() } else { self.revoke_all(why) }
    }

    /// Interrupts every session, and admits none until [`Self::reopen`].
    pub fn suspend(&self, why: &'static str) {
        lock(&self.table).suspended = Some(why);
        self.interruptions.send_replace(why);
    }

    /// From now until [`Self::reopen`], the end of the hypervisor means that the VM has been migrated.
    pub fn expect_departure(&self) {
        lock(&self.table).is_leaving = true;
    }

    pub fn unless_leaving(&self, work: impl FnOnce()) {
        let table = lock(&self.table);
        (!table.is_leaving).then(work);
    }

    /// Sends every tool on to the migration's destination.
    pub fn depart(&self) {
        self.has_departed.send_replace(true);
        self.suspend(MIGRATING);
    }

    pub fn has_departed(&self) -> bool {
        *self.has_departed.borrow()
    }

    pub async fn until_departed(&self) {
        let _ = self.has_departed.subscribe().wait_for(|&has_departed| has_departed).await;
    }

    /// Whether the VM has only just been migrated here, so that tools may be following it.
    pub fn expects_followers(&self) -> bool {
        const FOLLOW_TIME: Duration = Duration::from_secs(5);
        let table = lock(&self.table);
        table.is_arriving || table.arrived_with_workers.is_some_and(|at| at.elapsed() < FOLLOW_TIME)
    }

    /// Must be called when the inhibitor has changed.
    pub fn update_ram_access(&self) {
        let table = lock(&self.table);
        let withheld = table.is_ram_withheld.then_some(MIGRATING);
        self.ram_obstacle.send_replace(withheld.or(self.machine.inhibitor.reason()));
    }

    /// Makes tools work without access to guest RAM until [`Self::reopen`]. Afterwards nothing writes
    /// to it on their behalf, and no deferred reset is pending, which would resume the VM when carried
    /// out.
    pub async fn withhold_ram(&self) -> Result<(), Error> {
        let vm = &self.machine;
        lock(&self.table).is_ram_withheld = true;
        self.update_ram_access();
        let has_users = || lock(&self.table).ram_users > 0;
        let all_unmapped = async {
            drop(self.reclaim().await);
            while self.clean_up().await || has_users() || self.defers_reboots().await {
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
        let mut table = lock(&self.table);
        (table.closed, table.suspended) = (None, None);
        (table.is_ram_withheld, table.is_leaving) = (false, false);
        drop(table);
        self.update_ram_access();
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
            let SessionTable { attached, ending, awaited, .. } = &mut *lock(&self.table);
            for (id, _) in awaited.extract_if(.., |_, deadline| *deadline < Instant::now()) {
                ending.entry(id).or_default();
            }
            for (id, _) in ending.extract_if(.., |&id, _| !is_mapped(vm, Some(id))) {
                vm.link
                    .iter()
                    .filter(|_| !awaited.contains_key(&id))
                    .for_each(|link| link.release(id));
            }
            (!ending.is_empty(), !attached.is_empty())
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

    /// Workers that we do not know came with a migration, were left by an earlier daemon, or missed
    /// their release while the link was down.
    fn adopt_workers(&self, sessions: &[u64]) {
        let (table, now) = (&mut *lock(&self.table), Instant::now());
        let is_arriving = std::mem::take(&mut table.is_arriving);
        if is_arriving && !sessions.is_empty() {
            table.arrived_with_workers = Some(now);
        }
        for &id in sessions.iter().filter(|id| !table.attached.contains(id)) {
            if is_arriving {
                table.awaited.insert(id, now + RESUME_TIMEOUT);
            } else if !table.awaited.contains_key(&id) {
                table.ending.entry(id).or_default();
            }
        }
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
            let again = self.clean_up().await || !lock(&self.table).awaited.is_empty();
            tokio::select! {
                () = sleep(backoff.next_delay()), if again => continue,
                () = self.work.notified() => {}
                _ = status.changed() => {
                    let welcome = status.borrow_and_update().clone();
                    welcome.iter().for_each(|welcome| self.adopt_workers(&welcome.sessions));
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
