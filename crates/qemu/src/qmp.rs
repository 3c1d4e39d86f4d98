//! A client for QEMU's monitor: on its socket, or by way of libvirt.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, mpsc, watch};
use yagura_guest_ram::{GuestAddress, Region};
use yagura_libvirt::{Domain, Notice, State};

use crate::{Error, args, mtree};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Event {
    /// The guest has stopped, to be powered off or, if reboots are held, reset.
    Shutdown {
        reset: bool,
    },
    Reset,
    /// It is `ours` if [`Qmp::pause`] has caused it.
    Stop {
        ours: bool,
    },
    Resume,
    /// Whether anyone's migration or save is under way. QEMU says so only if it was told to.
    Copied(bool),
    /// Whether events go unseen from now on, because libvirt is away.
    Blind(bool),
    /// The guest closed the proxy's serial port.
    LinkClosed,
    /// Memory, a vCPU or a device may have come or gone.
    Hotplug,
}

pub type Events = mpsc::UnboundedReceiver<Event>;

struct Turn {
    writer: OwnedWriteHalf,
    replies: mpsc::UnboundedReceiver<Value>,
    last_id: u64,
}

/// What QEMU's events have said of a migration.
#[derive(Default)]
pub(crate) struct News {
    pub status: String,
    pub last_stop: Option<SystemTime>,
    /// What that was when the migration began.
    pub stop_before: Option<SystemTime>,
}

enum Way {
    Socket(Mutex<Turn>),
    Libvirt(Arc<Domain>),
}

/// Makes sense of QEMU's events.
struct Listener {
    events: mpsc::UnboundedSender<Event>,
    news: watch::Sender<News>,
    expects_stop: Arc<AtomicBool>,
}

pub struct Qmp {
    way: Way,
    expects_stop: Arc<AtomicBool>,
    pub(crate) news: watch::Receiver<News>,
    pub(crate) has_drain_node: AtomicBool,
}

/// Sends a few descriptors with the first of `bytes`.
pub fn send_with_fds(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

impl Qmp {
    fn by(way: Way) -> (Self, Listener, Events) {
        let ((events, heard), (news, known)) =
            (mpsc::unbounded_channel(), watch::channel(News::default()));
        let expects_stop = Arc::new(AtomicBool::new(false));
        let listener = Listener { events, news, expects_stop: expects_stop.clone() };
        (Self { way, expects_stop, news: known, has_drain_node: false.into() }, listener, heard)
    }

    pub async fn new(socket: UnixStream) -> Result<(Self, Events), Error> {
        let ((reader, writer), (reply_to, replies)) =
            (socket.into_split(), mpsc::unbounded_channel());
        let (qmp, listener, events) =
            Self::by(Way::Socket(Turn { writer, replies, last_id: 0 }.into()));
        tokio::spawn(sort(reader, reply_to, listener));
        qmp.run("qmp_capabilities").await?;
        Ok((qmp, events))
    }

    pub async fn connect(path: &std::path::Path) -> Result<(Self, Events), Error> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        Self::new(UnixStream::connect(path).await.map_err(named)?).await
    }

    /// It asks nothing of QEMU yet, which libvirt would not allow of a domain that is arriving.
    pub async fn through(domain: Arc<Domain>) -> Result<(Self, Events), Error> {
        let mut notices = domain.listen().await?;
        let (qmp, listener, events) = Self::by(Way::Libvirt(domain));
        tokio::spawn(async move {
            while let Some(notice) = tokio::select! {
                notice = notices.recv() => notice,
                () = listener.news.closed() => None,
            } {
                match notice {
                    Notice::Event(message) => listener.hear(&message),
                    other => _ = listener.events.send(Event::Blind(matches!(other, Notice::Lost))),
                }
            }
        });
        Ok((qmp, events))
    }

    pub fn domain(&self) -> Option<&Arc<Domain>> {
        if let Way::Libvirt(domain) = &self.way { Some(domain) } else { None }
    }

    /// Runs a command that takes no arguments.
    pub async fn run(&self, command: &str) -> Result<Value, Error> {
        self.execute(command, json!({})).await
    }

    pub async fn execute(&self, command: &str, arguments: Value) -> Result<Value, Error> {
        self.exchange(command, arguments, &[]).await
    }

    /// Gives QEMU a descriptor, under a name.
    pub async fn pass_fd(&self, name: &str, fd: BorrowedFd<'_>) -> Result<(), Error> {
        self.exchange("getfd", json!({ "fdname": name }), &[fd]).await.map(drop)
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
        let mut reply = match &self.way {
            Way::Socket(turn) => Self::converse(&mut *turn.lock().await, request, fds).await?,
            Way::Libvirt(domain) => {
                // libvirt keeps its own account of this, and its locks on the disks follow that.
                let reply = match command {
                    "cont" => domain.resume().await.map(|()| Value::Null),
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

    async fn converse(
        turn: &mut Turn,
        mut request: Value,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Value, Error> {
        turn.last_id += 1;
        let id = turn.last_id;
        request["id"] = id.into();
        let line = format!("{request}\n");
        let exchange = async {
            let socket: &UnixStream = turn.writer.as_ref();
            let send = || send_with_fds(socket, line.as_bytes(), fds);
            let sent = socket.async_io(Interest::WRITABLE, send).await.ok()?;
            turn.writer.write_all(&line.as_bytes()[sent..]).await.ok()?;
            // Replies to commands that were given up on are passed over.
            loop {
                let reply = turn.replies.recv().await?;
                if reply["id"] == id {
                    return Some(reply);
                }
            }
        };
        let reply = tokio::time::timeout(PATIENCE, exchange).await;
        let timed_out = |_| match request["execute"].as_str().unwrap_or_default() {
            "qmp_capabilities" => Error::Silent,
            command => Error::Timeout(PATIENCE, format!("answer {command}")),
        };
        reply.map_err(timed_out)?.ok_or(Error::Closed)
    }

    /// QEMU's name for the run state, such as `running`, `paused` or `shutdown`.
    pub async fn status(&self) -> Result<String, Error> {
        let Some(domain) = self.domain() else {
            return Ok(self.run("query-status").await?["status"]
                .as_str()
                .unwrap_or_default()
                .into());
        };
        let status = match domain.state().await? {
            State::Running => "running",
            State::Paused | State::InTransit => "paused",
            State::IoError => "io-error",
            State::Asleep => "suspended",
            State::Off => "shutdown",
        };
        Ok(status.into())
    }

    /// Returns false if the VM stood still already, and so is not ours to resume. Only for a QEMU that
    /// nobody else controls: see [`crate::Freeze`].
    pub async fn pause(&self) -> Result<bool, Error> {
        let before = self.news.borrow().last_stop;
        self.expects_stop.store(true, SeqCst);
        let stopped = self.run("stop").await;
        let is_ours = stopped.map(|_| self.news.borrow().last_stop != before);
        self.expects_stop.fetch_and(matches!(is_ours, Ok(true)), SeqCst);
        is_ours
    }

    /// Makes a reboot stop the VM with [`Event::Shutdown`], or just happen.
    pub async fn hold_reboots(&self, hold: bool) -> Result<(), Error> {
        let action = if hold { "shutdown" } else { "reset" };
        self.execute("set-action", json!({ "reboot": action })).await.map(drop)
    }

    /// Resets a VM that has stopped for a reboot, leaving it paused. Reboots must not be held.
    pub async fn reset(&self) -> Result<(), Error> {
        self.run("system_reset").await?;
        // The reset happens a moment after the command returns.
        while self.status().await? == "shutdown" {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// Where the RAM file lies in the guest's address space.
    pub async fn ram_regions(&self) -> Result<Vec<Region>, Error> {
        Ok(mtree::regions(&self.human("info mtree -f").await?, args::RAM_ID))
    }

    /// Each vCPU's CR3.
    pub async fn page_tables(&self) -> Result<Vec<GuestAddress>, Error> {
        Ok(self.cpus().await?.into_iter().map(|(tables, _)| tables).collect())
    }

    /// Each vCPU's CR3 and instruction pointer.
    pub async fn cpus(&self) -> Result<Vec<(GuestAddress, u64)>, Error> {
        let registers = self.human("info registers -a").await?;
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
        self.news.borrow().last_stop
    }

    /// Runs a command that only the human monitor has.
    pub(crate) async fn human(&self, line: &str) -> Result<String, Error> {
        let text = self.execute("human-monitor-command", json!({ "command-line": line })).await?;
        Ok(text.as_str().unwrap_or_default().into())
    }
}

pub(crate) fn is_under_way(migration_status: &str) -> bool {
    !["", "none", "completed", "failed", "cancelled"].contains(&migration_status)
}

async fn sort(reader: OwnedReadHalf, replies: mpsc::UnboundedSender<Value>, listener: Listener) {
    let mut lines = BufReader::new(reader).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        match serde_json::from_slice::<Value>(&line) {
            Ok(message) if message["event"].is_string() => listener.hear(&message),
            Ok(message) => _ = replies.send(message),
            Err(_) => {}
        }
    }
}

impl Listener {
    fn hear(&self, message: &Value) {
        let text = |key: &str| message["data"][key].as_str().unwrap_or_default();
        let event = match message["event"].as_str().unwrap_or_default() {
            "SHUTDOWN" => Event::Shutdown { reset: text("reason").ends_with("-reset") },
            "RESET" => Event::Reset,
            "STOP" => {
                let part = |unit| message["timestamp"][unit].as_u64().unwrap_or(0);
                let at = Duration::from_secs(part("seconds"))
                    .saturating_add(Duration::from_micros(part("microseconds")));
                self.news
                    .send_modify(|news| news.last_stop = SystemTime::UNIX_EPOCH.checked_add(at));
                Event::Stop { ours: self.expects_stop.swap(false, SeqCst) }
            }
            "MIGRATION" => {
                self.news.send_modify(|news| {
                    news.status = text("status").into();
                    if news.status == "setup" {
                        news.stop_before = news.last_stop;
                    }
                });
                Event::Copied(is_under_way(text("status")))
            }
            "RESUME" => Event::Resume,
            "ACPI_DEVICE_OST" | "DEVICE_DELETED" | "MEMORY_DEVICE_SIZE_CHANGE" => Event::Hotplug,
            "VSERPORT_CHANGE"
                if text("id").ends_with("yagura-link") && message["data"]["open"] == false =>
            {
                Event::LinkClosed
            }
            _ => return,
        };
        let _ = self.events.send(event);
    }
}
