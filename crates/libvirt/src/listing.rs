//! What a host's domains take up, as far as libvirt knows without asking QEMU.

use std::io::ErrorKind;

use roxmltree::Document;

use crate::rpc::{Procedure, remote};
use crate::xdr::Encoder;
use crate::{DomainRef, Error, Hypervisor, Result};

const GET_XML_DESC: Procedure = remote(14, "GetXmlDesc");
const LIST_ALL_DOMAINS: Procedure = remote(273, "ListAllDomains");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DomainMemory {
    /// Including DIMMs, and whatever a balloon has taken.
    pub bytes: u64,
    pub has_huge_pages: bool,
    pub is_locked: bool,
}

impl DomainMemory {
    fn parse(xml: &str) -> Option<Self> {
        let document = Document::parse(xml).ok()?;
        let child = |name| document.root_element().children().find(|node| node.has_tag_name(name));
        let has_backing = |name| {
            child("memoryBacking").is_some_and(|all| all.children().any(|it| it.has_tag_name(name)))
        };
        Some(Self {
            // libvirt always reports it in KiB.
            bytes: child("memory")?.text()?.trim().parse::<u64>().ok()?.checked_mul(1024)?,
            has_huge_pages: has_backing("hugepages"),
            is_locked: has_backing("locked"),
        })
    }
}

impl Hypervisor {
    pub async fn shut_off(&self) -> Result<Vec<DomainRef>> {
        const INACTIVE: u32 = 2;
        let arguments = Encoder::default().word(1).word(INACTIVE);
        let mut answer = self.call(LIST_ALL_DOMAINS, arguments).await?;
        let all = (0..answer.word()?).map(|_| DomainRef::read(&mut answer));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        all.sort();
        Ok(all)
    }

    /// `None` if the domain no longer exists.
    pub async fn memory_of(&self, domain: &DomainRef) -> Result<Option<DomainMemory>> {
        let arguments =
            Encoder::default().bytes(&domain.name).fixed(&domain.uuid).word(domain.id as u32);
        match self.call(GET_XML_DESC, arguments.word(0)).await {
            Err(error) if error.is_missing_or_inactive() => Ok(None),
            answer => DomainMemory::parse(&answer?.text()?).ok_or(Error::MalformedReply).map(Some),
        }
    }

    /// Whether any domain may be running, judging by libvirt's pid files. Domains outlive libvirt,
    /// so this tells a host without libvirt from one whose libvirt is down.
    pub fn may_have_domains(&self) -> bool {
        let drivers_own = self.uri.pid_file("driver");
        match drivers_own.with_file_name("").read_dir() {
            Ok(files) => files
                .flatten()
                .map(|file| file.path())
                .any(|file| file != drivers_own && file.extension().is_some_and(|it| it == "pid")),
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_and_backing_of_the_whole_domain_are_parsed() {
        let xml = "<domain><memory unit='KiB'>2048</memory><memoryBacking><hugepages/>\
            </memoryBacking><devices><memory model='dimm'/></devices></domain>";
        let expected = DomainMemory { bytes: 2 << 20, has_huge_pages: true, is_locked: false };
        assert_eq!(DomainMemory::parse(xml), Some(expected));
        assert_eq!(DomainMemory::parse("<domain/>"), None);
    }
}
