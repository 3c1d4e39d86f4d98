//! What a host's domains take up, as far as libvirt knows without asking QEMU.

use std::fs;
use std::io::ErrorKind;

use roxmltree::{Document, Node};

use crate::rpc::{Procedure, remote};
use crate::xdr::Encoder;
use crate::xml::child;
use crate::{DomainRef, Error, Hypervisor, MemoryXml, Result};

const GET_XML_DESC: Procedure = remote(14, "GetXmlDesc");
const LIST_ALL_DOMAINS: Procedure = remote(273, "ListAllDomains");

/// Each has a pool of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HugePageSize {
    TwoMib,
    OneGib,
}

impl HugePageSize {
    /// A `<hugepages>` element that names no size means the host's default size.
    fn of(pages: Node, meminfo: &str) -> Self {
        let default = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"));
        let default = default.and_then(|value| value.split_whitespace().next());
        let named = pages.children().filter_map(|page| page.attribute("size")?.parse::<u64>().ok());
        match named.max().or_else(|| default?.parse().ok()) {
            Some(1_048_576) => Self::OneGib,
            _ => Self::TwoMib,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainMemory {
    /// Including DIMMs, and whatever a balloon has taken.
    pub bytes: u64,
    /// The larger size, if its NUMA nodes use both.
    pub huge_pages: Option<HugePageSize>,
}

impl DomainMemory {
    pub fn parse(xml: &str) -> Result<Self> {
        Self::find(xml).ok_or(Error::MalformedReply)
    }

    fn find(xml: &str) -> Option<Self> {
        let document = Document::parse(xml).ok()?;
        let root = document.root_element();
        // libvirt always reports sizes in KiB.
        let kib: u64 = child(root, "memory")?.text()?.trim().parse().ok()?;
        let huge_pages = child(root, "memoryBacking").and_then(|it| child(it, "hugepages"));
        let huge_pages = huge_pages.map(|pages| {
            HugePageSize::of(pages, &fs::read_to_string("/proc/meminfo").unwrap_or_default())
        });
        Some(Self { bytes: kib.checked_mul(1024)?, huge_pages })
    }
}

impl MemoryXml {
    pub fn huge_pages(&self) -> Option<HugePageSize> {
        let xml = self.apply("<domain><name/><memory>0</memory></domain>").unwrap_or_default();
        DomainMemory::parse(&xml).ok()?.huge_pages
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
            answer => DomainMemory::parse(&answer?.text()?).map(Some),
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
        let xml = "<domain><memory unit='KiB'>2048</memory><memoryBacking><hugepages>\
            <page size='2048'/></hugepages></memoryBacking>\
            <devices><memory model='dimm'/></devices></domain>";
        let expected = DomainMemory { bytes: 2 << 20, huge_pages: Some(HugePageSize::TwoMib) };
        assert_eq!(DomainMemory::parse(xml).unwrap(), expected);
        assert!(DomainMemory::parse("<domain/>").is_err());
        let large = xml.replace("size='2048'", "size='1048576'");
        assert_eq!(MemoryXml::of(&large).unwrap().huge_pages(), Some(HugePageSize::OneGib));
        assert_eq!(MemoryXml::default().huge_pages(), None);
        let bare = Document::parse("<hugepages/>").unwrap();
        let size = HugePageSize::of(bare.root_element(), "Hugepagesize:    1048576 kB\n");
        assert_eq!(size, HugePageSize::OneGib);
    }
}
