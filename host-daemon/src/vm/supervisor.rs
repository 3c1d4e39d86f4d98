//! Handles one QEMU's events, and runs the tasks that last as long as that QEMU.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use yagura_vmm::{Event, Events, RunState};

use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::events::VmEvent;
use crate::vm::inhibitor::Cause;
use crate::vm::instance::Vm;
use crate::vm::machine::{Machine, State};
use crate::vm::pause_journal::Reason;
use crate::vm::{console, deliver};

pub struct Supervisor {
    pub vm: Arc<Vm>,
    pub(super) events: Events,
    /// An event that occurred while no daemon was running.
    pub(super) missed: Option<Event>,
}

impl Supervisor {
    /// Supervises the VM until QEMU exits, and returns the reason. Returns `None` if the VM is
    /// released first.
    pub async fn run(mut self) -> Option<String> {
        let (vm, mut powered_off) = (self.vm.clone(), false);
        tokio::select! {
            biased;
            () = vm.released.notified() => return None,
            () = self.follow(&mut powered_off) => {}
            never = poll_migrations(&vm) => match never {},
            never = follow_hardware(&vm) => match never {},
            never = vm.pauses.run() => match never {},
            never = vm.heartbeat.run(&vm) => match never {},
            never = deliver::run(&vm) => match never {},
            never = vm.paging.run(&vm.sessions, &vm.introspector) => match never {},
            () = vm.sessions.run() => {}
            () = console::trim_logs(&vm.dir) => {}
            () = vm.process.exited() => {}
        }
        // Once its monitor has closed, QEMU is about to exit. If it does not, there is no way to
        // reconnect.
        vm.process.exited().await;
        vm.sessions.close("the VM stopped");
        // The pager's threads stop at their next check, which an unresponsive store can delay.
        if let Some(pager) = vm.pager() {
            pager.signal_stop();
            spawn_blocking(move || pager.stop());
        }
        let output = vm.ram_dir_full_message().unwrap_or_else(|| vm.dir.stderr_tail());
        Some(match (vm.forced_off.load(Ordering::Relaxed), powered_off, output) {
            (true, ..) => "the VM was powered off by force".into(),
            _ if vm.vmm.domain().is_some() => {
                "libvirt no longer runs the domain on this host. It is adopted again when it next starts".into()
            }
            _ if vm.record().adopted.is_some() => "QEMU exited".into(),
            (_, true, _) => "the guest shut down".into(),
            (.., output) if output.is_empty() => "QEMU was killed".into(),
            (.., output) => format!("QEMU exited: {output}"),
        })
    }

    async fn follow(&mut self, powered_off: &mut bool) {
        let vm = &self.vm;
        while let Some(event) = match self.missed.take() {
            None => self.events.recv().await,
            missed => missed,
        } {
            match event {
                Event::Stop { ours: false } if vm.record().adopted.is_some() => {
                    vm.set_inhibited(Cause::Paused, true).await;
                    let by_fault = matches!(vm.vmm.state().await, Ok(RunState::Fault(_)));
                    *lock(&vm.state) = State::Paused { by_fault };
                }
                Event::Stop { .. } => {
                    let _pause_guard = vm.pauses.lock().await;
                    let state = State::of(vm.vmm.state().await.ok().as_ref());
                    if state != State::Running {
                        *lock(&vm.state) = state;
                        vm.set_inhibited(Cause::Paused, true).await;
                    }
                }
                Event::Resume => {
                    *lock(&vm.state) = State::Running;
                    vm.set_inhibited(Cause::Paused, false).await;
                }
                Event::Migrating(is_migrating) => {
                    vm.set_inhibited(Cause::BeingCopied, is_migrating).await
                }
                Event::EventsLost(is_unreachable) => {
                    if !is_unreachable {
                        vm.refresh_state().await;
                        vm.hardware.may_have_changed();
                    }
                    vm.set_inhibited(Cause::LibvirtUnreachable, is_unreachable).await;
                }
                Event::LinkClosed => vm.reset_link(),
                Event::Hotplug => vm.hardware.may_have_changed(),
                Event::Reset => {
                    vm.hardware.may_have_changed();
                    vm.resets.fetch_add(1, Ordering::SeqCst);
                    vm.paging.forget_os();
                    vm.publish(VmEvent::Reset);
                    vm.sessions.revoke_all("the guest rebooted");
                    vm.reset_link();
                    if vm.record().adopted.is_some() {
                        vm.sessions.reclaim_now().await;
                    }
                }
                // The VM's owner decides what happens next.
                Event::Shutdown { .. } if vm.record().adopted.is_some() => {
                    vm.sessions.revoke_all("the guest shut down")
                }
                Event::Shutdown { reset: true } if !vm.record().spec.never_reboots() => {
                    if let Err(error) = reboot(vm).await {
                        tracing::error!(%error, "cannot carry out the guest's reboot. Stop the \
                             VM with `yagura vm stop --force`, and start it again");
                    }
                }
                Event::Shutdown { .. } => {
                    *powered_off = true;
                    vm.sessions.close("the VM stopped");
                    vm.process.terminate().await;
                }
            }
        }
    }
}

/// Carries out a reset that QEMU has deferred, once no tool maps the old kernel's pages.
async fn reboot(vm: &Vm) -> Result<(), Error> {
    let before = std::mem::replace(&mut *lock(&vm.state), State::Rebooting);
    vm.sessions.revoke_all("the guest rebooted");
    vm.reset_link();
    let _no_new_mappings = vm.sessions.reclaim().await;
    // There is no entry yet if the VM's own arguments defer its reboots.
    let _ = vm.pauses.journal.add(Reason::Boot);
    vm.vmm.defer_reboots(false).await.about(vm.name())?;
    vm.vmm.finish_deferred_reboot().await.about(vm.name())?;
    match before {
        State::Paused { .. } => vm.pauses.journal.remove(Reason::Boot),
        _ => vm.pauses.resume_guest(Reason::Boot).await.about(vm.name())?,
    }
    *lock(&vm.state) = before;
    Ok(())
}

/// Only libvirt is sure to enable QEMU's migration events, so any other adopted QEMU is polled.
async fn poll_migrations(vm: &Vm) -> Infallible {
    while vm.record().adopted.is_some() && vm.vmm.domain().is_none() {
        vm.poll_migration_status().await;
        sleep(Duration::from_millis(if vm.sessions.tool_count() > 0 { 20 } else { 250 })).await;
    }
    std::future::pending().await
}

async fn follow_hardware(vm: &Machine) -> Infallible {
    /// A guest can trigger the hypervisor's events, and must not be able to keep it busy with the
    /// resulting queries.
    const MIN_INTERVAL: Duration = Duration::from_millis(50);
    /// Used after a failure, and for a split VM, since there is no event for a new PCI device.
    const POLL_INTERVAL: Duration = Duration::from_secs(3);
    let is_split = || vm.record().split.is_some();
    loop {
        // libvirt allows no access to QEMU's monitor during an incoming migration.
        if !vm.is_incoming() {
            let is_known = vm.hardware.refresh_devices(&*vm.vmm, is_split()).await.is_ok()
                && vm.follow_memory().await.is_ok();
            let interval = if is_known && !is_split() { Duration::MAX } else { POLL_INTERVAL };
            let _ = timeout(interval, vm.hardware.changed()).await;
        }
        sleep(MIN_INTERVAL).await;
    }
}
