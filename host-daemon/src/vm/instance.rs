//! One VM whose hypervisor is alive: its [`Machine`], the parts that every feature shares, and its
//! subscribers.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use yagura_guest_link::Transport;
use yagura_vmm::spec::{self, LinkKind};

use super::console::Console;
use super::heartbeat::{self, Heartbeat};
use super::introspector::Introspector;
use super::paging::Paging;
use super::sessions::ToolSessions;
use crate::host::error::{About, Error};
use crate::host::sync::{block_on, lock};
use crate::vm::events::{Intent, Subscriber, VmEvent};
use crate::vm::inhibitor::Cause;
use crate::vm::machine::{Machine, State};

pub struct Vm {
    pub machine: Arc<Machine>,
    pub introspector: Introspector,
    pub sessions: ToolSessions,
    pub paging: Arc<Paging>,
    pub heartbeat: Heartbeat,
    /// `None` for an adopted VM, whose console belongs to its owner.
    pub console: Option<Console>,
    /// Held while a proxy is put into the guest, or taken out.
    pub(super) delivering: tokio::sync::Mutex<()>,
    /// Ends the supervision of the VM, and leaves it running.
    pub(super) released: Notify,
    pub(super) forced_off: AtomicBool,
    subscribers: Vec<Arc<dyn Subscriber>>,
}

impl Deref for Vm {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

/// While this lives, [`Machine::is_migrating`] is true.
pub struct MigrationAttempt<'a>(&'a Vm);

impl Drop for MigrationAttempt<'_> {
    fn drop(&mut self) {
        self.0.migration_attempts.fetch_sub(1, Ordering::SeqCst);
        self.0.publish(VmEvent::MigrationAttemptEnded);
    }
}

impl Vm {
    pub(super) fn new(
        machine: Arc<Machine>,
        console: Option<Console>,
        subscribers: Vec<Arc<dyn Subscriber>>,
    ) -> Self {
        Self {
            introspector: Introspector::new(machine.clone()),
            sessions: ToolSessions::new(machine.clone()),
            paging: Paging::new(machine.clone()).into(),
            heartbeat: Heartbeat::default(),
            console,
            delivering: tokio::sync::Mutex::default(),
            released: Notify::new(),
            forced_off: AtomicBool::new(false),
            subscribers,
            machine,
        }
    }

    /// A feature's own state for this VM.
    pub fn subscriber<T: Subscriber>(&self) -> &T {
        let found = self.subscribers.iter().find_map(|one| (&**one as &dyn Any).downcast_ref());
        found.expect("every feature subscribes to every VM")
    }

    pub(super) fn publish(&self, event: VmEvent) {
        self.subscribers.iter().for_each(|subscriber| subscriber.notify(event));
    }

    /// Returns once every subscriber is ready for it.
    pub(super) async fn announce(&self, intent: Intent) -> Result<(), Error> {
        for subscriber in &self.subscribers {
            subscriber.prepare(intent).await?;
        }
        Ok(())
    }

    pub async fn announce_migration(&self) -> Result<MigrationAttempt<'_>, Error> {
        self.migration_attempts.fetch_add(1, Ordering::SeqCst);
        let attempt = MigrationAttempt(self);
        self.announce(Intent::Migrate).await.map(|()| attempt)
    }

    /// Adds or removes a cause. After adding one that ends tools, returns once none maps the VM's
    /// memory. Only adopted VMs are inhibited.
    pub(super) async fn set_inhibited(&self, cause: Cause, is_active: bool) {
        if cause == Cause::Paused {
            self.pager().inspect(|pager| pager.set_paused(is_active));
        }
        if self.record().adopted.is_none() || !self.inhibitor.set(cause, is_active) {
            return;
        }
        if is_active && cause == Cause::LibvirtUnreachable {
            tracing::warn!(vm = self.name(), "{}", cause.description());
        }
        let ends_tools = is_active && cause.ends_tools(self.is_migrating());
        if ends_tools {
            self.sessions.revoke_all(cause.description());
        }
        self.sessions.update_ram_access();
        if ends_tools {
            self.sessions.reclaim_now().await;
        }
    }

    /// Asks QEMU whether it is migrating or saving the VM, in case no event has reported that.
    pub(super) async fn poll_migration_status(&self) {
        if let Ok(is_copied) = self.vmm.is_migrating().await {
            self.set_inhibited(Cause::BeingCopied, is_copied).await;
        }
    }

    /// Reads an adopted VM's state from the hypervisor, at the start and after events may have been
    /// missed.
    pub(super) async fn refresh_state(&self) {
        if self.record().adopted.is_none() {
            return;
        }
        let guard = self.pauses.lock().await;
        let state = State::of(self.vmm.state().await.ok().as_ref());
        drop(guard);
        *lock(&self.state) = state;
        self.set_inhibited(Cause::Paused, state != State::Running).await;
        if !self.is_incoming() {
            self.poll_migration_status().await;
        }
    }

    /// Permanently replaces a vhost-user link with a serial one. It blocks.
    pub fn swap_link(&self) -> Result<(), Error> {
        self.sessions.suspend("the VM's link is being replaced");
        block_on(self.sessions.withhold_ram())?;
        block_on(self.vmm.swap_link(&self.record().spec)).about(self.name())?;
        self.change_record(|record| {
            record.spec.link = spec::Link { kind: LinkKind::Serial, ..Default::default() }
        })?;
        self.link.iter().for_each(|link| link.switch_to(Transport::Serial(self.dir.serial_link())));
        self.sessions.reopen();
        Ok(())
    }

    pub fn report(&self) -> yagura_api::Vm {
        let (state, record) = (self.state(), self.record());
        let mut report = record.report(if self.is_incoming() { "arriving" } else { state.name() });
        report.qemu_pid = Some(self.process.pid());
        report.memory_bytes += self.hardware.hotplugged_bytes();
        if let cpus @ 1.. = self.hardware.vcpus().len() {
            report.cpus = cpus as u32;
        }
        report.detail = match state {
            State::Rebooting => Some("waiting for tools to unmap the VM's memory".into()),
            State::Paused { by_fault: true } => {
                Some(self.ram_dir_full_message().unwrap_or_else(|| {
                    format!(
                        "QEMU paused the VM after a disk or KVM error. {}",
                        self.dir.stderr_tail()
                    )
                }))
            }
            State::Paused { .. } if record.migration.is_some() => {
                Some("the VM's migration has not finished yet".into())
            }
            _ => self.inhibitor.reason().map(Into::into).or(self.hardware.unusable_device()),
        };
        let paging = report.paging.get_or_insert_default();
        if record.unshared().is_some() {
            paging.resident_bytes = self.process.resident_bytes().min(report.memory_bytes);
        }
        paging.stores = record.stores().map(|address| self.config.store_name(address)).collect();
        if let Some(pager) = self.pager() {
            let stats = pager.stats();
            (paging.remote_bytes, paging.stall) = (stats.remote_bytes, stats.stall);
            (paging.page_ins, paging.page_outs) = (stats.page_ins, stats.page_outs);
            (paging.page_uploads, paging.bad_copies) = (stats.uploads, stats.bad_copies);
            (paging.unverified_bytes, paging.unreadable_bytes) =
                (stats.unverified_bytes, stats.unreadable_bytes);
            report.detail = report.detail.take().or(stats.pinned);
            (paging.short_bytes, paging.problems) = (stats.short_bytes, pager.stores().problems());
            let since = stats
                .stalled_since
                .and_then(|since| since.duration_since(std::time::UNIX_EPOCH).ok());
            paging.stalled_since = since.map(|since| since.as_secs());
        }
        let proxy = report.proxy.get_or_insert_default();
        (proxy.tools, proxy.pinned_bytes) = (self.sessions.tool_count(), self.ram.pinned_bytes());
        match self
            .link
            .as_ref()
            .filter(|_| !record.is_unlinked())
            .map(|link| link.status().borrow().clone())
        {
            Some(Ok(_)) if self.heartbeat.silent_since().is_some() => {
                proxy.problem = Some(heartbeat::NO_ANSWER.into())
            }
            Some(Ok(welcome)) => {
                proxy.connected = true;
                proxy.version = Some(welcome.proxy_version.clone());
                proxy.kernel = Some(welcome.kernel.clone());
            }
            Some(Err(error)) => proxy.problem = Some(error.to_string()),
            None => {}
        }
        report
    }

    /// Presses the power button, and forces the VM off after `grace`. Returns whether force was
    /// needed.
    pub async fn stop(&self, grace: Duration) -> bool {
        let graceful = async {
            self.vmm.press_power_button().await.ok();
            self.process.exited().await;
        };
        if !grace.is_zero()
            && self.state() == State::Running
            && timeout(grace, graceful).await.is_ok()
        {
            return false;
        }
        self.forced_off.store(true, Ordering::Relaxed);
        if let Some(domain) = self.vmm.domain() {
            // Otherwise libvirt would take the exit for a crash.
            let _ = timeout(Duration::from_secs(20), domain.destroy()).await;
        }
        self.process.terminate().await;
        true
    }

    /// Ends every tool's session, so that a reboot need not wait for the next daemon.
    pub async fn detach(&self) {
        self.sessions.close("the daemon stopped");
        let _ = timeout(Duration::from_secs(2), async {
            self.sessions.wait_until_unmapped().await;
            self.sessions.clean_up().await;
        })
        .await;
    }
}
