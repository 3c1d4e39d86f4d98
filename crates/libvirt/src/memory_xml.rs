//! The elements of a domain's XML that say how its RAM is backed, which a split replaces.

use roxmltree::{Document, Node};
use serde::{Deserialize, Serialize};

use crate::xml::child;
use crate::{Error, Result};

/// Only a file, unlike a memfd, can be left out of a later migration's stream by every QEMU.
const SHARED_FILE: &str =
    "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>";

/// Each element as text, or empty if the domain has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct MemoryXml {
    backing: String,
    numa: String,
    numatune: String,
}

/// The elements that [`MemoryXml`] has, in its order.
fn elements<'a>(document: &'a Document<'a>) -> [Option<Node<'a, 'a>>; 3] {
    let root = document.root_element();
    let numa = child(root, "cpu").and_then(|cpu| child(cpu, "numa"));
    [child(root, "memoryBacking"), numa, child(root, "numatune")]
}

fn parse(xml: &str) -> Result<Document<'_>> {
    Document::parse(xml).map_err(|_| Error::MalformedReply)
}

impl MemoryXml {
    pub fn of(xml: &str) -> Result<Self> {
        let text = |node: Option<Node>| node.map_or("", |node| &xml[node.range()]).into();
        let [backing, numa, numatune] = elements(&parse(xml)?).map(text);
        Ok(Self { backing, numa, numatune })
    }

    /// What makes the domain's RAM, of so many bytes, one shared file. Also describes each change.
    pub fn for_paging(xml: &str, bytes: u64) -> Result<(Self, Vec<String>)> {
        let document = parse(xml)?;
        let [backing, numa, numatune] = elements(&document);
        let has = |name| backing.and_then(|backing| child(backing, name));
        let attribute = |name, key| has(name).and_then(|node| node.attribute(key));
        let cells = numa.iter().flat_map(Node::children).filter(|node| node.has_tag_name("cell"));
        let cells: Vec<_> = cells.collect();
        let is_shared_file = attribute("source", "type") == Some("file")
            && attribute("access", "mode") == Some("shared");
        let is_allocated = attribute("allocation", "mode") == Some("immediate");
        let joined = format!("its {} NUMA nodes become one", cells.len());
        let changes = [
            (!is_shared_file, "its RAM becomes a shared file"),
            (has("hugepages").is_some(), "it uses no huge pages"),
            (has("locked").is_some() || is_allocated, "its RAM is neither locked nor preallocated"),
            (cells.len() > 1, &joined),
            (numatune.is_some(), "its RAM is not bound to the host's NUMA nodes"),
        ];
        let changes = changes.iter().filter(|(applies, _)| *applies).map(|&(_, what)| what.into());

        // One node remains, since libvirt allows memory slots only with NUMA.
        let cpus: Vec<_> = cells.iter().filter_map(|cell| cell.attribute("cpus")).collect();
        let (cpus, kib) = (cpus.join(","), bytes >> 10);
        let numa = numa.map(|_| {
            format!("<numa><cell id='0' cpus='{cpus}' memory='{kib}' unit='KiB'/></numa>")
        });
        let (backing, numa) = (SHARED_FILE.into(), numa.unwrap_or_default());
        Ok((Self { backing, numa, numatune: String::new() }, changes.collect()))
    }

    /// Returns `xml` with these elements in place of its own.
    pub fn apply(&self, xml: &str) -> Result<String> {
        let document = parse(xml)?;
        let name = child(document.root_element(), "name").ok_or(Error::MalformedReply)?.range();
        let places =
            elements(&document).map(|node| node.map_or(name.end..name.end, |it| it.range()));
        let mut edits: Vec<_> =
            places.into_iter().zip([&self.backing, &self.numa, &self.numatune]).collect();
        edits.sort_by_key(|(place, _)| (place.start, place.end));
        let mut edited = xml.to_owned();
        edits.into_iter().rev().for_each(|(place, text)| edited.replace_range(place, text));
        Ok(edited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TUNED: &str = "<domain><name>db</name><memoryBacking><hugepages/><locked/></memoryBacking>
        <numatune><memnode cellid='1' nodeset='1'/></numatune>
        <cpu><numa><cell id='0' cpus='0-1' memory='1024'/><cell id='1' cpus='2' memory='1024'/></numa></cpu></domain>";

    #[test]
    fn a_split_joins_numa_nodes_and_its_changes_can_be_undone() {
        let (paged, changes) = MemoryXml::for_paging(TUNED, 2 << 20).unwrap();
        let split = paged.apply(TUNED).unwrap();
        assert!(
            split.contains("<numa><cell id='0' cpus='0-1,2' memory='2048' unit='KiB'/></numa>")
        );
        assert!(split.contains(SHARED_FILE) && !split.contains("hugepages"));
        assert_eq!((changes.len(), &*changes[3]), (5, "its 2 NUMA nodes become one"));
        assert_eq!(MemoryXml::for_paging(&split, 2 << 20).unwrap(), (paged, Vec::new()));

        let original = MemoryXml::of(TUNED).unwrap();
        assert_eq!(MemoryXml::of(&original.apply(&split).unwrap()).unwrap(), original);
    }

    #[test]
    fn a_default_domain_gains_only_a_memory_backing() {
        let xml = "<domain><name>web</name><cpu/></domain>";
        let split = MemoryXml::for_paging(xml, 1 << 30).unwrap().0.apply(xml).unwrap();
        assert_eq!(split, format!("<domain><name>web</name>{SHARED_FILE}<cpu/></domain>"));
        assert_eq!(MemoryXml::of(xml).unwrap().apply(&split).unwrap(), xml);
    }
}
