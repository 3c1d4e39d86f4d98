//! Input from a guest's proxy to the daemon and to a shim.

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
use yagura_wire::mirror::{Mirror, SharedMemory};
use yagura_wire::mux::HostEnd;
use yagura_wire::queue::{self, Doorbell, QUEUE_BYTES};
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
        2 => Response::read_untrusted(&*framed, MAX_SMALL_FRAME).iter().for_each(check_patches),
        _ => Response::read_untrusted(&*framed, MAX_SMALL_FRAME).iter().for_each(check_mirrors),
    }
}

/// Patches that pass validation may change only the call's output buffers.
fn check_patches(response: &Response) {
    const UNTOUCHED: u8 = 0xa5;
    // Each buffer is 16 bytes long, with a 16-byte gap after it. The first points to the last.
    let flows = [Flow::InOut, Flow::In, Flow::Out, Flow::Text, Flow::Counted, Flow::Out];
    let mut memory = vec![UNTOUCHED; 32 * flows.len()];
    let start = memory.as_mut_ptr() as u64;
    let addresses: Vec<_> = (0..flows.len() as u64).map(|index| start + 32 * index).collect();
    memory[..8].copy_from_slice(&addresses[5].to_le_bytes());
    let mut call = Marshal::new(0, &addresses[..5]);
    for (index, flow) in flows.into_iter().enumerate() {
        let slot = if index < 5 { Slot::Argument(index) } else { Slot::Field(0, 0) };
        call.buffer(slot, 16, flow).unwrap().unwrap();
    }
    if call.is_valid_response(response.result, &response.patches) {
        call.write_back(&response.patches).unwrap();
        let memory = std::hint::black_box(memory);
        let gaps = memory.chunks(32).flat_map(|part| &part[16..]).chain(&memory[32..48]);
        assert!(gaps.into_iter().all(|&byte| byte == UNTOUCHED));
        assert!([0, addresses[5]].map(u64::to_le_bytes).iter().any(|one| memory.starts_with(one)));
    }
}

/// Runs `work` on memory between two pages of zeros, and checks that those stay zero.
fn with_guard_pages(len: usize, work: impl FnOnce(NonNull<u8>)) {
    let mut map = MmapMut::map_anon(len + 2 * PAGE).unwrap();
    work(NonNull::from(&mut map[PAGE..]).cast());
    assert!(map[..PAGE] == [0; PAGE] && map[PAGE + len..] == [0; PAGE]);
}

fn check_mirrors(response: &Response) {
    for shape in [Shape::Plain, Shape::Ring, Shape::PerfRing] {
        with_guard_pages(2 * PAGE, |start| {
            // SAFETY: the mapping is aligned, and ours alone until this returns.
            let mut mirror = Mirror::new(unsafe { SharedMemory::new(start, 2 * PAGE) }, shape);
            if response.pulled.iter().try_for_each(|changes| mirror.apply(changes)).is_ok() {
                mirror.collect(16, &mut Changes::default());
            }
        });
    }
}

struct NoDoorbell;

impl Doorbell for NoDoorbell {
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
    with_guard_pages(QUEUE_BYTES, |area| {
        // SAFETY: the mapping is aligned and zeroed, and outlives the queue.
        let mut queue = unsafe {
            queue::prepare(area, NonZeroU64::MAX);
            queue::HostEnd::new(area, NonZeroU64::MAX, NoDoorbell)
        };
        for _ in 0..input.0.len().min(128) / 4 {
            match input.byte() % 8 {
                6 => _ = queue.read_exact(&mut vec![0; input.u16_as_usize()]),
                7 => _ = queue.write_all(&vec![1; input.u16_as_usize()]),
                // SAFETY: the guest's status lies in the first page.
                counter => unsafe {
                    area.add(128 + 4 * usize::from(counter % 2)).cast().write(input.array::<4>())
                },
            }
        }
    });
}

/// Acts as a guest that synchronises, and then sends arbitrary bytes on its serial port.
pub fn serial(bytes: &[u8]) {
    let ((end, handle), (mut port, theirs)) =
        (HostEnd::new().unwrap(), UnixStream::pair().unwrap());
    let host = thread::spawn(move || end.run([theirs.into()]));
    let mut received = Vec::new();
    while received.len() < 16 || received[received.len() - 16] != b'y' {
        let mut more = [0; 32 << 10];
        // libFuzzer keeps time with a signal.
        let len = retry_on_intr(|| rustix::io::read(&port, &mut more)).unwrap();
        received.extend(&more[..len]);
    }
    port.write_all(&received[received.len() - 16..]).unwrap();
    // A stream that is opened before the host has read the echo gets closed, so retry.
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
    // Send the pieces either raw or as well-formed packets.
    let mut input = Input(bytes);
    while let Some(piece) = input.length_prefixed() {
        let packet = match *piece {
            [kind @ 1..=4, channel, len, ..] => {
                let len = u16::from(len) * 64;
                let head = [[0xa5, kind], len.to_le_bytes(), [channel % 4, 0], [0; 2]];
                [head.as_flattened(), &vec![7; len.into()], &[0x5a]].concat()
            }
            _ => piece.into(),
        };
        port.write_all(&packet).unwrap();
    }
    port.shutdown(Shutdown::Write).unwrap();
    host.join().unwrap().unwrap();
}
