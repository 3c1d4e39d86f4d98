//! lighttpd in a guest, and ten clients on the host, as ApacheBench had in the paper.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use yagura_testkit::{Guest, Run, eventually, unpack_package};

const CLIENTS: usize = 10;
const PAGE_BYTES: usize = 1024;

type Client = BufReader<TcpStream>;

#[derive(Clone, Copy)]
pub struct Load {
    /// Requests per second.
    pub throughput: f64,
    /// In seconds: the mean, and the 99th percentile.
    pub mean_response: f64,
    pub slow_response: f64,
}

impl Load {
    /// For a baseline from before and after a measurement, since the machine's speed drifts.
    pub fn midpoint(self, other: Self) -> Self {
        Self {
            throughput: self.throughput.midpoint(other.throughput),
            mean_response: self.mean_response.midpoint(other.mean_response),
            slow_response: self.slow_response.midpoint(other.slow_response),
        }
    }
}

pub struct Web {
    program: PathBuf,
    address: SocketAddr,
}

impl Web {
    /// Only unpacks lighttpd, since installing it would start a server on the host.
    pub fn prepare(dir: &Path) -> Self {
        unpack_package("lighttpd", &dir.join("lighttpd"));
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        Self { program: dir.join("lighttpd/usr/sbin/lighttpd"), address }
    }

    /// Options for `lab up`. They include QEMU arguments, so they must come last.
    pub fn options(&self) -> String {
        let network = format!("user,id=web,restrict=on,hostfwd=tcp:{}-:80", self.address);
        let card = "virtio-net-pci,netdev=web,romfile=";
        format!("--with {} -- -netdev {network} -device {card}", self.program.display())
    }

    pub fn start(&self, vm: &Guest) {
        vm.sh(&format!(
            r#"ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
            mkdir /www; head -c {PAGE_BYTES} /dev/urandom >/www/page
            echo 'server.document-root = "/www"
                server.upload-dirs = ("/tmp")
                server.max-keep-alive-requests = 65535
                server.compat-module-load = "disable"
                server.modules = ("mod_staticfile")' >/lighttpd.conf
            lighttpd -f /lighttpd.conf"#
        ))
        .ok();
        eventually("lighttpd answers", || self.connect().is_ok());
    }

    fn connect(&self) -> io::Result<Client> {
        let mut client = BufReader::new(TcpStream::connect(self.address)?);
        request_page(&mut client).map(|()| client)
    }

    /// Measures after a short warm-up.
    pub fn load(&self, length: Duration) -> Load {
        // One after the other, since QEMU's listener has a backlog of one.
        let clients = [(); CLIENTS].map(|()| self.connect().unwrap());
        let start = Instant::now() + Duration::from_millis(250);
        let run = |mut client| {
            let requests = std::iter::repeat_with(|| {
                let asked = Instant::now();
                request_page(&mut client).map(|()| (asked, Instant::now())).unwrap()
            });
            let counted = requests.take_while(|&(_, answered)| answered < start + length);
            let counted = counted.filter(|&(_, answered)| answered >= start);
            counted.map(|(asked, answered)| (answered - asked).as_secs_f64()).collect::<Vec<_>>()
        };
        let mut times: Vec<f64> = thread::scope(|scope| {
            let clients = clients.map(|client| scope.spawn(move || run(client)));
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        times.sort_by(f64::total_cmp);
        let count = times.len() as f64;
        Load {
            throughput: count / length.as_secs_f64(),
            mean_response: times.iter().sum::<f64>() / count,
            slow_response: times[times.len() * 99 / 100],
        }
    }
}

fn request_page(client: &mut Client) -> io::Result<()> {
    client.get_mut().write_all(b"GET /page HTTP/1.1\r\nHost: web\r\n\r\n")?;
    let mut head = String::new();
    while client.read_line(&mut head)? > 2 {}
    client.read_exact(&mut [0; PAGE_BYTES])?;
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    Ok(())
}
