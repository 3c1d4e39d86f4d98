//! Which pages must stay resident, and which the host may have written.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, Extent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Default)]
struct State {
    next_id: u64,
    pins: BTreeMap<u64, (Access, Arc<[Extent]>)>,
    pinned_bytes: u64,
    /// A bit for each page, in sparse words.
    written: BTreeMap<u64, u64>,
}

impl State {
    fn log_writes(&mut self, extents: &[Extent]) {
        for page in extents.iter().flat_map(Extent::pages) {
            *self.written.entry(page / 64).or_default() |= 1 << (page % 64);
        }
    }
}

#[derive(Default)]
pub(crate) struct Pins(Mutex<State>);

/// Keeps pages resident until it is dropped.
pub struct Pin {
    pins: Arc<Pins>,
    id: u64,
    extents: Arc<[Extent]>,
}

fn total(extents: &[Extent]) -> u64 {
    extents.iter().fold(0, |sum, extent| sum.saturating_add(extent.len))
}

impl Pins {
    /// The limit without a pager. It is above the RAM's size, since several tools may pin the same ring.
    pub fn limit_for(ram_size: u64) -> u64 {
        ram_size.saturating_mul(4)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pin(
        self: &Arc<Self>,
        extents: Arc<[Extent]>,
        access: Access,
        limit: u64,
    ) -> Result<Pin, Error> {
        let mut state = self.state();
        let bytes = state.pinned_bytes.saturating_add(total(&extents));
        if bytes > limit {
            return Err(Error::TooManyPins { limit });
        }
        state.pinned_bytes = bytes;
        state.next_id += 1;
        let id = state.next_id;
        state.pins.insert(id, (access, extents.clone()));
        Ok(Pin { pins: self.clone(), id, extents })
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.state().pinned_bytes
    }

    pub fn count(&self) -> u64 {
        self.state().next_id
    }

    pub fn extents(&self) -> Vec<Extent> {
        self.state().pins.values().flat_map(|(_, extents)| extents.iter().copied()).collect()
    }

    pub fn take_writes(&self) -> Vec<u64> {
        let mut state = self.state();
        for (access, extents) in state.pins.values().cloned().collect::<Vec<_>>() {
            if access == Access::Write {
                state.log_writes(&extents);
            }
        }
        let pages = |(word, bits): (u64, u64)| {
            (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| word * 64 + bit)
        };
        std::mem::take(&mut state.written).into_iter().flat_map(pages).collect()
    }
}

impl Pin {
    /// Where the pinned pages lie in the file, in the order that they were named.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = self.pins.state();
        state.pinned_bytes -= total(&self.extents);
        if let Some((Access::Write, _)) = state.pins.remove(&self.id) {
            state.log_writes(&self.extents);
        }
    }
}
