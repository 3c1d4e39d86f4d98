//! The daemon's part: it serves joins, and sends and receives the member list.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use yagura_api::channel::Channel;
use yagura_api::identity::{Authority, Identity};
use yagura_api::setup::applicant::Credential;
use yagura_api::setup::{JoinReply, JoinRequest, Member, Members, MembersReply, SignedMembers};
use yagura_wire::backoff::Backoff;
use yagura_wire::text::printable;

use super::address::Address;
use super::ca_host::CaHost;
use super::error::Error;
use super::files;
use crate::host::config::Config;
use crate::host::error::Error as HostError;
use crate::host::members::{self, Lock};
use crate::host::sync::lock;

/// How soon the daemon notices what `yagura setup` and `yagura revoke` have written.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

pub struct Membership {
    config: Arc<Config>,
    identity: Identity,
    /// The newest version of the list that each host has acknowledged.
    acknowledged: Mutex<BTreeMap<String, u64>>,
}

impl Membership {
    pub fn start(config: Arc<Config>, identity: Identity) -> Result<Arc<Self>, HostError> {
        let membership = Arc::new(Self { config, identity, acknowledged: Mutex::default() });
        let checked = membership.clone();
        let thread = thread::Builder::new().name("members".into());
        thread.spawn(move || checked.keep_current()).map_err(HostError::Thread)?;
        Ok(membership)
    }

    fn keep_current(&self) {
        let mut backoff = Backoff::new(CHECK_INTERVAL, MAX_RETRY_DELAY);
        let (mut version, mut next_attempt, mut last_error) = (0, Instant::now(), None);
        loop {
            self.config.update_names();
            let outcome = self.refresh().and_then(|list| {
                let Some(list) = list else { return Ok(()) };
                let is_new = std::mem::replace(&mut version, list.version) != list.version;
                if is_new {
                    backoff.reset();
                }
                if is_new || Instant::now() >= next_attempt {
                    for (host, error) in self.send(&list, None)?.iter().filter(|_| is_new) {
                        tracing::warn!(host, error, "cannot send the member list; will retry");
                    }
                    next_attempt = Instant::now() + backoff.next_delay();
                }
                Ok(())
            });
            let error = outcome.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::error!(error, "cannot update the member list");
            }
            last_error = error;
            thread::sleep(CHECK_INTERVAL);
        }
    }

    /// Returns the CA, if this is the CA host.
    fn authority(&self) -> Result<Option<Authority>, Error> {
        let (file, list) = (files::ca(&self.config), members::load(&self.config.state_dir)?);
        let is_ours = |list: Members| list.ca_host == self.identity.certificate().name();
        Ok((file.exists() && list.is_some_and(is_ours))
            .then(|| Authority::open(&file))
            .transpose()?)
    }

    /// On the CA host, applies revocations and changes of the config to the list.
    fn refresh(&self) -> Result<Option<Members>, Error> {
        self.authority()?.map(|ca| CaHost::open(&self.config, ca)?.save()).transpose()
    }

    /// Sends the list to the hosts that have joined and lack it. Returns why each failed.
    fn send(&self, list: &Members, except: Option<&str>) -> Result<Vec<(String, String)>, Error> {
        let lacks = |host: &&Member| {
            host.added_by == host.name
                && !host.is_store
                && host.name != list.ca_host
                && Some(&*host.name) != except
                && lock(&self.acknowledged).get(&host.name) < Some(&list.version)
        };
        let hosts: Vec<_> = list.members.iter().filter(lacks).collect();
        if hosts.is_empty() {
            return Ok(Vec::new());
        }
        let signed = &Authority::open(&files::ca(&self.config))?.sign_members(list)?;
        let failures = Mutex::new(Vec::new());
        // In parallel, so that all hosts that are down together cost one timeout.
        thread::scope(|scope| {
            hosts.into_iter().try_for_each(|Member { name, address, .. }| {
                let send = || match self.send_to(name, address, signed) {
                    Ok(()) => _ = lock(&self.acknowledged).insert(name.clone(), list.version),
                    Err(why) => lock(&failures).push((name.clone(), why)),
                };
                thread::Builder::new().spawn_scoped(scope, send).map(drop)
            })
        })
        .map_err(HostError::Thread)?;
        Ok(std::mem::take(&mut lock(&failures)))
    }

    fn send_to(&self, name: &str, address: &str, list: &SignedMembers) -> Result<(), String> {
        // An address in the config wins here too.
        let address = self.config.host_address(name).unwrap_or(address.into());
        let reply =
            Channel::connect_to_send_members(&address, &self.identity).and_then(|mut to| {
                to.send(list, &[])?;
                to.receive::<MembersReply>()
            });
        let refused = reply.map_err(|error| error.to_string())?.refused;
        refused.map_or(Ok(()), |why| Err(printable(&why)))
    }

    /// Any enrolled host can connect for this, so only the CA's signature counts.
    pub fn receive_members(&self, mut channel: Channel, peer: SocketAddr) {
        let Ok(signed) = channel.receive::<SignedMembers>() else { return };
        let refused = match self.identity.authority().verify_members(&signed) {
            Some(list) => Lock::take(&self.config.state_dir)
                .and_then(|lock| lock.save_if_newer(&list))
                .err()
                .map(|error| error.to_string()),
            None => Some("the member list is not signed by this host's CA".into()),
        };
        self.config.update_names();
        if let Some(error) = &refused {
            tracing::warn!(%peer, error, "rejected a member list");
        }
        let _ = channel.send(&MembersReply { refused }, &[]);
    }

    pub fn serve_join(&self, mut channel: Channel, peer: SocketAddr) {
        let Ok(request) = channel.receive::<JoinRequest>() else { return };
        let ca = match self.authenticate(&request) {
            Ok(ca) => ca,
            Err(error) => {
                tracing::warn!(%peer, %error, "rejected a request to join");
                // Other errors name this host's files.
                let told = if let Error::Secret(_) = error { error } else { Error::NotCaHost };
                let _ = channel.send(&refusal(&told), &[]);
                return;
            }
        };
        let reply = self.admit(ca, &request, &channel);
        let name = request.host.iter().flat_map(|host| host.name.chars()).take(64);
        let what = format!("join as {}", printable(&name.collect::<String>()));
        tracing::info!(target: "audit", %peer, what, allowed = reply.is_ok(), "audit");
        let _ = channel.send(&reply.unwrap_or_else(|error| refusal(&error)), &[]);
    }

    fn authenticate(&self, request: &JoinRequest) -> Result<Authority, Error> {
        let ca = self.authority()?.ok_or(Error::NotCaHost)?;
        ca.check_secret(&request.secret.clone().unwrap_or_default())?;
        Ok(ca)
    }

    fn admit(
        &self,
        ca: Authority,
        request: &JoinRequest,
        channel: &Channel,
    ) -> Result<JoinReply, Error> {
        let (secret, host) =
            request.secret.as_ref().zip(request.host.as_ref()).ok_or(Error::Malformed)?;
        let mut ca_host = CaHost::open(&self.config, ca)?;
        ca_host.register.check_secret(secret)?;
        if let Some(Credential::Certificate(der)) = &host.credential
            && channel.peer_certificate().is_none_or(|shown| shown.der() != der)
        {
            return Err(Error::Malformed);
        }
        if host.name == ca_host.list.ca_host {
            return Err(Error::NameTaken(host.name.clone()));
        }
        for applicant in request.store.iter().chain([host]) {
            if applicant.address.parse::<Address>()?.is_any() {
                return Err(Error::InvalidAddress(applicant.address.clone()));
            }
        }
        ca_host.reached_at(channel.local_address().map_err(|_| Error::Malformed)?.ip());
        let reply = ca_host.admit(host, request.store.as_ref())?;
        let list = ca_host.save()?;
        let unreached = self.send(&list, Some(&host.name))?.into_iter().map(|it| it.0).collect();
        Ok(JoinReply { members: Some(list), unreached, ..reply })
    }
}

fn refusal(error: &Error) -> JoinReply {
    JoinReply { refused: Some(error.to_string()), ..JoinReply::default() }
}
