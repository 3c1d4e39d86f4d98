//! The tool socket: one connection for each host process that is attached to a guest.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use rustix::net::{self, Shutdown};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_wire::fds::{self, SendFlags};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::lease::answer::Answer as Reply;
use yagura_wire::lease::{Answer, Ask, Attach, Granted, ask};
use yagura_wire::{MAX_LANES, VERSIONS};

use crate::api::access::{Caller, WITHDRAWN};
use crate::api::daemon::Daemon;
use crate::features::tools::connection::{self, Connection, LaneOpener};
use crate::features::tools::file_cache::FileCache;
use crate::features::tools::ram_access::RamAccess;
use crate::features::tools::wake_time;
use crate::host::error::Error;
use crate::vm::sessions::{End, SessionResources, ToolProcess};

/// How long a tool gets to take the rest of a reply, so that it can still be told why its session ends.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn serve(listener: UnixListener, daemon: Arc<Daemon>, operators: Option<u32>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => _ = tokio::spawn(serve_tool(socket, daemon.clone(), operators)),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a tool's connection. Check the daemon's limit on open files");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve_tool(socket: UnixStream, daemon: Arc<Daemon>, operators: Option<u32>) {
    let Ok(caller) = Caller::from_socket(&socket, operators) else { return };
    let mut socket = ToolSocket { socket, unsent: Vec::new() };
    let Ok(Ok(Some(ask::Ask::Attach(attach)))) =
        timeout(Duration::from_secs(30), socket.receive()).await
    else {
        return;
    };
    let connection = match admit(&daemon, &caller, &attach).await {
        Ok(connection) => connection,
        Err(error) => return socket.close_with(Reply::Ended(error.to_string())).await,
    };
    let tool = caller.pid.and_then(ToolProcess::open);
    let granted = socket.send(Reply::Granted(connection.terms), &connection.fds()).await;
    let Connection { mut route, terms, calls, events, ram_file } = connection;
    // Only the tool may keep the grant open.
    drop(ram_file);

    let _attached = caller.pid.and_then(|pid| daemon.tools.attached(pid));
    let (lanes, ram) = ([(0, calls)].into(), RamAccess::default());
    let mut lease = Lease { opener: route.lane_opener(), terms, lanes, ram };
    let end = tokio::select! {
        _ = async { granted?; lease.answer(&mut socket).await } => None,
        end = route.ended() => Some(end),
        () = caller.until_revoked(&daemon.config, &attach.vm) => {
            Some(End { why: WITHDRAWN, is_resumable: false })
        }
    };
    match end {
        Some(End { why, is_resumable: true }) => {
            socket.close_with(Reply::Interrupted(why.into())).await
        }
        end => socket.close_with(Reply::Ended(end.map_or("", |end| end.why).into())).await,
    }
    // Wakes the threads of the tool that wait for the guest, and tells the worker at once.
    lease.lanes.values().chain([&events]).for_each(|it| _ = net::shutdown(it, Shutdown::Both));
    let RamAccess { pins, relays } = lease.ram;
    if !relays.is_empty() {
        block_in_place(|| drop(relays));
    }
    let resources = SessionResources { _pins: pins, tool };
    route.finish(resources, end.is_some_and(|end| end.is_resumable)).await;
}

async fn admit(daemon: &Daemon, caller: &Caller, attach: &Attach) -> Result<Connection, Error> {
    if !VERSIONS.contains(&attach.version) {
        return Err(Error::ShimVersion(attach.version));
    }
    let verb = if attach.resume == 0 { "run" } else { "resume" };
    caller.authorize_change(
        &daemon.config,
        &attach.vm,
        &format!("{verb} {}", caller.command_line()),
    )?;
    // A process with access to guest RAM can also harm the host's side of the VM, which no grant allows.
    let wants_ram = !attach.copy && caller.is_operator;
    connection::connect(&daemon.registry, &attach.vm, attach.resume, wants_ram).await
}

/// What the daemon keeps for one attached tool.
struct Lease {
    opener: LaneOpener,
    terms: Granted,
    /// Each lane's stream.
    lanes: BTreeMap<u32, OwnedFd>,
    ram: RamAccess,
}

impl Lease {
    /// Returns when the tool has closed the connection, or asks for what it may not.
    async fn answer(&mut self, socket: &mut ToolSocket) -> Result<(), FrameError> {
        loop {
            let Some(ask) = socket.receive().await? else { return Ok(()) };
            let vm = if let LaneOpener::Local(vm) = &self.opener { Some(&**vm) } else { None };
            let with_fds = |fds| (Reply::Kept(true), fds);
            let answer = match (ask, vm.filter(|_| self.terms.may_pin)) {
                (ask::Ask::Pin(pin), Some(vm)) => {
                    block_in_place(|| self.ram.pin(vm, pin)).map(|it| (Reply::Pinned(it), vec![]))
                }
                // A pinned page is resident, so this does not wait.
                (ask::Ask::Read(read), Some(_)) => {
                    self.ram.read(&read).map(|it| (Reply::Data(it), vec![]))
                }
                (ask::Ask::ServeQueue(queue), Some(vm)) => {
                    let Some(calls) = self.lanes.get(&queue.lane) else { return Ok(()) };
                    block_in_place(|| self.ram.serve_queue(vm, queue, calls, wake_time(vm)))
                        .map(with_fds)
                }
                (ask::Ask::Unpin(id), _) => {
                    self.ram.pins.remove(&id);
                    continue;
                }
                (ask::Ask::Keep(keep), _) => {
                    let cached =
                        vm.map(|vm| vm.subscriber::<FileCache>().file(keep.path, keep.version));
                    Ok(with_fds(cached.transpose()?.into_iter().collect()))
                }
                (ask::Ask::OpenLane(lane), _) if (lane as usize) < MAX_LANES => {
                    match self.opener.open(self.terms.session, lane).await {
                        Ok(stream) => {
                            self.lanes.insert(lane, stream.try_clone()?);
                            Ok(with_fds(vec![stream]))
                        }
                        Err(why) => Err(why),
                    }
                }
                _ => return Ok(()),
            };
            let (reply, fds) = answer.unwrap_or_else(|why| (Reply::Denied(why), vec![]));
            socket.send(reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
        }
    }
}

struct ToolSocket {
    socket: UnixStream,
    /// The rest of a reply that has been sent in part.
    unsent: Vec<u8>,
}

impl ToolSocket {
    async fn receive(&mut self) -> Result<Option<ask::Ask>, FrameError> {
        let mut header = [0; frame::HEADER];
        self.socket.read_exact(&mut header).await?;
        let mut body = vec![0; frame::body_len(header, MAX_SMALL_FRAME)?];
        self.socket.read_exact(&mut body).await?;
        Ok(Ask::decode(&*body)?.ask)
    }

    /// If this is cancelled, the next call completes or omits the reply.
    async fn send(&mut self, reply: Reply, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_unsent().await?;
        let mut bytes = frame::encode(&Answer { answer: Some(reply) });
        let send = || fds::send(&self.socket, &bytes, fds, SendFlags::empty());
        let sent = self.socket.async_io(Interest::WRITABLE, send).await?;
        self.unsent = bytes.split_off(sent);
        self.send_unsent().await
    }

    async fn send_unsent(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let send = || fds::send(&self.socket, &self.unsent, &[], SendFlags::empty());
            let sent = self.socket.async_io(Interest::WRITABLE, send).await?;
            self.unsent.drain(..sent);
        }
        Ok(())
    }

    /// Tells the tool why its session has ended, if it is still listening.
    async fn close_with(mut self, reply: Reply) {
        let _ = timeout(LAST_REPLY_TIMEOUT, self.send(reply, &[])).await;
        // A QEMU that is being forked just now may hold a copy of the descriptor.
        let _ = net::shutdown(self.socket, Shutdown::Both);
    }
}
