//! The link over TCP. Each end proves to the other that it has a shared key, and all that follows is
//! encrypted and authenticated with ChaCha20-Poly1305, under keys derived for that connection.
//!
//! ```text
//! guest -> its challenge
//! host  -> its challenge, HMAC(key, "host proof"  and both)
//! guest ->                HMAC(key, "guest proof" and both)
//! then, each way: u16 length (little-endian), ciphertext, tag. The key is HMAC(key, "host key" or
//!                 "guest key", and both), and the nonce counts the records.
//! ```
//!
//! TLS would not fit into the proxy.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce, Tag};
use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

const LENGTH: usize = 2;
const TAG: usize = 16;
const MAX_PLAINTEXT: usize = u16::MAX as usize;

/// The key in a file, without the white space around it.
pub fn read_key(path: &std::path::Path) -> io::Result<Vec<u8>> {
    let key = crate::file::read(path)?.trim_ascii().to_vec();
    if key.len() < 16 {
        Err(io::Error::other("the key must be at least 16 bytes long"))
    } else {
        Ok(key)
    }
}

fn challenge() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}

fn receive(stream: &mut impl Read) -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn derive(key: &[u8], purpose: &[u8], challenges: [[u8; 32]; 2]) -> [u8; 32] {
    HMAC::mac([purpose, challenges.as_flattened()].concat(), key)
}

/// No proof is ever checked twice, so the comparison need not take constant time.
fn verify_proof(stream: &mut impl Read, expected: [u8; 32]) -> io::Result<()> {
    let refusal = || {
        io::Error::new(
            io::ErrorKind::PermissionDenied,
            "authentication failed: the peer has a different key, or is too old to support \
             encryption. Give both sides the same key file and release",
        )
    };
    if receive(stream).is_ok_and(|proof| proof == expected) { Ok(()) } else { Err(refusal()) }
}

/// Runs the host's side of the handshake. Returns a socket that carries the plaintext.
pub fn host_handshake(mut stream: TcpStream, key: &[u8]) -> io::Result<UnixStream> {
    let challenges = [receive(&mut stream)?, challenge()?];
    stream.write_all([challenges[1], derive(key, b"host proof", challenges)].as_flattened())?;
    verify_proof(&mut stream, derive(key, b"guest proof", challenges))?;
    encrypt(stream, derive(key, b"host key", challenges), derive(key, b"guest key", challenges))
}

/// The guest's first step of the handshake. Returns the challenge, which the second step needs.
pub fn send_challenge(mut stream: impl Write) -> io::Result<[u8; 32]> {
    let ours = challenge()?;
    stream.write_all(&ours).map(|()| ours)
}

/// The guest's second step of the handshake. Returns a socket that carries the plaintext.
pub fn guest_handshake(
    mut stream: TcpStream,
    key: &[u8],
    ours: [u8; 32],
) -> io::Result<UnixStream> {
    let challenges = [ours, receive(&mut stream)?];
    verify_proof(&mut stream, derive(key, b"host proof", challenges))?;
    stream.write_all(&derive(key, b"guest proof", challenges))?;
    encrypt(stream, derive(key, b"guest key", challenges), derive(key, b"host key", challenges))
}

fn nonce(count: u64) -> Nonce {
    let mut nonce = Nonce::default();
    nonce[..8].copy_from_slice(&count.to_le_bytes());
    nonce
}

fn send_all(plain: &UnixStream, mut stream: &TcpStream, cipher: &ChaCha20Poly1305) -> Option<()> {
    let mut record = vec![0; LENGTH + MAX_PLAINTEXT + TAG];
    (0..).try_for_each(|count| {
        let read = rustix::io::retry_on_intr(|| {
            rustix::io::read(plain, &mut record[LENGTH..][..MAX_PLAINTEXT])
        });
        let len = read.ok().filter(|&len| len > 0)?;
        let tag = cipher
            .encrypt_inout_detached(&nonce(count), &[], (&mut record[LENGTH..][..len]).into())
            .ok()?;
        record[..LENGTH].copy_from_slice(&(len as u16).to_le_bytes());
        record[LENGTH + len..][..TAG].copy_from_slice(&tag);
        stream.write_all(&record[..LENGTH + len + TAG]).ok()
    })
}

fn receive_all(
    mut plain: &UnixStream,
    mut stream: &TcpStream,
    cipher: &ChaCha20Poly1305,
) -> Option<()> {
    let mut record = vec![0; MAX_PLAINTEXT + TAG];
    (0..).try_for_each(|count| {
        let mut len = [0; LENGTH];
        stream.read_exact(&mut len).ok()?;
        let len = usize::from(u16::from_le_bytes(len));
        stream.read_exact(&mut record[..len + TAG]).ok()?;
        let (data, tag) = record[..len + TAG].split_at_mut(len);
        cipher
            .decrypt_inout_detached(&nonce(count), &[], data.into(), &Tag::try_from(&*tag).ok()?)
            .ok()?;
        plain.write_all(data).ok()
    })
}

/// Starts a thread for each direction. EOF in either, or a record that was tampered with, ends both.
fn encrypt(stream: TcpStream, ours: [u8; 32], theirs: [u8; 32]) -> io::Result<UnixStream> {
    type Direction = fn(&UnixStream, &TcpStream, &ChaCha20Poly1305) -> Option<()>;
    stream
        .set_nonblocking(false)
        .and(stream.set_read_timeout(None))
        .and(stream.set_write_timeout(None))?;
    let (inner, outer) = UnixStream::pair()?;
    let ends = std::sync::Arc::new((inner, stream));
    for (direction, key) in [(send_all as Direction, ours), (receive_all, theirs)] {
        let (ends, (mut has_started, started)) = (ends.clone(), io::pipe()?);
        thread::Builder::new().stack_size(64 << 10).spawn(move || {
            let _ = rustix::io::write(started, &[1]);
            direction(&ends.0, &ends.1, &ChaCha20Poly1305::new(&key.into()));
            let _ = (ends.0.shutdown(Shutdown::Both), ends.1.shutdown(Shutdown::Both));
        })?;
        // A starting thread holds locks of the runtime, which the proxy's next fork must not inherit.
        has_started.read_exact(&mut [0])?;
    }
    Ok(outer)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn connected() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    fn handshake(host: TcpStream, guest: TcpStream, key: &[u8]) -> [io::Result<UnixStream>; 2] {
        let guest = thread::spawn(move || {
            let challenge = send_challenge(&guest)?;
            guest_handshake(guest, b"ours", challenge)
        });
        [host_handshake(host, key), guest.join().unwrap()]
    }

    #[test]
    fn the_handshake_succeeds_only_with_the_same_key() {
        for (key, succeeds) in [(b"ours", true), (b"else", false)] {
            let (host, guest) = connected();
            assert_eq!(handshake(host, guest, key).map(|end| end.is_ok()), [succeeds; 2]);
        }
    }

    #[test]
    fn traffic_is_encrypted_and_tampering_closes_the_stream() {
        const SECRET: &[u8; 6] = b"secret";
        let ((host, mut near), (mut far, guest)) = (connected(), connected());
        let (mut answers, mut back) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut answers, &mut back));
        let path = thread::spawn(move || {
            io::copy(&mut (&near).take(64), &mut far).unwrap();
            [0, 1].map(|flip| {
                let mut record = [0; LENGTH + SECRET.len() + TAG];
                near.read_exact(&mut record).unwrap();
                record[LENGTH] ^= flip;
                far.write_all(&record).unwrap();
                record
            })
        });
        let [mut host, mut guest] = handshake(host, guest, b"ours").map(Result::unwrap);
        let mut received = [0; SECRET.len()];
        host.write_all(SECRET).and(guest.read_exact(&mut received)).unwrap();
        assert_eq!(&received, SECRET);
        host.write_all(SECRET).unwrap();
        assert_eq!(guest.read(&mut received).unwrap(), 0);
        assert!(!path.join().unwrap().as_flattened().windows(5).any(|part| part == &SECRET[1..]));
    }
}
