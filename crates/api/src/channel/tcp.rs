//! Opens TCP connections, and tunes those to a peer on the local network.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

/// Over so short a round trip, buffers of this size carry more than a core can encrypt. Auto-tuned
/// buffers grow until pages fall out of the CPU's cache on their way through, which costs 10%.
const NEAR_ROUND_TRIP: Duration = Duration::from_micros(300);
const NEAR_BUFFER: usize = 1 << 20;

/// Also returns whether the peer is near.
pub fn connect(address: &str, timeout: Duration) -> io::Result<(TcpStream, bool)> {
    let mut connected = Err(io::Error::other("the host name resolves to no address"));
    for address in address.to_socket_addrs()? {
        connected = connected.or_else(|_| connect_to(address, timeout));
    }
    connected
}

fn connect_to(address: SocketAddr, timeout: Duration) -> io::Result<(TcpStream, bool)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // BBR paces with a timer, which costs a tenth of a migration's CPU time, and goes on doing so after
    // a change of algorithm. With a near peer, the small buffers already limit the queue.
    let avoids_bbr = sockopt::tcp_congestion(&socket)? == "bbr"
        && sockopt::set_tcp_congestion(&socket, "cubic").is_ok();
    socket.connect_timeout(&address.into(), timeout)?;
    let socket = TcpStream::from(socket);
    let is_near = yagura_wire::peer::round_trip_time(&socket)? < NEAR_ROUND_TRIP;
    if avoids_bbr && !is_near {
        sockopt::set_tcp_congestion(&socket, "bbr")?;
    }
    Ok((socket, is_near))
}

/// For either end of a connection to a near peer.
pub fn limit_buffers(socket: &TcpStream) {
    let _ = sockopt::set_socket_recv_buffer_size(socket, NEAR_BUFFER)
        .and(sockopt::set_socket_send_buffer_size(socket, NEAR_BUFFER));
}
