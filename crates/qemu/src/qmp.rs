//! A client for QEMU's monitor: on its socket, or by way of libvirt.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, mpsc, watch};
use yagura_guest_ram::{GuestAddress, Region};
use yagura_libvirt::{Domain, MonitorNotice, State};
use yagura_vmm::{Event, Events};
use yagura_wire::fds::{self, SendFlags};

use crate::commands::{self, Command, EventMessage, EventName};
use crate::{Error, args, mtree};

pub(crate) const MONITOR_TIMEOUT: Duration = Duration::from_secs(30);

struct SocketSession {
    writer: OwnedWriteHalf,
    replies: mpsc::UnboundedReceiver<Value>,
    last_id: u64,
}

/// The state of a migration, according to QEMU's events.
#[derive(Default)]
pub(crate) struct MigrationState {
    pub status: String,
    pub last_stop: Option<SystemTime>,
    /// The value of `last_stop` when the migration began.
    pub stop_before: Option<SystemTime>,
}

enum Transport {
    Socket(Mutex<SocketSession>),
    Libvirt(Arc<Domain>),
}

/// Translates QEMU's events into [`Event`]s and updates the [`MigrationState`].
struct EventHandler {
    events: mpsc::UnboundedSender<Event>,
    migration: watch::Sender<MigrationState>,
    expects_stop: Arc<AtomicBool>,
}

pub struct Qmp {
    transport: Transport,
    expects_stop: Arc<AtomicBool>,
    pub(crate) migration: watch::Receiver<MigrationState>,
    pub(crate) has_drain_node: AtomicBool,
}

impl Qmp {
    fn with_transport(transport: Transport) -> (Self, EventHandler, Events) {
        let ((events, event_receiver), (migration, state_receiver)) =
            (mpsc::unbounded_channel(), watch::channel(MigrationState::default()));
        let expects_stop = Arc::new(AtomicBool::new(false));
        let handler = EventHandler { events, migration, expects_stop: expects_stop.clone() };
        (
            Self {
                transport,
                expects_stop,
                migration: state_receiver,
                has_drain_node: false.into(),
            },
            handler,
            event_receiver,
        )
    }

    pub async fn new(socket: UnixStream) -> Result<(Self, Events), Error> {
        let ((reader, writer), (reply_to, replies)) =
            (socket.into_split(), mpsc::unbounded_channel());
        let (qmp, handler, events) = Self::with_transport(Transport::Socket(
            SocketSession { writer, replies, last_id: 0 }.into(),
        ));
        tokio::spawn(read_messages(reader, reply_to, handler));
        qmp.call(commands::QmpCapabilities {}).await?;
        Ok((qmp, events))
    }

    pub async fn connect(path: &std::path::Path) -> Result<(Self, Events), Error> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        Self::new(UnixStream::connect(path).await.map_err(named)?).await
    }

    /// Sends no command to QEMU yet, since libvirt would refuse that during an incoming migration.
    pub async fn via_libvirt(domain: Arc<Domain>) -> Result<(Self, Events), Error> {
        let mut notices = domain.listen().await?;
        let (qmp, handler, events) = Self::with_transport(Transport::Libvirt(domain));
        tokio::spawn(async move {
            while let Some(notice) = tokio::select! {
                notice = notices.recv() => notice,
                () = handler.migration.closed() => None,
            } {
                match notice {
                    MonitorNotice::Event(message) => handler.handle(&message),
                    other => {
                        _ = handler
                            .events
                            .send(Event::EventsLost(matches!(other, MonitorNotice::Disconnected)))
                    }
                }
            }
        });
        Ok((qmp, events))
    }

    pub fn domain(&self) -> Option<&Arc<Domain>> {
        if let Transport::Libvirt(domain) = &self.transport { Some(domain) } else { None }
    }

    pub async fn call<C: Command>(&self, command: C) -> Result<C::Reply, Error> {
        self.call_with_fds(command, &[]).await
    }

    async fn call_with_fds<C: Command>(
        &self,
        command: C,
        fds: &[BorrowedFd<'_>],
    ) -> Result<C::Reply, Error> {
        Ok(commands::parse(&self.exchange(C::NAME, command.arguments(), fds).await?))
    }

    /// Gives QEMU a descriptor, under a name.
    pub async fn pass_fd(&self, name: &str, fd: BorrowedFd<'_>) -> Result<(), Error> {
        self.call_with_fds(commands::Getfd { fdname: name }, &[fd]).await.map(drop)
    }

    async fn exchange(
        &self,
        command: &str,
        arguments: Value,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Value, Error> {
        let request = json!({ "execute": command, "arguments": arguments });
        let refused =
            |reason: &str| Error::Refused { command: command.into(), reason: reason.into() };
        let mut reply = match &self.transport {
            Transport::Socket(session) => {
                Self::execute_on_socket(&mut *session.lock().await, request, fds).await?
            }
            Transport::Libvirt(domain) => {
                // libvirt tracks the run state itself, and its disk locks depend on that.
                let reply = match command {
                    commands::Cont::NAME => domain.resume().await.map(|()| Value::Null),
                    _ => domain.monitor(&request).await,
                };
                reply.map_err(|error| match error {
                    yagura_libvirt::Error::Refused { message, .. } => refused(&message),
                    error => error.into(),
                })?
            }
        };
        match reply["error"]["desc"].as_str() {
            Some(reason) => Err(refused(reason)),
            None => Ok(reply["return"].take()),
        }
    }

    async fn execute_on_socket(
        session: &mut SocketSession,
        mut request: Value,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Value, Error> {
        session.last_id += 1;
        let id = session.last_id;
        request["id"] = id.into();
        let line = format!("{request}\n");
        let exchange = async {
            let socket: &UnixStream = session.writer.as_ref();
            let send = || fds::send(socket, line.as_bytes(), fds, SendFlags::empty());
            let sent = socket.async_io(Interest::WRITABLE, send).await.ok()?;
            session.writer.write_all(&line.as_bytes()[sent..]).await.ok()?;
            // Skip replies to commands that timed out or were cancelled.
            loop {
                let reply = session.replies.recv().await?;
                if reply["id"] == id {
                    return Some(reply);
                }
            }
        };
        let reply = tokio::time::timeout(MONITOR_TIMEOUT, exchange).await;
        let timed_out = |_| match request["execute"].as_str().unwrap_or_default() {
            commands::QmpCapabilities::NAME => Error::MonitorUnresponsive,
            command => Error::Timeout(MONITOR_TIMEOUT, format!("answer {command}")),
        };
        reply.map_err(timed_out)?.ok_or(Error::Closed)
    }

    /// QEMU's name for the run state, such as `running`, `paused` or `shutdown`.
    pub async fn status(&self) -> Result<String, Error> {
        let Some(domain) = self.domain() else {
            return Ok(self.call(commands::QueryStatus {}).await?.status);
        };
        let status = match domain.state().await? {
            State::Running => "running",
            State::Paused | State::InTransit => "paused",
            State::IoError => "io-error",
            State::Suspended => "suspended",
            State::Off => "shutdown",
        };
        Ok(status.into())
    }

    /// Returns false if the VM was already paused, and so is not ours to resume. Only for a QEMU that no
    /// other program controls: see [`yagura_vmm::VmmProcess::freeze`].
    pub async fn pause(&self) -> Result<bool, Error> {
        let before = self.migration.borrow().last_stop;
        self.expects_stop.store(true, SeqCst);
        let stopped = self.stop().await;
        let is_ours = stopped.map(|()| self.migration.borrow().last_stop != before);
        self.expects_stop.fetch_and(matches!(is_ours, Ok(true)), SeqCst);
        is_ours
    }

    /// Pauses the VM. Unlike with [`Self::pause`], the [`Event::Stop`] is not marked as ours.
    pub async fn stop(&self) -> Result<(), Error> {
        self.call(commands::Stop {}).await.map(drop)
    }

    pub async fn resume(&self) -> Result<(), Error> {
        self.call(commands::Cont {}).await.map(drop)
    }

    /// Asks the guest to shut down, which it may ignore.
    pub async fn press_power_button(&self) -> Result<(), Error> {
        self.call(commands::SystemPowerdown {}).await.map(drop)
    }

    /// Unlike [`Self::reset`], does not wait for the reset to happen.
    pub async fn request_reset(&self) -> Result<(), Error> {
        self.call(commands::SystemReset {}).await.map(drop)
    }

    /// With `defer`, a reboot stops the VM with [`Event::Shutdown`]. Without, it resets the VM at once.
    pub async fn defer_reboots(&self, defer: bool) -> Result<(), Error> {
        let action = if defer { "shutdown" } else { "reset" };
        self.call(commands::SetAction { reboot: action }).await.map(drop)
    }

    /// Resets a VM that has stopped for a reboot, leaving it paused. Reboots must not be deferred.
    pub async fn reset(&self) -> Result<(), Error> {
        self.request_reset().await?;
        // The reset happens a moment after the command returns.
        while self.status().await? == "shutdown" {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// Where the RAM file lies in the guest's address space.
    pub async fn ram_regions(&self) -> Result<Vec<Region>, Error> {
        Ok(mtree::regions(&self.hmp("info mtree -f").await?, args::RAM_ID))
    }

    /// Each vCPU's CR3 and instruction pointer.
    pub async fn cpus(&self) -> Result<Vec<(GuestAddress, u64)>, Error> {
        let registers = self.hmp("info registers -a").await?;
        let values = |names: &'static [&str]| {
            let pairs = registers.split_whitespace().filter_map(|word| word.split_once('='));
            pairs
                .filter(|(name, _)| names.contains(name))
                .filter_map(|(_, hex)| u64::from_str_radix(hex, 16).ok())
        };
        Ok(values(&["CR3"]).map(GuestAddress).zip(values(&["RIP", "EIP"])).collect())
    }

    /// When the VM last stopped, for whatever reason.
    pub fn last_stop(&self) -> Option<SystemTime> {
        self.migration.borrow().last_stop
    }

    /// Runs a command that only the human monitor has.
    pub(crate) async fn hmp(&self, line: &str) -> Result<String, Error> {
        self.call(commands::HumanMonitorCommand { command_line: line }).await
    }
}

pub(crate) fn is_under_way(migration_status: &str) -> bool {
    !["", "none", "completed", "failed", "cancelled"].contains(&migration_status)
}

async fn read_messages(
    reader: OwnedReadHalf,
    replies: mpsc::UnboundedSender<Value>,
    handler: EventHandler,
) {
    let mut lines = BufReader::new(reader).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        match serde_json::from_slice::<Value>(&line) {
            Ok(message) if message["event"].is_string() => handler.handle(&message),
            Ok(message) => _ = replies.send(message),
            Err(_) => {}
        }
    }
}

impl EventHandler {
    fn handle(&self, message: &Value) {
        let EventMessage { event, data, timestamp } = commands::parse(message);
        let event = match event {
            EventName::Shutdown => Event::Shutdown { reset: data.reason.ends_with("-reset") },
            EventName::Reset => Event::Reset,
            EventName::Stop => {
                let at = Duration::from_secs(timestamp.seconds)
                    .saturating_add(Duration::from_micros(timestamp.microseconds));
                self.migration.send_modify(|migration| {
                    migration.last_stop = SystemTime::UNIX_EPOCH.checked_add(at)
                });
                Event::Stop { ours: self.expects_stop.swap(false, SeqCst) }
            }
            EventName::Migration => {
                self.migration.send_modify(|migration| {
                    migration.status.clone_from(&data.status);
                    if migration.status == "setup" {
                        migration.stop_before = migration.last_stop;
                    }
                });
                Event::Migrating(is_under_way(&data.status))
            }
            EventName::Resume => Event::Resume,
            EventName::AcpiDeviceOst
            | EventName::DeviceDeleted
            | EventName::MemoryDeviceSizeChange => Event::Hotplug,
            EventName::VserportChange
                if data.id.ends_with("yagura-link") && data.open == Some(false) =>
            {
                Event::LinkClosed
            }
            EventName::VserportChange | EventName::Other => return,
        };
        let _ = self.events.send(event);
    }
}
