//! What `yagura setup` does to the files of its own host. Every step can be repeated.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use yagura_api::channel::Channel;
use yagura_api::identity::{Authority, Certificate, Identity, PendingKey, Role};
use yagura_api::setup::applicant::Credential;
use yagura_api::setup::{Applicant, JoinReply, Member, Members, Token};
use yagura_config::Size;
use yagura_vmm::spec::is_valid_name;

use super::address::{self, ANY, Address, any_like, with_port};
use super::ca_host::CaHost;
use super::error::Error;
use super::files;
use super::join::Join;
use super::settings::{self, StoreEnv};
use crate::host::config::{Config, SYSTEM_CONFIG};
use crate::host::members::{self, Lock, Names};

const HOST_PORT: u16 = 7471;
const STORE_PORT: u16 = 7472;

pub struct Options {
    pub config: Option<PathBuf>,
    pub join: Option<Token>,
    pub name: Option<String>,
    pub address: Option<Address>,
    pub no_store: bool,
    pub store_capacity: Option<Size>,
    pub store_port: Option<u16>,
    pub token_lifetime: Duration,
}

pub struct Outcome {
    pub name: String,
    pub ca_host: String,
    /// The CA's file, if this run has created it.
    pub new_ca: Option<PathBuf>,
    pub has_new_revocations: bool,
    pub names: Names,
    pub token: Option<Token>,
    /// The hosts that do not know of this one yet.
    pub unreached: Vec<String>,
    pub store: Option<StoreOutcome>,
    listen: String,
    identity: Identity,
}

pub struct StoreOutcome {
    pub name: String,
    pub listen: String,
    pub capacity: String,
    pub certificate: PathBuf,
    /// Whether a store that is running must restart.
    pub is_changed: bool,
}

impl StoreOutcome {
    /// The `systemctl` verb that brings the store's unit up to date. `None` if another process has
    /// the port, since the unit would then fail and restart for ever.
    pub fn start_verb(&self, unit_has_process: bool) -> Option<&'static str> {
        let is_taken =
            || TcpListener::bind(&self.listen).is_err_and(|it| it.kind() == ErrorKind::AddrInUse);
        (unit_has_process || !is_taken()).then_some(if self.is_changed {
            "restart"
        } else {
            "start"
        })
    }
}

impl Outcome {
    pub fn daemon_listens(&self) -> bool {
        Channel::connect(&self.listen, &self.identity, Role::Host).is_ok()
    }

    pub fn store_listens(&self) -> bool {
        let connect = |it: &StoreOutcome| Channel::connect(&it.listen, &self.identity, Role::Store);
        self.store.as_ref().is_some_and(|store| connect(store).is_ok())
    }
}

/// The name of the page store that `yagura setup` gives a host.
pub fn store_name(host: &str) -> String {
    format!("{host}-store")
}

/// A quarter of the RAM, since the store shares /dev/shm, by default half of the RAM, with VMs. When
/// it stops, it saves its pages to the disk.
fn capacity_for(ram_bytes: u64, free_disk_bytes: u64) -> Size {
    Size(((ram_bytes / 4).min(free_disk_bytes / 2) >> 30).max(1) << 30)
}

fn default_capacity() -> Size {
    let (system, disk) =
        (rustix::system::sysinfo(), yagura_guest_ram::free_bytes("/var/lib".as_ref()));
    capacity_for(system.totalram * u64::from(system.mem_unit), disk.unwrap_or(0))
}

fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().split('.').next().unwrap_or_default().into()
}

fn load_if_present(file: &Path) -> Result<Option<Identity>, Error> {
    Ok(file.exists().then(|| Identity::load(file)).transpose()?)
}

/// This host or its page store.
struct Party {
    name: String,
    file: PathBuf,
    identity: Option<Identity>,
    pending: Option<PendingKey>,
}

impl Party {
    fn open(file: PathBuf, default_name: String) -> Result<Self, Error> {
        let identity = load_if_present(&file)?;
        let name = identity.as_ref().map_or(default_name, |it| it.certificate().name().into());
        match is_valid_name(&name) {
            true => Ok(Self { name, file, identity, pending: None }),
            false => Err(Error::InvalidName(name)),
        }
    }

    fn apply(&mut self, address: String) -> Result<Applicant, Error> {
        let credential = match &self.identity {
            Some(identity) => Credential::Certificate(identity.certificate().der().into()),
            None => {
                let key = self.pending.insert(PendingKey::open_or_create(&self.file)?);
                Credential::PublicKey(key.public_key().into())
            }
        };
        Ok(Applicant { name: self.name.clone(), address, credential: Some(credential) })
    }

    fn install(&self, certificates: &str) -> Result<(), Error> {
        Ok(self.pending.iter().try_for_each(|key| key.install(certificates))?)
    }
}

struct Setup<'a> {
    options: &'a Options,
    config: &'a Config,
    /// The list from before this run.
    earlier: Option<Members>,
    /// `listen` in the config.
    listen: Option<Address>,
    host: Party,
    store: Option<Party>,
    env: StoreEnv,
}

/// Starts and restarts nothing.
pub fn run(options: &Options) -> Result<Outcome, Error> {
    let config = &Config::load(options.config.as_deref())?;
    let config_file = options.config.as_deref().unwrap_or(SYSTEM_CONFIG.as_ref());
    let mut setup = Setup::new(options, config, config_file)?;
    let ca_file = files::ca(config);
    let had_ca = ca_file.exists();
    let (reply, token) = match (&options.join, &setup.earlier) {
        (Some(_), _) if had_ca => return Err(Error::HasCa(ca_file)),
        (Some(token), _) => (setup.join(token)?, None),
        (None, Some(_)) if !had_ca && setup.host.identity.is_some() => (setup.repeat()?, None),
        (None, _) => setup.become_ca_host().map(|(reply, token)| (reply, Some(token)))?,
    };
    let list = reply.members.unwrap_or_default();

    // Before the certificates: a store that has one counts as configured.
    let is_changed =
        setup.env.save()? || setup.store.as_ref().is_some_and(|it| it.pending.is_some());
    setup.store.iter().try_for_each(|store| store.install(&reply.store_certificate))?;
    setup.host.install(&reply.host_certificate)?;
    let has_new_revocations = files::install_revocation_list(config, &list.revocation_list)?;
    // After the certificates: the daemon does not start with `listen` and without one.
    let listen = config.listen.clone().unwrap_or_else(|| {
        let listed = setup.listed(&list, false).and_then(|it| it.address.parse::<Address>().ok());
        let host = listed.as_ref().map_or(ANY, |it| &it.host);
        with_port(
            setup.bind_address(host),
            listed.as_ref().and_then(|it| it.port).unwrap_or(HOST_PORT),
        )
    });
    if config.listen.is_none() {
        settings::add_listen(config_file, &listen)?;
    }
    let setting = |key| setup.env.get(key).unwrap_or_default().to_owned();
    Ok(Outcome {
        name: setup.host.name.clone(),
        new_ca: (!had_ca && token.is_some()).then_some(ca_file),
        has_new_revocations,
        names: (*config.written.get()).clone().with(&list),
        ca_host: list.ca_host,
        token,
        unreached: reply.unreached,
        store: setup.store.as_ref().map(|store| StoreOutcome {
            name: store.name.clone(),
            listen: setting("LISTEN"),
            capacity: setting("CAPACITY"),
            certificate: store.file.clone(),
            is_changed,
        }),
        listen,
        identity: config.identity()?,
    })
}

impl<'a> Setup<'a> {
    fn new(options: &'a Options, config: &'a Config, config_file: &Path) -> Result<Self, Error> {
        let host =
            Party::open(config.identity.clone(), options.name.clone().unwrap_or_else(host_name))?;
        if options.name.as_ref().is_some_and(|name| *name != host.name) {
            return Err(Error::OtherName(host.file, host.name));
        }
        let listen = config.listen.as_deref().map(str::parse::<Address>).transpose()?;
        if let Some(address) = &options.address {
            if address.is_any() {
                return Err(Error::InvalidAddress(address.to_string()));
            }
            // Behind NAT, or by a DNS name, the two may rightly differ.
            if let Some(listen) = listen.as_ref().filter(|_| address.is_local())
                && (!listen.is_any() && listen.host != address.host
                    || address.port.is_some_and(|port| Some(port) != listen.port))
            {
                let (address, listen) = (address.to_string(), listen.to_string());
                return Err(Error::OtherListen { address, listen });
            }
        }
        let env = StoreEnv::read(config_file.with_file_name("store.env"))?;
        let earlier = members::load(&config.state_dir)?;
        let mut setup = Self { options, config, earlier, listen, host, store: None, env };

        // A host that was set up without a store gets one only on request.
        let is_unwanted = setup.earlier.as_ref().is_some_and(|list| {
            setup.listed(list, false).is_some() && setup.listed(list, true).is_none()
        });
        if !options.no_store && (!is_unwanted || setup.has_store_options()) {
            let file = files::store_certificate(config);
            setup.store = Some(Party::open(file, store_name(&setup.host.name))?);
        }
        Ok(setup)
    }

    fn has_store_options(&self) -> bool {
        self.options.store_capacity.is_some() || self.options.store_port.is_some()
    }

    /// This host's entry, or that of its store.
    fn listed<'l>(&self, list: &'l Members, is_store: bool) -> Option<&'l Member> {
        list.members.iter().find(|it| it.added_by == self.host.name && it.is_store == is_store)
    }

    /// This host's address, if the operator has given it or an earlier run has found it.
    fn known_address(&self) -> Option<Address> {
        let listed = self.earlier.as_ref().and_then(|list| self.listed(list, false));
        let written = self.config.written.get().hosts.get(&self.host.name).cloned();
        let [listed, written] =
            [listed.map(|it| it.address.clone()), written].map(|it| it?.parse().ok());
        let all = [self.options.address.clone(), listed, written, self.listen.clone()];
        all.into_iter().flatten().find(|address| !address.is_any())
    }

    /// What to listen on, to be reached at `host`. Only --address confines it to one interface.
    fn bind_address<'h>(&self, host: &'h str) -> &'h str {
        match self.options.address.as_ref().is_some_and(Address::is_local) {
            true => host,
            false => any_like(host),
        }
    }

    fn check_ca(&self, ca: Option<Certificate>) -> Result<(), Error> {
        for party in [&self.host].into_iter().chain(&self.store) {
            match (&party.identity, &ca) {
                (Some(_), None) => return Err(Error::CaElsewhere(party.file.clone())),
                (Some(identity), Some(ca)) if identity.authority() != *ca => {
                    return Err(Error::OtherCa(party.name.clone()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn configure_store(&mut self, host: &str) -> Result<Option<Address>, Error> {
        let Some(store) = &self.store else { return Ok(None) };
        let is_open = |key| match store.identity {
            Some(_) => self.env.get(key).is_none(),
            None => !self.env.is_chosen(key),
        };
        let capacity = self.options.store_capacity.or(is_open("CAPACITY").then(default_capacity));
        // A store of a daemon that is confined to one interface is confined to it too.
        let confined = self.listen.as_ref().filter(|it| !it.is_any());
        let default = confined.map_or(self.bind_address(host), |it| &it.host);
        let mut listen = match self.env.get("LISTEN").filter(|_| !is_open("LISTEN")) {
            Some(listen) => listen.parse()?,
            None => Address { host: default.into(), port: Some(STORE_PORT) },
        };
        // It moves with its host, unless the config fixes the address at which it is listed.
        let is_fixed = self.config.written.get().stores.contains_key(&store.name);
        let earlier = self.earlier.as_ref().filter(|_| !is_fixed);
        let listed = earlier.and_then(|list| self.listed(list, false));
        let old = listed.and_then(|it| it.address.parse::<Address>().ok());
        if old.is_some_and(|old| !old.is_any() && old.host == listen.host && old.host != host) {
            listen.host = default.into();
        }
        listen.port = self.options.store_port.or(listen.port);
        capacity.into_iter().for_each(|capacity| self.env.set_capacity(capacity));
        self.env.set("LISTEN", &listen.to_string());
        let follows_host =
            listen.is_any() || self.listen.as_ref().is_some_and(|it| it.host == listen.host);
        Ok(Some(if follows_host { Address { host: host.into(), ..listen } } else { listen }))
    }

    fn applicants(&mut self, fallback: &str) -> Result<(Applicant, Option<Applicant>), Error> {
        let Address { host, port } =
            self.known_address().unwrap_or(Address { host: fallback.into(), port: None });
        let port = port.or(self.listen.as_ref().and_then(|it| it.port)).unwrap_or(HOST_PORT);
        let (address, written) = (self.configure_store(&host)?, self.config.written.get());
        let store = self.store.as_mut().zip(address).map(|(store, address)| {
            store.apply(written.stores.get(&store.name).cloned().unwrap_or(address.to_string()))
        });
        Ok((self.host.apply(with_port(&host, port))?, store.transpose()?))
    }

    fn discard_new_keys(&self) {
        let keys = [&self.host].into_iter().chain(&self.store).flat_map(|party| &party.pending);
        keys.for_each(PendingKey::discard_if_new);
    }

    fn become_ca_host(&mut self) -> Result<(JoinReply, Token), Error> {
        let file = files::ca(self.config);
        let old = file.exists().then(|| Authority::open(&file)?.certificate());
        self.check_ca(old.transpose()?)?;
        let candidates = self.known_address().map_or_else(address::candidates, |it| vec![it.host]);
        let fallback = match &candidates[..] {
            [] => return Err(Error::NoAddress),
            [only] => only,
            [first, ..] => any_like(first),
        };
        let ca = Authority::open_or_create(&file)?;
        let mut ca_host = CaHost::open(self.config, ca)?;
        ca_host.update_register()?;
        let (host, store) = self.applicants(fallback)?;
        let reply =
            ca_host.admit(&host, store.as_ref()).inspect_err(|_| self.discard_new_keys())?;
        ca_host.update_register()?;
        // The token names the certificate, so it is needed now.
        let certificate = match &self.host.identity {
            Some(identity) => identity.certificate(),
            None => Certificate::from_pem(&reply.host_certificate).ok_or(Error::Malformed)?,
        };
        let port = host.address.parse::<Address>()?.port.unwrap_or(HOST_PORT);
        let token = Token {
            addresses: candidates.iter().map(|host| with_port(host, port)).collect(),
            certificate_digest: certificate.digest(),
            secret: Some(ca_host.ca.new_secret(&ca_host.register, self.options.token_lifetime)),
        };
        ca_host.list.ca_host = host.name;
        Ok((JoinReply { members: Some(ca_host.save()?), ..reply }, token))
    }

    fn join(&mut self, token: &Token) -> Result<JoinReply, Error> {
        let join = Join::connect(token, self.host.identity.as_ref())?;
        // The handshake has checked the host's certificate, but not the store's.
        if let Some(store) = &self.store
            && store.identity.as_ref().is_some_and(|it| !join.has_same_ca(it))
        {
            return Err(Error::OtherCa(store.name.clone()));
        }
        let (host, store) = self.applicants(&join.local_ip)?;
        let reply = join.apply(host, store).inspect_err(|error| {
            if let Error::Refused(..) = error {
                self.discard_new_keys();
            }
        })?;
        // If another host has joined meanwhile, the daemon may have a newer list already.
        let list = reply.members.as_ref().ok_or(Error::Malformed)?;
        let list = Lock::take(&self.config.state_dir)?.save_if_newer(list)?;
        Ok(JoinReply { members: Some(list), ..reply })
    }

    /// On a host that has joined, and without a token.
    fn repeat(&mut self) -> Result<JoinReply, Error> {
        let list = self.earlier.clone().unwrap_or_default();
        let Options { address, no_store, store_port, .. } = self.options;
        let adds_store = self.store.as_ref().is_some_and(|store| {
            store.identity.is_none()
                || self.has_store_options() && self.listed(&list, true).is_none()
        });
        let removes_store = *no_store && self.listed(&list, true).is_some();
        if address.is_some() || store_port.is_some() || adds_store || removes_store {
            return Err(Error::NeedsToken(list.ca_host));
        }
        let host = self.known_address().map_or(ANY.into(), |it| it.host);
        self.configure_store(&host)?;
        Ok(JoinReply { members: Some(list), ..JoinReply::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_capacity_fits_in_the_ram_and_on_the_disk() {
        let gib = |(ram, disk): (u64, u64)| capacity_for(ram << 30, disk << 30).0 >> 30;
        assert_eq!([(512, 4000), (512, 40), (2, 40)].map(gib), [128, 20, 1]);
    }

    #[test]
    fn the_stores_unit_is_left_alone_if_another_process_has_its_port() {
        let store = |listen: String| StoreOutcome {
            name: "a-store".into(),
            listen,
            capacity: "1GiB".into(),
            certificate: PathBuf::new(),
            is_changed: true,
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let taken = store(listener.local_addr().unwrap().to_string());
        assert_eq!((taken.start_verb(false), taken.start_verb(true)), (None, Some("restart")));
        assert_eq!(store("127.0.0.1:0".into()).start_verb(false), Some("restart"));
    }
}
