//! The QEMU process, which does not depend on whoever started it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use yagura_vmm::VmDir;

use crate::args::Launch;
use crate::{Error, PidFile};

/// An installed QEMU.
#[derive(Debug)]
pub struct Program {
    pub path: PathBuf,
    pub version: (u32, u32),
}

/// A device, an inode, and the time of its last change.
type FileId = (u64, u64, i64, i64);

/// `None` for a file so small that it may be a wrapper for another.
fn binary_id(program: &Path) -> Option<FileId> {
    let path = std::env::var_os("PATH")?;
    let mut found = std::env::split_paths(&path).flat_map(|dir| dir.join(program).metadata());
    let file = found.next().filter(|file| file.len() > 4 << 20)?;
    Some((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()))
}

impl Program {
    /// Asking a QEMU for its version takes a fifth as long as starting it, so the answer is remembered
    /// until the file changes.
    pub async fn find(path: &Path) -> Result<Self, Error> {
        static LAST: Mutex<Option<(FileId, (u32, u32))>> = Mutex::new(None);
        let (id, last) = (binary_id(path), || LAST.lock().unwrap_or_else(PoisonError::into_inner));
        let known = last().filter(|&(last, _)| Some(last) == id);
        let version = match known {
            Some((_, version)) => version,
            None => Self::ask_version(path).await?,
        };
        *last() = id.map(|id| (id, version));
        Ok(Self { path: path.into(), version })
    }

    async fn ask_version(path: &Path) -> Result<(u32, u32), Error> {
        let program = path.display().to_string();
        let output = tokio::process::Command::new(path).arg("--version").output().await;
        let output =
            output.map_err(|source| Error::Missing { program: program.clone(), source })?;
        let version = || {
            let text = str::from_utf8(&output.stdout).ok()?.split_once("version ")?.1;
            let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        };
        version().ok_or(Error::NotQemu(program))
    }
}

/// A process, referred to by a pidfd so that a reused PID cannot be mistaken for it.
pub struct Process {
    pid: Pid,
    fd: AsyncFd<OwnedFd>,
    /// Locked for a whole series of injected system calls, since a thread can have only one tracer.
    pub(crate) tracing: Mutex<()>,
}

impl Process {
    fn open(pid: Option<i32>) -> io::Result<Self> {
        let pid = pid.and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        let fd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: the descriptor is owned, so it stays open and the same.
        Ok(Self { pid, fd: unsafe { AsyncFd::register(fd)? }, tracing: Default::default() })
    }

    pub fn with_pid(pid: u32) -> io::Result<Self> {
        Self::open(Some(pid as i32))
    }

    /// The host's boot id and the process's start time. With the PID, this identifies the process for good.
    pub fn start_stamp(&self) -> io::Result<String> {
        let stat = fs::read(format!("/proc/{}/stat", self.pid()))?;
        let stat = String::from_utf8_lossy(&stat);
        let ticks =
            stat.rsplit(") ").next().and_then(|rest| rest.split(' ').nth(19)).unwrap_or_default();
        Ok(format!("{} {ticks}", fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim()))
    }

    /// Fails unless we may read the process's memory, which needs the same permission as ptrace.
    pub fn check_access(&self) -> io::Result<()> {
        File::open(format!("/proc/{}/mem", self.pid())).map(drop)
    }

    pub fn resident_bytes(&self) -> u64 {
        let counts = fs::read_to_string(format!("/proc/{}/statm", self.pid())).unwrap_or_default();
        counts.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0)
            * yagura_guest_ram::PAGE
    }

    pub fn arguments(&self) -> Vec<String> {
        let all = fs::read(format!("/proc/{}/cmdline", self.pid())).unwrap_or_default();
        String::from_utf8_lossy(&all).split_terminator('\0').map(Into::into).collect()
    }

    /// The number and target of each descriptor whose target begins with `start`.
    pub(crate) fn open_files(&self, start: &str) -> io::Result<Vec<(i32, String)>> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid()))?.flatten();
        let open = entries.filter_map(|entry| {
            let name = entry.path().read_link().ok()?.to_string_lossy().into_owned();
            Some((entry.file_name().to_str()?.parse().ok()?, name))
        });
        Ok(open.filter(|(_, name)| name.starts_with(start)).collect())
    }

    pub(crate) fn descriptors(&self, start: &str) -> io::Result<Vec<i32>> {
        Ok(self.open_files(start)?.into_iter().map(|(number, _)| number).collect())
    }

    pub fn fd_path(&self, number: i32) -> PathBuf {
        format!("/proc/{}/fd/{number}", self.pid()).into()
    }

    fn fd_info(&self, number: i32, key: &str, radix: u32) -> io::Result<u64> {
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/{number}", self.pid()))?;
        let value = info.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        u64::from_str_radix(value.trim(), radix).map_err(io::Error::other)
    }

    /// What a descriptor was opened with.
    pub(crate) fn fd_flags(&self, number: i32) -> io::Result<i32> {
        self.fd_info(number, "flags:", 8).map(|flags| flags as i32)
    }

    /// Its descriptors of the file with this metadata.
    pub(crate) fn descriptors_of(&self, file: &fs::Metadata) -> io::Result<Vec<i32>> {
        // The inode first, since a stat of a disk on an unreachable NFS server would hang.
        let is_same_file = |number: &i32| {
            self.fd_info(*number, "ino:", 10).is_ok_and(|inode| inode == file.ino())
                && fs::metadata(self.fd_path(*number)).is_ok_and(|its| its.dev() == file.dev())
        };
        Ok(self.descriptors("/")?.into_iter().filter(is_same_file).collect())
    }

    /// Starts QEMU detached, with its messages going to a file.
    pub fn spawn(qemu: &Program, launch: &Launch) -> Result<Self, Error> {
        let log = File::options().create(true).append(true).open(launch.dir.stderr())?;
        let mut command = std::process::Command::new(&qemu.path);
        command.args(launch.args(qemu)).stdout(log.try_clone()?).stderr(log);
        if let Some(number) = launch.inherited_ram.map(|fd| fd.as_raw_fd()) {
            let inherit = move || {
                // SAFETY: `launch` keeps the descriptor open until the child has been started.
                let file = unsafe { BorrowedFd::borrow_raw(number) };
                Ok(fcntl_setfd(file, FdFlags::empty())?)
            };
            // SAFETY: between fork and exec it neither allocates nor locks.
            unsafe { command.pre_exec(inherit) };
        }
        let mut child = pid_file(launch.dir).spawn(command)?;
        Ok(Self::open(Some(child.id() as i32)).inspect_err(|_| {
            let _ = child.kill().and_then(|()| child.wait());
        })?)
    }

    /// The QEMU that was started in `dir`, unless it has ended.
    pub fn find(dir: &VmDir) -> io::Result<Option<Self>> {
        let process = pid_file(dir).pid()?.map(|pid| Self::open(Some(pid as i32)));
        // If the file is still locked afterwards, the PID had not been reused.
        pid_file(dir).pid()?.and(process).transpose()
    }

    /// Connects to the monitor, which a QEMU that has just been started takes a moment to open.
    pub async fn monitor(&self, dir: &VmDir) -> Result<UnixStream, Error> {
        let connect = async {
            loop {
                match UnixStream::connect(dir.monitor()).await {
                    Ok(socket) => return socket,
                    Err(_) => sleep(Duration::from_millis(1)).await,
                }
            }
        };
        tokio::select! {
            socket = timeout(Duration::from_secs(30), connect) => socket.map_err(|_| Error::MonitorUnresponsive),
            () = self.exited() => Err(Error::Closed),
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// Waits for the process to exit, and reaps it if it is our child.
    pub async fn exited(&self) {
        let _ = self.fd.readable().await;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let _ = rustix::process::waitid(WaitId::PidFd(self.fd.as_fd()), options);
    }

    /// A copy of one of its descriptors.
    pub(crate) fn take_fd(&self, number: i32) -> io::Result<OwnedFd> {
        Ok(rustix::process::pidfd_getfd(&self.fd, number, PidfdGetfdFlags::empty())?)
    }

    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::pidfd_send_signal(&self.fd, signal);
    }

    /// After a failure: if QEMU exits within a second, the end of its standard error.
    pub async fn exit_message(&self, dir: &VmDir) -> Option<String> {
        timeout(Duration::from_secs(1), self.exited()).await.ok()?;
        Some(dir.stderr_tail()).filter(|words| !words.is_empty())
    }

    /// Ends the process: by SIGTERM, on which QEMU flushes its disks, or else by force.
    pub async fn terminate(&self) {
        self.signal(Signal::TERM);
        if timeout(Duration::from_secs(10), self.exited()).await.is_err() {
            self.signal(Signal::KILL);
            self.exited().await;
        }
    }
}

fn pid_file(dir: &VmDir) -> PidFile {
    PidFile(dir.0.join("qemu.pid"))
}
