//! Connects a tool's session to its worker, on this host or on the one that the VM has moved to.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use yagura_guest_ram::MappingGrant;
use yagura_wire::RESUME_TIMEOUT;
use yagura_wire::lease::Granted;

use super::remote::{RemoteError, RemoteSession, RemoteVm};
use super::wake_time;
use crate::host::error::Error;
use crate::vm::instance::Vm;
use crate::vm::registry::{Location, Registry};
use crate::vm::sessions::{End, SessionResources, Ticket};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const REMOTE_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub enum Route {
    Local(Arc<Vm>, Ticket),
    Remote(RemoteVm, RemoteSession),
}

/// What a tool is given when it attaches.
pub struct Connection {
    pub route: Route,
    pub terms: Granted,
    pub calls: OwnedFd,
    pub events: OwnedFd,
    pub ram_file: Option<MappingGrant>,
}

/// `session` is zero for a new one. Waits while the VM is between two hosts.
pub async fn connect(
    registry: &Registry,
    name: &str,
    session: u64,
    wants_ram: bool,
) -> Result<Connection, Error> {
    let deadline = Instant::now() + RESUME_TIMEOUT;
    loop {
        let (error, delay) = match registry.locate(name) {
            Location::Here(vm) => match connect_here(&vm, session, wants_ram).await {
                Err(error) if session != 0 || vm.is_migrating() => (error, RETRY_INTERVAL),
                outcome => return outcome,
            },
            Location::Departed(departure) if session != 0 || departure.is_followed() => {
                let vm = RemoteVm { config: registry.config.clone(), name: name.into(), departure };
                let error = match connect_remote(&vm, session).await {
                    Ok(connection) => return Ok(connection),
                    Err(error) => error,
                };
                let why = Error::Refused(format!("{name}: {error}"));
                match error {
                    RemoteError::Refused(_) => return Err(why),
                    RemoteError::Unavailable(_) => (why, REMOTE_RETRY_INTERVAL),
                    RemoteError::Moved(address) => {
                        // Otherwise the VM is on its way back, and the address is this host's.
                        if !registry
                            .all_live()
                            .iter()
                            .any(|vm| vm.name() == name && vm.is_incoming())
                        {
                            vm.departure.redirect(address);
                        }
                        (why, RETRY_INTERVAL)
                    }
                }
            }
            _ => return Err(registry.live(name).err().unwrap_or_else(|| has_left(name))),
        };
        if Instant::now() > deadline {
            return Err(error);
        }
        sleep(delay).await;
    }
}

fn has_left(name: &str) -> Error {
    Error::NotRunning { vm: name.into(), state: "migrated. Run the tool on its new host".into() }
}

async fn connect_remote(vm: &RemoteVm, session: u64) -> Result<Connection, RemoteError> {
    let remote = vm.attach(session).await?;
    let (session, spin_us) = (remote.grant.session, remote.grant.spin_us);
    let calls = vm.open_lane(session, 0).await?;
    let events = remote.events.try_clone().map_err(|it| RemoteError::Refused(it.to_string()))?;
    let terms = Granted { spin_us, session, can_resume: true, may_pin: false };
    Ok(Connection {
        route: Route::Remote(vm.clone(), remote),
        terms,
        calls,
        events,
        ram_file: None,
    })
}

async fn connect_here(vm: &Arc<Vm>, session: u64, wants_ram: bool) -> Result<Connection, Error> {
    let link = tokio::select! {
        link = vm.wait_for_proxy(vm.config.proxy_timeout.get().0) => link?,
        () = vm.sessions.until_departed() => return Err(has_left(vm.name())),
    };
    let can_resume = link.status().borrow().as_ref().is_ok_and(|welcome| welcome.can_resume);
    let is_shared = vm.ram.shared().is_ok();
    let wants_ram = wants_ram && !vm.record().spec.is_opaque() && (is_shared || can_resume);
    let mut ticket = vm.sessions.admit(session, wants_ram)?;
    ticket.can_resume = can_resume;
    let (id, may_pin) = (ticket.id, ticket.uses_ram);
    let open = async {
        let ram_file = match may_pin && is_shared {
            true => Some(vm.sessions.grant_mapping(id).await?),
            false => None,
        };
        let link = vm.wait_for_proxy(Duration::ZERO).await?;
        let streams = match session {
            0 => link.open_session(id).await,
            // In this order, so that no wake-up is lost once the first lane answers.
            _ => match link.join(id, None).await {
                Ok(events) => link.join(id, Some(0)).await.map(|calls| [calls, events]),
                Err(error) => Err(error),
            },
        };
        Ok((streams.map_err(|error| Error::Link(vm.name().into(), error))?, ram_file))
    };
    let opened = tokio::select! {
        opened = open => opened,
        End { why, .. } = ticket.ended() => Err(Error::Refused(format!("{}: {why}", vm.name()))),
    };
    match opened {
        Ok(([calls, events], ram_file)) => {
            let spin_us = wake_time(vm).as_micros() as u32;
            let terms = Granted { spin_us, session: id, can_resume, may_pin };
            Ok(Connection {
                route: Route::Local(vm.clone(), ticket),
                terms,
                calls,
                events,
                ram_file,
            })
        }
        Err(error) => {
            vm.sessions.finish(ticket, SessionResources::default(), session != 0);
            Err(error)
        }
    }
}

impl Connection {
    pub fn fds(&self) -> Vec<std::os::fd::BorrowedFd<'_>> {
        let ram_file = self.ram_file.as_ref().map(AsFd::as_fd);
        [self.calls.as_fd(), self.events.as_fd()].into_iter().chain(ram_file).collect()
    }
}

/// Opens further lanes, while the [`Route`] is being watched for its end.
pub enum LaneOpener {
    Local(Arc<Vm>),
    Remote(RemoteVm),
}

impl LaneOpener {
    pub async fn open(&self, session: u64, lane: u32) -> Result<OwnedFd, String> {
        match self {
            Self::Remote(vm) => {
                vm.open_lane(session, lane).await.map_err(|error| error.to_string())
            }
            Self::Local(vm) => {
                let link = vm.link.as_ref().ok_or("the VM has no link")?;
                link.join(session, Some(lane)).await.map_err(|error| error.to_string())
            }
        }
    }
}

impl Route {
    pub fn lane_opener(&self) -> LaneOpener {
        match self {
            Self::Local(vm, _) => LaneOpener::Local(vm.clone()),
            Self::Remote(vm, _) => LaneOpener::Remote(vm.clone()),
        }
    }

    /// Returns when the session must end, or attach again.
    pub async fn ended(&mut self) -> End {
        match self {
            Self::Local(_, ticket) => ticket.ended().await,
            Self::Remote(_, session) => {
                let _ = (&mut session.closed).await;
                End { why: "the connection to the VM's new host was closed", is_resumable: true }
            }
        }
    }

    pub async fn finish(self, resources: SessionResources, keeps_worker: bool) {
        match self {
            Self::Local(vm, ticket) => vm.sessions.finish(ticket, resources, keeps_worker),
            Self::Remote(vm, session) if !keeps_worker => vm.release(session.grant.session).await,
            Self::Remote(..) => {}
        }
    }
}
