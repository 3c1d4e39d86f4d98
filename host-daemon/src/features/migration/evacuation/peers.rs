//! Asks the destinations and the page stores of an evacuation how much room they have.

use std::thread;
use std::time::Duration;

use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_api::peer::Capacity;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_migration::protocol::{receive_reply, send_request};
use yagura_page_store::Machine;

use super::planner;
use crate::features::migration::capacity;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::host::stores;

/// A destination first asks its libvirt about each domain.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Destination {
    pub name: String,
    /// Or else why it is not used.
    pub capacity: Result<Capacity, String>,
}

pub struct UsableStore {
    /// As the operator or the config names it.
    pub given: String,
    pub address: String,
    pub store: planner::Store,
}

/// So that all peers that do not answer cost one timeout together.
fn in_parallel<T: Sync, R: Send>(all: &[T], ask: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let asking: Vec<_> = all.iter().map(|one| scope.spawn(|| ask(one))).collect();
        let join = |it: thread::ScopedJoinHandle<R>| {
            it.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
        };
        asking.into_iter().map(join).collect()
    })
}

/// It blocks, and fails only for a name that is not a host's.
pub fn destinations(config: &Config, names: &[String]) -> Result<Vec<Destination>, Error> {
    let addresses = names.iter().map(|name| Ok((name, config.host_address(name)?)));
    let addresses = addresses.collect::<Result<Vec<_>, Error>>()?;
    let answers = in_parallel(&addresses, |(name, address)| ask_capacity(config, name, address));
    let (ours, mut all) = (capacity::instance(config), Vec::<Destination>::new());
    for (name, answer) in names.iter().zip(answers) {
        let capacity = answer.map_err(|error| error.to_string()).and_then(|capacity| {
            let is_same = |other: &&Destination| {
                other.capacity.as_ref().is_ok_and(|other| other.instance == capacity.instance)
            };
            match all.iter().find(is_same) {
                _ if capacity.instance == ours => {
                    Err("it is the host that is being emptied".into())
                }
                Some(other) => Err(format!("it is the same host as {}", other.name)),
                None => Ok(capacity),
            }
        });
        all.push(Destination { name: name.clone(), capacity });
    }
    Ok(all)
}

fn ask_capacity(config: &Config, name: &str, address: &str) -> Result<Capacity, Error> {
    let channel = Channel::connect(address, &config.identity()?, Role::Host);
    let mut channel = channel.map_err(|error| Error::Peer(name.into(), error))?;
    send_request(&mut channel, Request::Capacity(true), &[]).about(name)?;
    if !channel.has_message_within(CAPACITY_TIMEOUT) {
        return Err(Error::Refused(format!(
            "timed out after {CAPACITY_TIMEOUT:?} waiting for host {name} to report its free \
             memory. Check its daemon's log and its libvirt"
        )));
    }
    match receive_reply(&mut channel) {
        Ok(Reply::Capacity(capacity)) => Ok(capacity),
        Ok(_) => Err(yagura_migration::Error::Protocol("expected a capacity")).about(name),
        // That is how a daemon refuses a request that it does not know.
        Err(yagura_migration::Error::Refused(why)) if why.contains("protocol") => {
            Err(Error::Refused(format!(
                "host {name} runs a release of Yagura that cannot report its free memory. Upgrade \
                 it, or move each VM there with `yagura migrate`"
            )))
        }
        Err(error) => Err(error).about(name),
    }
}

/// The stores that answer, and why the others are not used. Without `named`, all in the config are
/// asked. It blocks.
pub fn stores(config: &Config, named: &[String]) -> Result<(Vec<UsableStore>, Vec<String>), Error> {
    let configured: Vec<_> = config.stores.get().keys().cloned().collect();
    let mut all = Vec::<(&String, String)>::new();
    for given in if named.is_empty() { &configured } else { named } {
        let address = config.store_address(given)?;
        if all.iter().all(|(_, other)| *other != address) {
            all.push((given, address));
        }
    }
    let answers = in_parallel(&all, |(_, address)| {
        let (_, store) = stores::connect_one(config, address).map_err(|error| error.to_string())?;
        let answer = store.room("none").and_then(|room| Ok((room, store.instance()?.machine)));
        answer.map_err(|error| error.to_string())
    });
    let (mut usable, mut machines, mut problems) = (Vec::new(), Vec::<Machine>::new(), Vec::new());
    for ((given, address), answer) in all.into_iter().zip(answers) {
        match answer {
            Ok((free_pages, machine)) => {
                // In a lab, every store counts as a machine of its own.
                let shares = |other: &Machine| !config.lab && machine.overlaps(other);
                let number = machines.iter().position(shares).unwrap_or(machines.len());
                let is_local = shares(&Machine::local());
                let store = planner::Store { free_pages, machine: number, is_local };
                usable.push(UsableStore { given: given.clone(), address, store });
                machines.push(machine);
            }
            Err(why) => {
                problems.push(format!("store {} is not used: {why}", config.store_name(&address)))
            }
        }
    }
    Ok((usable, problems))
}
