//! The lanes of a session. Each carries one call at a time, so a slow call delays no other thread.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::mm::ProtFlags;
use yagura_guest_ram::{Extent, Window};
use yagura_wire::MAX_LANES;
use yagura_wire::doorbell::{HostDoorbell, Socket};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::queue::{HostEnd, QUEUE_BYTES};
use yagura_wire::session::request::Op;
use yagura_wire::session::{Frames, Request, Response, Start, UseQueue};

use crate::attachment::Attachment;
use crate::channel::Channel;
use crate::lease::LeaseError;
use crate::lock;
use crate::owners::ShimFd;
use crate::report::print_message;
use crate::settings::settings;
use crate::table::Table;

const START_TIMEOUT: Duration = Duration::from_secs(20);
/// Opening a lane takes about this long, so a shorter wait for a busy one is the better choice.
const MAX_WAIT: Duration = Duration::from_millis(1);

pub struct Lane {
    number: u32,
    /// The channel belongs to the attachment with this generation. Zero before there is one.
    pub generation: u64,
    pub channel: Option<Channel>,
    /// How many requests have been answered.
    pub answered: u64,
}

/// A lane whose stream is open, but has not been given its queue yet.
pub struct OpenedStream {
    pub response: Response,
    stream: Arc<ShimFd>,
    guard: Option<NonZeroU64>,
}

pub fn request(op: Op) -> Request {
    Request { op: Some(op), ..Request::default() }
}

impl Lane {
    /// The id of the queue's pin and window. Those of mappings count up from 1.
    fn queue_id(&self) -> u64 {
        u64::MAX - u64::from(self.number)
    }

    /// Opens a stream, and sends the request that `first` makes.
    pub fn open_stream(
        &self,
        attachment: &Attachment,
        first: fn(Start) -> Op,
    ) -> Result<OpenedStream, FrameError> {
        let stream = attachment.stream_for(self.number).map_err(io::Error::other)?;
        let guard = attachment.terms.may_pin.then(random_guard).flatten();
        let queue_guard = guard.map_or(0, NonZeroU64::get);
        let start = first(Start { queue_guard, queue_outlives_worker: !attachment.can_map });
        let mut socket = Socket::new(&stream).with_timeout(START_TIMEOUT);
        // A proxy that refuses a session responds and disconnects, so read even if writing failed.
        match frame::write(&mut socket, &request(start)) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            _ => {}
        }
        let response = Response::read_untrusted(&mut socket, MAX_SMALL_FRAME)?;
        Ok(OpenedStream { response, stream, guard })
    }

    /// Makes calls use the queue that the worker has offered or, failing that, the stream.
    pub fn connect(
        &mut self,
        OpenedStream { response, stream, guard }: OpenedStream,
        attachment: &Attachment,
        table: &Mutex<Table>,
    ) -> io::Result<()> {
        self.channel = None;
        // SAFETY: only the old channel pointed there.
        unsafe { lock(table).unmap_shim_window(self.queue_id()) };
        let offer = response.frames.zip(guard);
        let queue = offer.and_then(|(frames, guard)| {
            let mapped = self.map_queue(frames, guard, &stream, attachment, table);
            if let Err(LeaseError::Denied(why)) = &mapped {
                print_message(format_args!("{}: {why}", settings().vm));
            }
            mapped.ok()
        });
        if queue.is_some() {
            let switch = Op::UseQueue(UseQueue { spin_us: attachment.terms.spin_us });
            frame::write(Socket::new(&stream), &request(switch))?;
        }
        self.channel = Some(queue.unwrap_or(Channel::Stream(Socket::new(stream))));
        self.generation = attachment.generation;
        Ok(())
    }

    fn map_queue(
        &self,
        frames: Frames,
        guard: NonZeroU64,
        stream: &Arc<ShimFd>,
        attachment: &Attachment,
        table: &Mutex<Table>,
    ) -> Result<Channel, LeaseError> {
        let (id, wake_time) = (self.queue_id(), attachment.wake_time());
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let (window, doorbell) = if attachment.can_map {
            let extents = attachment.lease.pin(id, frames, true)?;
            let mut table = lock(table);
            let ram = table.ram_file(attachment.generation)?;
            // SAFETY: no fixed address.
            let window = unsafe { Window::map(ram, extents, None, QUEUE_BYTES, prot)? };
            table.shim_windows.insert(id, window);
            (window, HostDoorbell::for_worker(stream.clone(), wake_time))
        } else {
            let [file, socket] = attachment.lease.serve_queue(self.number, frames, guard)?;
            let socket = attachment.register(ShimFd::new(socket)?);
            let whole = [Extent { offset: 0, len: QUEUE_BYTES as u64 }];
            // SAFETY: no fixed address.
            let window = unsafe { Window::map(file.as_fd(), whole, None, QUEUE_BYTES, prot)? };
            lock(table).shim_windows.insert(id, window);
            (window, HostDoorbell::for_thread(socket, 4 * wake_time))
        };
        let area = NonNull::new(window.start as *mut u8).ok_or(rustix::io::Errno::NOMEM)?;
        // SAFETY: the window is unmapped only after this channel has been dropped.
        Ok(Channel::Queue(unsafe { HostEnd::new(area, guard, doorbell) }))
    }
}

fn random_guard() -> Option<NonZeroU64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).ok()?;
    NonZeroU64::new(u64::from_ne_bytes(bytes))
}

pub struct Lanes {
    lanes: [Mutex<Lane>; MAX_LANES],
    in_use: AtomicUsize,
    limit: usize,
}

impl Lanes {
    pub fn new(limit: usize) -> Self {
        let lane =
            |number| Lane { number: number as u32, generation: 0, channel: None, answered: 0 };
        Self { lanes: std::array::from_fn(|number| lane(number).into()), in_use: 1.into(), limit }
    }

    #[inline]
    pub fn try_first(&self) -> Option<MutexGuard<'_, Lane>> {
        self.lanes[0].try_lock().ok()
    }

    pub fn is_any_busy(&self) -> bool {
        self.lanes.iter().any(|lane| lane.try_lock().is_err())
    }

    #[inline]
    pub fn acquire(&self) -> MutexGuard<'_, Lane> {
        self.try_first().unwrap_or_else(|| self.wait_for_lane())
    }

    #[cold]
    fn wait_for_lane(&self) -> MutexGuard<'_, Lane> {
        let mut since = Instant::now();
        loop {
            let count = self.in_use.load(Relaxed);
            if let Some(lane) = self.lanes[..count].iter().find_map(|lane| lane.try_lock().ok()) {
                return lane;
            }
            if since.elapsed() < MAX_WAIT {
                rustix::thread::sched_yield();
            } else if count < self.limit {
                let _ = self.in_use.compare_exchange(count, count + 1, Relaxed, Relaxed);
                since = Instant::now();
            } else {
                std::thread::sleep(MAX_WAIT);
            }
        }
    }
}
