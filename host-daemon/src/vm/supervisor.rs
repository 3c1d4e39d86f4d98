//! Handles one QEMU's events, and runs the tasks that last as long as that QEMU.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use yagura_qemu::{Event, Events};

use super::{State, Vm, hardware, heartbeat};
use crate::adopt::inhibit::{self, Cause};
use crate::error::{About, Error};
use crate::{console, deliver, lock};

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
            never = inhibit::run(&vm) => match never {},
            never = hardware::follow(&vm) => match never {},
            never = heartbeat::follow(&vm) => match never {},
            never = deliver::run(&vm) => match never {},
            never = vm.holds.follow(&vm) => match never {},
            () = vm.sessions.run(&vm) => {}
            () = vm.paging.run(&vm) => {}
            () = vm.signals.run(&vm) => {}
            () = console::trim_logs(&vm.dir) => {}
            () = vm.process.exited() => {}
        }
        // Once its monitor has closed, QEMU is about to exit. If it does not, there is no way to
        // reconnect.
        vm.process.exited().await;
        vm.sessions.close("the VM stopped");
        // The pager's threads stop at their next check, which an unresponsive store can delay.
        vm.paging.pager().inspect(|pager| pager.signal_stop());
        let paging = vm.clone();
        tokio::task::spawn_blocking(move || paging.paging.stop());
        let output = vm.ram_dir_full_message().unwrap_or_else(|| vm.dir.stderr_tail());
        Some(match (vm.forced_off.load(Ordering::Relaxed), powered_off, output) {
            (true, ..) => "the VM was powered off by force".into(),
            _ if vm.qmp.domain().is_some() => {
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
                    let by_fault =
                        vm.qmp.status().await.is_ok_and(|status| status.ends_with("-error"));
                    *lock(&vm.state) = State::Paused { by_fault };
                }
                Event::Stop { .. } => {
                    let _pause_guard = vm.signals.lock_pauses().await;
                    let status = vm.qmp.status().await.unwrap_or_default();
                    if status != "running" {
                        *lock(&vm.state) = State::Paused { by_fault: status.ends_with("-error") };
                        vm.set_inhibited(Cause::Paused, true).await;
                    }
                }
                Event::Resume => {
                    *lock(&vm.state) = State::Running;
                    vm.set_inhibited(Cause::Paused, false).await;
                }
                Event::Migrating(is_copied) => {
                    vm.set_inhibited(Cause::BeingCopied, is_copied).await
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
                    vm.signals.wake();
                    vm.sessions.revoke_all("the guest rebooted");
                    vm.reset_link();
                    if vm.record().adopted.is_some() {
                        vm.sessions.reclaim_now(vm).await;
                    }
                }
                // The VM's owner decides what happens next.
                Event::Shutdown { .. } if vm.record().adopted.is_some() => {
                    vm.sessions.revoke_all("the guest shut down")
                }
                Event::Shutdown { reset: true } if !vm.record().spec.never_reboots() => {
                    if let Err(error) = reboot(vm).await {
                        tracing::error!(%error, "cannot carry out the guest's reboot");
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
    let marker = vm.sessions.reclaim(vm).await;
    let restart = async {
        vm.qmp.defer_reboots(false).await?;
        vm.qmp.reset().await?;
        match before {
            State::Paused { .. } => Ok(()),
            _ => vm.qmp.run("cont").await.map(drop),
        }
    };
    restart.await.about(vm.name())?;
    marker.clear();
    *lock(&vm.state) = before;
    Ok(())
}
