//! Tells the host when a descriptor wakes its waiters, also while a slow call runs.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use yagura_wire::frame;
use yagura_wire::session::{Ready, Watch};

use crate::sys::{self, lock};
use crate::transport::Stream;

/// The session's present EVENTS stream. What is lost with a stream does not matter, since the host
/// checks every descriptor when it resumes.
pub struct Events {
    stream: Mutex<Arc<Stream>>,
    /// Held while a frame is written.
    writing: Mutex<()>,
}

impl Events {
    pub fn new(stream: Arc<Stream>) -> Self {
        Self { stream: stream.into(), writing: Mutex::new(()) }
    }

    pub fn stream(&self) -> Arc<Stream> {
        lock(&self.stream).clone()
    }

    pub fn replace(&self, stream: Stream) {
        *lock(&self.stream) = stream.into();
    }

    /// Never blocks.
    pub fn suggest_clock_check(&self) {
        let (Ok(_writing), stream) = (self.writing.try_lock(), self.stream()) else { return };
        let mut sources = [PollFd::new(&*stream, PollFlags::OUT)];
        if poll(&mut sources, Some(&Timespec::default())) == Ok(1) {
            let _ = frame::write(&*stream, &Ready { check_clock: true, ..Ready::default() });
        }
    }

    fn report(&self, tokens: Vec<u64>) {
        let _writing = lock(&self.writing);
        let _ = frame::write(&*self.stream(), &Ready { tokens, ..Ready::default() });
    }
}

pub struct Watcher {
    events: Arc<Events>,
    /// Made, with its thread, for the first watch.
    epoll: Mutex<Option<Arc<OwnedFd>>>,
    is_muted: Arc<(Mutex<bool>, Condvar)>,
}

impl Watcher {
    pub fn new(events: Arc<Events>) -> Self {
        Self { events, epoll: Mutex::default(), is_muted: Arc::default() }
    }

    /// Returns whether the descriptor is readable now.
    pub fn watch(&self, watch: Watch) -> Result<bool, Errno> {
        let fd = sys::tool_fd(watch.fd)?;
        let (token, flags) = (EventData::new_u64(watch.token), EventFlags::IN | EventFlags::ET);
        match epoll::add(self.epoll()?, fd, token, flags) {
            // EPERM: a plain file, which is always readable.
            Ok(()) | Err(Errno::EXIST | Errno::PERM) => {}
            Err(errno) => return Err(errno),
        }
        Ok(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default()))? > 0)
    }

    /// While muted, the thread is not woken at all. Wake-ups collect in the epoll meanwhile.
    pub fn mute(&self, is_muted: bool) {
        *lock(&self.is_muted.0) = is_muted;
        self.is_muted.1.notify_one();
    }

    fn epoll(&self) -> Result<Arc<OwnedFd>, Errno> {
        let mut slot = lock(&self.epoll);
        if let Some(epoll) = &*slot {
            return Ok(epoll.clone());
        }
        let epoll = Arc::new(sys::move_above_tool_fds(epoll::create(CreateFlags::CLOEXEC)?)?);
        let (watched, events, is_muted) =
            (epoll.clone(), self.events.clone(), self.is_muted.clone());
        let thread = thread::Builder::new().stack_size(64 << 10);
        thread.spawn(move || report(&watched, &events, &is_muted)).map_err(|_| Errno::NOMEM)?;
        Ok(slot.insert(epoll).clone())
    }
}

fn report(epoll: &OwnedFd, events: &Events, (is_muted, changed): &(Mutex<bool>, Condvar)) {
    let mut fired = Vec::with_capacity(64);
    while retry_on_intr(|| epoll::wait(epoll, spare_capacity(&mut fired), None)).is_ok() {
        events.report(fired.drain(..).map(|event| event.data.u64()).collect());
        drop(changed.wait_while(lock(is_muted), |is_muted| *is_muted));
    }
}
