//! The devices' part of QEMU's migration stream, as far as we must understand it: where it ends.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use yagura_vmm::Saved;

use crate::Error;
use crate::header::Header;

/// What follows the last device in the stream: two marks and a length, and a description of all
/// devices in JSON.
const TRAILER_HEAD: usize = 6;
/// How that starts in QEMU 7, and in later ones.
const TRAILER_JSON: [&[u8]; 2] = [br#"{"page_size""#, br#"{"configuration""#];
/// The socket buffer's size. It is far less than that description, so QEMU cannot finish unless we keep reading.
pub(crate) const IN_FLIGHT: usize = 8 << 10;

/// The state of the devices, as QEMU writes it.
///
/// QEMU holds its big lock until the last byte is out. So a reader that stops at [`Saved::All`] has
/// guest memory exactly as the saved devices left it. A moment later, a serial port that gets input
/// would write to it again, although the VM is stopped.
pub struct DeviceStream {
    pub(crate) socket: UnixStream,
    /// What was read from the socket with the last of the guest's RAM.
    pub(crate) unread: Vec<u8>,
    /// The end of the last piece, since the trailer's start may straddle two.
    recent: Vec<u8>,
    /// How much of the trailer is still to come, once it has begun.
    left: Option<i64>,
    /// Whether QEMU waits for a reply on the return path at the end.
    awaits_answer: bool,
}

impl DeviceStream {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new(), recent: Vec::new(), left: None, awaits_answer: false }
    }

    /// Also returns the stream's header.
    pub(crate) fn with_header(socket: UnixStream) -> io::Result<(Self, Header)> {
        let header = Header::read(&socket)?;
        Ok((Self { awaits_answer: header.has_return_path, ..Self::new(socket) }, header))
    }

    /// Tells QEMU that it may stop the VM. With `switchover-ack` on, QEMU waits for this, and with it off it
    /// ignores this. A QEMU that lacks the capability treats the message as an error.
    pub(crate) fn acknowledge_switchover(&mut self) -> io::Result<()> {
        if self.awaits_answer { self.socket.write_all(&SWITCHOVER_ACK) } else { Ok(()) }
    }

    /// The next piece. An empty one is the end.
    pub fn next_piece(&mut self) -> io::Result<(Vec<u8>, Saved)> {
        if self.left == Some(0) && std::mem::take(&mut self.awaits_answer) {
            self.socket.write_all(&RETURN_PATH_SHUT_OK)?;
        }
        let mut piece = std::mem::take(&mut self.unread);
        if piece.is_empty() {
            piece.resize(2 * IN_FLIGHT, 0);
            let len = self.socket.read(&mut piece)?;
            piece.truncate(len);
        }
        let len = piece.len();
        match &mut self.left {
            // Guest data can look like the trailer, in which case memory was copied too soon.
            Some(left) if len == 0 && *left != 0 => Err(io::Error::other(
                "the device state is truncated, or contains data that looks like its end marker. \
                 If this recurs, report a bug, with QEMU's version and log",
            )),
            Some(left) => {
                *left -= len as i64;
                Ok((piece, Saved::Some))
            }
            None if len == 0 => Err(io::Error::other(
                "the device state ended without its JSON description. Check QEMU's log for an \
                 error, and that the machine option suppress-vmdesc is off",
            )),
            None => {
                self.recent.drain(
                    ..self.recent.len().saturating_sub(TRAILER_HEAD + TRAILER_JSON[1].len()),
                );
                self.recent.extend(&piece);
                self.left = trailer_left(&self.recent);
                Ok((piece, if self.left.is_some() { Saved::All } else { Saved::Some }))
            }
        }
    }
}

impl yagura_vmm::DeviceStream for DeviceStream {
    fn next_piece_within(
        &mut self,
        start: Instant,
        timeout: Duration,
    ) -> yagura_vmm::Result<(Vec<u8>, Saved)> {
        // A QEMU that waits for something may well go on writing empty sections.
        let timed_out = || Error::Timeout(timeout, "send the state of its devices".into());
        let left = timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
        self.socket.set_read_timeout(Some(left.ok_or_else(timed_out)?)).map_err(Error::Io)?;
        self.next_piece().map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => timed_out().into(),
            _ => Error::Io(error).into(),
        })
    }

    fn abandon(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn trailer_left(bytes: &[u8]) -> Option<i64> {
    (0..bytes.len()).find_map(|at| {
        let [0, 6, a, b, c, d, json @ ..] = &bytes[at..] else { return None };
        let len = u32::from_be_bytes([*a, *b, *c, *d]);
        TRAILER_JSON
            .iter()
            .any(|start| json.starts_with(start))
            .then(|| i64::from(len) - json.len() as i64)
    })
}

/// What a destination sends on the return path once it has loaded everything: a type, a length, and no error.
const RETURN_PATH_SHUT_OK: [u8; 8] = [0, 1, 0, 4, 0, 0, 0, 0];
const SWITCHOVER_ACK: [u8; 4] = [0, 7, 0, 0];
