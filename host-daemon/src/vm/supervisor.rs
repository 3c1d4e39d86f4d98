//! Follows one QEMU's events, and runs all that lasts as long as it does.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use yagura_qemu::{Event, Events};

use super::{State, Vm, hardware, heartbeat};
use crate::adopt::aside::{self, Cause};
use crate::error::{About, Error};
use crate::{console, deliver, lock};

pub struct Supervisor {
    pub vm: Arc<Vm>,
    pub(super) events: Events,
    /// What happened while no daemon listened.
    pub(super) missed: Option<Event>,
}

impl Supervisor {
    /// Follows the VM until QEMU is gone, and returns why it is; or until it is released.
    pub async fn run(mut self) -> Option<String> {
        let (vm, mut powered_off) = (self.vm.clone(), false);
        tokio::select! {
            biased;
            () = vm.released.notified() => return None,
            () = self.follow(&mut powered_off) => {}
            never = aside::tend(&vm) => match never {},
            never = hardware::follow(&vm) => match never {},
            never = heartbeat::follow(&vm) => match never {},
            never = deliver::tend(&vm) => match never {},
            never = vm.holds.follow(&vm) => match never {},
            () = vm.loans.tend(&vm) => {}
            () = vm.paging.tend(&vm) => {}
            () = vm.signals.tend(&vm) => {}
            () = console::trim_logs(&vm.dir) => {}
            () = vm.process.exited() => {}
        }
        // Without its monitor QEMU is about to exit, and has no way back to us if it does not.
        vm.process.exited().await;
        vm.loans.close("the VM stopped");
        // Its threads end when they next look up, which a silent store can put off.
        vm.paging.pager().inspect(|pager| pager.signal_stop());
        let paging = vm.clone();
        tokio::task::spawn_blocking(move || paging.paging.stop());
        let words = vm.lack_of_room().unwrap_or_else(|| vm.dir.last_words());
        Some(match (vm.cut_off.load(Ordering::Relaxed), powered_off, words) {
            (true, ..) => "it was stopped".into(),
            _ if vm.qmp.domain().is_some() => {
                "libvirt no longer runs it here. It is adopted again when it does".into()
            }
            _ if vm.record().adopted.is_some() => "its QEMU has ended".into(),
            (_, true, _) => "it was shut down".into(),
            (.., words) if words.is_empty() => "QEMU was killed".into(),
            (.., words) => format!("QEMU exited: {words}"),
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
                    vm.step_aside(Cause::Paused, true).await;
                    let by_fault =
                        vm.qmp.status().await.is_ok_and(|status| status.ends_with("-error"));
                    *lock(&vm.state) = State::Paused { by_fault };
                }
                Event::Stop { .. } => {
                    let _not_ours = vm.signals.between_pauses().await;
                    let status = vm.qmp.status().await.unwrap_or_default();
                    if status != "running" {
                        *lock(&vm.state) = State::Paused { by_fault: status.ends_with("-error") };
                        vm.step_aside(Cause::Paused, true).await;
                    }
                }
                Event::Resume => {
                    *lock(&vm.state) = State::Running;
                    vm.step_aside(Cause::Paused, false).await;
                }
                Event::Copied(is_copied) => vm.step_aside(Cause::Copied, is_copied).await,
                Event::Blind(is_blind) => {
                    if !is_blind {
                        vm.take_stock().await;
                        vm.hardware.may_have_changed();
                    }
                    vm.step_aside(Cause::Blind, is_blind).await;
                }
                Event::LinkClosed => vm.reset_link(),
                Event::Hotplug => vm.hardware.may_have_changed(),
                Event::Reset => {
                    vm.hardware.may_have_changed();
                    vm.resets.fetch_add(1, Ordering::SeqCst);
                    vm.paging.forget_os();
                    vm.signals.wake();
                    vm.loans.recall("the guest rebooted");
                    vm.reset_link();
                    if vm.record().adopted.is_some() {
                        vm.loans.snatch(vm).await;
                    }
                }
                // What follows is its owner's business.
                Event::Shutdown { .. } if vm.record().adopted.is_some() => {
                    vm.loans.recall("the guest shut down")
                }
                Event::Shutdown { reset: true } if !vm.record().spec.never_reboots() => {
                    if let Err(error) = reboot(vm).await {
                        tracing::error!(%error, "cannot reboot");
                    }
                }
                Event::Shutdown { .. } => {
                    *powered_off = true;
                    vm.loans.close("the VM stopped");
                    vm.process.terminate().await;
                }
            }
        }
    }
}

/// Carries out a reboot that QEMU held for us, once nobody maps the old kernel's pages.
async fn reboot(vm: &Vm) -> Result<(), Error> {
    let before = std::mem::replace(&mut *lock(&vm.state), State::Rebooting);
    vm.loans.recall("the guest rebooted");
    vm.reset_link();
    let hold = vm.loans.reclaim(vm).await;
    let restart = async {
        vm.qmp.hold_reboots(false).await?;
        vm.qmp.reset().await?;
        match before {
            State::Paused { .. } => Ok(()),
            _ => vm.qmp.run("cont").await.map(drop),
        }
    };
    restart.await.about(vm.name())?;
    hold.clear();
    *lock(&vm.state) = before;
    Ok(())
}
