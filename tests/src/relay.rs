//! A TCP relay between two nodes, with which a test can inspect their frames and cut their link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Frame<'a> {
    /// The connection's index, counted from zero since the last [`Relay::reconnect`].
    pub connection: usize,
    pub is_response: bool,
    /// The TLS records, and the pages beside them.
    pub tls: &'a [u8],
    pub bulk: &'a mut [u8],
}

/// Returns whether to pass the frame on. If not, the whole link is cut.
type Hook = Box<dyn FnMut(Frame) -> bool + Send>;

struct Link {
    hook: Mutex<Hook>,
    is_cut: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct Relay {
    pub address: String,
    link: Arc<Link>,
}

impl Link {
    fn cut(&self) {
        self.is_cut.store(true, SeqCst);
        self.sockets
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    fn forward(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        connection: usize,
        is_response: bool,
    ) -> io::Result<()> {
        let mut frame = Vec::new();
        loop {
            let mut header = [[0; 4]; 2];
            from.read_exact(header.as_flattened_mut())?;
            let [tls_len, bulk_len] = header.map(|len| u32::from_le_bytes(len) as usize);
            if frame.len() < tls_len + bulk_len {
                frame = vec![0; tls_len + bulk_len];
            }
            let frame = &mut frame[..tls_len + bulk_len];
            from.read_exact(frame)?;
            let (tls, bulk) = frame.split_at_mut(tls_len);
            if !(self.hook.lock().unwrap())(Frame { connection, is_response, tls, bulk }) {
                self.cut();
            }
            // Ignore write errors, so that data the peer sent before it closed still gets through.
            let _ = to.write_all(header.as_flattened()).and_then(|()| to.write_all(frame));
        }
    }
}

impl Relay {
    pub fn to(target: String) -> Self {
        Self::at("127.0.0.1:0", target)
    }

    pub fn at(address: &str, target: String) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (is_cut, sockets) = Default::default();
        let link = Arc::new(Link { hook: Mutex::new(Box::new(|_| true)), is_cut, sockets });
        let shared = link.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| !shared.is_cut.load(SeqCst)) {
                let Ok(server) = TcpStream::connect(&target) else { continue };
                let both = || [&client, &server].map(|socket| socket.try_clone().unwrap());
                let mut sockets = shared.sockets.lock().unwrap();
                let connection = sockets.len() / 2;
                sockets.extend(both());
                for is_response in [false, true] {
                    let (link, mut ends) = (shared.clone(), both());
                    ends.rotate_left(is_response.into());
                    thread::spawn(move || {
                        let _ = ends[1].set_nodelay(true).and_then(|()| {
                            link.forward(&ends[0], &ends[1], connection, is_response)
                        });
                        let _ = ends[1].shutdown(Shutdown::Write);
                    });
                }
            }
        });
        Self { address, link }
    }

    /// Closes all connections and accepts new ones, with a hook that sees every frame.
    pub fn reconnect(&self, hook: impl FnMut(Frame) -> bool + Send + 'static) {
        self.link.cut();
        self.set_hook(hook);
        self.link.is_cut.store(false, SeqCst);
    }

    /// Replaces the hook, and keeps the connections open.
    pub fn set_hook(&self, hook: impl FnMut(Frame) -> bool + Send + 'static) {
        *self.link.hook.lock().unwrap() = Box::new(hook);
    }

    pub fn cut(&self) {
        self.link.cut();
    }

    pub fn is_cut(&self) -> bool {
        self.link.is_cut.load(SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.link.cut();
    }
}
