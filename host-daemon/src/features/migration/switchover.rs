//! The source's downtime: has the hypervisor stop the guest and save its devices, and sends the last
//! pages while guest memory is exactly as the saved devices left it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tokio::runtime::Handle;
use tokio::sync::Notify;
use yagura_api::peer::DeviceState;
use yagura_migration::protocol::{self, Result};
use yagura_migration::send::{Sender, Unconfirmed};
use yagura_vmm::{DeviceStream, LibvirtMigration, Saved};

use crate::host::error::{About, Error};
use crate::host::sync::block_on;
use crate::vm::instance::Vm;
use crate::vm::pause_journal::Reason;

pub struct Switchover<'a> {
    pub vm: &'a Vm,
    pub destination: &'a str,
    pub send: &'a mut dyn FnMut(DeviceState) -> Result<()>,
}

impl Switchover<'_> {
    fn error(&self, error: yagura_migration::Error) -> Error {
        protocol::Error::sending(self.vm.name(), self.destination, error).into()
    }

    fn timeout(&self) -> Duration {
        self.vm.config.switchover_timeout.get().0
    }

    /// Relays the hypervisor's stream: to its end, or with `until_saved` until all devices are saved.
    fn relay(
        &mut self,
        devices: &mut dyn DeviceStream,
        must_buffer: &AtomicBool,
        until_saved: bool,
    ) -> Result<(), Error> {
        let (start, timeout) = (Instant::now(), self.timeout());
        loop {
            let (data, saved) = devices.next_piece_within(start, timeout).about(self.vm.name())?;
            if data.is_empty() {
                return Ok(());
            }
            // ROMs and video memory come first, while the guest still runs, and can be loaded at
            // once.
            (self.send)(DeviceState { data, held: must_buffer.load(SeqCst) })?;
            if until_saved && saved == Saved::All {
                return Ok(());
            }
        }
    }

    /// Sends the last pages, and then the rest of the stream.
    fn finish(
        &mut self,
        devices: &mut dyn DeviceStream,
        sender: &mut Sender,
        unconfirmed: Unconfirmed,
    ) -> Result<(), Error> {
        sender.finish(unconfirmed).map_err(|error| self.error(error))?;
        self.relay(devices, &AtomicBool::new(true), false)
    }

    /// For a VM that Yagura started. Returns when the guest stopped.
    pub fn of_own_vm(&mut self, sender: &mut Sender) -> Result<Option<SystemTime>, Error> {
        let (vmm, name, runtime) = (&self.vm.vmm, self.vm.name(), Handle::current());
        let mut devices = block_on(vmm.start_outgoing()).about(name)?;
        let (must_buffer, all_saved) = (AtomicBool::new(false), Notify::new());
        let stop = async {
            let stopped_at = vmm.wait_until_stopped().await?;
            must_buffer.store(true, SeqCst);
            tokio::select! {
                answer = vmm.save_devices() => answer.map(|()| stopped_at),
                () = all_saved.notified() => Ok(stopped_at),
            }
        };
        let shared = &*sender;
        let (stopped_at, unconfirmed) = thread::scope(|scope| {
            let stopper = scope.spawn(move || {
                // If stopping fails, the relay must not keep waiting.
                let cancel = |_: &_| _ = runtime.block_on(vmm.cancel_migration());
                runtime.block_on(stop).inspect_err(cancel).map(|at| (at, shared.confirm()))
            });
            self.relay(&mut *devices, &must_buffer, true).inspect_err(|_| devices.abandon())?;
            all_saved.notify_one();
            stopper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).about(name)
        })?;
        self.finish(&mut *devices, sender, unconfirmed)?;
        block_on(vmm.wait_until_migrated()).about(name).map(|()| stopped_at)
    }

    /// For a libvirt domain. `earlier_stop` is the guest's last stop before it was found running.
    /// Returns when the guest stopped, and the cookie for the destination's libvirt.
    pub fn of_domain(
        &mut self,
        sender: &mut Sender,
        migration: LibvirtMigration,
        earlier_stop: Option<SystemTime>,
    ) -> Result<(Option<SystemTime>, Vec<u8>), Error> {
        let (cookie, vm) = (self.through_libvirt(sender, migration), self.vm);
        // If another program has suspended the domain meanwhile, the pause is that program's.
        if vm.pauses.journal.contains(Reason::Migration)
            && block_on(vm.vmm.stop_before_migration()) > earlier_stop
        {
            vm.pauses.journal.remove(Reason::Migration);
        }
        Ok((vm.vmm.last_stop(), cookie?))
    }

    /// libvirt pauses the domain and saves its devices without waiting for the daemon, so the
    /// destination buffers the whole stream.
    fn through_libvirt(
        &mut self,
        sender: &mut Sender,
        migration: LibvirtMigration,
    ) -> Result<Vec<u8>, Error> {
        let (vm, timeout) = (self.vm, self.timeout());
        // The stream is relayed in two steps.
        let started = vm.vmm.start_libvirt_migration(migration, timeout.saturating_mul(2));
        let (mut devices, header, perform_task) = block_on(started).about(vm.name())?;
        let relayed = (|| {
            (self.send)(DeviceState { data: header, held: true })?;
            self.relay(&mut *devices, &AtomicBool::new(true), true)?;
            let unconfirmed = sender.confirm();
            self.finish(&mut *devices, sender, unconfirmed)
        })();
        // If the stream failed, libvirt would end its job and could allow a snapshot before QEMU is
        // rolled back.
        if relayed.as_ref().is_err_and(|error| !matches!(error, Error::Vmm(..))) {
            devices.discard(timeout);
        }
        drop(devices);
        combine(relayed, block_on(perform_task)?.about(vm.name())).map(|((), cookie)| cookie)
    }
}

/// Of the errors in reading a domain's stream and in libvirt's Perform call, returns the cause.
pub fn combine<T, U>(read: Result<T, Error>, performed: Result<U, Error>) -> Result<(T, U), Error> {
    match (read, performed) {
        (Ok(read), performed) => Ok((read, performed?)),
        (Err(timeout @ Error::Vmm(_, yagura_vmm::Error::Timeout(_))), _) => Err(timeout),
        // If the stream has failed, libvirt knows why.
        (Err(Error::Vmm(..)), Err(error)) | (Err(error), _) => Err(error),
    }
}
