//! The images that the source's mirrors write to, each through a `qemu-nbd` of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use yagura_api::channel::Channel;
use yagura_api::peer::{self, Image, reply};
use yagura_wire::text::printable;

use super::files::sync_and_uncache;
use crate::host::sync::lock;

const SERVER_TIMEOUT: Duration = Duration::from_secs(60);
const SYNC_INTERVAL: Duration = Duration::from_millis(100);

fn cannot_run(program: &str, error: io::Error) -> String {
    format!("cannot run {program}: {error}. Install it on the destination (Debian: qemu-utils)")
}

pub(super) fn create_image(path: &Path, image: &Image) -> Result<(), String> {
    let mut command = Command::new("qemu-img");
    command.args(["create", "-q", "-f", &image.format]);
    if let Some(size) = image.cluster_size.filter(|_| image.format == "qcow2") {
        command.args(["-o", &format!("cluster_size={size}")]);
    }
    if let Some(backing) = &image.backing_path {
        command.args(["-u", "-b", backing, "-F", &image.backing_format]);
    }
    let output = command.arg(path).arg(image.virtual_size.to_string()).output();
    let output = output.map_err(|error| cannot_run("qemu-img", error))?;
    let why = printable(String::from_utf8_lossy(&output.stderr).trim());
    output.status.success().then_some(()).ok_or(format!("cannot create a disk image: {why}"))
}

/// The image as `qemu-nbd` opens it. A mirror needs the exact size, which a device may exceed.
fn export_options(
    path: &Path,
    Image { format, virtual_size, .. }: &Image,
    is_device: bool,
) -> String {
    let (protocol, path) =
        (if is_device { "host_device" } else { "file" }, path.display().to_string());
    let size = if format == "raw" { format!(",size={virtual_size}") } else { String::new() };
    format!(
        "driver={format}{size},file.driver={protocol},file.filename={}",
        path.replace(',', ",,")
    )
}

/// A `qemu-nbd` with one client. It syncs its image and exits when that connection closes, so it also
/// ends with the daemon.
struct Server {
    process: Child,
    socket: Arc<UnixStream>,
    _syncing: mpsc::Sender<()>,
}

/// Syncs an image until the result is dropped, since a mirror does not pass on the guest's flushes.
fn keep_syncing(path: &Path) -> io::Result<mpsc::Sender<()>> {
    let (file, (syncing, stopped)) = (File::open(path)?, mpsc::channel());
    thread::Builder::new().name("disk-sync".into()).spawn(move || {
        while stopped.recv_timeout(SYNC_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // The server's own sync reports the same error.
            let _ = sync_and_uncache(&file);
        }
    })?;
    Ok(syncing)
}

impl Server {
    fn start(path: &Path, options: &str) -> Result<Self, String> {
        let _syncing = keep_syncing(path)
            .map_err(|error| format!("cannot sync {}: {error}", path.display()))?;
        let dir =
            tempfile::tempdir().map_err(|error| format!("cannot create a socket: {error}"))?;
        let (socket, started) = (dir.path().join("nbd"), Instant::now());
        let mut command = Command::new("qemu-nbd");
        command.args(["--cache=writeback", "--discard=unmap", "--image-opts", "--socket"]);
        command.arg(&socket).arg(options).stdin(Stdio::null()).stdout(Stdio::null());
        let mut process = command.spawn().map_err(|error| cannot_run("qemu-nbd", error))?;
        while started.elapsed() < SERVER_TIMEOUT && matches!(process.try_wait(), Ok(None)) {
            if let Ok(socket) = UnixStream::connect(&socket) {
                let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
                return Ok(Self { process, socket: socket.into(), _syncing });
            }
            thread::sleep(Duration::from_millis(2));
        }
        let _ = (process.kill(), process.wait());
        Err(FAILED.into())
    }

    fn wait(mut self) -> Result<(), String> {
        let started = Instant::now();
        while started.elapsed() < SERVER_TIMEOUT && matches!(self.process.try_wait(), Ok(None)) {
            thread::sleep(Duration::from_micros(500));
        }
        let _ = self.process.kill();
        self.process.wait().is_ok_and(|status| status.success()).then_some(()).ok_or(FAILED.into())
    }
}

const FAILED: &str = "qemu-nbd cannot write a disk. See the daemon's log on the destination";

/// The writable disks of one migration, for the threads of their connections.
#[derive(Default)]
pub struct DiskServers {
    /// Each disk's file and [`export_options`]. Locked while a server is started.
    waiting: Mutex<BTreeMap<u32, (PathBuf, String)>>,
    running: Mutex<Vec<Server>>,
}

impl DiskServers {
    /// Serves a disk's connection until it ends. Returns it if that disk is not waiting for one.
    pub fn serve(
        &self,
        disk: u32,
        mut channel: Channel,
        on_data: &(dyn Fn() + Sync),
    ) -> Option<Channel> {
        let socket = {
            let mut waiting = lock(&self.waiting);
            let Some((path, options)) = waiting.get(&disk) else { return Some(channel) };
            Server::start(path, options).map(|server| {
                let socket = server.socket.clone();
                waiting.remove(&disk);
                lock(&self.running).push(server);
                socket
            })
        };
        let answer = socket.clone().map_or_else(reply::Reply::Refused, |_| reply::Reply::Ok(true));
        let answered = channel.send(&peer::Reply { reply: Some(answer) }, &[]);
        if let Err(error) = answered.and(Ok(channel)).and_then(|channel| {
            socket.map_or(Ok(()), |socket| channel.tunnel(&socket, &|_| on_data()))
        }) {
            tracing::info!(%error, "the connection for a disk has failed");
        }
        None
    }

    /// Has a disk wait for its connection.
    pub(super) fn expect(&self, disk: u32, path: &Path, image: &Image, is_device: bool) {
        lock(&self.waiting).insert(disk, (path.into(), export_options(path, image, is_device)));
    }

    pub(super) fn is_waiting(&self) -> bool {
        !lock(&self.waiting).is_empty()
    }

    pub(super) fn stop_all(&self) -> Result<(), String> {
        lock(&self.waiting).clear();
        let servers = std::mem::take(&mut *lock(&self.running));
        servers.iter().for_each(|server| _ = server.socket.shutdown(Shutdown::Both));
        servers.into_iter().map(Server::wait).fold(Ok(()), Result::and)
    }
}
