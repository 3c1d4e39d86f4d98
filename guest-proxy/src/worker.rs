//! A process that stands in for one host process: it owns that tool's descriptors, under the same
//! numbers, and runs its calls one at a time.

use std::fs;
use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use rustix::time::ClockId;
use yagura_wire::element::{self, Element};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::queue::GuestEnd;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Facts, Request, Response};
use yagura_wire::tables::{bpf, paths};

use crate::frames::QueuePages;
use crate::mapping::Mappings;
use crate::options::Options;
use crate::transport::{GuestDoorbell, Stream};
use crate::watch::Watcher;
use crate::{execute, park, sys};

/// How long a worker without a supervisor keeps its shared pages after hanging up, at least.
const ORPHAN_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// The two streams, for the signal handler.
static STREAMS: [AtomicI32; 2] = [const { AtomicI32::new(-1) }; 2];

/// Tells the host that the session is over. The host then unmaps our pages and releases this worker.
extern "C" fn hang_up(_signal: i32) {
    for stream in &STREAMS {
        let args = [stream.load(Ordering::Relaxed) as u64, libc::SHUT_RDWR as u64, 0, 0, 0, 0];
        // SAFETY: no pointers.
        unsafe { yagura_wire::syscall(libc::SYS_shutdown, args) };
    }
}

pub fn spawn(calls: Stream, events: Stream, options: &Options) -> io::Result<Pid> {
    // SAFETY: the other threads take no lock but the allocator's, which fork() handles.
    match unsafe { libc::fork() } {
        0 => {
            let _ = run(&calls, &events, options);
            // SAFETY: skips destructors, whose descriptors are closed or the tool's by now.
            unsafe { libc::_exit(0) }
        }
        pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
    }
}

fn run(calls: &Stream, events: &Stream, options: &Options) -> io::Result<()> {
    let (calls, events) =
        (Stream(sys::dup_above_tool_fds(calls)?), Stream(sys::dup_above_tool_fds(events)?));
    let supervisor = getppid();
    sys::close_tool_fds();
    STREAMS[0].store(calls.0.as_raw_fd(), Ordering::Relaxed);
    STREAMS[1].store(events.0.as_raw_fd(), Ordering::Relaxed);
    // SAFETY: the handler makes only a system call, and the zeroed set is the empty one.
    unsafe {
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::signal(signal, hang_up as *const () as libc::sighandler_t);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }

    set_parent_process_death_signal(Some(Signal::TERM))?;

    let watcher = Watcher::new(events);
    let mut worker = Worker { options, watcher, mappings: Mappings::default(), queue: None };
    if let (Ok(spin), Some(pages)) = (worker.serve(&mut &calls, |_| Ok(())), &worker.queue) {
        let doorbell = GuestDoorbell { stream: &calls, spin };
        // SAFETY: `worker` keeps the pages until the process ends.
        let mut queue = unsafe { GuestEnd::new(pages.region.start, pages.guard, doorbell) };
        let _ = worker.serve(&mut queue, GuestEnd::next_request);
    }

    hang_up(0);
    sys::close_tool_fds();
    if worker.queue.is_some() || worker.mappings.any_shared() {
        // Without the supervisor no release can arrive, so fall back on a timeout.
        while getppid() == supervisor {
            thread::sleep(ORPHAN_GRACE_PERIOD);
        }
        thread::sleep(ORPHAN_GRACE_PERIOD);
    }
    Ok(())
}

/// The proxy's own refusal, with a reason for the tool's user.
pub fn refuse(errno: Errno, refusal: String) -> Response {
    Response { refusal, ..answer(Err(errno)) }
}

pub fn answer(result: Result<i64, Errno>) -> Response {
    let result = result.unwrap_or_else(|errno| -i64::from(errno.raw_os_error()));
    Response { result, ..Response::default() }
}

struct Worker<'a> {
    options: &'a Options,
    watcher: Watcher,
    mappings: Mappings,
    queue: Option<QueuePages>,
}

impl Worker<'_> {
    /// Answers requests until the host switches to the queue; returns how long to poll there.
    fn serve<P: Read + Write>(
        &mut self,
        pipe: &mut P,
        next_request: impl Fn(&mut P) -> io::Result<()>,
    ) -> Result<Duration, FrameError> {
        let mut scratch = [0; 4 + element::MAX_DATA];
        loop {
            let mut header = [0; frame::HEADER];
            next_request(pipe)?;
            pipe.read_exact(&mut header)?;
            if header == element::MARK {
                serve_element(pipe, &mut scratch)?;
                continue;
            }
            let request: Request = frame::read_body(&mut *pipe, header, MAX_FRAME)?;
            if let Some(Op::UseQueue(queue)) = request.op {
                return Ok(Duration::from_micros(queue.spin_us.into()));
            }
            frame::write(&mut *pipe, &self.respond(request))?;
        }
    }

    fn respond(&mut self, request: Request) -> Response {
        self.mappings.push(&request.push);
        let mut response = match request.op {
            None | Some(Op::UseQueue(_)) => Response::default(),
            Some(Op::Start(start)) => self.start(NonZeroU64::new(start.queue_guard)),
            Some(Op::Syscall(call)) => execute::run(call, self.options),
            Some(Op::Dup(dup)) => answer(sys::dup_tool_fd(dup.from, dup.to).map(|()| 0)),
            Some(Op::Close(fd)) => answer(sys::close_tool_fd(fd).map(|()| 0)),
            Some(Op::Watch(watch)) => answer(self.watcher.watch(watch).map(i64::from)),
            Some(Op::Park(parked)) => answer(park::park(parked.fds)),
            Some(Op::Borrow(borrow)) => answer(park::borrow(borrow)),
            Some(Op::Map(map)) => match self.mappings.map(&map) {
                Ok(frames) => Response { frames, ..Response::default() },
                Err(errno) => answer(Err(errno)),
            },
            Some(Op::Unmap(id)) => {
                self.mappings.unmap(id);
                Response::default()
            }
        };
        if request.pull {
            response.more = self.mappings.pull(&mut response.pulled);
        }
        response
    }

    fn start(&mut self, queue_guard: Option<NonZeroU64>) -> Response {
        if self.queue.is_none() {
            self.queue = queue_guard.and_then(|guard| QueuePages::new(guard).ok());
        }
        let probe_type = |pmu| {
            let path = format!("/sys/bus/event_source/devices/{pmu}/type");
            fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        let mut facts = Facts {
            possible_cpus: fs::read_to_string(paths::POSSIBLE_CPUS).unwrap_or_default(),
            probe_types: ["kprobe", "uprobe"].into_iter().filter_map(probe_type).collect(),
            boottime_ns: 0,
            can_add: true,
            pid: std::process::id(),
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        };
        let frames = self.queue.as_ref().and_then(|pages| crate::frames::of(&pages.region));
        facts.boottime_ns = sys::clock_ns(ClockId::Boottime);
        Response { facts: Some(facts), frames, ..Response::default() }
    }
}

/// `scratch` holds the result, the value and the key in that order, so the reply is its start.
#[inline(always)]
fn serve_element(
    pipe: &mut (impl Read + Write),
    scratch: &mut [u8; 4 + element::MAX_DATA],
) -> io::Result<()> {
    let mut header = [0; element::SIZE];
    pipe.read_exact(&mut header)?;
    let call = Element::decode(&header);
    let (key_len, value_len) = (usize::from(call.key_len), usize::from(call.value_len));
    if !bpf::is_element(call.command) || key_len + value_len > element::MAX_DATA {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let (value, key) = scratch[4..].split_at_mut(value_len);
    pipe.read_exact(&mut key[..key_len])?;
    if call.value_goes_in {
        pipe.read_exact(value)?;
    }
    let pointer = |bytes: &mut [u8], len| if len == 0 { 0 } else { bytes.as_mut_ptr() as u64 };
    let attr = [call.fd.into(), pointer(key, key_len), pointer(value, value_len), call.flags];
    let args = [call.command.into(), attr.as_ptr() as u64, size_of_val(&attr) as u64, 0, 0, 0];
    // SAFETY: the host sized both buffers for this map.
    let result = unsafe { yagura_wire::syscall(libc::SYS_bpf, args) } as i32;
    scratch[..4].copy_from_slice(&result.to_le_bytes());
    pipe.write_all(&scratch[..4 + call.bytes_out(result)])
}
