//! Tells the host when a descriptor wakes its waiters, also while a slow call runs.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use yagura_wire::frame;
use yagura_wire::session::{Ready, Watch};

use crate::sys;
use crate::transport::Stream;

pub struct Watcher {
    events: Arc<Stream>,
    /// Made, with its thread, for the first watch.
    epoll: Option<Arc<OwnedFd>>,
}

impl Watcher {
    pub fn new(events: Stream) -> Self {
        Self { events: Arc::new(events), epoll: None }
    }

    /// Returns whether the descriptor is readable now.
    pub fn watch(&mut self, watch: Watch) -> Result<bool, Errno> {
        let fd = sys::tool_fd(watch.fd)?;
        let epoll = self.epoll()?;
        let (token, flags) = (EventData::new_u64(watch.token), EventFlags::IN | EventFlags::ET);
        match epoll::add(epoll, fd, token, flags) {
            // EPERM: a plain file, which is always readable.
            Ok(()) | Err(Errno::EXIST | Errno::PERM) => {}
            Err(errno) => return Err(errno),
        }
        Ok(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default()))? > 0)
    }

    fn epoll(&mut self) -> Result<&OwnedFd, Errno> {
        let epoll = match self.epoll.take() {
            Some(epoll) => epoll,
            None => {
                let epoll =
                    Arc::new(sys::dup_above_tool_fds(epoll::create(CreateFlags::CLOEXEC)?)?);
                let (watched, events) = (epoll.clone(), self.events.clone());
                let thread = thread::Builder::new().stack_size(64 << 10);
                thread.spawn(move || report(&watched, &events)).map_err(|_| Errno::NOMEM)?;
                epoll
            }
        };
        Ok(self.epoll.insert(epoll))
    }
}

fn report(epoll: &OwnedFd, events: &Stream) {
    let mut fired = Vec::with_capacity(64);
    while retry_on_intr(|| epoll::wait(epoll, spare_capacity(&mut fired), None)).is_ok() {
        let tokens = fired.drain(..).map(|event| event.data.u64()).collect();
        if frame::write(events, &Ready { tokens }).is_err() {
            return;
        }
    }
}
