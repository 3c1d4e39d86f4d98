//! The source's side of copying disks: read-only images as files, and writable ones by the hypervisor's
//! mirror.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use yagura_api::channel::{self, Channel};
use yagura_api::peer::{Disk, ImageData};
use yagura_migration::Progress;
use yagura_migration::protocol::{Copies, OldDisk, Result};
use yagura_vmm::{DiskFile, DiskRole, MirrorProgress};

use super::files::stamp;
use crate::host::error::{About, Context, Error};
use crate::host::sync::block_on;
use crate::vm::instance::Vm;

const PIECE_BYTES: u64 = 512 << 10;
const POLL: Duration = Duration::from_millis(20);
/// A mirror reports no progress while the destination syncs all that it has received.
const STALL_TIMEOUT: Duration = Duration::from_secs(240);

pub struct OutgoingDisks {
    /// The disks that the destination lacks, each with its index in the offer.
    missing: Vec<(u32, DiskFile, Disk)>,
    /// In bytes a second.
    bandwidth: Option<u64>,
    progress: Arc<Progress>,
    started: Instant,
    tunnels: Vec<Tunnel>,
    is_in_sync: Arc<AtomicBool>,
}

/// Dropping it makes its mirror fail.
struct Tunnel {
    number: u32,
    socket: Arc<UnixStream>,
    relay: Option<JoinHandle<Result<(), channel::Error>>>,
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The next run of bytes from `offset` on that is not a hole.
fn next_data(file: &File, offset: u64) -> Result<Option<(u64, u64)>, Errno> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        start => Ok(Some((start?, seek(file, SeekFrom::Hole(start?))?))),
    }
}

impl OutgoingDisks {
    /// `missing` has indexes into `files` and `offered`.
    pub fn new(
        missing: &[u32],
        (files, offered): (&[DiskFile], &[Disk]),
        bandwidth: Option<u64>,
        progress: Arc<Progress>,
    ) -> Self {
        let all = (0..).zip(files.iter().cloned().zip(offered.iter().cloned()));
        let missing = all.filter(|(index, _)| missing.contains(index));
        let missing = missing.map(|(index, (file, disk))| (index, file, disk)).collect();
        let (started, tunnels, is_in_sync) = (Instant::now(), Vec::new(), Arc::default());
        Self { missing, bandwidth, progress, started, tunnels, is_in_sync }
    }

    /// How much there is to copy, at most.
    pub fn bytes(&self) -> u64 {
        self.missing.iter().map(|(.., disk)| disk.allocated_bytes).sum()
    }

    /// Decides what becomes of this host's images, and reports that.
    pub fn plan(&self, id: &str, deletes: bool) -> Result<Copies, Error> {
        let mut old_disks = Vec::new();
        for (_, DiskFile { path, role, .. }, _) in &self.missing {
            let DiskRole::Writable(Ok(image)) = role else { continue };
            let metadata = path.metadata().at(path)?;
            let renamed_path = path.with_added_extension(format!("migrated-{}", &id[..8]));
            // Snapshots that are not copied exist nowhere else.
            let is_unwanted = deletes && !image.has_snapshots;
            if image.has_snapshots {
                self.progress.warn(format!(
                    "the internal snapshots and bitmaps of {} are not copied, so its old image is \
                     kept on this host",
                    path.display()
                ));
            }
            if metadata.is_file() {
                old_disks.push(OldDisk {
                    path: path.clone(),
                    stamp: stamp(&metadata),
                    renamed_path,
                    is_unwanted,
                });
            } else {
                self.progress.warn(format!(
                    "this host's {} is out of date after the migration, and stays in place",
                    path.display()
                ));
            }
        }
        let name = |path: &PathBuf| path.display().to_string();
        let disks = self.missing.iter().filter(|(_, file, _)| file.role != DiskRole::Nvram);
        self.progress.update(|job| {
            job.copied_disks = disks.map(|(_, file, _)| name(&file.path)).collect();
            job.old_disks = old_disks
                .iter()
                .filter(|it| !it.is_unwanted)
                .map(|it| name(&it.renamed_path))
                .collect();
        });
        let needs_real_run = self
            .missing
            .iter()
            .any(|(_, file, disk)| file.role == DiskRole::ReadOnly || disk.overwrites);
        Ok(Copies { old_disks, needs_real_run })
    }

    pub fn send_images(
        &self,
        vm: &str,
        send: &mut dyn FnMut(ImageData) -> Result<()>,
    ) -> Result<()> {
        for (index, DiskFile { path, role, .. }, _) in &self.missing {
            if *role == DiskRole::ReadOnly {
                self.progress.phase(format!("copying {}", path.display()));
            }
            if !matches!(role, DiskRole::Writable(_)) {
                self.send_file(vm, (*index, path), send)?;
            }
        }
        Ok(())
    }

    fn send_file(
        &self,
        vm: &str,
        (disk, path): (u32, &Path),
        send: &mut dyn FnMut(ImageData) -> Result<()>,
    ) -> Result<()> {
        let (file, mut done) = (File::open(path).at(path)?, 0);
        let piece_bytes = self.bandwidth.map_or(PIECE_BYTES, |rate| rate.min(PIECE_BYTES));
        while let Some((start, end)) = next_data(&file, done).at(path)? {
            for offset in (start..end).step_by(piece_bytes as usize) {
                let (len, began) = (piece_bytes.min(end - offset), Instant::now());
                let mut data = vec![0; len as usize];
                file.read_exact_at(&mut data, offset).at(path)?;
                send(ImageData { disk, offset, data })?;
                self.progress.add_disk_bytes(len, Some(self.started.elapsed()));
                let time =
                    self.bandwidth.map(|rate| Duration::from_secs_f64(len as f64 / rate as f64));
                let delay = time.unwrap_or_default().saturating_sub(began.elapsed());
                self.progress.sleep(delay).about(vm)?;
            }
            done = end;
        }
        Ok(())
    }

    /// Returns once the mirrors have caught up. `join` opens the connection for a disk.
    pub fn mirror(&mut self, vm: &Vm, join: impl Fn(u32) -> Result<Channel>) -> Result<()> {
        let images = self.missing.iter().filter_map(|(number, file, _)| match &file.role {
            DiskRole::Writable(Ok(image)) => Some((*number, image)),
            _ => None,
        });
        let images: Vec<_> = images.collect();
        let rate = self.bandwidth.map(|rate| rate / images.len().max(1) as u64);
        for (number, image) in images {
            self.progress.phase("copying disks");
            let channel = join(number)?;
            let (progress, is_in_sync, started) =
                (self.progress.clone(), self.is_in_sync.clone(), self.started);
            let count = move |bytes| {
                progress
                    .add_disk_bytes(bytes, (!is_in_sync.load(Relaxed)).then(|| started.elapsed()))
            };
            let tunnels = &mut self.tunnels;
            let serve = move |socket: UnixStream| {
                let (socket, relay) =
                    (Arc::new(socket), thread::Builder::new().name("disk".into()));
                let local = socket.clone();
                let relay = relay.spawn(move || channel.tunnel(&local, &count))?;
                tunnels.push(Tunnel { number, socket, relay: Some(relay) });
                Ok(())
            };
            block_on(vm.vmm.connect_mirror(number, Box::new(serve))).about(vm.name())?;
            block_on(vm.vmm.start_mirror(number, image, rate)).about(vm.name())?;
        }
        let (mut last, mut changed) = ((MirrorProgress::default(), 0), Instant::now());
        while !self.tunnels.is_empty() && !last.0.is_ready {
            self.progress.sleep(POLL).about(vm.name())?;
            let now = block_on(vm.vmm.mirror_progress(self.tunnels.len()));
            // A mirror's position stands still while it zeroes its target, but its requests go on.
            let now =
                (now.map_err(|error| self.explain(vm, error))?, self.progress.report().disk_bytes);
            if std::mem::replace(&mut last, now) != now {
                changed = Instant::now();
            } else if changed.elapsed() > STALL_TIMEOUT {
                let (vm, awaited) = (vm.name().into(), "the copy of the disks to make progress");
                return Err(Error::Timeout { vm, timeout: STALL_TIMEOUT, awaited }.into());
            }
        }
        self.is_in_sync.store(true, Relaxed);
        Ok(())
    }

    /// To the hypervisor, a connection that has failed is only an I/O error.
    fn explain(&mut self, vm: &Vm, error: yagura_vmm::Error) -> Error {
        let mut relays = self.tunnels.iter_mut().map(|tunnel| &mut tunnel.relay);
        match relays.find_map(|relay| relay.take_if(|relay| relay.is_finished())?.join().ok()) {
            Some(ended) => {
                let cause = ended.err().unwrap_or(channel::Error::Closed);
                Error::Migration(vm.name().into(), cause.into())
            }
            None => Error::Vmm(vm.name().into(), error),
        }
    }

    /// With the guest stopped: returns once the destination has all of its writes.
    pub fn finish(&mut self, vm: &Vm) -> Result<(), Error> {
        let numbers: Vec<_> = self.tunnels.iter().map(|tunnel| tunnel.number).collect();
        if !numbers.is_empty() {
            let timeout = vm.config.switchover_timeout.get().0;
            let finished = block_on(vm.vmm.finish_mirrors(&numbers, timeout));
            finished.map_err(|error| self.explain(vm, error))?;
        }
        self.tunnels.clear();
        Ok(())
    }
}
