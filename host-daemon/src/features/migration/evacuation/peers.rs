//! Asks the destinations and the page stores of an evacuation how much room they have.

use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use yagura_api::channel::{Channel, TIMEOUT};
use yagura_api::identity::Role;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{Capacity, StoreReply, StoreRequest, store_request};
use yagura_migration::pager::Split;
use yagura_migration::protocol::{receive_reply, send_request};
use yagura_page_store::{Machine, without_secrets};

use super::store_plan::Store;
use crate::features::migration::capacity;
use crate::features::migration::options::survey::{self, Answer, Survey, in_parallel};
use crate::host::config::Config;
use crate::host::error::{About, Error};

/// A destination first asks its libvirt about each domain.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Destination {
    pub name: String,
    /// Or else why it is not used.
    pub capacity: Result<Capacity, String>,
}

pub struct UsableStore {
    pub address: String,
    pub store: Store,
    /// The names of the destinations on whose machine it runs.
    pub hosts: Vec<String>,
}

/// The index of each store of a split VM, and the pages that the VM has reserved or uses there. Or
/// else the store that does not answer.
pub type OwnStores = Result<Vec<(usize, u64)>, String>;

pub struct Stores {
    pub usable: Vec<UsableStore>,
    /// For each split VM.
    pub own: Vec<OwnStores>,
    /// Why stores are not used.
    pub problems: Vec<String>,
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

/// Asks the `named` stores, or else all in the config, and those of the split VMs. It blocks.
pub fn stores(
    config: &Config,
    named: &[String],
    splits: &[&Split],
    destinations: &[Destination],
) -> Result<Stores, Error> {
    let addresses = match named {
        [] => config.stores.get().values().cloned().collect(),
        _ => named.iter().map(|it| config.store_address(it)).collect::<Result<Vec<_>, _>>()?,
    };
    let Survey { usable: mut all, failed, .. } = Survey::of(config, &addresses, TIMEOUT);
    let offered = all.len();
    // The room for the VM's space, and the room for any other.
    let answers = in_parallel(splits, |split| {
        let addresses: Vec<_> = split.stores.iter().filter(|it| !it.is_empty()).collect();
        in_parallel(&addresses, |&address| {
            let ask = |space| match failed.iter().find(|(other, _)| other == address) {
                Some((_, why)) => Err(why.clone()),
                None => Answer::of(config, address, space, TIMEOUT),
            };
            let both = ask(&split.space).and_then(|own| Ok((own.room, ask("none")?)));
            both.map_err(|why| format!("store {}: {why}", config.store_name(address)))
        })
    });
    let mut index = |(room, answer): (u64, Answer)| {
        let taken = room.saturating_sub(answer.room);
        let known = all.iter().position(|other| other.is_same_store(&answer));
        let at = known.unwrap_or(all.len());
        all.extend(known.is_none().then_some(answer));
        (at, taken)
    };
    let own =
        answers.into_iter().map(|of_vm| of_vm.into_iter().map(|it| it.map(&mut index)).collect());
    let own = own.collect();

    let hosts = in_parallel(&all, |store| hosts_of(config, &store.address, destinations));
    let describe = |(at, hosts): (usize, Vec<String>)| {
        let Answer { address, room, instance } = &all[at];
        let store = Store {
            free_pages: *room,
            machine: survey::machine_of(&all, at, config.lab),
            is_local: !config.lab && instance.machine.overlaps(&Machine::local()),
            is_offered: at < offered,
        };
        UsableStore { address: address.clone(), store, hosts }
    };
    Ok(Stores {
        usable: hosts.into_iter().enumerate().map(describe).collect(),
        own,
        problems: failed
            .iter()
            .map(|(address, why)| survey::not_used(config, address, why))
            .collect(),
    })
}

/// The destinations on whose machine a store runs. In a lab, every store counts as a machine of its
/// own.
fn hosts_of(config: &Config, store: &str, destinations: &[Destination]) -> Vec<String> {
    if config.lab {
        return Vec::new();
    }
    let boot_id = ask_boot_id(config, store);
    let is_there = |Destination { name, capacity }: &&Destination| match (capacity, &boot_id) {
        (Err(_), _) => false,
        (Ok(capacity), Some(id)) => capacity.instance.split(' ').next() == Some(id),
        (Ok(_), None) => {
            let host = config.host_address(name).map(|it| resolve(&it)).unwrap_or_default();
            resolve(store).iter().any(|ip| host.contains(ip))
        }
    };
    destinations.iter().filter(is_there).map(|it| it.name.clone()).collect()
}

/// Valkey reports none, and neither does a store of release 0.1.0.
fn ask_boot_id(config: &Config, store: &str) -> Option<String> {
    let identity = config.identity().ok().filter(|_| !store.contains("://"))?;
    let mut channel = Channel::connect(store, &identity, Role::Store).ok()?;
    let request = Some(store_request::Request::Room(true));
    channel.send_authenticated(&StoreRequest { space: "none".into(), request }, &[]).ok()?;
    Some(channel.receive::<StoreReply>().ok()?.boot_id).filter(|id| !id.is_empty())
}

/// The IP addresses of an `ADDRESS:PORT`, or of a Valkey URL.
fn resolve(address: &str) -> Vec<IpAddr> {
    let plain = without_secrets(address);
    let place = plain.rsplit("://").next().and_then(|it| it.split('/').next()).unwrap_or_default();
    let found = place.to_socket_addrs().or_else(|_| format!("{place}:0").to_socket_addrs());
    found.into_iter().flatten().map(|it| it.ip()).collect()
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::Arc;

    use yagura_api::identity::{self, Identity};
    use yagura_page_store::{Folder, Store as _};

    use super::*;

    #[test]
    fn a_store_is_matched_with_the_destination_on_its_machine_except_in_a_lab() {
        let dir = tempfile::tempdir().unwrap();
        let enrol = |name: &str, role| {
            let pem = identity::enrol(&dir.path().join("ca.pem"), name, role).unwrap();
            identity::save(&dir.path().join(name), &pem).unwrap();
            dir.path().join(name)
        };
        let mut config = Config::default();
        config.identity = enrol("a", Role::Host);
        let identity = Identity::load(&enrol("s", Role::Store)).unwrap();
        let folder = Arc::new(Folder::open(&dir.path().join("pages"), 64 << 20).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let named = [listener.local_addr().unwrap().to_string()];
        folder.reserve("web", 1024).unwrap();
        std::thread::spawn(move || yagura_page_store::serve(&listener, &identity, folder));

        let destinations = [("near", capacity::instance(&config)), ("far", "other /".into())].map(
            |(name, instance)| Destination {
                name: name.into(),
                capacity: Ok(Capacity { instance, ..Capacity::default() }),
            },
        );
        let split = Split {
            space: "web".into(),
            stores: named.to_vec(),
            drained: Vec::new(),
            replicas: 1,
            keep_bytes: 0,
            protect: yagura_migration::policy::Protect::All,
            random_eviction: false,
        };
        let found = stores(&config, &named, &[&split], &destinations).unwrap();
        assert_eq!((found.usable.len(), &found.usable[0].hosts[..]), (1, &["near".into()][..]));
        assert_eq!(found.own, [Ok(vec![(0, 1024)])]);
        config.lab = true;
        assert!(hosts_of(&config, &named[0], &destinations).is_empty());
    }

    #[test]
    fn a_valkey_url_resolves_to_its_host_with_or_without_a_port() {
        for url in ["127.0.0.2:1", "redis://u:p@127.0.0.2/3", "valkeys://127.0.0.2:1?ca_file=/a"] {
            assert_eq!(resolve(url), [IpAddr::from([127, 0, 0, 2])], "{url}");
        }
    }
}
