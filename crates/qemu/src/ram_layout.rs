//! Where a QEMU that another program has started keeps its guest's memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use yagura_guest_ram::{GuestAddress, Hotplugged, Region};
use yagura_vmm::{Memory, UnsharedReason};

use crate::commands::{self, MemoryDevice};
use crate::{Error, Process, Qmp, mtree};

impl Process {
    /// A path to the file of this length that the process maps shared. It is valid while the process lives.
    pub fn shared_file(&self, len: u64) -> std::io::Result<PathBuf> {
        let maps = fs::read(format!("/proc/{}/maps", self.pid()))?;
        let maps = String::from_utf8_lossy(&maps);
        let is_mapped = |inode: u64| {
            let words = maps.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            words.into_iter().any(
                |words| matches!(words[..], [_, "rw-s", _, _, its, ..] if its == inode.to_string()),
            )
        };
        let paths = self.descriptors("/")?.into_iter().map(|fd| self.fd_path(fd));
        let is_ram_file = |path: &PathBuf| {
            path.metadata().is_ok_and(|file| file.len() == len && is_mapped(file.ino()))
        };
        paths.into_iter().find(is_ram_file).ok_or(std::io::Error::other(
            "the process maps no shared file of the size of the VM's RAM. Give the VM shared RAM, \
             as libvirt.md in the manual describes",
        ))
    }
}

impl Qmp {
    /// Each DIMM, NVDIMM and virtio memory device.
    async fn memory_devices(&self) -> Result<Vec<MemoryDevice>, Error> {
        let devices = self.call(commands::QueryMemoryDevices {}).await?;
        Ok(devices.into_iter().map(|device| device.data).collect())
    }

    /// Translates a guest-physical address into one in QEMU's process.
    async fn host_address(&self, address: GuestAddress) -> Result<u64, Error> {
        let answer = self.hmp(&format!("gpa2hva {:#x}", address.0)).await?;
        let hex = answer.trim().rsplit_once(" is 0x").map(|(_, hex)| hex);
        hex.and_then(|hex| u64::from_str_radix(hex, 16).ok()).ok_or_else(|| Error::Refused {
            command: "gpa2hva".into(),
            reason: answer.trim().into(),
        })
    }

    /// The memory of devices, whether plugged in before the boot or after it.
    pub async fn hotplugged_memory(&self) -> Result<Vec<Hotplugged>, Error> {
        let mut all = Vec::new();
        for device in self.memory_devices().await? {
            // virtio-mem's size is that of its plugged blocks, which may lie anywhere up to its maximum.
            let place = device.addr.or(device.memaddr).zip(device.max_size.or(device.size));
            if let Some((start, len)) = place.filter(|_| device.size != Some(0)) {
                let start = GuestAddress(start);
                all.push(Hotplugged { start, len, host_address: self.host_address(start).await? });
            }
        }
        Ok(all)
    }

    pub async fn memory(&self, qemu: &Process) -> Result<Memory, Error> {
        const HUGETLBFS: i64 = 0x9584_58f6;
        let mut backends = self.call(commands::QueryMemdev {}).await?;
        let tree = self.hmp("info mtree -f").await?;
        let devices = self.memory_devices().await?;
        backends.retain(|backend| {
            let path = format!("/objects/{}", backend.id);
            devices.iter().all(|device| device.memdev != path)
        });
        let named = |backend: commands::Memdev| {
            let names = [backend.id.clone(), format!("/objects/{}", backend.id)];
            let found = names.map(|name| (mtree::regions(&tree, &name), name));
            let (regions, name) = found.into_iter().find(|(regions, _)| !regions.is_empty())?;
            Some((regions, name, backend))
        };
        let mut backends: Vec<_> = backends.into_iter().filter_map(named).collect();
        // In this order, one back end of their total size has the same layout.
        backends.sort_by_key(|(regions, ..)| regions[0].start);
        let (regions, pieces, blocks) = Default::default();
        let (mut memory, mut is_shared) =
            (Memory { bytes: 0, regions, unshared: None, pieces, blocks }, true);
        for (regions, name, backend) in backends {
            let (Region { start, extent }, offset) = (regions[regions.len() - 1], memory.bytes);
            let address = self.host_address(start).await?.wrapping_sub(extent.offset);
            memory.pieces.push([address, offset, backend.size]);
            memory.blocks.push((name, backend.size));
            memory.regions.extend(
                regions.iter().map(|one| [one.start.0, offset + one.extent.offset, one.extent.len]),
            );
            (memory.bytes, is_shared) = (offset + backend.size, is_shared && backend.share);
        }
        memory.regions.sort_unstable();
        let file = qemu.shared_file(memory.bytes).ok().filter(|_| is_shared);
        memory.unshared = match (memory.pieces.len(), file) {
            (0, _) => {
                return Err(std::io::Error::other(
                    "the VM has no memory back end. Use QEMU 5.0 or later",
                )
                .into());
            }
            (2.., _) => Some(UnsharedReason::SeveralBackEnds),
            (_, None) => Some(UnsharedReason::Private),
            (_, Some(file)) => rustix::fs::statfs(file)
                .is_ok_and(|fs| fs.f_type == HUGETLBFS)
                .then_some(UnsharedReason::HugePages),
        };
        if memory.unshared.is_none() {
            memory.pieces.clear();
        }
        Ok(memory)
    }

    /// The process that the monitor belongs to, whoever made its socket.
    pub async fn process(&self) -> Result<Process, Error> {
        let thread = self.vcpus().await?.first().copied().unwrap_or(0);
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
        let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        let is_qemu = |process: &Process| {
            process
                .arguments()
                .first()
                .is_some_and(|name| name.contains("qemu") || name.contains("kvm"))
        };
        let not_found = || {
            std::io::Error::other(
                "cannot find its process. Run QEMU and the daemon in the same PID namespace, \
                 not in separate containers",
            )
        };
        Ok(pid.and_then(|pid| Process::with_pid(pid).ok()).filter(is_qemu).ok_or_else(not_found)?)
    }

    pub async fn uses_kvm(&self) -> Result<bool, Error> {
        Ok(self.call(commands::QueryKvm {}).await?.enabled)
    }

    /// Whether any program is migrating or saving the VM.
    pub async fn is_migrating(&self) -> Result<bool, Error> {
        Ok(crate::qmp::is_under_way(&self.call(commands::QueryMigrate {}).await?.status))
    }
}
