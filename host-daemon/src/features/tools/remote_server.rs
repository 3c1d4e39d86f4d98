//! The destination's side of [`super::remote`]: serves the tools of a VM's earlier hosts.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use yagura_api::channel::Channel;
use yagura_api::peer::tool_reply::Reply;
use yagura_api::peer::tool_request::Request;
use yagura_api::peer::{ToolGrant, ToolReply, ToolRequest};

use super::standing::Tools;
use super::wake_time;
use crate::host::error::Error;
use crate::host::sync::{block_on, spawn_thread};
use crate::vm::instance::Vm;
use crate::vm::registry::Registry;
use crate::vm::sessions::SessionResources;

const CLAIM_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The source waits longer than this for a reply, and then asks again.
const PROXY_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves one connection. It blocks.
pub fn serve(registry: &Registry, tools: &Tools, mut channel: Channel, peer: SocketAddr) {
    let Ok(ToolRequest { vm: name, session, request: Some(request) }) = channel.receive() else {
        return;
    };
    let is_here = |vm: &Arc<Vm>| vm.name() == name && !vm.sessions.has_departed();
    let Some(vm) = registry.all_live().into_iter().find(is_here) else {
        let gone =
            Reply::Refused("the VM no longer runs on the host that it was migrated to".into());
        let moved = registry.departures.get(&name).map(|it| Reply::MovedTo(it.address()));
        return refuse(&mut channel, moved.unwrap_or(gone));
    };
    match request {
        Request::Attach(_) => serve_session(&vm, channel, session, peer),
        Request::Lane(lane) => match block_on(open_lane(&vm, session, lane)) {
            Ok(calls) => relay(channel, Reply::Accepted(true), calls),
            Err(error) => refuse(&mut channel, Reply::Unavailable(error.to_string())),
        },
        Request::Release(_) => {
            vm.sessions.abandon(session);
            reply(&mut channel, Reply::Accepted(true));
        }
        Request::StandingTool(tool) => {
            let Some(_claim) = tools.claim(vm.name(), &tool) else {
                return refuse(&mut channel, Reply::Refused("it already runs the tool".into()));
            };
            let is_accepted = reply(&mut channel, Reply::Accepted(true));
            let is_over = || vm.sessions.has_departed() || vm.sessions.is_closed();
            while is_accepted && !is_over() && !channel.has_message_within(CLAIM_POLL_INTERVAL) {}
        }
    }
}

/// Returns whether it was sent.
fn reply(channel: &mut Channel, reply: Reply) -> bool {
    channel.send(&ToolReply { reply: Some(reply) }, &[]).is_ok()
}

fn refuse(channel: &mut Channel, refusal: Reply) {
    reply(channel, refusal);
}

async fn open_lane(vm: &Vm, session: u64, lane: u32) -> Result<OwnedFd, Error> {
    let link = vm.wait_for_proxy(PROXY_TIMEOUT).await?;
    link.join(session, Some(lane)).await.map_err(|error| Error::Link(vm.name().into(), error))
}

/// Returns when either end has closed.
fn relay(mut channel: Channel, first: Reply, stream: OwnedFd) {
    // The tunnel only reads, writes and shuts down, which works on any stream socket.
    let stream = UnixStream::from(stream);
    if stream.set_read_timeout(None).and(stream.set_write_timeout(None)).is_ok()
        && reply(&mut channel, first)
    {
        let _ = channel.tunnel(&stream, &|_| {});
    }
}

fn serve_session(vm: &Arc<Vm>, mut channel: Channel, session: u64, peer: SocketAddr) {
    let admit = async {
        let link = vm.wait_for_proxy(PROXY_TIMEOUT).await?;
        Ok::<_, Error>((link, vm.sessions.admit(session, false)?))
    };
    let (link, mut ticket) = match block_on(admit) {
        Ok(admitted) => admitted,
        Err(error) => return refuse(&mut channel, Reply::Unavailable(error.to_string())),
    };
    tracing::info!(target: "audit", vm = vm.name(), %peer, what = "attach a tool from another host", allowed = true, "audit");
    let events = match session {
        // The source opens the first lane again, in a tunnel of its own.
        0 => block_on(link.open_session(ticket.id)).map(|[_, events]| events),
        _ => block_on(link.join(session, None)),
    };
    let mut keeps_worker = true;
    match events.and_then(|events| Ok((events.as_fd().try_clone_to_owned()?, events))) {
        Err(error) => refuse(&mut channel, Reply::Unavailable(error.to_string())),
        Ok((handle, events)) => {
            let spin_us = wake_time(vm).as_micros() as u32;
            let granted = Reply::Granted(ToolGrant { session: ticket.id, spin_us });
            let (is_open, relayed) = oneshot::channel::<()>();
            let _ = spawn_thread("tool-tunnel", move || {
                relay(channel, granted, events);
                drop(is_open);
            });
            keeps_worker = block_on(async {
                tokio::select! {
                    _ = relayed => true,
                    end = ticket.ended() => end.is_resumable,
                }
            });
            let _ = rustix::net::shutdown(handle, rustix::net::Shutdown::Both);
        }
    }
    vm.sessions.finish(ticket, SessionResources::default(), keeps_worker);
}
