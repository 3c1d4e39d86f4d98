//! What a guest's proxy says to the daemon and to a shim.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::thread;

use memmap2::MmapMut;
use prost::Message;
use rustix::io::retry_on_intr;
use yagura_forward::marshal::{Marshal, Slot};
use yagura_wire::frame::{self, MAX_SMALL_FRAME};
use yagura_wire::link::Welcome;
use yagura_wire::mirror::{Mirror, Shared};
use yagura_wire::mux::HostEnd;
use yagura_wire::queue::{self, Bell, QUEUE_BYTES};
use yagura_wire::session::{Changes, Flow, Ready, Response, Shape};
use yagura_wire::tables::paths;
use yagura_wire::{PAGE, text};

use crate::Input;

pub fn session(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (kind, rest) = (input.byte(), input.0);
    let framed = [&(rest.len() as u32).to_le_bytes(), rest].concat();
    match kind % 4 {
        0 => {
            let _ = frame::read::<Ready>(rest, MAX_SMALL_FRAME);
            let _ = (Welcome::decode(rest), Response::read_untrusted(rest, MAX_SMALL_FRAME));
            let words = String::from_utf8_lossy(rest);
            assert!(!text::printable(&words).chars().any(text::is_unsafe));
            let _ = (paths::count_cpus(&words), paths::descriptor_entry(rest));
            assert_eq!(paths::normalise(&paths::normalise(rest)), paths::normalise(rest));
        }
        1 => queue(input),
        2 => Response::read_untrusted(&*framed, MAX_SMALL_FRAME).iter().for_each(patches),
        _ => Response::read_untrusted(&*framed, MAX_SMALL_FRAME).iter().for_each(mirrors),
    }
}

/// Whatever is admitted changes only the buffers that were offered for it.
fn patches(response: &Response) {
    const UNTOUCHED: u8 = 0xa5;
    // Each is at this offset, 16 bytes long, with a gap after it. The first points to the last.
    let flows = [Flow::InOut, Flow::In, Flow::Out, Flow::Text, Flow::Counted, Flow::Out];
    let mut memory = vec![UNTOUCHED; 32 * flows.len()];
    let start = memory.as_mut_ptr() as u64;
    let places: Vec<_> = (0..flows.len() as u64).map(|index| start + 32 * index).collect();
    memory[..8].copy_from_slice(&places[5].to_le_bytes());
    let mut call = Marshal::new(0, &places[..5]);
    for (index, flow) in flows.into_iter().enumerate() {
        let slot = if index < 5 { Slot::Argument(index) } else { Slot::Field(0, 0) };
        call.buffer(slot, 16, flow).unwrap().unwrap();
    }
    if call.admits(response.result, &response.patches) {
        call.write_back(&response.patches).unwrap();
        let memory = std::hint::black_box(memory);
        let gaps = memory.chunks(32).flat_map(|part| &part[16..]).chain(&memory[32..48]);
        assert!(gaps.into_iter().all(|&byte| byte == UNTOUCHED));
        assert!([0, places[5]].map(u64::to_le_bytes).iter().any(|one| memory.starts_with(one)));
    }
}

/// Memory between two pages of zeros, which must stay so.
fn fenced(len: usize, work: impl FnOnce(NonNull<u8>)) {
    let mut map = MmapMut::map_anon(len + 2 * PAGE).unwrap();
    work(NonNull::from(&mut map[PAGE..]).cast());
    assert!(map[..PAGE] == [0; PAGE] && map[PAGE + len..] == [0; PAGE]);
}

fn mirrors(response: &Response) {
    for shape in [Shape::Plain, Shape::Ring, Shape::PerfRing] {
        fenced(2 * PAGE, |start| {
            // SAFETY: the mapping is aligned, and ours alone until this returns.
            let mut mirror = Mirror::new(unsafe { Shared::new(start, 2 * PAGE) }, shape);
            if response.pulled.iter().try_for_each(|changes| mirror.apply(changes)).is_ok() {
                mirror.collect(16, &mut Changes::default());
            }
        });
    }
}

struct Deaf;

impl Bell for Deaf {
    fn spin(&mut self, _: impl Fn() -> bool) -> bool {
        false
    }

    fn sleep(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    fn ring(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The guest sets any counter to anything, between the host's reads and writes.
fn queue(mut input: Input) {
    fenced(QUEUE_BYTES, |area| {
        // SAFETY: the mapping is aligned and zeroed, and outlives the queue.
        let mut queue = unsafe {
            queue::prepare(area, NonZeroU64::MAX);
            queue::HostEnd::new(area, NonZeroU64::MAX, Deaf)
        };
        for _ in 0..input.0.len().min(128) / 4 {
            match input.byte() % 8 {
                6 => _ = queue.read_exact(&mut vec![0; input.short()]),
                7 => _ = queue.write_all(&vec![1; input.short()]),
                // SAFETY: the guest's status lies in the first page.
                counter => unsafe {
                    area.add(128 + 4 * usize::from(counter % 2)).cast().write(input.array::<4>())
                },
            }
        }
    });
}

/// A guest that synchronises, and then says anything on its serial port.
pub fn serial(bytes: &[u8]) {
    let ((end, handle), (mut port, theirs)) =
        (HostEnd::new().unwrap(), UnixStream::pair().unwrap());
    let host = thread::spawn(move || end.run([theirs.into()]));
    let mut heard = Vec::new();
    while heard.len() < 16 || heard[heard.len() - 16] != b'y' {
        let mut more = [0; 32 << 10];
        // libFuzzer keeps time with a signal.
        let len = retry_on_intr(|| rustix::io::read(&port, &mut more)).unwrap();
        heard.extend(&more[..len]);
    }
    port.write_all(&heard[heard.len() - 16..]).unwrap();
    // One that is asked for before the echo has been read is closed.
    let _stream = loop {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let _ = ours.write_all(b"hello");
        handle.open(theirs);
        let mut ready =
            [&port, &ours].map(|one| rustix::event::PollFd::new(one, rustix::event::PollFlags::IN));
        retry_on_intr(|| rustix::event::poll(&mut ready, None)).unwrap();
        if !ready[0].revents().is_empty() {
            break ours;
        }
    };
    // As they are, and as packets that are well framed.
    let mut input = Input(bytes);
    while let Some(piece) = input.piece() {
        let said = match *piece {
            [kind @ 1..=4, channel, len, ..] => {
                let len = u16::from(len) * 64;
                let head = [[0xa5, kind], len.to_le_bytes(), [channel % 4, 0], [0; 2]];
                [head.as_flattened(), &vec![7; len.into()], &[0x5a]].concat()
            }
            _ => piece.into(),
        };
        port.write_all(&said).unwrap();
    }
    port.shutdown(Shutdown::Write).unwrap();
    host.join().unwrap().unwrap();
}
