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

    /// Requests per second, after a short warm-up.
    pub fn throughput(&self, length: Duration) -> f64 {
        // One after the other, since QEMU's listener has a backlog of one.
        let clients = [(); CLIENTS].map(|()| self.connect().unwrap());
        let start = Instant::now() + Duration::from_millis(250);
        let count = |mut client| {
            let times = std::iter::repeat_with(|| {
                request_page(&mut client).map(|()| Instant::now()).unwrap()
            });
            times.take_while(|&time| time < start + length).filter(|&time| time >= start).count()
        };
        let total: usize = thread::scope(|scope| {
            let clients = clients.map(|client| scope.spawn(move || count(client)));
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        });
        total as f64 / length.as_secs_f64()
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
