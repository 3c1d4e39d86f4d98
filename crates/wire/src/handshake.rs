//! Over TCP, each end proves to the other that it has a shared key. What follows is neither hidden nor
//! guarded against someone on the path.
//!
//! ```text
//! guest -> its challenge
//! host  -> its challenge, HMAC(key, "host"  and both)
//! guest ->                HMAC(key, "guest" and both)
//! ```

use std::io::{self, Read, Write};

use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

/// The key in a file, without the white space around it.
pub fn read_key(path: &std::path::Path) -> io::Result<Vec<u8>> {
    let key = crate::file::read(path)?.trim_ascii().to_vec();
    if key.len() < 16 { Err(io::Error::other("a key needs 16 bytes at least")) } else { Ok(key) }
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

fn proof(key: &[u8], role: &[u8], challenges: [[u8; 32]; 2]) -> [u8; 32] {
    HMAC::mac([role, challenges.as_flattened()].concat(), key)
}

/// No proof is ever checked twice, so the time that this takes gives nothing away.
fn check(stream: &mut impl Read, expected: [u8; 32]) -> io::Result<()> {
    let refusal =
        || io::Error::new(io::ErrorKind::PermissionDenied, "the other end has another key");
    if receive(stream).is_ok_and(|proof| proof == expected) { Ok(()) } else { Err(refusal()) }
}

pub fn as_host(mut stream: impl Read + Write, key: &[u8]) -> io::Result<()> {
    let both = [receive(&mut stream)?, challenge()?];
    stream.write_all([both[1], proof(key, b"host", both)].as_flattened())?;
    check(&mut stream, proof(key, b"guest", both))
}

/// The guest's first half, which returns its challenge for the second.
pub fn greet(mut stream: impl Write) -> io::Result<[u8; 32]> {
    let ours = challenge()?;
    stream.write_all(&ours).map(|()| ours)
}

pub fn as_guest(mut stream: impl Read + Write, key: &[u8], ours: [u8; 32]) -> io::Result<()> {
    let both = [ours, receive(&mut stream)?];
    check(&mut stream, proof(key, b"host", both))?;
    stream.write_all(&proof(key, b"guest", both))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_ends_with_one_key_meet() {
        for (key, meet) in [(b"ours", true), (b"else", false)] {
            let (host, guest) = UnixStream::pair().unwrap();
            let guest = std::thread::spawn(move || {
                as_guest(&guest, b"ours", greet(&guest).unwrap()).is_ok()
            });
            assert_eq!((as_host(host, key).is_ok(), guest.join().unwrap()), (meet, meet));
        }
    }
}
