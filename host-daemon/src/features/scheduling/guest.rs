//! A VM as the scheduler sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use yagura_introspect::{Activity, Fault, GuestOs, Identity, Meter};
use yagura_scheduler::{
    Guest, GuestEvent, HostTime, ManualHoldChange, ProcessId, ProcessInfo, Role,
};
use yagura_wire::hold::{self, TICK_NS};
use yagura_wire::link::Process;

use super::async_meter::AsyncMeter;
use super::forecast::Forecast;
use super::holds::{self, Holds};
use super::probe::Probe;
use super::signals::{HoldRequest, Signals};
use crate::host::commands::MeterCommand;
use crate::host::error::{About, Error};
use crate::vm::instance::Vm;
use crate::vm::vcpu_times::VcpuTimes;

/// The longest that one reading may take.
const READ_TIMEOUT: Duration = Duration::from_millis(100);

/// How many readings may fail in ten seconds.
const MAX_FAILURES: usize = 8;
const HOTPLUG_DELAY: Duration = Duration::from_millis(500);

pub struct ScheduledVm {
    vm: Arc<Vm>,
    /// The VM's reset count when the meter was created. After another reset, its pids refer to
    /// other processes.
    resets: u64,
    meter: Box<dyn Meter>,
    /// Set if the VM's memory is opaque.
    forecast: Option<Forecast>,
    running_ns: u64,
    /// Set if the VM's processes are held through its memory.
    signal_os: Option<Arc<dyn GuestOs>>,
    vcpus: VcpuTimes,
    failures: Vec<Instant>,
    /// Reports why this guest can no longer be read.
    lost: Option<oneshot::Sender<Error>>,
}

impl ScheduledVm {
    /// The receiver wakes when the guest can no longer be read, or when this value is dropped.
    pub async fn new(
        vm: &Arc<Vm>,
        command: MeterCommand,
        is_slow: &Arc<AtomicBool>,
    ) -> Result<(Self, oneshot::Receiver<Error>), Error> {
        let resets = vm.resets();
        let (meter, signal_os): (Box<dyn Meter>, _) = if vm.record().spec.is_opaque() {
            (Box::new(Probe::start(vm, command(&vm.config.run_dir, vm.name())).await?), None)
        } else {
            let os = vm.introspector.os().await?;
            is_slow.fetch_or(vm.ram.is_paged(), Ordering::Relaxed);
            (
                Box::new(AsyncMeter::new(os.clone().meter().about(vm.name())?, is_slow.clone())),
                holds::is_through_memory(vm).then_some(os),
            )
        };
        let (lost, gone) = oneshot::channel();
        Ok((
            Self {
                vm: vm.clone(),
                resets,
                meter,
                forecast: vm.record().spec.is_opaque().then(Forecast::default),
                running_ns: 0,
                signal_os,
                vcpus: VcpuTimes::default(),
                failures: Vec::new(),
                lost: Some(lost),
            },
            gone,
        ))
    }

    fn is_lost(&self) -> bool {
        self.lost.is_none() || self.vm.resets() != self.resets
    }
}

fn profile(
    Identity { pid, start_ns, ppid, uid, name, resource_group: cgroup, in_kernel }: Identity,
) -> ProcessInfo {
    let role = match hold::is_exempt(pid, &name) {
        _ if in_kernel || hold::is_yagura_process(&name) => Role::System,
        true => Role::Exempt,
        false => Role::Ordinary,
    };
    let (name, cgroup) =
        (String::from_utf8_lossy(&name).into(), String::from_utf8_lossy(&cgroup).into());
    ProcessInfo { id: ProcessId { pid, start_ns }, ppid, uid, name, cgroup, role }
}

impl Guest for ScheduledVm {
    fn host_time(&mut self) -> HostTime {
        let time = self.vcpus.read(&self.vm);
        self.running_ns = time.running_ns;
        time
    }

    fn poll_events(&mut self, now: Instant, fresh: bool, events: &mut Vec<GuestEvent>) -> bool {
        let mut report = |activity| {
            events.push(match activity {
                Activity::Seen(identity) => GuestEvent::Seen(profile(identity)),
                Activity::Ran { pid, ns, runnable } => GuestEvent::Ran { pid, ns, runnable },
                Activity::Ended { pid } => GuestEvent::Ended { pid },
            });
        };
        let read = match self.is_lost() {
            true => Err(yagura_introspect::Error::NoKernel),
            false => self.meter.read(now, Instant::now() + READ_TIMEOUT, fresh, &mut report),
        };
        self.forecast.iter_mut().for_each(|forecast| forecast.amend(self.running_ns, events));
        let error = match read {
            Ok(()) => return true,
            Err(yagura_introspect::Error::Fault(Fault::Deadline)) if fresh => return false,
            Err(error) => error,
        };
        // One slow walk on a busy host must not discard the CPU accounting, and the manual holds
        // with it.
        self.failures.retain(|&at| now < at + Duration::from_secs(10));
        // Nor must hot-plugged memory, which the guest uses a moment before QEMU's event reports
        // it.
        let is_unknown_memory = matches!(error, yagura_introspect::Error::Fault(Fault::NotRam(_)));
        if is_unknown_memory {
            self.vm.hardware.may_have_changed();
        }
        if !is_unknown_memory || self.failures.last().is_none_or(|&at| now > at + HOTPLUG_DELAY) {
            self.failures.push(now);
        }
        if self.failures.len() > MAX_FAILURES
            || matches!(
                error,
                yagura_introspect::Error::NoKernel | yagura_introspect::Error::MeterEnded
            )
        {
            events.push(GuestEvent::Restart);
            if self.signal_os.is_some() && self.lost.is_some() {
                self.vm
                    .subscriber::<Holds>()
                    .log_interruptions("the guest's processes cannot be read");
            }
            self.lost.take().map(|lost| lost.send(Error::Introspect(self.vm.name().into(), error)));
        }
        false
    }

    /// Once the guest cannot be read, the proxy's lease expires for all but the manual holds.
    fn hold(&mut self, processes: &[ProcessId]) {
        if let Some(os) = self.signal_os.clone() {
            let processes = processes
                .iter()
                .filter(|_| !self.is_lost())
                .map(|id| (id.pid, id.start_ns))
                .collect();
            let request =
                HoldRequest { os, resets: self.resets, processes, issued: Instant::now() };
            self.vm.subscriber::<Signals>().request(request);
        } else if !self.is_lost() {
            let process = |&id: &ProcessId| {
                let start_ticks = self.meter.visible_start_ns(id.pid, id.start_ns)? / TICK_NS;
                Some((id, Process { pid: id.pid, start_ticks }))
            };
            self.vm
                .subscriber::<Holds>()
                .request(self.resets, processes.iter().filter_map(process).collect());
        }
    }

    fn manual_holds(&self) -> Vec<ProcessId> {
        self.vm.subscriber::<Holds>().manual()
    }

    fn record_manual_hold(&mut self, change: ManualHoldChange) {
        self.vm.subscriber::<Holds>().record_change(change);
    }
}
