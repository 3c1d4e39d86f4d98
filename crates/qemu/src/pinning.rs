//! Finds writers that reach guest memory through pinned pages, and so bypass userfaultfd's write-protection.
//!
//! Each such writer takes its pin by an ordinary write fault. So it is enough to protect a page, and then
//! to wait for the pins that are older than the protection.

use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, io};

use tokio::time::{Instant, sleep};
use yagura_vmm::Pinning;
use yagura_wire::text::printable;

use crate::commands::{self, Scalar, StatsRequest, StatsResult};
use crate::{Error, Process, Qmp};

const DRAIN_NODE: &str = "yagura-drain";
/// A guest's own timer brings a vCPU out of a nested guest many times in a second.
const NESTED_TIMEOUT: Duration = Duration::from_secs(5);

/// Drivers that pin all of guest memory, or let hardware write to it at any time.
const LONG_TERM_PINNERS: [&str; 4] =
    ["/dev/vfio/", "/dev/iommu", "/dev/vhost-vdpa", "/dev/vhost-scsi"];
/// Drivers that pass SCSI and NVMe commands through, with no O_DIRECT.
const PASSTHROUGH: [&str; 3] = ["/dev/sg", "/dev/bsg/", "/dev/ng"];

impl Process {
    /// How QEMU may pin guest memory, judging by its open files. A hot-plugged device opens those before it
    /// touches guest memory, so unlike QEMU's events this is never late.
    pub fn pinning(&self) -> io::Result<Pinning> {
        let mut found = Pinning::None;
        for (number, path) in self.open_files("/")? {
            if LONG_TERM_PINNERS.iter().any(|start| path.starts_with(start)) {
                return Ok(Pinning::LongTerm(printable(&path)));
            }
            // Not by stat alone, which on a file of an unreachable NFS server would hang.
            let is_block_device = || {
                let file = fs::metadata(self.fd_path(number));
                file.is_ok_and(|file| file.file_type().is_block_device())
            };
            let is_direct = || self.fd_flags(number).is_ok_and(|flags| flags & libc::O_DIRECT != 0);
            if found == Pinning::None
                && (PASSTHROUGH.iter().any(|start| path.starts_with(start))
                    || path.starts_with("/dev/") && is_block_device()
                    || is_direct())
            {
                found = Pinning::DiskIo;
            }
        }
        Ok(found)
    }

    /// Whether the guest has certainly never run a nested guest. For most VMs this avoids the monitor, which
    /// is slow and needs libvirt. It needs debugfs, which kernel lockdown may block.
    pub fn has_never_nested(&self) -> bool {
        let vms = self.descriptors("anon_inode:kvm-vm").unwrap_or_default();
        let is_zero = |name: &str| {
            let path = |vm| format!("/sys/kernel/debug/kvm/{}-{vm}/{name}", self.pid());
            vms.iter().any(|vm| fs::read(path(vm)).is_ok_and(|count| count == b"0\n"))
        };
        // In this order, since an entry is counted before it ends.
        is_zero("guest_mode") && is_zero("nested_run")
    }
}

/// One vCPU's nested-virtualization state, from KVM's statistics.
struct Nesting {
    is_inside: bool,
    entries: u64,
}

impl Qmp {
    /// Waits for all disk I/O that is in flight. The command drains every node. It is run on a dedicated
    /// node, because on a node with an I/O thread it hangs QEMU 7.2.
    pub async fn drain_disks(&self) -> Result<(), Error> {
        if !self.has_drain_node.load(SeqCst) {
            let nodes = self.call(commands::QueryNamedBlockNodes { flat: true }).await?;
            if !nodes.iter().any(|node| node.node_name == DRAIN_NODE) {
                let node = commands::BlockdevAdd {
                    driver: "null-co",
                    node_name: DRAIN_NODE,
                    read_only: true,
                };
                self.call(node).await?;
            }
            self.has_drain_node.store(true, SeqCst);
        }
        match self.hmp(&format!("qemu-io {DRAIN_NODE} aio_flush")).await?.trim() {
            "" => Ok(()),
            reason => Err(Error::Refused {
                command: "to drain its disks".into(),
                reason: printable(reason),
            }),
        }
    }

    /// Removes the node that [`Self::drain_disks`] has added, if it has.
    pub async fn end_drain(&self) {
        let _ = self.call(commands::BlockdevDel { node_name: DRAIN_NODE }).await;
    }

    /// Whether a boolean property of the vCPUs is on. One that this QEMU lacks is off.
    pub(crate) async fn cpu_has(&self, property: &str) -> Result<bool, Error> {
        let cpus = self.call(commands::QueryCpusFast {}).await?;
        let Some(cpu) = cpus.first() else { return Ok(false) };
        match self.call(commands::QomGet { path: &cpu.qom_path, property }).await {
            Err(Error::Refused { .. }) => Ok(false),
            value => Ok(value? == Scalar::Bool(true)),
        }
    }

    /// Whether the guest can run VMs of its own on the host's hardware.
    pub async fn can_nest(&self) -> Result<bool, Error> {
        Ok(self.uses_kvm().await? && (self.cpu_has("vmx").await? || self.cpu_has("svm").await?))
    }

    async fn nesting(&self) -> Result<Vec<Nesting>, Error> {
        let providers = &[StatsRequest { provider: "kvm", names: &["guest_mode", "nested_run"] }];
        let all = self.call(commands::QueryStats { target: "vcpu", providers }).await?;
        let parse = |vcpu: &StatsResult| {
            let find = |name: &str| Some(&vcpu.stats.iter().find(|stat| stat.name == name)?.value);
            // A number, or from Linux 6.0 on a boolean.
            let is_inside = matches!(find("guest_mode")?, Scalar::Bool(true) | Scalar::Number(1));
            let &Scalar::Number(entries) = find("nested_run")? else { return None };
            Some(Nesting { is_inside, entries })
        };
        let all: Option<Vec<_>> = all.iter().map(parse).collect();
        all.filter(|all| !all.is_empty()).ok_or_else(|| {
            io::Error::other(
                "KVM reports no statistics on nested guests. \
                 Upgrade the host's kernel, or give the VM a CPU model without vmx and svm",
            )
            .into()
        })
    }

    /// Whether some vCPU is running one of the guest's own VMs, so that its registers are that VM's.
    pub async fn is_in_nested_guest(&self) -> bool {
        self.nesting().await.is_ok_and(|all| all.iter().any(|vcpu| vcpu.is_inside))
    }

    /// Whether any vCPU has ever entered a nested guest, and so may be in one at any time.
    pub async fn runs_nested_guests(&self) -> bool {
        self.nesting().await.is_ok_and(|all| all.iter().any(|vcpu| vcpu.entries > 0))
    }

    /// While a vCPU is in a nested guest, KVM keeps some of the guest's pages pinned for the CPU to write
    /// to, such as the virtual APIC page. This waits until each vCPU has left its nested guest once. Returns
    /// the index of a vCPU that does not.
    pub async fn drain_nested_guests(&self) -> Result<Option<usize>, Error> {
        let (before, deadline) = (self.nesting().await?, Instant::now() + NESTED_TIMEOUT);
        if before.iter().all(|vcpu| vcpu.entries == 0 && !vcpu.is_inside) {
            return Ok(None);
        }
        let mut inside: Vec<_> = (0..before.len()).filter(|&cpu| before[cpu].is_inside).collect();
        let is_paused = !inside.is_empty() && self.status().await? != "running";
        if is_paused && !self.cpu_has("vmx").await? {
            // On AMD, pages are pinned only for the moment of an entry or an exit.
            return Ok(None);
        }
        while let Some(&cpu) = inside.first() {
            if is_paused || Instant::now() > deadline {
                return Ok(Some(cpu));
            }
            sleep(Duration::from_millis(1)).await;
            let now = self.nesting().await?;
            // An entry is counted late, so the first that we see may be the old one.
            let stays =
                |now: &Nesting, before: &Nesting| now.is_inside && now.entries < before.entries + 2;
            inside.retain(|&cpu| now.get(cpu).is_some_and(|now| stays(now, &before[cpu])));
        }
        // On AMD, KVM still writes to a pinned page just after an exit. To give its registers, a vCPU
        // must have finished that.
        self.cpus().await.map(|_| None)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[tokio::test]
    async fn only_a_process_with_a_direct_file_pins_pages() {
        let dir = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        for (flags, expected) in [(0, Pinning::None), (libc::O_DIRECT, Pinning::DiskIo)] {
            let mut options = fs::File::options();
            let file =
                options.write(true).create(true).custom_flags(flags).open(dir.path().join("disk"));
            let mut cat = Command::new("cat");
            let mut cat = cat.stdin(Stdio::piped()).stdout(file.unwrap()).spawn().unwrap();
            assert_eq!(Process::with_pid(cat.id()).unwrap().pinning().unwrap(), expected);
            cat.wait().unwrap();
        }
    }
}
