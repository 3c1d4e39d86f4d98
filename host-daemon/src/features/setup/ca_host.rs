//! What the CA host decides: who may join, and what the member list contains.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use yagura_api::identity::{Authority, Certificate, Register, Role};
use yagura_api::setup::applicant::Credential;
use yagura_api::setup::{Applicant, JoinReply, Member, Members};
use yagura_vmm::spec::is_valid_name;

use super::address::{Address, with_port};
use super::error::Error;
use super::files;
use crate::host::config::Config;
use crate::host::members::{self, Lock};

/// The CA and the list, which nobody else can change while this exists.
pub struct CaHost<'a> {
    config: &'a Config,
    lock: Lock<'a>,
    pub ca: Authority,
    pub register: Register,
    pub list: Members,
    saved: Members,
}

/// Where certificates from `yagura setup` are recorded: the daemon cannot write to /etc.
fn own_register(config: &Config) -> PathBuf {
    config.state_dir.join("issued.register")
}

/// The CA's files may be from a backup that is older than the list.
fn complete_register(ca: &Authority, list: &Members) -> Result<Register, Error> {
    let mut register = ca.register()?;
    register.add_text(&list.register);
    Ok(register)
}

impl<'a> CaHost<'a> {
    pub fn open(config: &'a Config, ca: Authority) -> Result<Self, Error> {
        let lock = Lock::take(&config.state_dir)?;
        let saved = members::load(&config.state_dir)?.unwrap_or_default();
        let mut list = saved.clone();
        list.ca = ca.certificate()?.digest().iter().map(|byte| format!("{byte:02x}")).collect();
        if !saved.ca.is_empty() && saved.ca != list.ca {
            (list.register, list.revocation_list) = Default::default();
        }
        let register = complete_register(&ca, &list)?;
        list.members.retain(|it| !it.added_by.is_empty() && !register.is_locked_out(&it.name));
        Ok(Self { config, lock, ca, register, list, saved })
    }

    /// Writes all that is known to the register beside the CA's file, which the daemon cannot do.
    pub fn update_register(&self) -> Result<(), Error> {
        self.ca.restore_register(&self.list.register)?;
        Ok(self.ca.include_register(&own_register(self.config))?)
    }

    /// Lists a host and its store in place of what it added before, and issues the certificates
    /// that they lack. The caller has checked that a host with a certificate has its key.
    pub fn admit(
        &mut self,
        host: &Applicant,
        store: Option<&Applicant>,
    ) -> Result<JoinReply, Error> {
        let applicants = || [(host, Role::Host)].into_iter().chain(store.zip(Some(Role::Store)));
        self.list.members.retain(|member| member.added_by != host.name);
        for (applicant, role) in applicants() {
            self.check(applicant, role == Role::Store)?;
            let Applicant { name, address, .. } = applicant.clone();
            let (is_store, added_by) = (role == Role::Store, host.name.clone());
            self.list.members.push(Member { name, address, is_store, added_by });
        }
        let mut reply = JoinReply::default();
        for (Applicant { name, credential, .. }, role) in applicants() {
            let Some(Credential::PublicKey(key)) = credential else { continue };
            let pem = self.ca.issue(name, role, key, &own_register(self.config))?;
            self.register = complete_register(&self.ca, &self.list)?;
            // The serial number comes from the key, so a revoked key stays revoked.
            if self.register.is_locked_out(name) {
                return Err(Error::Revoked(name.clone()));
            }
            match role {
                Role::Host => reply.host_certificate = pem,
                Role::Store => reply.store_certificate = pem,
            }
        }
        Ok(reply)
    }

    fn check(
        &self,
        Applicant { name, address, credential }: &Applicant,
        is_store: bool,
    ) -> Result<(), Error> {
        if !is_valid_name(name) {
            return Err(Error::InvalidName(name.clone()));
        }
        if address.parse::<Address>()?.port.is_none() {
            return Err(Error::InvalidAddress(address.clone()));
        }
        match credential.as_ref().ok_or(Error::Malformed)? {
            Credential::PublicKey(key) if self.register.is_taken(name, key) => {
                return Err(Error::NameTaken(name.clone()));
            }
            Credential::PublicKey(_) => {}
            Credential::Certificate(der) => {
                let certificate = Certificate::from_der(der).filter(|it| it.name() == name);
                let certificate = certificate.ok_or(Error::Malformed)?;
                if self.register.has_revoked(&certificate) {
                    return Err(Error::Revoked(name.clone()));
                }
            }
        }
        // `yagura enrol` allows a host and a store of the same name.
        let has_name = |it: &Member| it.name == *name && it.is_store == is_store;
        match self.list.members.iter().find(|it| has_name(it) || it.address == *address) {
            Some(other) if has_name(other) => Err(Error::NameTaken(name.clone())),
            Some(other) => Err(Error::AddressTaken(address.clone(), other.name.clone())),
            None => Ok(()),
        }
    }

    /// Lists this host at the address at which another has reached it, unless it has one.
    pub fn reached_at(&mut self, ip: IpAddr) {
        for member in self.list.members.iter_mut().filter(|it| !members::is_known(it)) {
            if let Ok(Address { port: Some(port), .. }) = member.address.parse() {
                member.address = with_port(&ip.to_canonical().to_string(), port);
            }
        }
    }

    /// Adds the hosts and stores of this host's config, so that joining hosts learn of those that
    /// were set up by hand. Saves the list if it has changed.
    pub fn save(mut self) -> Result<Members, Error> {
        let (written, list) = (self.config.written.get(), &mut self.list);
        for (names, is_store) in [(&written.hosts, false), (&written.stores, true)] {
            for (name, address) in names.clone() {
                let is_listed =
                    list.members.iter().any(|it| it.name == name && it.is_store == is_store);
                // A Valkey address can contain a password, and names files on this host.
                if !is_listed && !address.contains("://") && !self.register.is_locked_out(&name) {
                    list.members.push(Member { name, address, is_store, added_by: String::new() });
                }
            }
        }
        list.members.sort_by(|a, b| a.name.cmp(&b.name));
        list.register = self.register.text();
        // A CA's revocation list only grows, so a shorter file is an old one, or missing.
        let local = files::revocation_list(self.config)?;
        if local.len() > list.revocation_list.len() {
            list.revocation_list = local;
        }
        if *list != self.saved {
            // By the clock, so that a CA host that has lost its state still makes newer lists.
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            list.version = now.max(list.version + 1);
            self.lock.save(list)?;
            self.config.update_names();
        }
        Ok(self.list)
    }
}
