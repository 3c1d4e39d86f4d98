//! Identifies one run of a store, and the machine that it runs on.

use std::net::{IpAddr, UdpSocket};
use std::num::NonZeroU64;

#[derive(Clone, Debug)]
pub struct Instance {
    /// It changes whenever the store may have gone back to an older state.
    pub id: NonZeroU64,
    pub machine: Machine,
}

impl Instance {
    pub(crate) fn new(id: u64, machine: Machine) -> Self {
        Self { id: NonZeroU64::new(id).unwrap_or(NonZeroU64::MIN), machine }
    }
}

/// One machine, or several for a cluster.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The kernel's boot ID, which containers share. Valkey does not report it.
    pub(crate) boot_id: Option<String>,
    addresses: Vec<IpAddr>,
}

fn our_boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

impl Machine {
    pub fn local() -> Self {
        Self { boot_id: our_boot_id(), addresses: Vec::new() }
    }

    pub(crate) fn at(addresses: Vec<IpAddr>, boot_id: Option<String>) -> Self {
        let is_ours = |&address: &IpAddr| UdpSocket::bind((address, 0)).is_ok();
        let local = || addresses.iter().any(is_ours).then(our_boot_id).flatten();
        Self { boot_id: boot_id.or_else(local), addresses }
    }

    /// Whether the failure of one machine would affect both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match self.boot_id.as_ref().zip(other.boot_id.as_ref()) {
            Some((ours, theirs)) => ours == theirs,
            None => self.addresses.iter().any(|address| other.addresses.contains(address)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boot_id_takes_precedence_over_an_address() {
        let at = |address: &str, boot_id: Option<&str>| {
            Machine::at(vec![address.parse().unwrap()], boot_id.map(Into::into))
        };
        assert!(at("192.0.2.1", Some("x")).overlaps(&at("192.0.2.2", Some("x"))));
        assert!(!at("192.0.2.1", Some("x")).overlaps(&at("192.0.2.1", Some("y"))));
        assert!(at("192.0.2.1", Some("x")).overlaps(&at("192.0.2.1", None)));
        assert!(!at("192.0.2.1", None).overlaps(&at("192.0.2.2", None)));
        assert!(at("127.0.0.2", None).overlaps(&Machine::local()));
    }
}
