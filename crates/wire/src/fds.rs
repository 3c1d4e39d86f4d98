//! Passes descriptors over a Unix socket, with `SCM_RIGHTS`.
//!
//! Both functions make only `sendmsg` or `recvmsg` calls, and bypass libc. The shim intercepts libc's
//! calls, and the seccomp filter of a watch's monitor allows few others.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, recvmsg,
    sendmsg,
};
pub use rustix::net::{RecvFlags, SendFlags};

/// The most descriptors that one message carries.
const MAX_FDS: usize = 3;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Sends up to three descriptors with the first of `bytes`, and returns how many bytes were sent. Never
/// raises SIGPIPE.
pub fn send(
    socket: impl AsFd,
    bytes: &[u8],
    fds: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fds.len() > MAX_FDS
        || !(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)))
    {
        return Err(Errno::TOOMANYREFS.into());
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags | SendFlags::NOSIGNAL)?)
}

/// Returns how many bytes were received, and the descriptors that came with them, which are
/// close-on-exec. Retries if a signal interrupts it.
pub fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, flags))?;
    let fds = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    Ok((received.bytes, fds.flatten().collect()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;

    #[test]
    fn descriptors_arrive_with_their_bytes_and_are_close_on_exec() {
        let ((ours, theirs), (reader, writer)) = (UnixStream::pair().unwrap(), io::pipe().unwrap());
        assert_eq!(send(&ours, b"hi", &[writer.as_fd(); MAX_FDS], SendFlags::empty()).unwrap(), 2);
        let mut buffer = [0; 8];
        let (len, fds) = receive(&theirs, &mut buffer, RecvFlags::empty()).unwrap();
        assert_eq!((&buffer[..len], fds.len()), (&b"hi"[..], MAX_FDS));
        assert!(fds.iter().all(|fd| fcntl_getfd(fd) == Ok(FdFlags::CLOEXEC)));
        rustix::io::write(&fds[0], b"pipe").unwrap();
        assert_eq!(rustix::io::read(&reader, &mut buffer), Ok(4));
    }

    #[test]
    fn too_many_descriptors_are_an_error() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let error =
            send(&ours, b"hi", &[theirs.as_fd(); MAX_FDS + 1], SendFlags::empty()).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ETOOMANYREFS));
    }
}
