//! Turns a channel into an encrypted pipe between two local sockets, for a disk's NBD traffic.
//!
//! ```text
//! frame = u32 zero, u32 length of the rest (little-endian), the bytes encrypted with AES-256-GCM, tag
//! ```
//!
//! Each direction has its own key, exported from the TLS session, and counts its frames for the nonce.
//! Unlike TLS records, the frames are large and encrypted in place, and both directions run at once.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use rustls::Connection;

use super::{Channel, Error, HEADER};

/// Little enough to stay in the CPU's cache.
const MAX_FRAME_BYTES: usize = 256 << 10;

fn nonce(frame: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&frame.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

fn seal_all(
    key: &LessSafeKey,
    mut from: impl Read,
    mut to: impl Write,
    on_bytes: &dyn Fn(u64),
) -> Result<(), Error> {
    let mut buffer = vec![0; HEADER + MAX_FRAME_BYTES + MAX_TAG_LEN];
    for frame in 0.. {
        let (header, body) = buffer.split_at_mut(HEADER);
        let len @ 1.. = from.read(&mut body[..MAX_FRAME_BYTES])? else { break };
        header[4..].copy_from_slice(&((len + MAX_TAG_LEN) as u32).to_le_bytes());
        let tag = key.seal_in_place_separate_tag(nonce(frame), Aad::empty(), &mut body[..len]);
        body[len..][..MAX_TAG_LEN].copy_from_slice(tag.expect("a frame is short").as_ref());
        to.write_all(&buffer[..HEADER + len + MAX_TAG_LEN])?;
        on_bytes(len as u64);
    }
    Ok(())
}

fn open_all(
    key: &LessSafeKey,
    mut from: impl Read,
    mut to: impl Write,
    on_bytes: &dyn Fn(u64),
) -> Result<(), Error> {
    let (mut buffer, mut header) = (vec![0; MAX_FRAME_BYTES + MAX_TAG_LEN], [0; HEADER]);
    for frame in 0.. {
        from.read_exact(&mut header)?;
        let sealed = buffer.get_mut(..(u64::from_le_bytes(header) >> 32) as usize);
        let sealed = sealed.ok_or(Error::Malformed)?;
        from.read_exact(sealed)?;
        let plain = key.open_in_place(nonce(frame), Aad::empty(), sealed);
        let plain = plain.map_err(|_| Error::Damaged)?;
        to.write_all(plain)?;
        on_bytes(plain.len() as u64);
    }
    Ok(())
}

impl Channel {
    fn tunnel_key(&self, is_from_client: bool) -> Result<LessSafeKey, Error> {
        let (label, context) = (b"EXPORTER-yagura-tunnel", [u8::from(is_from_client)]);
        let bytes = self.tls.export_keying_material([0; 32], label, Some(&context));
        let key = UnboundKey::new(&AES_256_GCM, &bytes.map_err(Error::Tls)?);
        Ok(LessSafeKey::new(key.expect("the key has the right length")))
    }

    /// Relays between `local` and the peer until either closes, and then closes both. The peer must
    /// call this too, after the same message. `on_bytes` is told of what the client sends.
    pub fn tunnel(
        mut self,
        local: &UnixStream,
        on_bytes: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Error> {
        let is_client = matches!(self.tls, Connection::Client(_));
        let (ours, theirs) = (self.tunnel_key(is_client)?, self.tunnel_key(!is_client)?);
        self.set_read_timeout(None)?;
        let remote = self.socket.get_ref().try_clone()?;
        // The peer may be waiting for its disk. TCP still notices a peer that has vanished.
        remote.set_write_timeout(None)?;
        let close = |outcome: Result<(), Error>| {
            let _ = (local.shutdown(Shutdown::Both), remote.shutdown(Shutdown::Both));
            outcome
                .or_else(|error| if matches!(error, Error::Closed) { Ok(()) } else { Err(error) })
        };
        let count_if = |applies: bool| {
            move |bytes| {
                if applies {
                    on_bytes(bytes)
                }
            }
        };
        thread::scope(|scope| {
            let send = || close(seal_all(&ours, local, &remote, &count_if(is_client)));
            let sender = thread::Builder::new().name("tunnel".into()).spawn_scoped(scope, send)?;
            let received = close(open_all(&theirs, &mut self.socket, local, &count_if(!is_client)));
            received.and(sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_encrypted_and_cannot_be_changed_replayed_or_dropped() {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[7; 32]).unwrap());
        let mut wire = Vec::new();
        seal_all(&key, b"first".chain(&b"later"[..]), &mut wire, &drop).unwrap();
        assert!(!wire.windows(5).any(|bytes| bytes == b"first"));
        let open = |wire: &[u8]| {
            let mut plain = Vec::new();
            let end = open_all(&key, wire, &mut plain, &drop).unwrap_err();
            (String::from_utf8(plain).unwrap(), matches!(end, Error::Damaged))
        };
        let (first, second) = wire.split_at(wire.len() / 2);
        assert_eq!(open(&wire), ("firstlater".into(), false));
        assert_eq!(open(&[first, first].concat()), ("first".into(), true));
        assert_eq!(open(second), (String::new(), true));
        wire[HEADER] ^= 1;
        assert_eq!(open(&wire), (String::new(), true));
    }
}
