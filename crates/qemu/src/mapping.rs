//! QEMU's own mapping of the RAM file, and a userfaultfd for it. Every function here blocks.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use yagura_vmm::RamMapping;

use crate::trace::{inject, inject_with};
use crate::{Error, Process};

const DEVICE: &str = "/dev/userfaultfd";
const USERFAULTFD_IOC_NEW: u64 = 0xaa00;
const USERFAULTFD: &str = "anon_inode:[userfaultfd]";
/// Never `UFFD_USER_MODE_ONLY`, which would leave out KVM's faults and the kernel's own.
const FLAGS: u64 = (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64;

pub struct Mapping {
    qemu: Arc<Process>,
    /// Where the file starts in QEMU's address space.
    base: u64,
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
        let base = base.ok_or_else(|| {
            io::Error::other(
                "the process has not mapped the VM's RAM file. Check that the VM has shared RAM \
                 with `yagura doctor VM`",
            )
        })?;
        Ok(Self { qemu, base, file })
    }

    fn make_userfaultfd(&self) -> io::Result<i32> {
        let made = match File::options().read(true).write(true).open(DEVICE) {
            Ok(device) => self.userfaultfd_via_device(device.as_fd()),
            Err(_) => inject(self.qemu.pid(), libc::SYS_userfaultfd, [FLAGS, 0, 0]),
        };
        made.map(|number| number as i32).map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => io::Error::other(format!(
                "cannot create a userfaultfd: {error}. The daemon must run as root, on Linux 6.1 or \
                 later, which has {DEVICE}. If it does, AppArmor or SELinux denies QEMU that \
                 device: run `/usr/share/yagura/security-rules add`"
            )),
            _ => error,
        })
    }

    /// Replaces one of QEMU's descriptors of the RAM file, unless it already has that access mode.
    fn set_readable(&self, number: i32, readable: bool) -> io::Result<()> {
        let mode = if readable { libc::O_RDWR } else { libc::O_WRONLY };
        if self.qemu.fd_flags(number)? & libc::O_ACCMODE == mode {
            return Ok(());
        }
        let file = File::options().read(readable).write(true).open(self.qemu.fd_path(number))?;
        let qemu_fd = self.qemu.inject_fd(file.as_fd()).map_err(|error| {
            io::Error::other(format!(
                "cannot replace the process's descriptor for the RAM file: {error}. Check \
                 the kernel's log for an AppArmor or SELinux denial"
            ))
        })?;
        let arguments = [qemu_fd, number as u64, libc::O_CLOEXEC as u64];
        inject(self.qemu.pid(), libc::SYS_dup3, arguments).and(self.qemu.close(qemu_fd))
    }

    /// An unprivileged QEMU may not make the system call, so it is briefly given the device instead.
    fn userfaultfd_via_device(&self, device: BorrowedFd) -> io::Result<u64> {
        let (pid, qemu_fd) = (self.qemu.pid(), self.qemu.inject_fd(device)?);
        let made = inject(pid, libc::SYS_ioctl, [qemu_fd, USERFAULTFD_IOC_NEW, FLAGS]);
        self.qemu.close(qemu_fd).and(made)
    }
}

impl RamMapping for Mapping {
    fn base(&self) -> u64 {
        self.base
    }

    fn pagemap(&self) -> yagura_vmm::Result<File> {
        naming_qemu(|| File::open(format!("/proc/{}/pagemap", self.qemu.pid())))
    }

    /// Only QEMU can make one for its own memory.
    fn new_userfaultfd(&self) -> yagura_vmm::Result<OwnedFd> {
        let _tracer = self.qemu.lock_tracer();
        naming_qemu(|| self.qemu.take_fd(self.make_userfaultfd()?))
    }

    fn new_private_userfaultfd(&self) -> yagura_vmm::Result<OwnedFd> {
        let _tracer = self.qemu.lock_tracer();
        naming_qemu(|| {
            let number = self.make_userfaultfd()?;
            let ours = self.qemu.take_fd(number);
            self.qemu.close(number as u64).and(ours)
        })
    }

    fn existing_userfaultfd(&self) -> yagura_vmm::Result<OwnedFd> {
        naming_qemu(|| match self.qemu.descriptors(USERFAULTFD)?.first() {
            Some(&number) => self.qemu.take_fd(number),
            None => Err(io::Error::other(
                "the process no longer has its userfaultfd open, so \
                 the VM's remote pages cannot be fetched. If this persists, run `yagura vm stop \
                 VM --force`, which loses the guest's unsaved data, and start the VM from its \
                 disks",
            )),
        })
    }

    fn close_userfaultfds(&self) -> yagura_vmm::Result<()> {
        let _tracer = self.qemu.lock_tracer();
        naming_qemu(|| {
            let mut numbers = self.qemu.descriptors(USERFAULTFD)?.into_iter();
            numbers.try_for_each(|number| self.qemu.close(number as u64))
        })
    }

    /// No event comes in time to stop a vhost-user back end. So QEMU's descriptor is swapped for a
    /// write-only one, which cannot be mapped. Its own mapping and a balloon go on working.
    fn allow_sharing(&self, allow: bool) -> yagura_vmm::Result<()> {
        let _tracer = self.qemu.lock_tracer();
        naming_qemu(|| {
            let mut numbers = self.qemu.descriptors_of(&self.file)?.into_iter();
            numbers.try_for_each(|number| self.set_readable(number, allow))
        })
    }

    /// libvirt puts the file in its `memory_backing_dir`, which by default is on a disk.
    fn replace_with_memfd(&self) -> yagura_vmm::Result<()> {
        let (_tracer, pid, len) = (self.qemu.lock_tracer(), self.qemu.pid(), self.file.len());
        naming_qemu(|| {
            let (name, flags) = (u64::from_le_bytes(*b"yagura\0\0"), libc::MFD_CLOEXEC.into());
            let (memfd, _) = inject_with(pid, libc::SYS_memfd_create, |at| ([at, flags], [name]))?;
            inject(pid, libc::SYS_ftruncate, [memfd, len])?;
            let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
            let flags = (libc::MAP_SHARED | libc::MAP_FIXED) as u64;
            inject(pid, libc::SYS_mmap, [self.base, len, access, flags, memfd, 0])?;
            for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                inject(pid, libc::SYS_madvise, [self.base, len, advice as u64])?;
            }
            for number in self.qemu.descriptors_of(&self.file)? {
                inject(pid, libc::SYS_dup3, [memfd, number as u64, libc::O_CLOEXEC as u64])?;
            }
            self.qemu.close(memfd)
        })
    }

    fn drop_page_table_entries(&self) -> yagura_vmm::Result<()> {
        // In steps, since QEMU's main loop waits meanwhile.
        const STEP: u64 = 2 << 30;
        let (_tracer, len) = (self.qemu.lock_tracer(), self.file.len());
        for offset in (0..len).step_by(STEP as usize) {
            let args = [self.base + offset, STEP.min(len - offset), libc::MADV_DONTNEED as u64];
            inject(self.qemu.pid(), libc::SYS_madvise, args).map_err(Error::Io)?;
        }
        Ok(())
    }
}

/// Names QEMU in the error of `work`.
fn naming_qemu<T>(work: impl FnOnce() -> io::Result<T>) -> yagura_vmm::Result<T> {
    Ok(work().map_err(Error::Io)?)
}
