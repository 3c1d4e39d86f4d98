//! The addresses that a host listens on and is listed at.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, TcpListener};
use std::str::FromStr;

use nix::net::if_::InterfaceFlags;

use super::error::Error;

pub const ANY: &str = "0.0.0.0";
/// Each one makes the token longer, and may cost the joining host a timeout.
const MAX_CANDIDATES: usize = 8;

/// An IP address or a DNS name, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) host: String,
    pub(super) port: Option<u16>,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || Error::InvalidAddress(text.into());
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => {
                (host, Some(port.parse().ok().filter(|&port| port != 0).ok_or_else(invalid)?))
            }
            _ => (text, None),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let is_name = (1..=253).contains(&host.len())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_valid = is_name || host.parse::<Ipv6Addr>().is_ok();
        is_valid.then(|| Self { host: host.into(), port }).ok_or_else(invalid)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) => f.write_str(&with_port(&self.host, port)),
            None => f.write_str(&self.host),
        }
    }
}

impl Address {
    pub(super) fn is_any(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }

    /// Whether it is an IP address of this host, as opposed to a DNS name or an address behind NAT.
    pub(super) fn is_local(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| TcpListener::bind((ip, 0)).is_ok())
    }
}

pub fn with_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The address that accepts connections to `host` on every interface.
pub fn any_like(host: &str) -> &'static str {
    if host.contains(':') { "::" } else { ANY }
}

/// The addresses at which other hosts might reach this one.
pub fn candidates() -> Vec<String> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let up = interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|it| {
        let address = it.address?;
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let ip = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?;
        Some((it.interface_name, ip))
    });
    choose(up.collect())
}

fn choose(mut all: Vec<(String, IpAddr)>) -> Vec<String> {
    all.retain(|(_, ip)| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    // The NAT bridges of libvirt and Docker have the same private address on every host.
    let rank = |(interface, ip): &(String, IpAddr)| {
        (["virbr", "docker"].iter().any(|name| interface.starts_with(name)), ip.is_ipv6())
    };
    let best = all.iter().map(rank).min();
    let chosen = all.iter().filter(|it| Some(rank(it)) == best);
    chosen.take(MAX_CANDIDATES).map(|(_, ip)| ip.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_with_or_without_a_port() {
        for (text, host, port) in [
            ("192.0.2.1", "192.0.2.1", None),
            ("a.example:9", "a.example", Some(9)),
            ("2001:db8::1", "2001:db8::1", None),
            ("[2001:db8::1]", "2001:db8::1", None),
            ("[2001:db8::1]:9", "2001:db8::1", Some(9)),
        ] {
            assert_eq!(text.parse::<Address>().unwrap(), Address { host: host.into(), port });
        }
        for text in ["", ":9", "a:0", "a:b", "a b", "redis://a:1", "a\"\n:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_addresses_that_other_hosts_can_use_are_offered() {
        let of = |all: &[(&str, &str)]| {
            choose(all.iter().map(|(name, ip)| (name.to_string(), ip.parse().unwrap())).collect())
        };
        let all = [
            ("lo", "127.0.0.1"),
            ("virbr0", "192.168.122.1"),
            ("eth0", "fe80::1"),
            ("eth0", "2001:db8::1"),
            ("eth0", "10.0.2.15"),
            ("eth1", "192.0.2.1"),
        ];
        assert_eq!(of(&all), ["10.0.2.15", "192.0.2.1"]);
        assert_eq!(of(&all[..4]), ["2001:db8::1"]);
        assert!(of(&all[..1]).is_empty());
    }
}
