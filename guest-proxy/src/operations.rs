//! What a worker's lanes share, and the operations that they carry out.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::io::Errno;
use rustix::time::ClockId;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Facts, Request, Response, Shape};
use yagura_wire::tables::paths;

use crate::calibration::CalibrationThread;
use crate::execute::{self, answer};
use crate::mapping::Mappings;
use crate::namespaces::Namespaces;
use crate::options::Options;
use crate::stubs::Stubs;
use crate::sys::{self, lock};
use crate::transport::Stream;
use crate::watch::{Events, Watcher};
use crate::{mounts, park, relay};

pub struct Session<'a> {
    pub id: u64,
    pub events: Arc<Events>,
    options: &'a Options,
    files: Watcher,
    rings: Watcher,
    mappings: Mutex<Mappings>,
    namespaces: Namespaces,
    stubs: OnceLock<Result<Stubs, Errno>>,
    calibration: OnceLock<Result<CalibrationThread, Errno>>,
    has_shared_pages: AtomicBool,
}

impl<'a> Session<'a> {
    pub fn new(id: u64, options: &'a Options, events: Arc<Stream>) -> Self {
        let events = Arc::new(Events::new(events));
        let (files, rings) = (Watcher::new(events.clone()), Watcher::new(events.clone()));
        let (mappings, namespaces, stubs, calibration, has_shared_pages) = Default::default();
        Self {
            id,
            events,
            options,
            files,
            rings,
            mappings,
            namespaces,
            stubs,
            calibration,
            has_shared_pages,
        }
    }

    /// Whether the host has ever been given frames.
    pub fn has_shared_pages(&self) -> bool {
        self.has_shared_pages.load(Relaxed)
    }

    pub fn record_shared_pages(&self) {
        self.has_shared_pages.store(true, Relaxed);
    }

    pub fn respond(&self, request: Request) -> Response {
        if !request.push.is_empty() {
            lock(&self.mappings).push(&request.push);
        }
        let mut response = request.op.map(|op| self.run(op)).unwrap_or_default();
        if request.pull {
            response.more = lock(&self.mappings).pull(&mut response.pulled);
        }
        response
    }

    fn stubs(&self) -> Result<&Stubs, Errno> {
        self.stubs.get_or_init(Stubs::new).as_ref().map_err(|errno| *errno)
    }

    fn run(&self, op: Op) -> Response {
        answer(match op {
            Op::Start(_) | Op::Resume(_) | Op::UseQueue(_) | Op::Repeat(_) => Err(Errno::INVAL),
            Op::Syscall(call) => return execute::run(&call, self.options, &self.namespaces),
            Op::Dup(dup) => sys::dup_tool_fd(dup.from, dup.to).map(|()| 0),
            Op::Close(fd) => sys::close_tool_fd(fd).map(|()| 0),
            Op::Watch(watch) if watch.is_ring => self.rings.watch(watch).map(i64::from),
            Op::Watch(watch) => self.files.watch(watch).map(i64::from),
            Op::MuteRings(is_muted) => {
                self.rings.mute(is_muted);
                Ok(0)
            }
            Op::Park(parked) => park::park(parked.fds),
            Op::Borrow(borrow) => park::borrow(borrow),
            Op::Map(map) => match lock(&self.mappings).map(&map) {
                Ok(frames) => {
                    frames.iter().for_each(|_| self.record_shared_pages());
                    let is_new_ring = map.shape() == Shape::Ring && !map.exists;
                    let consumed = is_new_ring.then(|| relay::consumer_position(map.fd));
                    let result = consumed.unwrap_or(Ok(0)).map(|position| position as i64);
                    return Response { frames, ..answer(result) };
                }
                Err(errno) => Err(errno),
            },
            Op::Unmap(id) => {
                lock(&self.mappings).unmap(id);
                Ok(0)
            }
            Op::Clock(_) => Ok(sys::clock_ns(ClockId::Realtime) as i64),
            Op::Mount(kind) => return mounts::mount(&kind, self.options),
            Op::OpenStubs(_) => self.stubs().map(|stubs| stubs.fd().into()),
            Op::CallStub(call) => self.stubs().and_then(|stubs| stubs.call(call)).map(|()| 0),
            Op::Calibrate(creates_socket) => {
                match self.calibration.get_or_init(CalibrationThread::new) {
                    Ok(thread) => thread.run(creates_socket),
                    Err(errno) => Err(*errno),
                }
            }
            Op::EnterNamespace(request) => self.namespaces.enter(request),
        })
    }
}

pub fn facts() -> Facts {
    let probe_type = |pmu| {
        let path = format!("/sys/bus/event_source/devices/{pmu}/type");
        fs::read_to_string(path).ok()?.trim().parse().ok()
    };
    Facts {
        possible_cpus: fs::read_to_string(paths::POSSIBLE_CPUS).unwrap_or_default(),
        probe_types: ["kprobe", "uprobe"].into_iter().filter_map(probe_type).collect(),
        can_add: true,
        pid: std::process::id(),
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        boottime_ns: sys::clock_ns(ClockId::Boottime),
    }
}
