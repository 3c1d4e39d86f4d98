//! One link to a guest's proxy, which reconnects by itself.
//!
//! The link keeps a control stream open, and is up while that is. Each session gets streams of its
//! own, which go to the tool's process, so no call passes through the daemon on vsock.

mod connect;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, SystemTime};

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use yagura_wire::backoff::Backoff;
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::link::{Hello, Order, Process, Processes, Program, Purpose, Welcome, order};
use yagura_wire::text::printable;
use yagura_wire::{VERSIONS, common_version};

use connect::Connector;
pub use connect::Transport;

const MIN_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    #[error("no proxy answers in the guest")]
    NoProxy,
    #[error(
        "the proxy supports protocol versions {0} to {1}, but this daemon supports {oldest} to {newest}",
        oldest = VERSIONS.start(),
        newest = VERSIONS.end()
    )]
    Version(u32, u32),
    #[error("the link to the proxy failed: {0}")]
    Failed(String),
}

impl From<FrameError> for LinkError {
    fn from(error: FrameError) -> Self {
        use io::ErrorKind::{ConnectionRefused, TimedOut, WouldBlock};
        match error {
            FrameError::Closed => Self::NoProxy,
            FrameError::Io(e) if matches!(e.kind(), ConnectionRefused | TimedOut | WouldBlock) => {
                Self::NoProxy
            }
            error => Self::Failed(error.to_string()),
        }
    }
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        FrameError::from(error).into()
    }
}

/// The proxy's latest status, with its text made printable, or why the link is down.
pub type Status = Result<Arc<Welcome>, LinkError>;

enum Command {
    Order(order::Order),
    Reset,
}

pub struct Link {
    connector: Arc<Connector>,
    status: watch::Sender<Status>,
    commands: mpsc::UnboundedSender<Command>,
    retry_now: Arc<Notify>,
    task: JoinHandle<()>,
}

impl Link {
    /// Starts connecting. `vm` is for the log, and `program` for a guest that asks for the proxy.
    pub fn start(vm: &str, transport: Transport, program: &'static [u8]) -> Self {
        let (connector, retry_now) = (Arc::new(Connector::new(transport)), Arc::new(Notify::new()));
        let status = watch::Sender::new(Err(LinkError::NoProxy));
        let (commands, inbox) = mpsc::unbounded_channel();
        let task = maintain_connection(
            vm.into(),
            (connector.clone(), program),
            status.clone(),
            inbox,
            retry_now.clone(),
        );
        Self { connector, status, commands, retry_now, task: tokio::spawn(task) }
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// If the link is down, retries now and resets the back-off.
    pub fn retry_now(&self) {
        self.retry_now.notify_one();
    }

    /// Waits for the link to be up, retrying without back-off meanwhile.
    pub async fn wait_until_up(&self, deadline: Instant) -> Status {
        let mut status = self.status();
        let retrying = async {
            while status.borrow_and_update().is_err() {
                self.retry_now();
                let _ = tokio::time::timeout(MIN_BACKOFF, status.changed()).await;
            }
        };
        let _ = timeout_at(deadline, retrying).await;
        self.status.borrow().clone()
    }

    /// Starts a worker in the guest, and returns its CALLS and EVENTS streams.
    pub async fn open_session(&self, session: u64) -> Result<[OwnedFd; 2], LinkError> {
        let connector = self.connector.clone();
        let open = move |purpose| open_stream(&connector, purpose, session).map(OwnedFd::from);
        blocking(move || Ok([open(Purpose::Calls)?, open(Purpose::Events)?])).await
    }

    /// Gives a worker a new CALLS stream for a lane or, without a lane, a new EVENTS stream.
    pub async fn join(&self, session: u64, lane: Option<u32>) -> Result<OwnedFd, LinkError> {
        let connector = self.connector.clone();
        blocking(move || {
            let stream = File::from(connector.connect()?);
            frame::write(&stream, &Hello { lane, ..Hello::new(Purpose::Join, session) })?;
            Ok(stream.into())
        })
        .await
    }

    /// Lets the guest end a session's worker and free its pages. If the link is down, the session
    /// is listed again in the next [`Welcome`].
    pub fn release(&self, session: u64) {
        let _ = self.commands.send(Command::Order(order::Order::Release(session)));
    }

    /// Asks the proxy to hold exactly these processes. It releases them unless this is repeated within the lease.
    pub fn hold(&self, all: Vec<Process>) {
        let _ = self.commands.send(Command::Order(order::Order::Hold(Processes { all })));
    }

    /// Waits until the proxy has carried out every order sent so far.
    pub async fn confirm(&self) -> Arc<Welcome> {
        let number = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut status = self.status();
        status.mark_unchanged();
        let _ = self.commands.send(Command::Order(order::Order::Confirm(number)));
        loop {
            let _ = status.changed().await;
            if let Some(welcome) = status
                .borrow_and_update()
                .clone()
                .ok()
                .filter(|welcome| welcome.confirmed >= number)
            {
                return welcome;
            }
        }
    }

    /// Asks a transient proxy to exit.
    pub fn dismiss(&self) {
        let _ = self.commands.send(Command::Order(order::Order::Dismiss(true)));
    }

    /// Offers the proxy a program to replace itself with. Returns when it has hung up.
    pub async fn upgrade(&self, program: &'static [u8]) -> Result<(), LinkError> {
        let connector = self.connector.clone();
        blocking(move || send_program(open_stream(&connector, Purpose::Upgrade, 0)?, program)).await
    }

    /// Reconnects over another transport.
    pub fn switch_to(&self, transport: Transport) {
        *self.connector.transport.lock().unwrap_or_else(PoisonError::into_inner) = transport;
        self.reset();
    }

    /// Reconnects, because the guest or its proxy has restarted.
    pub fn reset(&self) {
        self.status.send_modify(|status| *status = Err(LinkError::NoProxy));
        self.connector.reset();
        let _ = self.commands.send(Command::Reset);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, LinkError> + Send + 'static,
) -> Result<T, LinkError> {
    spawn_blocking(work).await.map_err(|error| LinkError::Failed(error.to_string()))?
}

fn open_stream(connector: &Connector, purpose: Purpose, session: u64) -> Result<File, LinkError> {
    let stream = File::from(connector.connect()?);
    frame::write(&stream, &Hello::new(purpose, session))?;
    Ok(stream)
}

/// Returns when the guest has hung up.
fn send_program(mut stream: File, program: &[u8]) -> Result<(), LinkError> {
    frame::write(&stream, &Program { file: program.into() })?;
    Ok(io::Read::read(&mut stream, &mut [0]).map(drop)?)
}

fn connect(connector: &Connector, program: &[u8]) -> Result<(File, Welcome), LinkError> {
    let stream = open_stream(connector, Purpose::Control, 0)?;
    match read_welcome(&stream)? {
        welcome if welcome.needs_program => {
            send_program(stream, program).and(Err(LinkError::NoProxy))
        }
        welcome => Ok((stream, welcome)),
    }
}

fn read_welcome(stream: &File) -> Result<Welcome, LinkError> {
    let mut welcome: Welcome = frame::read(stream, MAX_SMALL_FRAME)?;
    let (oldest, newest) = (welcome.oldest_version, welcome.newest_version);
    common_version(oldest, newest).ok_or(LinkError::Version(oldest, newest))?;
    welcome.kernel = printable(&welcome.kernel);
    welcome.proxy_version = printable(&welcome.proxy_version);
    welcome.hold_problem = printable(&welcome.hold_problem);
    welcome.sessions.truncate(1024);
    welcome.announced.truncate(1024);
    welcome.ending.truncate(4096);
    Ok(welcome)
}

async fn maintain_connection(
    vm: String,
    (connector, program): (Arc<Connector>, &'static [u8]),
    status: watch::Sender<Status>,
    mut commands: mpsc::UnboundedReceiver<Command>,
    retry_now: Arc<Notify>,
) {
    let mut backoff = Backoff::new(MIN_BACKOFF, MAX_BACKOFF);
    loop {
        // A new connection supersedes any commands still queued.
        while commands.try_recv().is_ok() {}
        let connector = connector.clone();
        let error = match blocking(move || connect(&connector, program)).await {
            Ok((stream, welcome)) => {
                tracing::info!(vm, kernel = welcome.kernel, "connected to the guest proxy");
                let since = Instant::now();
                status.send_modify(|status| *status = Ok(Arc::new(welcome)));
                let _ = serve(stream, &mut commands, &status).await;
                tracing::info!(vm, "disconnected from the guest proxy");
                // Keep backing off from a proxy that disconnects right after connecting.
                if since.elapsed() > MAX_BACKOFF {
                    backoff.reset();
                }
                LinkError::NoProxy
            }
            Err(error) => error,
        };
        status.send_modify(|status| *status = Err(error));
        tokio::select! {
            () = sleep(backoff.next_delay()) => {}
            () = retry_now.notified() => backoff.reset(),
        }
    }
}

/// Sends orders and receives status updates until the control stream ends.
async fn serve(
    stream: File,
    commands: &mut mpsc::UnboundedReceiver<Command>,
    status: &watch::Sender<Status>,
) -> Result<(), LinkError> {
    // SAFETY: the descriptor is owned, so it stays open and the same.
    let stream = unsafe { AsyncFd::register(stream).map_err(io::Error::from)? };
    let mut listen_from = Instant::now();
    loop {
        let command = tokio::select! {
            command = commands.recv() => command,
            ready = async { if listen_from > Instant::now() { sleep_until(listen_from).await } stream.readable().await } => {
                let peek = |_: &_| Ok(rustix::net::recv(&stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)?);
                if ready?.try_io(peek).is_ok() {
                    let stream = stream.get_ref().try_clone()?;
                    let welcome = Arc::new(blocking(move || read_welcome(&stream)).await?);
                    status.send_modify(|status| status.iter_mut().for_each(|old| *old = welcome.clone()));
                    // Rate-limit status updates, in case the proxy floods us.
                    listen_from = Instant::now() + MIN_BACKOFF; } continue;
            }
        };
        let Some(Command::Order(order)) = command else { return Ok(()) };
        if let order::Order::Confirm(_) = order {
            listen_from = Instant::now();
        }
        let order = frame::encode(&Order { order: Some(order) });
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if rustix::net::send(&stream, &order, flags) != Ok(order.len()) {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;

    use super::*;

    /// The link's status against a back end whose proxy always answers `answer`.
    async fn status_against(answer: Vec<u8>) -> Status {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("sock");
        let listener = UnixListener::bind(&path).unwrap();
        std::thread::spawn(move || {
            let mut open = Vec::new();
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).read_line(&mut String::new()).unwrap();
                let _ = stream.write_all(&[b"OK 1\n", &answer[..]].concat());
                open.push(stream);
            }
        });
        let link = Link::start("test", Transport::VhostUser(path), &[]);
        let mut status = link.status();
        status.wait_for(|status| *status != Err(LinkError::NoProxy)).await.unwrap().clone()
    }

    fn welcome(version: u32, kernel: &str) -> Vec<u8> {
        let (oldest_version, newest_version, kernel) = (version, version, kernel.into());
        frame::encode(&Welcome { oldest_version, newest_version, kernel, ..Welcome::default() })
    }

    #[tokio::test]
    async fn an_incompatible_proxy_is_reported_with_its_versions() {
        assert_eq!(status_against(welcome(99, "")).await, Err(LinkError::Version(99, 99)));
    }

    #[tokio::test]
    async fn oversized_frames_are_rejected_and_proxy_text_is_escaped() {
        let huge = status_against(vec![0xff; 4]).await.unwrap_err();
        assert!(huge.to_string().contains("exceeds the limit"), "{huge}");
        assert_eq!(status_against(welcome(1, "\x1b[2J")).await.unwrap().kernel, "\\u{1b}[2J");
    }
}
