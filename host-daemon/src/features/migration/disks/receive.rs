//! The destination's side of copying disks. It creates the images, and has a `qemu-nbd` write what each
//! of the source's mirrors sends.
//!
//! The hypervisor that waits for the VM leaves its disks alone until it is resumed, as on shared storage.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use yagura_api::channel::Channel;
use yagura_api::peer::disk::Copy;
use yagura_api::peer::{self, Disk, Image, ImageData, reply};
use yagura_config::Size;
use yagura_wire::text::printable;

use super::compare::{digest, mismatch_message};
use super::files::{claim, discard, hidden_name, mark_complete, sync_dir_of};
use crate::host::error::{Context, Error};
use crate::host::sync::lock;

/// Syncing this often keeps the last sync, and any stall of a write, short.
const SYNC_BYTES: u64 = 32 << 20;
const SERVER_TIMEOUT: Duration = Duration::from_secs(60);

/// The disks that this host lacks. Unless [`Self::finish`] has succeeded, dropping it discards them.
pub struct IncomingDisks {
    vm: String,
    id: String,
    /// By their indexes in the offer.
    missing: BTreeMap<u32, Disk>,
    /// What it creates, with each directory before its contents.
    files: Vec<PathBuf>,
    /// The user that the hypervisor is started as.
    owner: u32,
    created: BTreeMap<u32, File>,
    unsynced_bytes: u64,
    pub servers: Arc<DiskServers>,
}

fn image_of(disk: &Disk) -> Option<&Image> {
    if let Some(Copy::AsImage(image)) = &disk.copy { Some(image) } else { None }
}

fn refuse(vm: &str, why: impl std::fmt::Display) -> Error {
    Error::Refused(format!("{vm}: {why}"))
}

fn cannot_run(program: &str, error: io::Error) -> String {
    format!("cannot run {program}: {error}. Install it on the destination (Debian: qemu-utils)")
}

impl IncomingDisks {
    /// Fails if a file system has too little room. It changes nothing.
    pub fn new(
        vm: &str,
        id: &str,
        missing: BTreeMap<u32, Disk>,
        owner: u32,
    ) -> Result<Self, Error> {
        let (mut files, mut needed) = (Vec::<PathBuf>::new(), BTreeMap::new());
        for disk in missing.values().filter(|disk| !disk.overwrites) {
            let path = Path::new(&disk.path);
            let existing = path.ancestors().skip(1).find(|dir| dir.exists());
            let existing = existing.filter(|_| path.is_absolute());
            let existing = existing.ok_or_else(|| {
                refuse(
                    vm,
                    format!(
                        "the path of the disk {} is not absolute, so it cannot be copied",
                        disk.path
                    ),
                )
            })?;
            files.extend(path.ancestors().take_while(|it| *it != existing).map(PathBuf::from));
            let device = existing.metadata().at(existing)?.dev();
            let (_, bytes) = needed.entry(device).or_insert((existing, 0u64));
            *bytes = bytes.saturating_add(disk.allocated_bytes);
        }
        for (dir, bytes) in needed.into_values() {
            let free = yagura_guest_ram::free_bytes(dir).at(dir)?;
            if free < bytes {
                let (bytes, dir, free) = (Size(bytes), dir.display(), Size(free));
                return Err(refuse(
                    vm,
                    format!(
                        "its disks need {bytes}, but {dir} on the destination has room for {free}. Free \
                     some space there"
                    ),
                ));
            }
        }
        files.sort();
        files.dedup();
        let (created, servers) = Default::default();
        let (vm, id) = (vm.into(), id.into());
        Ok(Self { vm, id, missing, files, owner, created, unsynced_bytes: 0, servers })
    }

    /// The indexes of the disks, and what is created for them.
    pub fn missing(&self) -> (Vec<u32>, Vec<PathBuf>) {
        (self.missing.keys().copied().collect(), self.files.clone())
    }

    /// A disk's file, which is created under its hidden name when it is first needed.
    fn file(&mut self, index: u32) -> Result<(&File, &Path), Error> {
        let disk = self.missing.get(&index).filter(|disk| !disk.overwrites);
        let disk = disk.ok_or_else(|| refuse(&self.vm, "received a disk that is not missing"))?;
        let path = Path::new(&disk.path);
        if !self.created.contains_key(&index) {
            for dir in self.files.iter().filter(|dir| *dir != path && path.starts_with(dir)) {
                if fs::create_dir(dir).is_ok() {
                    let opened = fs::set_permissions(dir, Permissions::from_mode(0o711));
                    opened.and_then(|()| chown(dir, Some(self.owner), None)).at(dir)?;
                    sync_dir_of(dir)?;
                }
            }
            let mut options = File::options();
            let file =
                options.write(true).create_new(true).mode(0o600).open(hidden_name(path, &self.id));
            let file = file
                .and_then(|file| fchown(&file, Some(self.owner), None).map(|()| file))
                .at(path)?;
            if disk.is_world_readable && matches!(disk.copy, Some(Copy::AsFile(_))) {
                file.set_permissions(Permissions::from_mode(0o644)).at(path)?;
            }
            self.created.insert(index, file);
        }
        Ok((&self.created[&index], path))
    }

    pub fn add(&mut self, ImageData { disk, offset, data }: ImageData) -> Result<(), Error> {
        self.unsynced_bytes += data.len() as u64;
        let must_sync = self.unsynced_bytes >= SYNC_BYTES;
        self.unsynced_bytes %= SYNC_BYTES;
        let (file, path) = self.file(disk)?;
        file.write_all_at(&data, offset).at(path)?;
        if must_sync { file.sync_data().at(path) } else { Ok(()) }
    }

    /// Creates the writable images, and gives every file its real name.
    pub fn publish(&mut self) -> Result<(), Error> {
        for (index, disk) in self.missing.clone() {
            let (path, image) = (Path::new(&disk.path), image_of(&disk));
            let hidden = if disk.overwrites { path.into() } else { hidden_name(path, &self.id) };
            if !disk.overwrites {
                let len = if image.is_some() { 0 } else { disk.len };
                self.file(index)?.0.set_len(len).at(path)?;
            }
            if let Some(image) = image {
                if !disk.overwrites || image.format != "raw" {
                    create_image(&hidden, image).map_err(|why| refuse(&self.vm, why))?;
                }
                let options = export_options(&hidden, image, disk.overwrites);
                lock(&self.servers.waiting).insert(index, options);
            }
            if disk.overwrites {
                continue;
            }
            self.file(index)?.0.sync_all().at(path)?;
            match fs::hard_link(&hidden, path) {
                // Another VM with the same base image was faster.
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists
                        && disk.read_only_inode.is_some() =>
                {
                    claim(path)?;
                    if digest(path, &|| true)? != digest(&hidden, &|| true)? {
                        return Err(refuse(&self.vm, mismatch_message(&disk)));
                    }
                }
                linked => linked.at(path).and_then(|()| sync_dir_of(path))?,
            }
        }
        self.created.clear();
        Ok(())
    }

    /// Once the source has completed its mirrors: returns when the images are closed.
    pub fn finish(&mut self) -> Result<(), Error> {
        if !lock(&self.servers.waiting).is_empty() {
            return Err(refuse(&self.vm, "the source has not sent all of the missing disks"));
        }
        self.servers.stop_all().map_err(|why| refuse(&self.vm, why))?;
        mark_complete(&self.id, &self.files)?;
        self.files.clear();
        Ok(())
    }
}

impl Drop for IncomingDisks {
    fn drop(&mut self) {
        let _ = self.servers.stop_all();
        self.created.clear();
        // The protocol does this again, and retries.
        let _ = discard(&self.id, &self.files);
    }
}

fn create_image(path: &Path, image: &Image) -> Result<(), String> {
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
}

impl Server {
    fn start(options: &str) -> Result<Self, String> {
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
                return Ok(Self { process, socket: socket.into() });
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
    /// Each disk's [`export_options`]. Locked while a server is started.
    waiting: Mutex<BTreeMap<u32, String>>,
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
            let Some(options) = waiting.get(&disk) else { return Some(channel) };
            Server::start(options).map(|server| {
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

    fn stop_all(&self) -> Result<(), String> {
        lock(&self.waiting).clear();
        let servers = std::mem::take(&mut *lock(&self.running));
        servers.iter().for_each(|server| _ = server.socket.shutdown(Shutdown::Both));
        servers.into_iter().map(Server::wait).fold(Ok(()), Result::and)
    }
}
