//! A thread that creates a socket on request, for a tool that waits for the event of its own call.

use std::sync::mpsc::{Sender, channel};
use std::thread;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};

/// A lane's thread would not do, since the tool's next call may take another lane.
pub struct CalibrationThread(Sender<(bool, Sender<i64>)>);

impl CalibrationThread {
    pub fn new() -> Result<Self, Errno> {
        let (sender, requests) = channel::<(bool, Sender<i64>)>();
        let serve = move || {
            for (creates_socket, reply) in requests {
                if creates_socket {
                    drop(socket(AddressFamily::INET, SocketType::DGRAM, None));
                }
                let _ = reply.send(rustix::thread::gettid().as_raw_pid().into());
            }
        };
        thread::Builder::new().spawn(serve).map(|_| Self(sender)).map_err(|_| Errno::NOMEM)
    }

    /// Returns the thread's ID.
    pub fn run(&self, creates_socket: bool) -> Result<i64, Errno> {
        let (reply, id) = channel();
        self.0.send((creates_socket, reply)).ok().and_then(|()| id.recv().ok()).ok_or(Errno::IO)
    }
}
