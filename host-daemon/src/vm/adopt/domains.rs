//! The domains of this host's libvirt, whether or not they are adopted.

use yagura_libvirt::{DomainMemory, DomainRef, Error as LibvirtError, Hypervisor, Uri};

use crate::host::config::Config;
use crate::host::error::{About, Error};

#[derive(Default)]
pub struct Domains {
    pub running: Vec<(DomainRef, DomainMemory)>,
    pub shut_off: Vec<DomainRef>,
}

/// The libvirt whose domains belong to this host. The machine's real domains do not belong to a
/// host of a lab.
pub fn own_libvirt(config: &Config) -> Option<&Uri> {
    Some(&config.libvirt).filter(|uri| !config.lab || **uri != Uri::default())
}

/// A host without libvirt has no domains.
pub async fn list(config: &Config) -> Result<Domains, Error> {
    let Some(uri) = own_libvirt(config) else { return Ok(Domains::default()) };
    let hypervisor = Hypervisor::new(uri.clone());
    let listing = async {
        let mut running = Vec::new();
        for domain in hypervisor.running().await? {
            running.extend(hypervisor.memory_of(&domain).await?.map(|memory| (domain, memory)));
        }
        Ok(Domains { running, shut_off: hypervisor.shut_off().await? })
    };
    match listing.await {
        Err(LibvirtError::Unreachable(..)) if !hypervisor.may_have_domains() => {
            Ok(Domains::default())
        }
        listed => listed.about("cannot list the libvirt domains"),
    }
}
