//! Opening one stream to the proxy. This is all that differs between transports.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::addr::{SocketAddrArg, SocketAddrLen, SocketAddrOpaque};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vsock::{VMADDR_CID_ANY, VsockAddr};
use yagura_wire::endpoints::{LAST_PRIVILEGED_PORT, VSOCK_PORT};
use yagura_wire::mux::{Handle, HostEnd};
use yagura_wire::tcp;

/// How long any one step of a handshake may take.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub enum Transport {
    /// The kernel's vhost-vsock, to the guest with this address.
    Vsock(u32),
    /// A vhost-user vsock back end, by the socket on which it takes `CONNECT`.
    VhostUser(PathBuf),
    /// QEMU's socket for the proxy's virtio-serial port.
    Serial(PathBuf),
    /// An address, and the file with the key.
    Tcp(SocketAddr, PathBuf),
}

pub struct Connector {
    pub transport: Mutex<Transport>,
    mux: Mutex<Option<(Handle, JoinHandle<()>)>>,
}

impl Connector {
    pub fn new(transport: Transport) -> Self {
        Self { transport: transport.into(), mux: Mutex::new(None) }
    }

    /// Blocks for a bounded time. Reads and writes on the stream time out as well.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let transport = self.transport.lock().map_err(|_| io::ErrorKind::Other)?.clone();
        match &transport {
            Transport::Vsock(cid) => vsock(*cid),
            Transport::VhostUser(path) => vhost_user(path),
            Transport::Serial(path) => self.serial(path),
            Transport::Tcp(address, key) => tcp(address, key),
        }
    }

    /// Closes the streams of the serial port, which cannot itself detect that the guest's end is gone.
    pub fn reset(&self) {
        if let Ok(Some((handle, _))) = self.mux.lock().as_deref() {
            handle.reset();
        }
    }

    fn serial(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut mux = self.mux.lock().map_err(|_| io::ErrorKind::Other)?;
        let (handle, _) = match mux.take().filter(|(_, thread)| !thread.is_finished()) {
            Some(running) => mux.insert(running),
            None => {
                let (port, (end, handle)) = (unix(path, SocketFlags::NONBLOCK)?, HostEnd::new()?);
                let thread = thread::Builder::new().name("serial-link".into());
                mux.insert((handle, thread.spawn(move || drop(end.run([port])))?))
            }
        };
        let (ours, theirs) = UnixStream::pair()?;
        handle.open(theirs);
        with_timeouts(ours.into())
    }
}

fn with_timeouts(socket: OwnedFd) -> io::Result<OwnedFd> {
    set_socket_timeout(&socket, Timeout::Recv, Some(HANDSHAKE_TIMEOUT))?;
    set_socket_timeout(&socket, Timeout::Send, Some(HANDSHAKE_TIMEOUT))?;
    Ok(socket)
}

fn socket(family: AddressFamily, flags: SocketFlags) -> io::Result<OwnedFd> {
    with_timeouts(net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | flags, None)?)
}

fn unix(path: &Path, flags: SocketFlags) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::UNIX, flags)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

fn vhost_user(path: &Path) -> io::Result<OwnedFd> {
    let mut stream = UnixStream::from(unix(path, SocketFlags::empty())?);
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
    // Byte by byte, since what follows the line is the proxy's.
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < 64 {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    if !line.starts_with(b"OK") {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream.into())
}

fn tcp(address: &SocketAddr, key: &Path) -> io::Result<OwnedFd> {
    let key = tcp::read_key(key)
        .map_err(|error| io::Error::other(format!("{}: {error}", key.display())))?;
    let stream = TcpStream::from(with_timeouts(
        TcpStream::connect_timeout(address, HANDSHAKE_TIMEOUT)?.into(),
    )?);
    stream.set_nodelay(true)?;
    with_timeouts(tcp::host_handshake(stream, &key)?.into())
}

struct Address(VsockAddr);

// SAFETY: a `VsockAddr` is a transparent `sockaddr_vm`, and lives for the call.
unsafe impl SocketAddrArg for Address {
    unsafe fn with_sockaddr<R>(
        &self,
        f: impl FnOnce(*const SocketAddrOpaque, SocketAddrLen) -> R,
    ) -> R {
        f((&raw const self.0).cast(), size_of::<VsockAddr>() as SocketAddrLen)
    }
}

/// Connects from a privileged port, which is how the proxy tells the daemon from the host's users.
fn vsock(cid: u32) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::VSOCK, SocketFlags::empty())?;
    for port in (1..=LAST_PRIVILEGED_PORT).rev() {
        match net::bind(&socket, &Address(VsockAddr::new(VMADDR_CID_ANY, port))) {
            Err(Errno::ADDRINUSE) => {}
            // Without privileges, only a proxy with --any-host-port accepts the connection.
            Ok(()) | Err(Errno::ACCESS) => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    net::connect(&socket, &Address(VsockAddr::new(cid, VSOCK_PORT)))?;
    Ok(socket)
}
