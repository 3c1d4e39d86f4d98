//! One VM whose QEMU is alive.
//!
//! ```text
//! arriving --> running               see `migration`
//! running <--> paused                by another program; Yagura never undoes that, and its own
//!                                    short pauses do not count
//! running --> rebooting --> running  only while a tool maps guest memory
//! running --> (power-off, stop, crash) --> gone
//! ```
//!
//! Only the [`Supervisor`] handles QEMU's events and changes the state.

mod hardware;
pub mod heartbeat;
mod supervisor;
pub mod vcpu_times;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout};
use yagura_guest_link::{Link, Transport};
use yagura_guest_ram::{Backing, GuestRam};
use yagura_qemu::args::VmDir;
use yagura_qemu::spec::{self, LinkKind};
use yagura_qemu::{Event, Process, Qmp};

use self::hardware::Hardware;
use self::heartbeat::Heartbeat;
pub use self::supervisor::Supervisor;
use crate::adopt::inhibit::{Cause, Inhibitor};
use crate::console::Console;
use crate::error::{About, Error};
use crate::file_cache::FileCache;
use crate::introspection::Introspector;
use crate::paging::Paging;
use crate::record::{PendingMigration, Record};
use crate::sched::{Holds, SignalJournal, Signals};
use crate::tool_sessions::{ResumeMarker, ToolSessions};
use crate::watch::{self, Watch};
use crate::{Config, block_on, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    Paused { by_fault: bool },
    Rebooting,
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused { .. } => "paused",
            Self::Rebooting => "rebooting",
        }
    }
}

pub struct Vm {
    pub config: Arc<Config>,
    name: String,
    record: Mutex<Arc<Record>>,
    /// Held while the record is saved, which readers need not wait for.
    saving: Mutex<()>,
    pub dir: VmDir,
    pub qmp: Qmp,
    pub ram: Arc<GuestRam>,
    pub hardware: Hardware,
    pub heartbeat: Heartbeat,
    pub introspector: Introspector,
    pub link: Option<Link>,
    /// `None` for an adopted VM, whose console belongs to its owner.
    pub console: Option<Console>,
    pub inhibitor: Inhibitor,
    /// Held while a proxy is put into the guest, or taken out.
    pub delivering: tokio::sync::Mutex<()>,
    /// Ends the supervision of the VM, and leaves it running.
    pub released: Notify,
    pub sessions: ToolSessions,
    pub file_cache: FileCache,
    pub paging: Paging,
    pub holds: Holds,
    pub signals: Signals,
    pub watch: Watch,
    pub process: Arc<Process>,
    state: Mutex<State>,
    forced_off: AtomicBool,
    resets: AtomicU64,
}

impl Vm {
    /// Takes charge of a QEMU, whether just started or found running.
    pub async fn manage(
        config: Arc<Config>,
        record: Record,
        dir: VmDir,
        process: Arc<Process>,
    ) -> Result<Supervisor, Error> {
        let backing = record.open_ram(&process)?;
        let paging =
            block_in_place(|| Paging::resume(&config, &record, process.clone(), &backing))?;
        let pager = paging.pager();
        let managed = async {
            let supervisor = Self::connect(config, record, dir, process, backing, paging).await?;
            if supervisor.vm.record().migration.is_none() {
                block_in_place(|| supervisor.vm.sync_ram_sharing());
                block_in_place(|| supervisor.vm.start_evicting(0))?;
            }
            supervisor.vm.refresh_state().await;
            Ok(supervisor)
        };
        // There must never be two pagers, and there may be another attempt.
        managed
            .await
            .inspect_err(|_| pager.iter().for_each(|pager| block_in_place(|| pager.stop())))
    }

    async fn connect(
        config: Arc<Config>,
        record: Record,
        dir: VmDir,
        process: Arc<Process>,
        backing: Backing,
        paging: Paging,
    ) -> Result<Supervisor, Error> {
        let name = record.spec.name.clone();
        let (qmp, events) = match &record.adopted {
            Some(_) => loop {
                let monitor = record.monitor(&dir).await;
                // The pager keeps serving a split domain while libvirt is unreachable.
                if monitor.is_ok()
                    || paging.pager().is_none()
                    || timeout(Duration::from_secs(1), process.exited()).await.is_ok()
                {
                    break monitor;
                }
            },
            None => Qmp::new(process.monitor(&dir).await.about(&name)?).await,
        }
        .about(&name)?;
        let regions = match &record.adopted {
            Some(adopted) => adopted.memory.regions(),
            None => qmp.ram_regions().await.about(&name)?,
        };
        let ram = match record.spec.is_opaque() {
            true => GuestRam::opaque(backing),
            false => GuestRam::new(backing, regions).about(&name)?,
        };
        let ram = Arc::new(ram);
        // Before anything is evicted.
        let signals =
            Signals::new(SignalJournal::reopen(&name, &dir, &ram, (&qmp, &process)).await?);
        let console = match record.adopted {
            Some(_) => None,
            None => Some(Console::connect(&dir).await?),
        };

        watch::end_pause(&dir, &qmp).await.about(&name)?;
        let marker = ResumeMarker::new(&dir);
        let (state, missed) = match (&*qmp.status().await.about(&name)?, marker.exists()) {
            ("running", _) => (State::Running, None),
            ("prelaunch", true) => {
                qmp.run("cont").await.map(|_| (State::Running, None)).about(&name)?
            }
            // QEMU does not keep the cause. A reboot taken for a power-off would be the worse
            // error.
            ("shutdown", reset) if record.adopted.is_none() => {
                (State::Running, Some(Event::Shutdown { reset }))
            }
            (status, _) => (State::Paused { by_fault: status.ends_with("-error") }, None),
        };
        // An adopted VM can be given its device later.
        let future_transport =
            record.adopted.as_ref().map(|_| Transport::Serial(dir.serial_link()));
        let link = record
            .transport(&dir)
            .or(future_transport)
            .map(|transport| Link::start(&name, transport, config.proxy));
        let (state, forced_off, sessions) =
            (Mutex::new(state), AtomicBool::new(false), ToolSessions::new(marker));
        let vm = Self {
            config,
            name,
            record: Arc::new(record).into(),
            saving: Mutex::default(),
            paging,
            holds: Holds::default(),
            signals,
            dir,
            qmp,
            ram,
            hardware: Hardware::default(),
            heartbeat: Heartbeat::default(),
            introspector: Introspector::default(),
            link,
            console,
            inhibitor: Inhibitor::default(),
            delivering: tokio::sync::Mutex::default(),
            released: Notify::new(),
            sessions,
            file_cache: FileCache::default(),
            watch: Watch::default(),
            process,
            state,
            forced_off,
            resets: AtomicU64::new(0),
        };
        Ok(Supervisor { vm: Arc::new(vm), events, missed })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn record(&self) -> Arc<Record> {
        lock(&self.record).clone()
    }

    /// Blocks until the change is on disk.
    pub fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<(), Error> {
        let _guard = lock(&self.saving);
        let mut record = Record::clone(&self.record());
        change(&mut record);
        record.save(&self.dir).map(|()| *lock(&self.record) = record.into())
    }

    /// Permanently replaces a vhost-user link with a serial one. It blocks.
    pub fn swap_link(&self) -> Result<(), Error> {
        block_on(self.sessions.close_for_migration(self))?;
        block_on(self.qmp.swap_link(&self.record().spec, &self.dir)).about(self.name())?;
        self.change_record(|record| {
            record.spec.link = spec::Link { kind: LinkKind::Serial, ..Default::default() }
        })?;
        self.link.iter().for_each(|link| link.switch_to(Transport::Serial(self.dir.serial_link())));
        self.sessions.reopen();
        Ok(())
    }

    /// The processes that root in the guest has announced as containing no secrets.
    pub fn announced(&self) -> Vec<(u32, u64)> {
        let welcome = self.link.as_ref().and_then(|link| link.status().borrow().clone().ok());
        welcome
            .iter()
            .flat_map(|welcome| &welcome.announced)
            .map(|one| (one.pid, one.start_ticks))
            .collect()
    }

    /// If QEMU has died, returns its own error output instead of `error`, which is then only a
    /// consequence.
    pub async fn prefer_qemu_error(&self, error: yagura_qemu::Error) -> Error {
        let output = self.process.exit_message(&self.dir).await;
        Error::Qemu(self.name().into(), output.map_or(error, yagura_qemu::Error::Migration))
    }

    /// How many times the VM has been reset. A reset invalidates all that was known about the
    /// guest.
    pub fn resets(&self) -> u64 {
        self.resets.load(Ordering::SeqCst)
    }

    pub fn is_incoming(&self) -> bool {
        matches!(self.record().migration, Some(PendingMigration::In(_)))
    }

    pub fn require_readable(&self) -> Result<(), Error> {
        match self.record().spec.is_opaque() {
            true => Err(Error::Opaque(self.name().into())),
            false => Ok(()),
        }
    }

    /// Reads an adopted VM's state from QEMU, at the start and after events may have been missed.
    async fn refresh_state(&self) {
        if self.record().adopted.is_none() {
            return;
        }
        let guard = self.signals.lock_pauses().await;
        // libvirt may have disconnected in the middle of a watcher's pause.
        let _ = watch::end_pause(&self.dir, &self.qmp).await;
        let status = self.qmp.status().await.unwrap_or_default();
        drop(guard);
        let paused = State::Paused { by_fault: status.ends_with("-error") };
        *lock(&self.state) = if status == "running" { State::Running } else { paused };
        self.set_inhibited(Cause::Paused, status != "running").await;
        if !self.is_incoming() {
            self.poll_migration_status().await;
        }
    }

    pub fn is_running(&self) -> bool {
        self.state() == State::Running
    }

    fn state(&self) -> State {
        *lock(&self.state)
    }

    /// Returns a message if the RAM folder is full. QEMU does not report that cause itself.
    fn ram_dir_full_message(&self) -> Option<String> {
        let file = self.ram.shared().ok()?.path();
        let full = yagura_guest_ram::free_bytes(file).ok()? < 1 << 20;
        full.then(|| {
            format!(
                "{} is full, so the guest could not get its memory",
                crate::preflight::folder_of(file)
            )
        })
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
        if let Some(pager) = self.paging.pager() {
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

    /// The link, once the proxy can be expected to answer.
    pub async fn wait_for_proxy(&self, time_limit: Duration) -> Result<&Link, Error> {
        let link = self.link.as_ref().ok_or_else(|| Error::NoLink(self.name().into()))?;
        if self.record().is_unlinked() {
            return Err(Error::LinkNotPlugged(self.name().into()));
        }
        let up = link.wait_until_up(Instant::now() + time_limit).await;
        match self.state() {
            State::Running => up.map(|_| link).map_err(|e| Error::Link(self.name().into(), e)),
            state => Err(Error::NotRunning { vm: self.name().into(), state: state.name().into() }),
        }
    }

    /// Presses the power button, and forces the VM off after `grace`. Returns whether force was
    /// needed.
    pub async fn stop(&self, grace: Duration) -> bool {
        let graceful = async {
            self.qmp.run("system_powerdown").await.ok();
            self.process.exited().await;
        };
        if !grace.is_zero()
            && self.state() == State::Running
            && timeout(grace, graceful).await.is_ok()
        {
            return false;
        }
        self.forced_off.store(true, Ordering::Relaxed);
        if let Some(domain) = self.qmp.domain() {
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
            self.sessions.wait_until_unmapped(self).await;
            self.sessions.clean_up(self).await;
        })
        .await;
    }

    fn reset_link(&self) {
        if let Some(link) = &self.link {
            link.reset();
        }
    }
}
