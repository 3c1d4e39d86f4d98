//! Sends a domain whose pages come from the hypervisor's own stream. libvirt's job spans pre-copy and
//! the switchover, and the hypervisor decides when the one becomes the other.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::timeout;
use yagura_api::peer::DeviceState;
use yagura_migration::protocol::{self, Result};
use yagura_migration::send::{Machine, StreamSender, StreamSource};
use yagura_vmm::LibvirtMigration;

use super::switchover::combine;
use crate::host::error::{About, Error};
use crate::host::sync::block_on;
use crate::vm::instance::Vm;
use crate::vm::pause_journal::Reason;

/// How much of the devices' state goes in one message.
const PIECE_BYTES: usize = 256 << 10;
const JOB_END_TIMEOUT: Duration = Duration::from_secs(90);

pub struct StreamedDomain<'a> {
    vm: &'a Arc<Vm>,
    send: &'a mut dyn FnMut(DeviceState) -> Result<()>,
    /// How often the VM had been reset when its kernel was last seen running.
    resets: u64,
    limit_task: Option<JoinHandle<()>>,
}

impl StreamSource for StreamedDomain<'_> {
    fn send_device_memory(&mut self, data: Vec<u8>) -> yagura_migration::Result<()> {
        (self.send)(DeviceState { data, held: false }).map_err(|error| match error {
            protocol::Error::Exchange(_, error) => error,
            protocol::Error::Refused { why, .. } => yagura_migration::Error::Refused(why),
            error => yagura_migration::Error::Machine(error.to_string()),
        })
    }

    fn set_downtime_limit(&mut self, limit: Duration) {
        let (vmm, earlier) = (self.vm.vmm.clone(), self.limit_task.take());
        self.limit_task = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            // If this fails, pre-copy only takes longer.
            let _ = vmm.set_downtime_limit(limit).await;
        }));
    }

    fn was_reset(&self) -> bool {
        self.vm.resets() != self.resets
    }
}

impl<'a> StreamedDomain<'a> {
    pub fn new(
        vm: &'a Arc<Vm>,
        send: &'a mut dyn FnMut(DeviceState) -> Result<()>,
        resets: u64,
    ) -> Self {
        Self { vm, send, resets, limit_task: None }
    }

    /// Returns the cookie for the destination's libvirt.
    pub fn send(
        mut self,
        (sender, machine): (&mut StreamSender, &dyn Machine),
        migration: LibvirtMigration,
        destination: &str,
    ) -> Result<Vec<u8>, Error> {
        let (vm, name, time) = (self.vm, self.vm.name(), self.vm.config.switchover_timeout.get().0);
        let started = block_on(vm.vmm.start_libvirt_migration_with_ram(migration));
        let (mut stream, header, perform_task) = started.about(name)?;
        let relayed = (|| {
            (self.send)(DeviceState { data: header, held: false })?;
            sender.copy(machine, (&mut *stream, &mut self), time).map_err(|error| match error {
                yagura_migration::Error::Vmm(error) => Error::Vmm(name.into(), error),
                error => protocol::Error::sending(name, destination, error).into(),
            })?;
            let (state, was_running) = stream.device_state(time).about(name)?;
            for piece in state.chunks(PIECE_BYTES) {
                (self.send)(DeviceState { data: piece.into(), held: true })?;
            }
            Ok(was_running)
        })();
        drop(stream);
        self.limit_task.map(block_on);
        let awaited = "libvirt to end its migration job";
        let performed = block_on(timeout(JOB_END_TIMEOUT, perform_task));
        let late = |_| Error::Timeout { vm: name.into(), timeout: JOB_END_TIMEOUT, awaited };
        let performed = performed.map_err(late);
        let performed = performed.and_then(|joined| joined?.about(name));
        let (was_running, cookie) = combine(relayed, performed)?;
        // If another program has suspended the domain meanwhile, the pause is that program's.
        if !was_running {
            vm.pauses.journal.remove(Reason::Migration);
        }
        Ok(cookie)
    }
}
