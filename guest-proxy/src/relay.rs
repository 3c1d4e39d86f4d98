//! Finds what is new in a copied mapping.
//!
//! A ring's consumer position comes back from the host and is not advanced here, so a ring fills up
//! and drops records exactly as it would for a slow reader inside the guest.

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use yagura_wire::PAGE;
use yagura_wire::mirror::{Mirror, PERF_CONTROL, PERF_HEAD, PERF_TAIL, SharedMemory};
use yagura_wire::session::{Changes, Map, Shape};

use crate::sys::{self, Region};

pub struct Relay {
    mirror: Mirror,
    shape: Shape,
    /// The ring position up to which the host has the data.
    sent: u64,
}

pub fn consumer_position(ring_buffer: i32) -> Result<u64, Errno> {
    let page = Region::map(sys::tool_fd(ring_buffer)?, 0, PAGE, ProtFlags::READ, MapFlags::SHARED)?;
    // SAFETY: readable, and the view ends with this expression.
    Ok(unsafe { page.view() }.load(0))
}

impl Relay {
    pub fn new(memory: SharedMemory, map: &Map) -> Result<Self, Errno> {
        let shape = map.shape();
        let sent = match (shape, map.resume_from) {
            (_, Some(position)) => position,
            (Shape::Plain | Shape::UserRing, _) => 0,
            (Shape::PerfRing, _) => memory.load(PERF_TAIL),
            (Shape::Ring, _) => consumer_position(map.fd)?,
        };
        let mut mirror = Mirror::new(memory, shape);
        if map.resume_from.is_some() {
            mirror.forget_peer_values();
        }
        Ok(Self { mirror, shape, sent })
    }

    pub fn apply(&mut self, changes: &Changes) {
        // Only a broken host writes out of bounds, and then only its own mirror suffers.
        let _ = self.mirror.apply(changes);
    }

    /// Collects about `budget` bytes. Returns whether more is waiting.
    pub fn collect(&mut self, budget: usize, changes: &mut Changes) -> bool {
        match self.shape {
            Shape::Plain => self.mirror.collect(budget / 16, changes),
            Shape::Ring => self.mirror.collect_ring(&mut self.sent, budget as u64, changes),
            // Only so that the host learns where the last producer stopped.
            Shape::UserRing => self.mirror.collect(1, changes),
            Shape::PerfRing => self.collect_perf(budget as u64, changes),
        }
    }

    fn collect_perf(&mut self, budget: u64, changes: &mut Changes) -> bool {
        let head = self.mirror.memory.load(PERF_HEAD);
        let ahead = head.wrapping_sub(self.sent);
        let mut end = head;
        if (ahead as i64) < 0 {
            // Written backwards.
            self.mirror.copy(head, self.sent, changes);
        } else {
            // Beyond the size, records were overwritten and their boundaries are lost.
            if ahead > budget && ahead <= self.mirror.memory.ring_size() {
                end = self.sent;
                while end - self.sent < budget {
                    end += (self.mirror.memory.header(end) >> 48).max(8);
                }
                end = end.min(head);
            }
            self.mirror.copy(self.sent, end, changes);
        }
        self.sent = end;
        for offset in (0..PERF_CONTROL).step_by(8) {
            let value = if offset == PERF_HEAD { end } else { self.mirror.memory.load(offset) };
            self.mirror.report(offset, value, changes);
        }
        end != head
    }
}
