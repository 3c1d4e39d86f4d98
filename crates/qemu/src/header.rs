//! The start of QEMU's migration stream, and the framing of its sections of RAM.
//!
//! ```text
//! stream  = preamble, START, PART..., END, the sections of devices, a description in JSON
//! section = kind, id, (only in START: name, instance, version), records, end mark, footer
//! record  = offset and flags, (the block's name, unless it is the last record's), the page
//! ```

use std::io::{self, Read};

use yagura_vmm::RamBlock;

const MAGIC: &[u8] = b"QEVM\0\0\0\x03\x07\0\0\0";
/// The name `ram`, instance 0 and version 4.
const RAM: &[u8] = b"\x03ram\0\0\0\0\0\0\0\x04";

// The kinds of sections.
const START: u8 = 1;
pub(crate) const PART: u8 = 2;
pub(crate) const END: u8 = 3;
const SUBSECTION: u8 = 5;
pub(crate) const COMMAND: u8 = 8;
pub(crate) const FOOTER: u8 = 0x7e;

// The flags of records.
pub(crate) const FLAGS: u64 = 0xfff;
pub(crate) const ZERO: u64 = 0x02;
const BLOCK_LIST: u64 = 0x04;
pub(crate) const CONTENTS: u64 = 0x08;
pub(crate) const END_MARK: u64 = 0x10;
pub(crate) const SAME_BLOCK: u64 = 0x20;

/// The id of the RAM sections that we write. With one id, those of both hosts can be interleaved.
pub(crate) const OUR_SECTION: u32 = 0x7fff_ffff;

pub(crate) fn unrecognized() -> io::Error {
    io::Error::other(
        "the migration stream has an unrecognized format. Report a bug, with QEMU's version",
    )
}

pub(crate) fn require(condition: bool) -> io::Result<()> {
    condition.then_some(()).ok_or_else(unrecognized)
}

pub(crate) fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

pub(crate) fn counted(name: &str) -> Vec<u8> {
    [&[name.len() as u8], name.as_bytes()].concat()
}

pub(crate) fn section_head(kind: u8) -> Vec<u8> {
    [&[kind], &OUR_SECTION.to_be_bytes()[..]].concat()
}

pub(crate) fn section_tail() -> Vec<u8> {
    [&END_MARK.to_be_bytes(), &section_head(FOOTER)[..]].concat()
}

pub(crate) fn preamble(machine_type: &str) -> Vec<u8> {
    [MAGIC, &counted(machine_type)].concat()
}

/// A START section up to its end mark. QEMU loads any number of them, each with any of its blocks.
pub(crate) fn block_list<'a>(
    section: u32,
    blocks: impl Iterator<Item = &'a RamBlock> + Clone,
) -> Vec<u8> {
    let total: u64 = blocks.clone().map(|(_, len)| len).sum();
    let total = (total | BLOCK_LIST).to_be_bytes();
    let mut bytes = [&[START], &section.to_be_bytes()[..], RAM, &total].concat();
    blocks.for_each(|(name, len)| bytes.extend(counted(name).into_iter().chain(len.to_be_bytes())));
    bytes
}

struct Reader<R>(R);

impl<R: Read> Reader<R> {
    fn take(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self, len: usize) -> io::Result<u64> {
        Ok(number(&self.take(len)?))
    }

    fn name(&mut self) -> io::Result<String> {
        let len = self.number(1)?;
        String::from_utf8(self.take(len as usize)?).map_err(|_| unrecognized())
    }
}

/// A stream up to the end mark of its START section.
pub struct Header {
    /// As it would be without `x-ignore-shared` and without a return path.
    preamble: Vec<u8>,
    pub(crate) section: u32,
    /// In the order in which QEMU sends them.
    pub blocks: Vec<RamBlock>,
    pub(crate) ignores_shared: bool,
    pub(crate) has_return_path: bool,
}

impl Header {
    pub fn read(stream: impl Read) -> io::Result<Self> {
        let (mut head, mut ignores_shared, mut has_return_path) = (Reader(stream), false, false);
        require(head.take(MAGIC.len())? == MAGIC)?;
        let mut preamble = preamble(&head.name()?);
        let mut kind = head.number(1)? as u8;
        while kind == SUBSECTION {
            let (name, version) = (head.name()?, head.take(4)?);
            if name == "configuration/capabilities" {
                require(head.number(4)? == 1 && head.name()? == "x-ignore-shared")?;
                ignores_shared = true;
            } else {
                require(name == "configuration/uuid")?;
                preamble.extend([vec![kind], counted(&name), version, head.take(16)?].concat());
            }
            kind = head.number(1)? as u8;
        }
        while kind == COMMAND {
            // These open the return path, and send a ping on it.
            let (command, len) = (head.number(2)?, head.number(2)?);
            require(matches!(command, 1 | 2))?;
            head.take(len as usize)?;
            (has_return_path, kind) = (true, head.number(1)? as u8);
        }
        let (section, name, total) =
            (head.number(4)? as u32, head.take(RAM.len())?, head.number(8)?);
        require(kind == START && name == RAM && total & FLAGS == BLOCK_LIST)?;
        let (mut left, mut blocks) = (total & !FLAGS, Vec::new());
        while left > 0 {
            let (name, len) = (head.name()?, head.number(8)?);
            let _address = head.take(if ignores_shared { 8 } else { 0 })?;
            require((1..=left).contains(&len) && len & FLAGS == 0 && blocks.len() < 4096)?;
            blocks.push((name, len));
            left -= len;
        }
        Ok(Self { preamble, section, blocks, ignores_shared, has_return_path })
    }

    /// The header for the destination's QEMU, without the blocks of the guest's RAM.
    pub fn rewrite(&self, section: u32, guest: &[RamBlock], with_preamble: bool) -> Vec<u8> {
        let preamble = if with_preamble { &self.preamble[..] } else { &[] };
        let others = self.blocks.iter().filter(|block| !guest.contains(block));
        [preamble, &block_list(section, others)].concat()
    }
}
