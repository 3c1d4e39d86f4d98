//! The tool's mappings, which keep their pages alive while the host shares or copies them.

use std::collections::BTreeMap;

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use yagura_wire::PAGE;
use yagura_wire::session::{Changes, Frames, Map, Shape};
use yagura_wire::tables::bpf;

use crate::relay::Relay;
use crate::sys::{self, Region};
use crate::{execute, frames};

struct Mapping {
    /// Set if the mapping is copied. Declared first, as it must be dropped before the region.
    relay: Option<Relay>,
    region: Region,
    writable: bool,
}

#[derive(Default)]
pub struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    /// Maps as the tool asked. Returns the frames, unless the mapping is to be copied.
    pub fn map(&mut self, map: &Map) -> Result<Option<Frames>, Errno> {
        let mut mapping = match self.0.remove(&map.id) {
            Some(mapping) if map.fall_back => mapping,
            _ => create(map)?,
        };
        let frames = map.share.then(|| frames::of(&mapping.region)).flatten();
        if frames.is_none() {
            // SAFETY: `create` made the region readable, and it is dropped after the relay.
            mapping.relay = Some(Relay::new(unsafe { mapping.region.view() }, map)?);
        }
        self.0.insert(map.id, mapping);
        Ok(frames)
    }

    pub fn unmap(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub fn any_shared(&self) -> bool {
        self.0.values().any(|mapping| mapping.relay.is_none())
    }

    /// Applies what the tool wrote.
    pub fn push(&mut self, pushed: &[Changes]) {
        for changes in pushed {
            match self.0.get_mut(&changes.id).filter(|mapping| mapping.writable) {
                Some(Mapping { relay: Some(relay), .. }) => relay.apply(changes),
                Some(Mapping { region, .. }) => {
                    // SAFETY: the region is writable, and outlives the view.
                    let memory = unsafe { region.view() };
                    let mut words = changes.index.iter().zip(&changes.added);
                    let _ = words
                        .try_for_each(|(&index, &amount)| memory.add(index as usize * 8, amount));
                }
                None => {}
            }
        }
    }

    /// Collects what the kernel wrote. Returns whether more is waiting.
    pub fn pull(&mut self, pulled: &mut Vec<Changes>) -> bool {
        const BUDGET: usize = 8 << 20;
        let copied = self.0.values().filter(|mapping| mapping.relay.is_some()).count();
        // An equal share each, so that one flooded ring cannot starve the rest. It must hold the
        // largest perf record.
        let share = (BUDGET / copied.max(1)).max(64 << 10);
        let mut more = false;
        for (&id, mapping) in &mut self.0 {
            let Some(relay) = &mut mapping.relay else { continue };
            let mut changes = Changes::for_mapping(id);
            more |= relay.collect(share, &mut changes);
            if !changes.is_empty() {
                pulled.push(changes);
            }
        }
        more
    }
}

fn create(map: &Map) -> Result<Mapping, Errno> {
    let fd = sys::tool_fd(map.fd)?;
    let prot = ProtFlags::from_bits_retain(map.prot) | ProtFlags::READ;
    let mut flags = MapFlags::from_bits_retain(map.flags) - MapFlags::POPULATE;
    let mut len = (map.len as usize).checked_next_multiple_of(PAGE).ok_or(Errno::NOMEM)?;
    match map.shape() {
        // The data repeats, and mapping it once halves the kernel's work.
        Shape::Ring | Shape::UserRing => {
            let size = bpf::described_map(&execute::info::<20>(map.fd)).max_entries as usize;
            if len <= PAGE + 2 * size {
                len = PAGE + size;
            }
        }
        // Only pages that have been faulted in show their frames.
        Shape::PerfRing => flags.set(MapFlags::POPULATE, map.share),
        Shape::Plain => {}
    }
    let region = Region::map(fd, map.offset, len, prot, flags)?;
    Ok(Mapping { relay: None, region, writable: prot.contains(ProtFlags::WRITE) })
}
