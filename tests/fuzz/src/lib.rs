//! What the fuzz targets run. Each must return without a panic, in bounded time and memory.
//!
//! An input that once failed is kept in `findings/TARGET`, and replayed as a test. Inputs for
//! [`ram`] only work with the image that they were found on, so they become unit tests beside the
//! code instead.

mod peer;
mod proxy;
pub mod ram;

use std::io::Write;
use std::os::unix::net::UnixStream;

use yagura_introspect::linux::Btf;
use yagura_probes::{Decoder, Event};
use yagura_qemu::DeviceStream;
use yagura_qemu::header::Header;
use yagura_qemu::ram_stream::RamParser;
use yagura_vmm::{RamChunk, Saved};

pub use peer::peer;
pub use proxy::{serial, session};

/// Reads an input from the front. Past its end, all is zeros.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut bytes, taken) = ([0; N], self.take(N));
        bytes[..taken.len()].copy_from_slice(taken);
        bytes
    }

    fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    fn u16_as_usize(&mut self) -> usize {
        u16::from_le_bytes(self.array()).into()
    }

    /// Reads a length byte, and then that many bytes.
    fn length_prefixed(&mut self) -> Option<&'a [u8]> {
        let len = (!self.0.is_empty()).then(|| self.byte())?;
        Some(self.take(len.into()))
    }
}

/// Parses the input as BTF, both unchanged and behind a valid header.
pub fn btf(bytes: &[u8]) {
    let len = bytes.len() as u32;
    let header = [0x01_eb9f, 24, 0, len, len, 7].map(u32::to_le_bytes);
    for bytes in [bytes, &[header.as_flattened(), bytes, b"\0a\0b\0c\0"].concat()] {
        let Ok(btf) = Btf::parse(bytes) else { continue };
        for path in ["a.b", "a.b.c", "b.a.a.c"] {
            assert_eq!(btf.offset(path).is_ok(), btf.has(path));
        }
        let _ = (btf.size("a"), btf.constant("b"));
    }
}

/// Parses the input as records from Yagura's own eBPF programs.
pub fn records(bytes: &[u8]) {
    let _ = Event::parse(&Input(bytes).array::<{ Event::BYTES }>());
    // How the stream is cut up must make no difference.
    let decode = |step| {
        let (mut decoder, mut activities) = (Decoder::default(), Vec::new());
        let fed = bytes.chunks(step).try_for_each(|part| decoder.feed(part, &mut activities));
        (fed.is_ok(), format!("{activities:?}"))
    };
    assert_eq!(decode(usize::MAX), decode(61));
}

/// Parses the input as QEMU's stream and as its memory map. A guest can influence both.
pub fn devices(bytes: &[u8]) {
    let view = format!("FlatView #0\n AS \"memory\", root\n{}", String::from_utf8_lossy(bytes));
    let regions = yagura_qemu::mtree::regions(&view, "r");
    if let Ok(layout) = yagura_guest_ram::Layout::new(regions, 1 << 30) {
        assert!(layout.frames(0, 1).ok().is_none_or(|extent| extent.end() <= 1 << 30));
    }

    let start = b"QEVM\0\0\0\x03\x07\0\0\0\x02pc\x05\x1aconfiguration/capabilities\0\0\0\x01\0\0\0\x01\x0fx-ignore-shared";
    for stream in [bytes, &[start, bytes].concat()] {
        let rewritten = Header::read(stream).map(|header| header.rewrite(0, &[], true));
        assert!(rewritten.ok().is_none_or(|head| head.len() <= stream.len()));
    }

    let blocks = [("r".to_owned(), 1 << 20), ("rom".to_owned(), 1 << 20)];
    let mut chunk = RamChunk { bytes: bytes.into(), ..RamChunk::default() };
    if RamParser::new(&blocks, &blocks[..1]).unwrap().parse(&mut chunk, 0, bytes.len()).is_ok() {
        assert!(chunk.pages.iter().all(|&(page, at)| page < 256 && at + 4096 <= bytes.len()));
    }

    let (mut qemu, host_end) = UnixStream::pair().unwrap();
    let (mut stream, mut input, mut ends) = (DeviceStream::new(host_end), Input(bytes), 0);
    while let Some(piece) = input.length_prefixed().filter(|piece| !piece.is_empty()) {
        qemu.write_all(piece).unwrap();
        let (passed, saved) = stream.next_piece().unwrap();
        assert_eq!(passed, piece);
        ends += u32::from(saved == Saved::All);
    }
    drop(qemu);
    assert!(ends <= 1 && (stream.next_piece().is_err() || ends == 1));
}

/// Bytes with many small numbers among them, which get further than uniform ones.
pub fn random_input(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..random.usize(..300)).map(|_| random.u8(..) >> random.u8(..8)).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    fn replay(name: &str, target: fn(&[u8])) {
        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name);
        for finding in fs::read_dir(findings).into_iter().flatten() {
            target(&fs::read(finding.unwrap().path()).unwrap());
        }
        (0..200).for_each(|seed| target(&random_input(seed)));
    }

    macro_rules! replays {
        ($($target:ident),*) => {$(
            #[test]
            fn $target() {
                replay(stringify!($target), super::$target);
            }
        )*};
    }

    replays!(btf, devices, peer, records, serial, session);
}
