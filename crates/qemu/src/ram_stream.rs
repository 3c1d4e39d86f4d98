//! Takes the guest's pages out of QEMU's migration stream, and passes the rest on.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use yagura_guest_ram::PAGE;
use yagura_vmm::{DeviceStream as _, RamBlock, RamChunk};

use crate::header::{
    COMMAND, CONTENTS, END, END_MARK, FLAGS, FOOTER, PART, SAME_BLOCK, ZERO, counted, number,
    require, section_head, section_tail, unrecognized,
};
use crate::{DeviceStream, Error};

/// Some versions of QEMU send this record even without multifd.
const MULTIFD_FLUSH: u64 = 0x200;
/// A piece of device memory must fit in one message between the hosts.
const PIECE_BYTES: usize = 256 << 10;
/// More than a record or a command can take up.
const MAX_ITEM_BYTES: usize = 128 << 10;

enum Position {
    InSection,
    BeforeFooter,
    BetweenSections,
}

struct Block {
    name: String,
    len: u64,
    /// For the guest's RAM, the number of its first page.
    first_page: Option<u64>,
}

/// Parses a stream from the end of its [`crate::header::Header`] to the end of its last page.
pub struct RamParser {
    blocks: Vec<Block>,
    position: Position,
    /// The block and offset of the last record in this pass.
    last: Option<(usize, u64)>,
    block: Option<usize>,
    is_stopped: bool,
    /// Records of device memory that are not in a chunk yet.
    records: Vec<u8>,
}

/// Splits off the next `len` bytes, or returns from a parser that needs more input.
macro_rules! take {
    ($input:ident, $len:expr) => {
        match $input.split_off(..$len) {
            Some(bytes) => bytes,
            None => return Ok(None),
        }
    };
}

impl RamParser {
    /// `all` are the blocks in the stream, and `guest` those of the RAM file, in its order.
    pub fn new(all: &[RamBlock], guest: &[RamBlock]) -> io::Result<Self> {
        require(guest.iter().all(|block| all.contains(block)))?;
        let block = |block: &RamBlock| {
            let before = guest.iter().position(|other| other == block).map(|at| &guest[..at]);
            let first_page = before.map(|before| before.iter().map(|(_, len)| len / PAGE).sum());
            Block { name: block.0.clone(), len: block.1, first_page }
        };
        Ok(Self {
            blocks: all.iter().map(block).collect(),
            position: Position::InSection,
            last: None,
            block: None,
            is_stopped: false,
            records: Vec::new(),
        })
    }

    /// Parses `chunk.bytes[start..end]` until the chunk or the input ends. Returns where it stopped.
    pub fn parse(
        &mut self,
        chunk: &mut RamChunk,
        mut start: usize,
        end: usize,
    ) -> io::Result<usize> {
        let bytes = std::mem::take(&mut chunk.bytes);
        while !chunk.is_last
            && let Some(left) = self.next_item(&bytes[start..end], end, chunk)?
        {
            start = end - left;
        }
        self.end_piece(chunk);
        (chunk.bytes, chunk.is_stopped) = (bytes, self.is_stopped);
        Ok(start)
    }

    fn end_piece(&mut self, chunk: &mut RamChunk) {
        if !self.records.is_empty() {
            let records = std::mem::take(&mut self.records);
            chunk.device_memory.push([section_head(PART), records, section_tail()].concat());
        }
    }

    /// Returns how much of `input` is left after one item, or `None` if it takes none. `input` ends at
    /// the offset `end` in the chunk.
    fn next_item(
        &mut self,
        mut input: &[u8],
        end: usize,
        chunk: &mut RamChunk,
    ) -> io::Result<Option<usize>> {
        match self.position {
            Position::InSection => return self.next_record(input, end, chunk),
            Position::BeforeFooter => {
                require(take!(input, 5)[0] == FOOTER)?;
                (self.position, chunk.is_last) = (Position::BetweenSections, self.is_stopped);
            }
            Position::BetweenSections => match take!(input, 5) {
                &[kind @ (PART | END), ..] => {
                    (self.position, self.is_stopped) = (Position::InSection, kind == END)
                }
                head @ [COMMAND, ..] => {
                    let command = [head, take!(input, number(&head[3..]) as usize)].concat();
                    self.end_piece(chunk);
                    chunk.device_memory.push(command);
                }
                _ => return Err(unrecognized()),
            },
        }
        Ok(Some(input.len()))
    }

    fn next_record(
        &mut self,
        mut input: &[u8],
        end: usize,
        chunk: &mut RamChunk,
    ) -> io::Result<Option<usize>> {
        let word = number(take!(input, 8));
        let (offset, kind) = (word & !FLAGS, word & FLAGS & !SAME_BLOCK);
        let len = match kind {
            END_MARK => {
                self.position = Position::BeforeFooter;
                return Ok(Some(input.len()));
            }
            MULTIFD_FLUSH => return Ok(Some(input.len())),
            ZERO => 1,
            CONTENTS => PAGE as usize,
            _ => return Err(unrecognized()),
        };
        if word & SAME_BLOCK == 0 {
            let len = take!(input, 1)[0].into();
            let name = take!(input, len);
            self.block = self.blocks.iter().position(|block| block.name.as_bytes() == name);
        }
        let (index, at) = (self.block.ok_or_else(unrecognized)?, end - input.len());
        let (block, contents) = (&self.blocks[index], take!(input, len));
        require(offset < block.len && (kind == CONTENTS || contents == [0]))?;
        if self.last.take_if(|last| *last >= (index, offset)).is_some() {
            chunk.ends_pass = true;
            return Ok(None);
        }
        self.last = Some((index, offset));
        match block.first_page.map(|first| first + offset / PAGE) {
            Some(page) if kind == ZERO => chunk.zero.push(page),
            Some(page) => chunk.pages.push((page, at)),
            None => {
                let head = (offset | kind).to_be_bytes();
                self.records.extend([&head[..], &counted(&block.name), contents].concat());
                if self.records.len() >= PIECE_BYTES {
                    self.end_piece(chunk);
                }
            }
        }
        Ok(Some(input.len()))
    }
}

/// Its [`DeviceStream::unread`] is the start of the next chunk.
pub(crate) struct RamStream {
    pub parser: RamParser,
    pub stream: DeviceStream,
}

impl RamStream {
    fn fill(&mut self, chunk: &mut RamChunk, bytes: usize, timeout: Duration) -> io::Result<()> {
        let DeviceStream { socket, unread, .. } = &mut self.stream;
        let (started, mut parsed, mut end) = (Instant::now(), 0, unread.len());
        let mut buffer = std::mem::take(&mut chunk.bytes);
        let size = bytes.max(end) + MAX_ITEM_BYTES;
        buffer.resize(buffer.len().max(size), 0);
        buffer[..end].copy_from_slice(unread);
        *chunk = RamChunk { bytes: buffer, ..RamChunk::default() };
        socket.set_read_timeout(Some(timeout))?;
        loop {
            parsed = self.parser.parse(chunk, parsed, end)?;
            let is_empty = chunk.pages.len() + chunk.zero.len() + chunk.device_memory.len() == 0;
            if chunk.ends_pass || chunk.is_last || parsed >= bytes && !is_empty {
                break;
            }
            // A QEMU that waits for something may go on writing empty sections.
            if is_empty {
                chunk.bytes.copy_within(parsed..end, 0);
                (parsed, end) = (0, end - parsed);
                if started.elapsed() > timeout {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
            }
            match socket.read(&mut chunk.bytes[end..size]) {
                Ok(0) => return Err(io::Error::other("its migration stream ended early")),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => end += read?,
            }
        }
        *unread = chunk.bytes[parsed..end].into();
        chunk.pages.sort_unstable();
        Ok(())
    }
}

impl yagura_vmm::RamStream for RamStream {
    fn next_chunk(
        &mut self,
        chunk: &mut RamChunk,
        bytes: usize,
        timeout: Duration,
    ) -> yagura_vmm::Result<()> {
        self.fill(chunk, bytes, timeout).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Error::Timeout(timeout, "send its RAM".into()).into(),
            _ => Error::Io(error).into(),
        })
    }

    fn device_state(&mut self, timeout: Duration) -> yagura_vmm::Result<(Vec<u8>, bool)> {
        let (start, mut state) = (Instant::now(), [section_head(END), section_tail()].concat());
        while let (piece, _) = self.stream.next_piece_within(start, timeout)?
            && !piece.is_empty()
        {
            state.extend(piece);
        }
        let was_running = was_running(&state).map_err(Error::Io)?;
        Ok((state, was_running))
    }
}

/// Reads the run state from before the stop, which QEMU saves after every device.
fn was_running(state: &[u8]) -> io::Result<bool> {
    const SECTION: &[u8] = b"\x0bglobalstate";
    let at = state.windows(SECTION.len()).rposition(|name| name == SECTION);
    // After the section's name come its instance, its version and the length of the state's name.
    let name = at.and_then(|at| state.get(at + SECTION.len() + 12..)).ok_or_else(unrecognized)?;
    Ok(name.starts_with(b"running\0"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn record(block: &str, page: u64, fill: u8) -> Vec<u8> {
        let (kind, len) = if fill == 0 { (ZERO, 1) } else { (CONTENTS, PAGE as usize) };
        let (same, name) =
            if block.is_empty() { (SAME_BLOCK, vec![]) } else { (0, counted(block)) };
        [((page * PAGE) | kind | same).to_be_bytes().into(), name, vec![fill; len]].concat()
    }

    /// A stream whose RAM file has `node1` after `node0`, and that QEMU writes in pieces of this size.
    fn stream(bytes: Vec<u8>, piece: usize) -> RamStream {
        let all = ["node1", "node0", "rom"].map(|name| (name.to_owned(), 4 * PAGE));
        let (mut qemu, ours) = UnixStream::pair().unwrap();
        std::thread::spawn(move || bytes.chunks(piece).try_for_each(|it| qemu.write_all(it)));
        let parser = RamParser::new(&all, &[all[1].clone(), all[0].clone()]).unwrap();
        RamStream { parser, stream: DeviceStream::new(ours) }
    }

    fn next(stream: &mut RamStream) -> io::Result<(Vec<(u64, u8)>, RamChunk)> {
        let mut chunk = RamChunk::default();
        stream.fill(&mut chunk, 1 << 20, Duration::from_secs(60))?;
        Ok((chunk.pages.iter().map(|&(page, at)| (page, chunk.bytes[at])).collect(), chunk))
    }

    #[test]
    fn a_chunk_has_each_page_once_however_the_stream_is_cut() {
        let rom = record("rom", 1, 9);
        let bytes = [
            section_tail(),
            section_head(PART),
            [record("node1", 0, 1), record("", 1, 0), record("node0", 2, 2), rom.clone()].concat(),
            section_tail(),
            section_head(END),
            record("node1", 0, 3),
            section_tail(),
        ];
        for piece in [1, 7, 4096, 1 << 20] {
            let mut stream = stream(bytes.concat(), piece);
            let (pages, chunk) = next(&mut stream).unwrap();
            assert_eq!((pages, chunk.zero), (vec![(2, 2), (4, 1)], vec![5]));
            assert_eq!(chunk.device_memory, [[&bytes[1][..], &rom, &bytes[0]].concat()]);
            assert!(chunk.ends_pass && !chunk.is_last);
            let (pages, chunk) = next(&mut stream).unwrap();
            assert!(pages == [(4, 3)] && chunk.is_stopped && chunk.is_last);
        }
    }

    #[test]
    fn a_page_outside_its_block_an_unknown_block_and_a_cut_stream_are_errors() {
        let error = |bytes| next(&mut stream(bytes, 100)).err().unwrap().to_string();
        assert!(error(record("node0", 4, 1)).contains("unrecognized format"));
        assert!(error(record("node2", 0, 1)).contains("unrecognized format"));
        assert!(error(record("node0", 0, 1)[..99].into()).contains("ended early"));
    }
}
