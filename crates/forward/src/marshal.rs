//! Copies a call's buffers into a request, and the guest's response back into the tool's memory.

use rustix::io::Errno;
use yagura_wire::frame::MAX_PAYLOAD;
use yagura_wire::session::{Block, Flow, Patch, Syscall};
use yagura_wire::tables::u64_at;

use crate::report::fail;
use crate::{Result, memory};

/// Where a pointer is stored.
#[derive(Clone, Copy)]
pub enum Slot {
    Argument(usize),
    /// In a block, at an offset.
    Field(usize, usize),
}

/// A call under construction.
pub struct Marshal {
    pub call: Syscall,
    /// The address of each block in the tool's memory.
    addresses: Vec<u64>,
    payload: u64,
    /// Whether the call may return a length greater than its buffer, as with MSG_TRUNC.
    pub may_truncate: bool,
}

impl Marshal {
    pub fn new(number: i64, args: &[u64]) -> Self {
        let call = Syscall { number: number as u32, args: args.into(), ..Syscall::default() };
        Self { call, addresses: Vec::new(), payload: 0, may_truncate: false }
    }

    /// A block's bytes as the tool passed them, without trailing zeros.
    pub fn data(&self, block: usize) -> &[u8] {
        &self.call.blocks[block].data
    }

    fn pointer(&self, slot: Slot) -> u64 {
        match slot {
            Slot::Argument(index) => self.call.args[index],
            Slot::Field(block, at) => u64_at(self.data(block), at),
        }
    }

    fn push(&mut self, slot: Slot, len: usize, data: Result<Vec<u8>>, flow: Flow) -> Option<usize> {
        let (parent, at) = match slot {
            Slot::Argument(index) => (None, index as u32),
            Slot::Field(block, at) => (Some(block as u32), at as u32),
        };
        let mut block = Block { parent, at, ..Block::default() };
        match data {
            Ok(mut data) => {
                data.truncate(data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
                (block.len, block.data, block.flow) = (len as u32, data, flow.into());
            }
            // The guest's kernel decides whether, and in what order, that is an error.
            Err(_) => block.set_flow(Flow::Fault),
        }
        let index = (block.flow() != Flow::Fault).then_some(self.addresses.len());
        self.addresses.push(self.pointer(slot));
        self.call.blocks.push(block);
        index
    }

    /// Adds the `len` bytes that `slot` points to. Returns the block, unless the pointer is null
    /// or bad.
    pub fn buffer(&mut self, slot: Slot, len: u64, flow: Flow) -> Result<Option<usize>> {
        let address = self.pointer(slot);
        if address == 0 {
            return Ok(None);
        }
        // A log buffer does not count, since only the text that is written to it is transferred.
        self.payload = self.payload.saturating_add(if flow == Flow::Text { 0 } else { len });
        if self.payload > MAX_PAYLOAD as u64 {
            let limit = MAX_PAYLOAD >> 20;
            let why = format!(
                "cannot forward a call with more than {limit} MiB of buffers. Use smaller buffers."
            );
            return Err(fail(Errno::TOOBIG, why));
        }
        let data = match flow {
            Flow::In | Flow::InOut => memory::read(address, len as usize),
            _ => Ok(Vec::new()),
        };
        Ok(self.push(slot, len as usize, data, flow))
    }

    /// Adds the C string that `slot` points to.
    pub fn string(&mut self, slot: Slot) {
        match self.pointer(slot) {
            0 => {}
            address => self.text(slot, memory::read_string(address)),
        }
    }

    /// Makes `slot` point to `text` in the guest, whatever it points to on the host.
    pub fn text(&mut self, slot: Slot, text: Result<Vec<u8>>) {
        let len = text.as_ref().map_or(0, Vec::len) + 1;
        self.push(slot, len, text, Flow::In);
    }

    /// The last block that `slot` points to.
    pub fn block_at(&self, slot: Slot) -> Option<usize> {
        let Slot::Field(parent, at) = slot else { return None };
        self.call
            .blocks
            .iter()
            .rposition(|it| (it.parent, it.at) == (Some(parent as u32), at as u32))
    }

    /// Changes what the guest gets in a block. The tool's memory stays as it is.
    pub fn overwrite(&mut self, block: usize, at: usize, bytes: &[u8]) {
        let Block { data, len, .. } = &mut self.call.blocks[block];
        if at + bytes.len() <= *len as usize {
            data.resize(data.len().max(at + bytes.len()), 0);
            data[at..at + bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Replaces a block that holds a string.
    pub fn replace_text(&mut self, block: usize, text: Vec<u8>) {
        let block = &mut self.call.blocks[block];
        (block.len, block.data) = (text.len() as u32 + 1, text);
    }

    /// A block's bytes once the guest's patches are applied.
    pub fn patched(&self, block: usize, patches: &[Patch]) -> Vec<u8> {
        let mut bytes = self.data(block).to_vec();
        bytes.resize(self.call.blocks[block].len as usize, 0);
        for patch in patches.iter().filter(|patch| patch.block as usize == block) {
            let at = patch.offset as usize;
            if let Some(part) = bytes.get_mut(at..at + patch.data.len()) {
                part.copy_from_slice(&patch.data);
            }
        }
        bytes
    }

    /// Whether a response writes only what the kernel could have: it stays within the output
    /// buffers, and leaves pointers unchanged or clears them.
    pub fn is_valid_response(&self, result: i64, patches: &[Patch]) -> bool {
        let blocks = &self.call.blocks;
        let is_in_bounds = |patch: &Patch| {
            blocks.get(patch.block as usize).is_some_and(|block| {
                !matches!(block.flow(), Flow::In | Flow::Fault)
                    && (block.flow() != Flow::Text || patch.data.last() == Some(&0))
                    && patch.offset as usize + patch.data.len() <= block.len as usize
            })
        };
        let is_consistent = |(block, &address): (&Block, &u64)| match block.parent {
            // A caller trusts the count that read() returns.
            _ if block.flow() == Flow::Counted && result > block.len.into() => self.may_truncate,
            Some(parent) if patches.iter().any(|patch| patch.block == parent) => {
                let after = u64_at(&self.patched(parent as usize, patches), block.at as usize);
                after == 0 || after == address
            }
            _ => true,
        };
        patches.len() <= blocks.len()
            && patches.iter().all(is_in_bounds)
            && blocks.iter().zip(&self.addresses).all(is_consistent)
    }

    /// Writes patches into the tool's memory. They must have passed [`Self::is_valid_response`].
    pub fn write_back(&self, patches: &[Patch]) -> Result<()> {
        patches.iter().try_for_each(|patch| {
            let address = self.addresses[patch.block as usize];
            let address = address.checked_add(patch.offset.into()).ok_or(Errno::FAULT)?;
            // SAFETY: a validated patch lies within a buffer that the tool passed.
            unsafe { memory::write(address, &patch.data) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(block: u32, offset: u32, data: &[u8]) -> [Patch; 1] {
        [Patch { block, offset, data: data.into() }]
    }

    #[test]
    fn malicious_responses_are_rejected() {
        let (input, mut output) = ([1u8; 4], [0u8; 4]);
        let mut attr = [input.as_ptr() as u64, output.as_mut_ptr() as u64, 0];
        let mut marshal = Marshal::new(0, &[attr.as_mut_ptr() as u64]);
        marshal.buffer(Slot::Argument(0), 24, Flow::InOut).unwrap();
        marshal.buffer(Slot::Field(0, 0), 4, Flow::In).unwrap();
        marshal.buffer(Slot::Field(0, 8), 4, Flow::Counted).unwrap();

        assert!(!marshal.is_valid_response(0, &patch(1, 0, b"x")), "writes to an input");
        assert!(!marshal.is_valid_response(0, &patch(2, 3, b"xy")), "writes past the end");
        assert!(!marshal.is_valid_response(0, &patch(3, 0, b"x")), "writes to no block");
        assert!(!marshal.is_valid_response(0, &patch(0, 15, b"x")), "changes a pointer");
        assert!(!marshal.is_valid_response(5, &[]), "claims more than fits");
        assert!(marshal.is_valid_response(0, &patch(0, 8, &[0; 9])), "clears a pointer");

        let honest = patch(2, 0, b"abcd");
        assert!(marshal.is_valid_response(4, &honest));
        marshal.write_back(&honest).unwrap();
        assert_eq!(&output, b"abcd");
    }
}
