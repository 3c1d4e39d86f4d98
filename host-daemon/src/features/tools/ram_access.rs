//! The guest pages that one session has pinned, and what the daemon does with them for the tool.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::time::Duration;

use yagura_guest_ram::{Access, PinnedPages};
use yagura_wire::MAX_READ_BYTES;
use yagura_wire::lease::{Pin, Pinned, Read, ServeQueue};
use yagura_wire::queue::QUEUE_BYTES;
use yagura_wire::session::Frames;

use super::queue_relay::QueueRelay;
use crate::vm::instance::Vm;

const MAX_PINS: usize = 65_536;

/// Its methods block, since a split VM may have to fetch the pages. Their errors are for the shim,
/// which puts the VM's name in front.
#[derive(Default)]
pub struct RamAccess {
    pub pins: BTreeMap<u64, PinnedPages>,
    /// By lane.
    pub relays: BTreeMap<u32, QueueRelay>,
}

fn pin_frames(vm: &Vm, frames: Option<Frames>, access: Access) -> Result<PinnedPages, String> {
    let pin = vm.ram.pin(frames.unwrap_or_default().runs(), access).map_err(|error| {
        tracing::warn!(vm = vm.name(), %error, "refused frames that the guest asked to have mapped into a tool");
        let why = error.to_string().replace(" VM`", &format!(" {}`", vm.name()));
        format!("cannot map guest memory into the tool: {why}")
    })?;
    Ok(PinnedPages::new(vm.ram.clone(), pin))
}

impl RamAccess {
    pub fn pin(&mut self, vm: &Vm, ask: Pin) -> Result<Pinned, String> {
        if self.pins.len() >= MAX_PINS {
            return Err(format!(
                "a process can map guest memory at most {MAX_PINS} times. Use --copy"
            ));
        }
        let access = if ask.writable { Access::Write } else { Access::Read };
        let pages = pin_frames(vm, ask.frames, access)?;
        let (offset, len) =
            pages.extents().iter().map(|extent| (extent.offset, extent.len)).unzip();
        self.pins.insert(ask.id, pages);
        Ok(Pinned { offset, len })
    }

    pub fn read(&self, ask: &Read) -> Result<Vec<u8>, String> {
        let total = ask.len.iter().map(|&len| len as usize).sum();
        if total > MAX_READ_BYTES {
            return Err(format!("cannot read more than {MAX_READ_BYTES} bytes at once"));
        }
        let read_all = || {
            let mut data = vec![0; total];
            let mut rest = &mut data[..];
            for ((id, &offset), &len) in ask.id.iter().zip(&ask.offset).zip(&ask.len) {
                let pages = self.pins.get(id).ok_or("cannot read pages that are not pinned")?;
                let part = rest.split_off_mut(..len as usize).unwrap_or_default();
                pages.read(offset, part).map_err(|error| error.to_string())?;
            }
            Ok::<_, String>(data)
        };
        let mut data = read_all()?;
        // The kernel may copy a word in pieces. A counter that is seen in the middle of a carry looks
        // too high, so the lower of two readings is taken.
        if ask.has_counters {
            for (word, again) in data.as_chunks_mut().0.iter_mut().zip(read_all()?.as_chunks().0) {
                *word = u64::from_le_bytes(*word).min(u64::from_le_bytes(*again)).to_le_bytes();
            }
        }
        Ok(data)
    }

    /// Returns the tool's end of the queue, or nothing if the lane must stay on its stream.
    pub fn serve_queue(
        &mut self,
        vm: &Vm,
        ask: ServeQueue,
        calls: &OwnedFd,
        wake_time: Duration,
    ) -> Result<Vec<OwnedFd>, String> {
        let pages = pin_frames(vm, ask.frames, Access::Write)?;
        let is_whole = pages.extents().iter().map(|it| it.len).sum::<u64>() == QUEUE_BYTES as u64;
        let Some(guard) = NonZeroU64::new(ask.guard).filter(|_| is_whole) else {
            return Ok(vec![]);
        };
        let Ok((relay, fds)) = QueueRelay::start(pages, guard, calls, wake_time) else {
            return Ok(vec![]);
        };
        self.relays.insert(ask.lane, relay);
        Ok(fds.into())
    }
}
