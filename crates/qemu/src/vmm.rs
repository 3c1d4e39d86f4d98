//! QEMU behind the traits of `yagura-vmm`, whether its monitor is a socket or is libvirt's.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use rustix::process::Signal;
use tokio::sync::Mutex;
use yagura_guest_ram::{GuestAddress, Hotplugged, Region};
use yagura_libvirt::Domain;
use yagura_vmm::spec::VmSpec;
use yagura_vmm::{
    Cause, DeviceInventory, DeviceMigration, DeviceStream, DiskMirror, Endpoint, Events,
    LibvirtMigration, Memory, MirrorProgress, PerformTask, Pinning, RamBlock, RamMapping,
    RamStream, Registers, Result, RunState, Serve, TopImage, VmDir, Vmm, VmmProcess,
};

use crate::freeze::Freeze;
use crate::incoming::IncomingStream;
use crate::libvirt_migration::try_migration_socket;
use crate::mapping::Mapping;
use crate::qtest::QtestClient;
use crate::{Error, Process, Qmp, trace};

struct Qemu {
    qmp: Qmp,
    process: Arc<Process>,
    dir: VmDir,
    /// QEMU accepts only one connection to it.
    qtest: Mutex<QtestClient>,
}

#[async_trait]
impl VmmProcess for Process {
    fn pid(&self) -> u32 {
        Process::pid(self)
    }

    fn start_stamp(&self) -> Result<String> {
        Ok(Process::start_stamp(self).map_err(Error::Io)?)
    }

    async fn connect(
        self: Arc<Self>,
        endpoint: Endpoint,
        dir: &VmDir,
    ) -> Result<(Arc<dyn Vmm>, Events)> {
        let (qmp, events) = match endpoint {
            Endpoint::Own => Qmp::new(self.monitor(dir).await?).await?,
            Endpoint::Socket(path) => Qmp::connect(&path).await?,
            Endpoint::Libvirt(domain) => Qmp::via_libvirt(domain).await?,
        };
        let qtest = QtestClient::new(dir).into();
        Ok((Arc::new(Qemu { qmp, process: self, dir: dir.clone(), qtest }), events))
    }

    async fn exited(&self) {
        Process::exited(self).await
    }

    async fn terminate(&self) {
        Process::terminate(self).await
    }

    fn kill(&self) {
        self.signal(Signal::KILL)
    }

    fn resident_bytes(&self) -> u64 {
        Process::resident_bytes(self)
    }

    fn threads(&self) -> Result<BTreeSet<u32>> {
        Ok(Process::threads(self).map_err(Error::Io)?)
    }

    fn shared_file(&self, len: u64) -> Result<PathBuf> {
        Ok(Process::shared_file(self, len).map_err(Error::Io)?)
    }

    fn ram_mapping(self: Arc<Self>, ram_file: &Path) -> Result<Box<dyn RamMapping>> {
        Ok(Box::new(Mapping::find(self, ram_file)?))
    }

    fn incoming_stream(
        &self,
        ram: Option<(&str, &[RamBlock])>,
    ) -> Result<Arc<dyn yagura_vmm::IncomingStream>> {
        Ok(Arc::new(IncomingStream::open(self, ram)?))
    }

    fn pinning(&self) -> Result<Pinning> {
        Ok(Process::pinning(self).map_err(Error::Io)?)
    }

    fn has_never_nested(&self) -> bool {
        Process::has_never_nested(self)
    }

    fn throttle(&self, vcpu_threads: &[u32], time: Duration) -> Result<()> {
        Ok(trace::pause_threads(vcpu_threads, time).map_err(Error::Io)?)
    }

    fn freeze(self: Arc<Self>, vcpu_threads: &[u32]) -> Result<yagura_vmm::Freeze> {
        Ok(Box::new(Freeze::new(&self, vcpu_threads).map_err(Error::Io)?))
    }

    fn freeze_with_registers(
        self: Arc<Self>,
        vcpu_threads: &[u32],
    ) -> Result<Option<(yagura_vmm::Freeze, Vec<Registers>)>> {
        let frozen = Freeze::with_registers(&self, vcpu_threads).map_err(Error::Io)?;
        Ok(frozen.map(|(freeze, registers)| (Box::new(freeze) as _, registers)))
    }
}

#[async_trait]
impl Vmm for Qemu {
    fn domain(&self) -> Option<&Arc<Domain>> {
        self.qmp.domain()
    }

    async fn state(&self) -> Result<RunState> {
        let status = self.qmp.status().await?;
        Ok(match &*status {
            "running" => RunState::Running,
            "paused" => RunState::Paused,
            "prelaunch" => RunState::NotStarted,
            "shutdown" => RunState::ShutDown,
            "postmigrate" => RunState::Migrated,
            _ if status.ends_with("-error") => RunState::Fault(status),
            _ => RunState::Other(status),
        })
    }

    fn last_stop(&self) -> Option<SystemTime> {
        self.qmp.last_stop()
    }

    async fn pause(&self) -> Result<bool> {
        Ok(self.qmp.pause().await?)
    }

    async fn resume(&self) -> Result<()> {
        Ok(self.qmp.resume().await?)
    }

    async fn press_power_button(&self) -> Result<()> {
        Ok(self.qmp.press_power_button().await?)
    }

    async fn request_reset(&self) -> Result<()> {
        Ok(self.qmp.request_reset().await?)
    }

    async fn defer_reboots(&self, defer: bool) -> Result<()> {
        Ok(self.qmp.defer_reboots(defer).await?)
    }

    async fn finish_deferred_reboot(&self) -> Result<()> {
        Ok(self.qmp.reset().await?)
    }

    async fn ram_regions(&self) -> Result<Vec<Region>> {
        Ok(self.qmp.ram_regions().await?)
    }

    async fn ram_layout(&self) -> Result<Memory> {
        Ok(self.qmp.memory(&self.process).await?)
    }

    async fn hotplugged_memory(&self) -> Result<Vec<Hotplugged>> {
        Ok(self.qmp.hotplugged_memory().await?)
    }

    async fn vcpu_threads(&self) -> Result<Vec<u32>> {
        Ok(self.qmp.vcpus().await?)
    }

    async fn registers(&self) -> Result<Vec<Registers>> {
        Ok(self.qmp.cpus().await?)
    }

    async fn interrupt(&self, vector: u8) {
        self.qtest.lock().await.send_interrupt(vector).await
    }

    async fn write_as_device(&self, address: GuestAddress, bytes: &[u8]) -> bool {
        self.qtest.lock().await.write(address.0, bytes).await
    }

    async fn can_nest(&self) -> Result<bool> {
        Ok(self.qmp.can_nest().await?)
    }

    async fn runs_nested_guests(&self) -> bool {
        self.qmp.runs_nested_guests().await
    }

    async fn is_in_nested_guest(&self) -> bool {
        self.qmp.is_in_nested_guest().await
    }

    async fn drain_nested_guests(&self) -> Result<Option<usize>> {
        Ok(self.qmp.drain_nested_guests().await?)
    }

    async fn drain_disks(&self) -> Result<()> {
        Ok(self.qmp.drain_disks().await?)
    }

    async fn end_drain(&self) {
        self.qmp.end_drain().await
    }

    async fn vhost_user_device(&self) -> Result<Option<String>> {
        Ok(self.qmp.vhost_user_device().await?)
    }

    async fn add_link(&self) -> Result<()> {
        Ok(self.qmp.add_link(&self.dir).await?)
    }

    async fn remove_link(&self) -> Result<()> {
        Ok(self.qmp.remove_link().await?)
    }

    async fn swap_link(&self, spec: &VmSpec) -> Result<()> {
        Ok(self.qmp.swap_link(spec, &self.dir).await?)
    }
}

#[async_trait]
impl DeviceMigration for Qemu {
    async fn inventory(&self, spec: &VmSpec) -> Result<DeviceInventory> {
        Ok(self.qmp.device_inventory(&spec.qemu_args).await?)
    }

    async fn is_migrating(&self) -> Result<bool> {
        Ok(self.qmp.is_migrating().await?)
    }

    async fn start_outgoing(&self) -> Result<Box<dyn DeviceStream>> {
        Ok(Box::new(self.qmp.start_outgoing().await?))
    }

    async fn wait_until_stopped(&self) -> Result<Option<SystemTime>> {
        Ok(self.qmp.wait_until_stopped().await?)
    }

    async fn save_devices(&self) -> Result<()> {
        Ok(self.qmp.save_devices().await?)
    }

    async fn start_libvirt_migration(
        &self,
        migration: LibvirtMigration<'_>,
        timeout: Duration,
    ) -> Result<(Box<dyn DeviceStream>, Vec<u8>, PerformTask)> {
        let (stream, header, perform_task) =
            self.qmp.start_libvirt_migration(&self.process, migration, timeout).await?;
        Ok((Box::new(stream), header, perform_task))
    }

    async fn start_libvirt_migration_with_ram(
        &self,
        migration: LibvirtMigration<'_>,
    ) -> Result<(Box<dyn RamStream>, Vec<u8>, PerformTask)> {
        let (stream, header, perform_task) =
            self.qmp.start_libvirt_migration_with_ram(&self.process, migration).await?;
        Ok((Box::new(stream), header, perform_task))
    }

    async fn set_downtime_limit(&self, limit: Duration) -> Result<()> {
        Ok(self.qmp.set_downtime_limit(limit).await?)
    }

    async fn try_migration_socket(&self) -> Result<()> {
        let Some(domain) = self.domain() else { return Ok(()) };
        Ok(try_migration_socket(domain, &self.process).await?)
    }

    async fn stop_before_migration(&self) -> Option<SystemTime> {
        self.qmp.stop_before_migration().await
    }

    async fn cancel_migration(&self) -> Result<()> {
        Ok(self.qmp.cancel_migration().await?)
    }

    async fn roll_back(&self) -> Result<()> {
        Ok(self.qmp.roll_back().await?)
    }

    async fn start_incoming(&self, late_disks: bool) -> Result<UnixStream> {
        Ok(self.qmp.start_incoming(late_disks).await?)
    }

    async fn wait_until_migrated(&self) -> Result<()> {
        Ok(self.qmp.wait_until_migrated().await?)
    }

    async fn explain_failed_load(&self, symptom: Cause) -> yagura_vmm::Error {
        let output = self.process.exit_message(&self.dir).await;
        yagura_vmm::Error::Failed(output.map_or(symptom, |output| Error::Migration(output).into()))
    }

    async fn announce_on_network(&self) -> Result<()> {
        Ok(self.qmp.announce_self().await?)
    }

    async fn end_migration(&self) -> Result<()> {
        Ok(self.qmp.end_migration().await?)
    }
}

#[async_trait]
impl DiskMirror for Qemu {
    async fn connect_mirror(&self, number: u32, serve: Serve<'_>) -> Result<()> {
        Ok(self.qmp.connect_mirror((&self.process, &self.dir), number, serve).await?)
    }

    async fn start_mirror(&self, number: u32, image: &TopImage, rate: Option<u64>) -> Result<()> {
        Ok(self.qmp.start_mirror(number, image, rate).await?)
    }

    async fn mirror_progress(&self, count: usize) -> Result<MirrorProgress> {
        Ok(self.qmp.mirror_progress(count).await?)
    }

    async fn finish_mirrors(&self, numbers: &[u32], timeout: Duration) -> Result<()> {
        Ok(self.qmp.finish_mirrors(numbers, timeout).await?)
    }
}
