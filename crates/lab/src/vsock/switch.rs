//! Joins Unix sockets to vsock streams. A client sends `CONNECT <port>\n` and is answered `OK`.
//! The guest cannot connect out.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use yagura_wire::endpoints::LAST_PRIVILEGED_PORT;

use super::packet::{self, Header};

const BUF_ALLOC: u32 = 256 << 10;
const LISTENER: u64 = 0;

#[derive(PartialEq)]
enum State {
    /// Contains the part of the CONNECT line that has been received.
    ReadingConnectLine(Vec<u8>),
    Connecting,
    Open,
    /// The guest has closed it, and what it sent is still being passed on.
    Draining,
}

struct Stream {
    socket: UnixStream,
    state: State,
    readable: bool,
    guest_port: u32,
    to_client: Vec<u8>,
    /// Bytes from the guest that the client has taken, and how many of those the guest knows of.
    fwd_cnt: u32,
    announced: u32,
    sent: u32,
    guest_buf_alloc: u32,
    guest_fwd_cnt: u32,
}

impl Stream {
    fn header(&mut self, host_port: u32, op: u16, len: usize) -> Header {
        self.announced = self.fwd_cnt;
        let (guest_port, len) = (self.guest_port, len as u32);
        Header { host_port, guest_port, len, op, buf_alloc: BUF_ALLOC, fwd_cnt: self.fwd_cnt }
    }

    fn credit(&self) -> usize {
        self.guest_buf_alloc.saturating_sub(self.sent.wrapping_sub(self.guest_fwd_cnt)) as usize
    }

    /// Reads from the client. Returns `None` if there is no data yet, and zero if it has disconnected.
    fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let outcome = self.socket.read(buffer);
        self.readable = !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.readable.then(|| outcome.unwrap_or(0))
    }

    /// Does the work that needs no guest buffer. Returns a packet to send, or an error to end the
    /// stream.
    fn advance(&mut self, port: u32) -> io::Result<Option<Header>> {
        while self.readable
            && matches!(self.state, State::ReadingConnectLine(_) | State::Connecting)
        {
            let mut byte = [0];
            match (self.read(&mut byte), &mut self.state) {
                (None, _) => {}
                (Some(1), State::ReadingConnectLine(line)) if byte == *b"\n" => {
                    let number = String::from_utf8_lossy(line).to_lowercase();
                    let number =
                        number.strip_prefix("connect ").and_then(|n| n.trim().parse().ok());
                    self.guest_port = number.ok_or(ErrorKind::InvalidData)?;
                    self.state = State::Connecting;
                    return Ok(Some(self.header(port, packet::REQUEST, 0)));
                }
                (Some(1), State::ReadingConnectLine(line)) if line.len() < 32 => line.extend(byte),
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        while !self.to_client.is_empty() {
            let len = match self.socket.write(&self.to_client) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // What the client wrote before it left must still reach the guest.
                outcome => outcome.unwrap_or(self.to_client.len()),
            };
            self.to_client.drain(..len);
            self.fwd_cnt = self.fwd_cnt.wrapping_add(len as u32);
        }
        if self.state == State::Draining && self.to_client.is_empty() {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let owed = self.fwd_cnt.wrapping_sub(self.announced) >= BUF_ALLOC / 4;
        Ok(owed.then(|| self.header(port, packet::CREDIT_UPDATE, 0)))
    }
}

pub struct Switch {
    listener: UnixListener,
    epoll: OwnedFd,
    /// By host port. Those are privileged, as the socket is open to the lab's owner alone.
    streams: BTreeMap<u32, Stream>,
    last_port: u32,
    last_served: u32,
    /// Packets without data, which go first.
    control: VecDeque<Header>,
}

impl Switch {
    pub fn new(listener: UnixListener) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        listener.set_nonblocking(true)?;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        let (streams, control) = Default::default();
        Ok(Self { listener, epoll, streams, last_port: 0, last_served: 0, control })
    }

    /// Readable when [`Self::poll_clients`] has work.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn reset(&mut self) {
        self.streams.clear();
        self.control.clear();
    }

    pub fn poll_clients(&mut self) {
        let mut events = Vec::with_capacity(64);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        for port in events.iter().map(|event| event.data.u64()) {
            if port == LISTENER {
                let _ = self.accept();
            } else if let Some(stream) = self.streams.get_mut(&(port as u32)) {
                stream.readable = true;
                self.advance(port as u32);
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let (socket, _) = self.listener.accept()?;
        let mut ports =
            (0..LAST_PRIVILEGED_PORT).map(|n| (self.last_port + n) % LAST_PRIVILEGED_PORT + 1);
        let port =
            ports.find(|port| !self.streams.contains_key(port)).ok_or(ErrorKind::AddrInUse)?;
        self.last_port = port;
        socket.set_nonblocking(true)?;
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &socket, EventData::new_u64(port.into()), flags)?;
        let stream = Stream {
            socket,
            state: State::ReadingConnectLine(Vec::new()),
            readable: false,
            guest_port: 0,
            to_client: Vec::new(),
            fwd_cnt: 0,
            announced: 0,
            sent: 0,
            guest_buf_alloc: 0,
            guest_fwd_cnt: 0,
        };
        self.streams.insert(port, stream);
        Ok(())
    }

    fn advance(&mut self, port: u32) {
        match self.streams.get_mut(&port).map(|stream| stream.advance(port)) {
            None | Some(Ok(None)) => {}
            Some(Ok(Some(packet))) => {
                self.control.push_back(packet);
                self.advance(port);
            }
            Some(Err(_)) => self.close(port, packet::RESET),
        }
    }

    fn close(&mut self, port: u32, op: u16) {
        let stream =
            self.streams.remove(&port).filter(|s| !matches!(s.state, State::ReadingConnectLine(_)));
        self.control.extend(stream.map(|mut stream| stream.header(port, op, 0)));
    }

    pub fn take_from_guest(&mut self, header: Header, data: impl Read) {
        let port = header.host_port;
        let Some(stream) =
            self.streams.get_mut(&port).filter(|s| s.guest_port == header.guest_port)
        else {
            if header.op != packet::RESET && self.control.len() < 4096 {
                self.control.push_back(Header {
                    op: packet::RESET,
                    len: 0,
                    buf_alloc: 0,
                    fwd_cnt: 0,
                    ..header
                });
            }
            return;
        };
        (stream.guest_buf_alloc, stream.guest_fwd_cnt) = (header.buf_alloc, header.fwd_cnt);
        match header.op {
            packet::RESPONSE if stream.state == State::Connecting => {
                stream.state = State::Open;
                let _ = stream.socket.write_all(format!("OK {port}\n").as_bytes());
            }
            packet::DATA if stream.to_client.len() + header.len as usize <= BUF_ALLOC as usize => {
                let _ = data.take(header.len.into()).read_to_end(&mut stream.to_client);
            }
            packet::CREDIT_UPDATE => {}
            packet::CREDIT_REQUEST if self.control.len() < 4096 => {
                self.control.push_back(stream.header(port, packet::CREDIT_UPDATE, 0));
            }
            _ => stream.state = State::Draining,
        }
        self.advance(port);
    }

    /// The next packet for the guest. Its data, if any, is put in `buffer`.
    pub fn next_for_guest(&mut self, buffer: &mut [u8]) -> Option<Header> {
        loop {
            if let Some(header) = self.control.pop_front() {
                return Some(header);
            }
            // In turn, so that one busy stream cannot starve the rest.
            let after = self.last_served + 1;
            let mut round_robin = self.streams.range(after..).chain(self.streams.range(..after));
            let (&port, _) = round_robin
                .find(|(_, s)| s.state == State::Open && s.readable && s.credit() > 0)?;
            self.last_served = port;
            let stream = self.streams.get_mut(&port)?;
            let room = buffer.len().min(stream.credit());
            match stream.read(&mut buffer[..room]) {
                None => {}
                Some(0) => self.close(port, packet::SHUTDOWN),
                Some(len) => {
                    stream.sent = stream.sent.wrapping_add(len as u32);
                    return Some(stream.header(port, packet::DATA, len));
                }
            }
        }
    }
}
