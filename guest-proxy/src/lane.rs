//! One thread of a worker, which runs the calls of one lane in turn.

use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use yagura_wire::element::{self, Element};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::queue::GuestEnd;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Request, Response, Start};
use yagura_wire::tables::bpf;

use crate::frames;
use crate::operations::{self, Session};
use crate::queue_pages::QueuePages;
use crate::transport::{GuestDoorbell, Stream};

struct Lane<'a> {
    session: &'a Session<'a>,
    number: u8,
    queue: Option<QueuePages>,
    /// How many requests have been carried out.
    executed: u64,
    /// The last response is the start of `scratch` if this is not zero, and otherwise `last_frame`.
    element_reply_len: usize,
    scratch: [u8; 4 + element::MAX_DATA],
    last_frame: [Vec<u8>; 2],
}

/// Serves each of `streams` until it ends.
pub fn run(session: &Session, number: u8, streams: &mpsc::Receiver<Arc<Stream>>) {
    let mut lane = Lane {
        session,
        number,
        queue: None,
        executed: 0,
        element_reply_len: 0,
        scratch: [0; _],
        last_frame: Default::default(),
    };
    for stream in streams {
        if let (Ok(spin), Some(pages)) = (lane.serve(&mut &*stream, |_| Ok(())), &lane.queue) {
            let doorbell = GuestDoorbell::new(&stream, spin);
            // SAFETY: the pages are taken out of the lane until the queue is no longer used.
            let mut queue = unsafe { GuestEnd::new(pages.region.start, pages.guard, doorbell) };
            let pages = lane.queue.take();
            let _ = lane.serve(&mut queue, GuestEnd::next_request);
            lane.queue = pages;
        }
        let _ = rustix::net::shutdown(&*stream, rustix::net::Shutdown::Both);
    }
}

impl Lane<'_> {
    /// Answers requests until the host switches to the queue; returns how long to poll there.
    fn serve<P: Read + Write>(
        &mut self,
        pipe: &mut P,
        next_request: impl Fn(&mut P) -> io::Result<()>,
    ) -> Result<Duration, FrameError> {
        loop {
            let mut header = [0; frame::HEADER];
            next_request(pipe)?;
            pipe.read_exact(&mut header)?;
            if header == element::MARK {
                self.serve_element(pipe)?;
                continue;
            }
            let request: Request = frame::read_body(&mut *pipe, header, MAX_FRAME)?;
            match request.op {
                Some(Op::UseQueue(queue)) => {
                    return Ok(Duration::from_micros(queue.spin_us.into()));
                }
                Some(Op::Start(start)) => {
                    let opened = self.open(start);
                    frame::write(
                        &mut *pipe,
                        &Response { facts: Some(operations::facts()), ..opened },
                    )
                }
                Some(Op::Resume(start)) => frame::write(&mut *pipe, &self.open(start)),
                Some(Op::Repeat(_)) if self.element_reply_len > 0 => {
                    pipe.write_all(&self.scratch[..self.element_reply_len])
                }
                Some(Op::Repeat(_)) => {
                    self.last_frame.iter().try_for_each(|part| pipe.write_all(part))
                }
                _ => {
                    // Freed first, so that the new response can have the same pages.
                    self.last_frame = Default::default();
                    self.last_frame = self.session.respond(request).into_frame();
                    (self.executed, self.element_reply_len) = (self.executed + 1, 0);
                    self.last_frame.iter().try_for_each(|part| pipe.write_all(part))
                }
            }?;
        }
    }

    /// The host has stopped using any earlier queue.
    fn open(&mut self, start: Start) -> Response {
        let name = start.queue_outlives_worker.then_some((self.session.id, self.number));
        self.queue =
            NonZeroU64::new(start.queue_guard).and_then(|guard| QueuePages::new(guard, name).ok());
        let frames = self.queue.as_ref().and_then(|pages| frames::of(&pages.region));
        frames.iter().for_each(|_| self.session.record_shared_pages());
        Response { result: self.executed as i64, frames, ..Response::default() }
    }

    /// `scratch` holds the result, the value and the key in that order, so the reply is its start.
    /// A new request shows that the host has the last reply, which may therefore be overwritten.
    #[inline(always)]
    fn serve_element(&mut self, pipe: &mut (impl Read + Write)) -> io::Result<()> {
        let mut header = [0; element::SIZE];
        pipe.read_exact(&mut header)?;
        let call = Element::decode(&header);
        let (key_len, value_len) = (usize::from(call.key_len), usize::from(call.value_len));
        if !bpf::is_element(call.command) || key_len + value_len > element::MAX_DATA {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (value, key) = self.scratch[4..].split_at_mut(value_len);
        pipe.read_exact(&mut key[..key_len])?;
        if call.value_goes_in {
            pipe.read_exact(value)?;
        }
        let pointer = |bytes: &mut [u8], len| if len == 0 { 0 } else { bytes.as_mut_ptr() as u64 };
        let attr = [call.fd.into(), pointer(key, key_len), pointer(value, value_len), call.flags];
        let args = [call.command.into(), attr.as_ptr() as u64, size_of_val(&attr) as u64, 0, 0, 0];
        // SAFETY: the host sized both buffers for this map.
        let result = unsafe { yagura_wire::syscall(libc::SYS_bpf, args) } as i32;
        self.scratch[..4].copy_from_slice(&result.to_le_bytes());
        (self.executed, self.element_reply_len) = (self.executed + 1, 4 + call.bytes_out(result));
        pipe.write_all(&self.scratch[..self.element_reply_len])
    }
}
