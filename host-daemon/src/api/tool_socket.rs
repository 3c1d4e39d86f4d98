//! The tool socket: one connection for each host process that is attached to a guest.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use rustix::net::{self, Shutdown};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use yagura_guest_ram::Access;
use yagura_vmm::Accel;
use yagura_wire::VERSIONS;
use yagura_wire::fds::{self, SendFlags};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::lease::answer::Answer as Reply;
use yagura_wire::lease::{Answer, Ask, Attach, Granted, Pin, Pinned, ask};

use crate::api::access::{Caller, WITHDRAWN};
use crate::api::daemon::Daemon;
use crate::features::tools::file_cache::FileCache;
use crate::host::error::Error;
use crate::vm::instance::Vm;
use crate::vm::sessions::{SessionResources, Ticket, ToolProcess};

const MAX_PINS: usize = 65_536;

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

async fn serve_tool(mut socket: UnixStream, daemon: Arc<Daemon>, operators: Option<u32>) {
    let Ok(caller) = Caller::from_socket(&socket, operators) else { return };
    let Ok(Ok(Some(ask::Ask::Attach(attach)))) =
        timeout(Duration::from_secs(30), receive(&mut socket)).await
    else {
        return;
    };
    let (vm, mut ticket) = match admit(&daemon, &caller, &attach).await {
        Ok(admitted) => admitted,
        Err(error) => return end_session(socket, error.to_string()),
    };
    let mut resources = SessionResources {
        tool: caller.pid.and_then(ToolProcess::open),
        ..SessionResources::default()
    };
    // A process that has the RAM file can also harm the host's side of the VM, which no grant
    // allows.
    match grant(&socket, &vm, &ticket, attach.copy || !caller.is_operator).await {
        Err(error) => end_session(socket, error.to_string()),
        Ok(streams) => {
            let _attached = caller.pid.and_then(|pid| daemon.tools.attached(pid));
            let why = tokio::select! {
                _ = answer_pins(&mut socket, &vm, &mut resources, caller.is_operator) => None,
                _ = ticket.revoked.changed() => None,
                () = caller.until_revoked(&daemon.config, vm.name()) => Some(WITHDRAWN),
            };
            end_session(socket, why.unwrap_or(*ticket.revoked.borrow()).into());
            // Wakes a thread of the tool that waits for the guest, and tells the worker at once.
            streams.iter().for_each(|stream| _ = net::shutdown(stream, Shutdown::Both));
        }
    }
    vm.sessions.finish(ticket, resources);
}

async fn admit(
    daemon: &Daemon,
    caller: &Caller,
    attach: &Attach,
) -> Result<(Arc<Vm>, Ticket), Error> {
    if !VERSIONS.contains(&attach.version) {
        return Err(Error::ShimVersion(attach.version));
    }
    caller.authorize_change(
        &daemon.config,
        &attach.vm,
        &format!("run {}", caller.command_line()),
    )?;
    let vm = daemon.registry.live(&attach.vm)?;
    vm.wait_for_proxy(daemon.config.proxy_timeout.get().0).await?;
    let ticket = vm.sessions.admit()?;
    Ok((vm, ticket))
}

/// Sends the tool its streams, and the RAM file unless it runs in copy mode. Returns the streams.
async fn grant(
    socket: &UnixStream,
    vm: &Vm,
    ticket: &Ticket,
    copy: bool,
) -> Result<[OwnedFd; 2], Error> {
    let link_error = |error| Error::Link(vm.name().into(), error);
    let copy = copy || vm.record().spec.is_opaque() || vm.ram.shared().is_err();
    let mapping_grant = if copy { None } else { Some(vm.sessions.grant_mapping(ticket).await?) };
    let link = vm.wait_for_proxy(Duration::ZERO).await?;
    let [calls, events] = link.open_session(ticket.id).await.map_err(link_error)?;
    // About what it costs to wake the worker: polling longer would lose more than it saves.
    let spin_us = if vm.record().accel == Accel::Kvm { 50 } else { 300 };
    let mut fds = vec![calls.as_fd(), events.as_fd()];
    fds.extend(mapping_grant.as_ref().map(AsFd::as_fd));
    let granted = encode(Reply::Granted(Granted { spin_us }));
    let sent = socket
        .async_io(Interest::WRITABLE, || fds::send(socket, &granted, &fds, SendFlags::empty()))
        .await;
    sent.map_err(Error::Serve)?;
    Ok([calls, events])
}

async fn answer_pins(
    socket: &mut UnixStream,
    vm: &Vm,
    resources: &mut SessionResources,
    may_pin: bool,
) -> Result<(), FrameError> {
    loop {
        match receive(socket).await? {
            Some(ask::Ask::Pin(pin)) if may_pin => {
                // On a split VM, it waits for the pages.
                let pinned = tokio::task::block_in_place(|| try_pin(vm, pin, resources));
                let reply = pinned.map_or_else(Reply::Denied, Reply::Pinned);
                socket.write_all(&encode(reply)).await?;
            }
            Some(ask::Ask::Unpin(id)) => _ = resources.pins.remove(&id),
            Some(ask::Ask::Keep(keep)) => {
                let (file, answer) = (
                    vm.subscriber::<FileCache>().file(keep.path, keep.version)?,
                    encode(Reply::Kept(true)),
                );
                let send = || fds::send(&*socket, &answer, &[file.as_fd()], SendFlags::empty());
                socket.async_io(Interest::WRITABLE, send).await?;
            }
            _ => return Ok(()),
        }
    }
}

fn try_pin(vm: &Vm, ask: Pin, resources: &mut SessionResources) -> Result<Pinned, String> {
    if resources.pins.len() >= MAX_PINS {
        return Err(format!("a process can map guest memory at most {MAX_PINS} times. Use --copy"));
    }
    let access = if ask.writable { Access::Write } else { Access::Read };
    let pin = vm.ram.pin(ask.frames.unwrap_or_default().runs(), access).map_err(|error| {
        tracing::warn!(vm = vm.name(), %error, "refused frames that the guest asked to have mapped into a tool");
        // The shim puts the VM's name in front.
        let why = error.to_string().replace(" VM`", &format!(" {}`", vm.name()));
        format!("cannot map guest memory into the tool: {why}")
    })?;
    let (offset, len) = pin.extents().iter().map(|extent| (extent.offset, extent.len)).unzip();
    resources.pins.insert(ask.id, pin);
    Ok(Pinned { offset, len })
}

async fn receive(socket: &mut UnixStream) -> Result<Option<ask::Ask>, FrameError> {
    let mut header = [0; frame::HEADER];
    socket.read_exact(&mut header).await?;
    let mut body = vec![0; frame::body_len(header, MAX_SMALL_FRAME)?];
    socket.read_exact(&mut body).await?;
    Ok(Ask::decode(&*body)?.ask)
}

fn encode(reply: Reply) -> Vec<u8> {
    frame::encode(&Answer { answer: Some(reply) })
}

/// Tells the tool why its session has ended, if it is still listening, and closes the socket.
fn end_session(socket: UnixStream, why: String) {
    let _ = fds::send(&socket, &encode(Reply::Ended(why)), &[], SendFlags::empty());
    // A QEMU that is being forked just now may hold a copy of the descriptor.
    let _ = net::shutdown(socket, Shutdown::Both);
}
