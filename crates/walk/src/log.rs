//! The kernel's log: the ring of records that printk has used since Linux 5.10. It takes no lock,
//! so it can be read from a guest that hangs or has panicked.

use crate::{Fault, Kernel, Memory, Offset, Result, at};

#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The address of the pointer `prb`.
    pub prb: u64,
    // In `printk_ringbuffer`.
    pub count_bits: Offset,
    pub descs: Offset,
    pub infos: Offset,
    pub head_id: Offset,
    pub tail_id: Offset,
    pub size_bits: Offset,
    pub data: Offset,
    // In `prb_desc`.
    pub desc_size: u64,
    pub state: Offset,
    pub begin: Offset,
    pub next: Offset,
    // In `printk_info`.
    pub info_size: u64,
    pub time: Offset,
    pub text_len: Offset,
    /// In bits, as it is three bits wide.
    pub level_bit: u64,
}

pub struct Record<'a> {
    pub time_ns: u64,
    pub level: u8,
    pub text: &'a [u8],
}

/// Visits the records from oldest to newest, skipping those that are being written.
pub fn records<M: Memory>(
    kernel: &Kernel<M>,
    o: &Offsets,
    mut visit: impl FnMut(Record),
) -> Result<()> {
    const ID: u64 = u64::MAX >> 2;
    /// Each block of text starts with its record's id.
    const BLOCK_HEADER: u64 = 8;
    let ring = kernel.u64(o.prb, 0)?;
    let (count_bits, size_bits) = (kernel.u32(ring, o.count_bits)?, kernel.u32(ring, o.size_bits)?);
    if count_bits > 26 || size_bits > 31 {
        return Err(Fault::Broken(ring));
    }
    let [descs, infos, data, tail, head] =
        [o.descs, o.infos, o.data, o.tail_id, o.head_id].map(|field| kernel.u64(ring, field));
    let (descs, infos, data, tail) = (descs?, infos?, data?, tail?);
    let (slots, size) = (1u64 << count_bits, 1u64 << size_bits);

    let mut text = [0; 2048];
    for id in (0..=(head?.wrapping_sub(tail) & ID).min(slots)).map(|n| at(tail, n) & ID) {
        kernel.memory.tick()?;
        let (desc, info) =
            (at(descs, id % slots * o.desc_size), at(infos, id % slots * o.info_size));
        // Committed or finalized, and not yet reused for another record.
        let is_committed =
            || kernel.u64(desc, o.state).map(|s| s & ID == id && matches!(s >> 62, 1 | 2));
        if !is_committed()? {
            continue;
        }
        let (begin, next) = (kernel.u64(desc, o.begin)?, kernel.u64(desc, o.next)?);
        let mut bytes = [0; 3];
        kernel.read(at(info, o.text_len), &mut bytes[..2])?;
        kernel.read(at(info, o.level_bit / 8), &mut bytes[2..])?;
        // An odd position stands for no text. A block that does not fit the ring's end is at its start.
        let len = if begin & 1 == 1 { 0 } else { u16::from_le_bytes([bytes[0], bytes[1]]).into() };
        let start = if (begin % size).saturating_add(next.wrapping_sub(begin)) > size {
            0
        } else {
            begin % size
        };
        let text = &mut text[..usize::min(len, 2048)];
        kernel.read(at(data, start + BLOCK_HEADER), text)?;
        let (time_ns, level) = (kernel.u64(info, o.time)?, bytes[2] >> (o.level_bit % 8) & 7);
        if is_committed()? {
            visit(Record { time_ns, level, text });
        }
    }
    Ok(())
}
