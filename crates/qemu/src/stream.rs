//! QEMU's migration stream, as far as we must understand it: where it ends, and how it starts.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use yagura_vmm::Saved;

use crate::Error;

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
    socket: UnixStream,
    /// The end of the last piece, since the trailer's start may straddle two.
    recent: Vec<u8>,
    /// How much of the trailer is still to come, once it has begun.
    left: Option<i64>,
    /// Whether QEMU waits for a reply on the return path at the end.
    awaits_answer: bool,
}

impl DeviceStream {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, recent: Vec::new(), left: None, awaits_answer: false }
    }

    /// Also returns the stream's [`plain_header`].
    pub(crate) fn with_plain_header(socket: UnixStream) -> io::Result<(Self, Vec<u8>)> {
        let (head, awaits_answer) = plain_header(&socket)?;
        Ok((Self { awaits_answer, ..Self::new(socket) }, head))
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
        let mut piece = vec![0; 2 * IN_FLIGHT];
        let len = self.socket.read(&mut piece)?;
        piece.truncate(len);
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

const SUBSECTION: u8 = 5;
const COMMAND: u8 = 8;
/// What a destination sends on the return path once it has loaded everything: a type, a length, and no error.
const RETURN_PATH_SHUT_OK: [u8; 8] = [0, 1, 0, 4, 0, 0, 0, 0];
const SWITCHOVER_ACK: [u8; 4] = [0, 7, 0, 0];

struct HeaderReader<R>(R);

impl<R: Read> HeaderReader<R> {
    fn take(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self, len: usize) -> io::Result<u64> {
        Ok(self.take(len)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// Reads a name, and returns it with its length byte.
    fn name(&mut self) -> io::Result<Vec<u8>> {
        let len = self.number(1)?;
        Ok([vec![len as u8], self.take(len as usize)?].concat())
    }
}

/// Reads the start of a stream that was made with `x-ignore-shared`, and returns it as it would be without
/// that and without a return path. To a QEMU that loads this, the shared RAM simply has no pages. Also returns
/// whether the source awaits an answer.
pub fn plain_header(stream: impl Read) -> io::Result<(Vec<u8>, bool)> {
    let require = |condition: bool| {
        condition.then_some(()).ok_or_else(|| {
            io::Error::other(
                "the migration stream has an unrecognized format. Report a bug, with QEMU's \
                 version",
            )
        })
    };
    let (mut head, mut ignores_shared, mut awaits) = (HeaderReader(stream), false, false);
    let mut plain = head.take(12)?;
    require(plain == b"QEVM\0\0\0\x03\x07\0\0\0")?;
    plain.extend(head.name()?);
    let mut kind = head.number(1)? as u8;
    while kind == SUBSECTION {
        let (name, version) = (head.name()?, head.take(4)?);
        if name[1..] == *b"configuration/capabilities" {
            require(head.number(4)? == 1 && head.name()?[1..] == *b"x-ignore-shared")?;
            ignores_shared = true;
        } else {
            require(name[1..] == *b"configuration/uuid")?;
            plain.extend([vec![kind], name, version, head.take(16)?].concat());
        }
        kind = head.number(1)? as u8;
    }
    while kind == COMMAND {
        // These open the return path, and send a ping on it.
        let (command, len) = (head.number(2)?, head.number(2)?);
        require(matches!(command, 1 | 2))?;
        head.take(len as usize)?;
        (awaits, kind) = (true, head.number(1)? as u8);
    }
    let (section, name, instance, total) =
        (head.take(4)?, head.name()?, head.take(8)?, head.number(8)?);
    require(ignores_shared && kind == 1 && name[1..] == *b"ram" && total & 0xfff == 4)?;
    plain.extend([vec![kind], section, name, instance, total.to_be_bytes().into()].concat());
    let mut left = total & !0xfff;
    while left > 0 {
        let (name, len, _address) = (head.name()?, head.number(8)?, head.number(8)?);
        require((1..=left).contains(&len) && plain.len() < 1 << 20)?;
        plain.extend([name, len.to_be_bytes().into()].concat());
        left -= len;
    }
    Ok((plain, awaits))
}
