//! Finds the physical page frames that back our mappings.

use std::fs::File;
use std::os::unix::fs::FileExt;

use yagura_wire::PAGE;
use yagura_wire::session::Frames;

use crate::sys::Region;

/// The frames of a populated region, or `None` if the kernel does not reveal them.
pub fn of(region: &Region) -> Option<Frames> {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let mut entries = vec![[0; 8]; region.len.div_ceil(PAGE)];
    let at = (region.start.addr().get() / PAGE * 8) as u64;
    File::open("/proc/self/pagemap").ok()?.read_exact_at(entries.as_flattened_mut(), at).ok()?;

    let (mut frames, mut next) = (Frames::default(), 0);
    for entry in entries.into_iter().map(u64::from_le_bytes) {
        let frame = entry & FRAME;
        if entry & PRESENT == 0 || frame == 0 {
            return None;
        }
        match frames.count.last_mut() {
            Some(count) if frame == next => *count += 1,
            _ => {
                frames.first.push(frame);
                frames.count.push(1);
            }
        }
        next = frame + 1;
    }
    Some(frames)
}
