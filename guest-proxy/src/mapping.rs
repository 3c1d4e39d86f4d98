//! The tool's mappings, which keep their pages alive while the host shares or copies them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use yagura_wire::PAGE;
use yagura_wire::mirror::SharedMemory;
use yagura_wire::session::{Changes, Frames, Map, Shape};
use yagura_wire::tables::bpf;

use crate::relay::Relay;
use crate::sys::{self, Region};
use crate::{execute, frames};

struct Mapping {
    /// Set if the mapping is copied. Declared first, as it must be dropped before the region.
    relay: Option<Relay>,
    region: Arc<Region>,
    /// The part of the region that the mapping stands for. That is all of it, except in an arena.
    range: Range<usize>,
    writable: bool,
}

impl Mapping {
    fn view(&self) -> SharedMemory {
        // SAFETY: `create` made the region readable and checked the range. Only the relay keeps a
        // view, and it is dropped first.
        unsafe { SharedMemory::new(self.region.start.add(self.range.start), self.range.len()) }
    }
}

#[derive(Default)]
pub struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    /// Maps as the tool asked. Returns the frames, unless the mapping is to be copied.
    pub fn map(&mut self, map: &Map) -> Result<Option<Frames>, Errno> {
        let mut mapping = match self.0.remove(&map.id) {
            Some(mapping) if map.exists => mapping,
            _ if map.exists => return Err(Errno::INVAL),
            _ => self.create(map)?,
        };
        // An arena as a whole is neither shared nor copied, since reading a page would allocate it.
        let is_arena = map.address != 0;
        if map.share && map.shape() == Shape::PerfRing {
            // Only pages that have been faulted in show their frames.
            mapping.region.populate();
        }
        let frames = (map.share && !is_arena).then(|| frames::of(&mapping.region)).flatten();
        mapping.relay = None;
        if frames.is_none() && !is_arena {
            mapping.relay = Some(Relay::new(mapping.view(), map)?);
        }
        self.0.insert(map.id, mapping);
        Ok(frames)
    }

    fn create(&self, map: &Map) -> Result<Mapping, Errno> {
        let writable = map.prot as i32 & libc::PROT_WRITE != 0;
        if map.arena == 0 {
            let region = Arc::new(map_region(map)?);
            return Ok(Mapping { relay: None, range: 0..region.len, region, writable });
        }
        let region = self.0.get(&map.arena).ok_or(Errno::INVAL)?.region.clone();
        let range = map.offset as usize..map.offset.saturating_add(map.len) as usize;
        if map.share || range.end > region.len || !(range.start | range.end).is_multiple_of(PAGE) {
            return Err(Errno::INVAL);
        }
        region.fault_in(range.clone())?;
        Ok(Mapping { relay: None, region, range, writable })
    }

    pub fn unmap(&mut self, id: u64) {
        self.0.remove(&id);
    }

    /// Applies what the tool wrote.
    pub fn push(&mut self, pushed: &[Changes]) {
        for changes in pushed {
            match self.0.get_mut(&changes.id).filter(|mapping| mapping.writable) {
                Some(Mapping { relay: Some(relay), .. }) => relay.apply(changes),
                Some(mapping) => {
                    let memory = mapping.view();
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

fn map_region(map: &Map) -> Result<Region, Errno> {
    let fd = sys::tool_fd(map.fd)?;
    let prot = ProtFlags::from_bits_retain(map.prot) | ProtFlags::READ;
    let flags = MapFlags::from_bits_retain(map.flags) - MapFlags::POPULATE;
    let mut len = (map.len as usize).checked_next_multiple_of(PAGE).ok_or(Errno::NOMEM)?;
    match map.shape() {
        _ if map.address != 0 => return Region::map_at(map.address, fd, len),
        // The data repeats, and mapping it once halves the kernel's work.
        Shape::Ring | Shape::UserRing => {
            let size = bpf::described_map(&execute::info::<20>(map.fd)).max_entries as usize;
            if len <= PAGE + 2 * size {
                len = PAGE + size;
            }
        }
        Shape::PerfRing | Shape::Plain => {}
    }
    Region::map(fd, map.offset, len, prot, flags)
}
