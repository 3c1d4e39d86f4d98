//! QEMU's own mapping of the RAM file, and a userfaultfd for it. Every function here blocks.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::trace::inject;
use crate::{Error, Process};

const DEVICE: &str = "/dev/userfaultfd";
const USERFAULTFD_IOC_NEW: u64 = 0xaa00;
const USERFAULTFD: &str = "anon_inode:[userfaultfd]";
/// Never `UFFD_USER_MODE_ONLY`, which would leave out KVM's faults and the kernel's own.
const FLAGS: u64 = (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64;

pub struct Mapping {
    qemu: Arc<Process>,
    /// Where the file starts in QEMU's address space.
    pub base: u64,
    file: fs::Metadata,
}

impl Mapping {
    pub fn find(qemu: Arc<Process>, ram_file: &Path) -> Result<Self, Error> {
        let file = ram_file.metadata()?;
        let device = format!("{:02x}:{:02x}", libc::major(file.dev()), libc::minor(file.dev()));
        let inode = file.ino().to_string();
        let maps = fs::read(format!("/proc/{}/maps", qemu.pid()))?;
        let base = String::from_utf8_lossy(&maps).lines().find_map(|line| {
            let [range, _, offset, dev, ino, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let hex = |digits| u64::from_str_radix(digits, 16).ok();
            (dev == device && ino == inode)
                .then(|| hex(range.split_once('-')?.0)?.checked_sub(hex(offset)?))?
        });
        let base =
            base.ok_or_else(|| io::Error::other("the process has not mapped the VM's RAM file"))?;
        Ok(Self { qemu, base, file })
    }

    pub fn pagemap(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/pagemap", self.qemu.pid()))
    }

    /// Has QEMU make a userfaultfd, which only it can do for its own memory. QEMU keeps a copy, and
    /// while it does, a fault waits even if ours is closed.
    pub fn new_userfaultfd(&self) -> Result<OwnedFd, Error> {
        let _tracer = self.qemu.lock_tracer();
        Ok(self.qemu.take_fd(self.make_userfaultfd()?)?)
    }

    /// Like [`Self::new_userfaultfd`], but QEMU keeps no copy. If this process dies, the guest runs on
    /// instead of stalling.
    pub fn new_private_userfaultfd(&self) -> Result<OwnedFd, Error> {
        let _tracer = self.qemu.lock_tracer();
        let number = self.make_userfaultfd()?;
        let ours = self.qemu.take_fd(number);
        self.qemu.close(number as u64)?;
        Ok(ours?)
    }

    fn make_userfaultfd(&self) -> io::Result<i32> {
        let made = match File::options().read(true).write(true).open(DEVICE) {
            Ok(device) => self.userfaultfd_via_device(device.as_fd()),
            Err(_) => inject(self.qemu.pid(), libc::SYS_userfaultfd, [FLAGS, 0, 0]),
        };
        made.map(|number| number as i32).map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => io::Error::other(format!(
                "cannot create a userfaultfd. The daemon must be able to open {DEVICE}, which needs Linux 6.1 or later and either root or a udev rule that grants access. AppArmor and SELinux must also allow QEMU to use that device"
            )),
            _ => error,
        })
    }

    /// Whether QEMU can let another process map the RAM file, as it does for a vhost-user device such as
    /// virtiofs. That process would fill the holes of a split VM with zeros, and no event comes in time to
    /// stop it. So QEMU's descriptor is swapped for a write-only one, which cannot be mapped. Its own mapping
    /// and a balloon go on working.
    pub fn allow_sharing(&self, allow: bool) -> Result<(), Error> {
        let (_tracer, mode) =
            (self.qemu.lock_tracer(), if allow { libc::O_RDWR } else { libc::O_WRONLY });
        for number in self.qemu.descriptors_of(&self.file)? {
            if self.qemu.fd_flags(number)? & libc::O_ACCMODE != mode {
                let file =
                    File::options().read(allow).write(true).open(self.qemu.fd_path(number))?;
                let qemu_fd = self.qemu.inject_fd(file.as_fd()).map_err(|error| {
                    io::Error::other(format!(
                        "cannot replace the process's descriptor for the RAM file: {error}"
                    ))
                })?;
                let arguments = [qemu_fd, number as u64, libc::O_CLOEXEC as u64];
                inject(self.qemu.pid(), libc::SYS_dup3, arguments).and(self.qemu.close(qemu_fd))?;
            }
        }
        Ok(())
    }

    /// An unprivileged QEMU may not make the system call, so it is briefly given the device instead.
    fn userfaultfd_via_device(&self, device: BorrowedFd) -> io::Result<u64> {
        let (pid, qemu_fd) = (self.qemu.pid(), self.qemu.inject_fd(device)?);
        let made = inject(pid, libc::SYS_ioctl, [qemu_fd, USERFAULTFD_IOC_NEW, FLAGS]);
        self.qemu.close(qemu_fd).and(made)
    }

    /// A copy of the userfaultfd that QEMU already has.
    pub fn existing_userfaultfd(&self) -> Result<OwnedFd, Error> {
        let kept = self.qemu.descriptors(USERFAULTFD)?;
        let kept = kept
            .first()
            .ok_or_else(|| io::Error::other("the process no longer has its userfaultfd open"))?;
        Ok(self.qemu.take_fd(*kept)?)
    }

    /// Has QEMU close its copies. Once ours is closed too, holes read as zeros again.
    pub fn close_userfaultfds(&self) -> Result<(), Error> {
        let _tracer = self.qemu.lock_tracer();
        for number in self.qemu.descriptors(USERFAULTFD)? {
            self.qemu.close(number as u64)?;
        }
        Ok(())
    }

    /// Drops QEMU's page table entries. The pages stay in the file, and those that the guest uses
    /// come back, which [`Self::pagemap`] shows.
    pub fn drop_page_table_entries(&self) -> Result<(), Error> {
        // In steps, since QEMU's main loop waits meanwhile.
        const STEP: u64 = 2 << 30;
        let (_tracer, len) = (self.qemu.lock_tracer(), self.file.len());
        for offset in (0..len).step_by(STEP as usize) {
            let args = [self.base + offset, STEP.min(len - offset), libc::MADV_DONTNEED as u64];
            inject(self.qemu.pid(), libc::SYS_madvise, args)?;
        }
        Ok(())
    }
}
