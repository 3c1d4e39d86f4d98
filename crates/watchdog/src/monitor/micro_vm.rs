//! A KVM guest with one vCPU, no devices and no kernel, which runs the checks in ring 3.
//!
//! All of its addresses are identity-mapped and writable; KVM's memory slots enforce read-only
//! access. It has no exception handlers, so any exception ends it.

use std::io;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, KVM_MEM_READONLY, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use yagura_checks::{CheckState, Mappings, MonitorRequest};
use yagura_guest_ram::PAGE;

use crate::error::{Context, Error, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// The stack lies below this, and the program above.
const MAPPINGS: u64 = MIB;
const TABLES: u64 = 16 * MIB;
/// No memory backs this address, so a read causes an MMIO exit.
const DOORBELL: u64 = GIB - PAGE;
const INPUT: u64 = GIB;
const STATE: u64 = 2 * GIB;
const RAM: u64 = 4 * GIB;

pub struct MicroVm {
    vcpu: VcpuFd,
    _vm: VmFd,
    _memory: GuestMemoryMmap,
}

/// The top table, those below it, and then those of 2 MiB pages.
fn page_tables(end: u64) -> Vec<u64> {
    // Present, writable, for ring 3, accessed; and dirty and large.
    const TABLE: u64 = 0x27;
    const LARGE: u64 = TABLE | 0xc0;
    let (directories, mut entries) = (end.div_ceil(GIB), Vec::new());
    for count in [directories.div_ceil(512), directories] {
        let first = TABLES + (entries.len() as u64 + count).div_ceil(512) * PAGE;
        entries.extend((0..count).map(|index| (first + index * PAGE) | TABLE));
        entries.resize(entries.len().next_multiple_of(512), 0);
    }
    entries.extend((0..512 * directories).map(|index| (index * 2 * MIB) | LARGE));
    entries
}

fn load(
    program: &[u8],
    mappings: Mappings,
    ram_len: u64,
) -> Result<(GuestMemoryMmap, u64), Box<dyn std::error::Error + Send + Sync>> {
    let (elf, tables) = (Elf::parse(program)?, page_tables(RAM + ram_len));
    let memory = GuestMemoryMmap::from_ranges(&[(
        GuestAddress(0),
        TABLES as usize + size_of_val(&tables[..]),
    )])?;
    for segment in elf.program_headers.iter().filter(|segment| segment.p_type == PT_LOAD) {
        memory.write_slice(&program[segment.file_range()], GuestAddress(segment.p_vaddr))?;
    }
    memory.write_slice(bytemuck::cast_slice(&tables), GuestAddress(TABLES))?;
    memory.write_obj([RAM, INPUT, mappings.input_len as u64, STATE], GuestAddress(MAPPINGS))?;
    Ok((memory, elf.entry))
}

impl MicroVm {
    /// The mappings in `mappings` must outlive the micro-VM.
    pub fn new(program: &[u8], mappings: Mappings, ram_len: u64) -> Result<Self> {
        let kvm = Kvm::new().context("open /dev/kvm")?;
        if !kvm.check_extension(Cap::ReadonlyMem) {
            return Err(Error::Monitor(
                "needs read-only memory, which KVM does not support here".into(),
            ));
        }
        let vm = kvm.create_vm().context("create a micro-VM")?;
        let (memory, entry) = load(program, mappings, ram_len)
            .map_err(io::Error::other)
            .context("load the checks into the micro-VM")?;
        let own = memory
            .get_host_address(GuestAddress(0))
            .map_err(io::Error::other)
            .context("load the checks into the micro-VM")?;
        let slots = [
            (0, own as u64, memory.last_addr().0 + 1, 0),
            (INPUT, mappings.input as u64, mappings.input_len as u64, KVM_MEM_READONLY),
            (STATE, mappings.state as u64, size_of::<CheckState>() as u64, 0),
            (RAM, mappings.ram as u64, ram_len, KVM_MEM_READONLY),
        ];
        for (slot, (guest_phys_addr, userspace_addr, len, flags)) in (0..).zip(slots) {
            let memory_size = len.next_multiple_of(PAGE);
            let region = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr,
                memory_size,
                userspace_addr,
            };
            // SAFETY: each is a mapping that outlives the VM.
            unsafe { vm.set_user_memory_region(region) }
                .context("register the micro-VM's memory with KVM")?;
        }

        let vcpu = vm.create_vcpu(0).context("create the micro-VM's vCPU")?;
        let set_up = || {
            vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
            let flat = kvm_segment {
                limit: u32::MAX,
                present: 1,
                dpl: 3,
                s: 1,
                g: 1,
                ..Default::default()
            };
            let (data, mut special) =
                (kvm_segment { selector: 0x2b, type_: 3, db: 1, ..flat }, vcpu.get_sregs()?);
            special.cs = kvm_segment { selector: 0x33, type_: 11, l: 1, ..flat };
            (special.ss, special.ds, special.es, special.idt.limit) = (data, data, data, 0);
            // Protection and paging, SSE, and long mode.
            (special.cr0, special.cr3, special.cr4, special.efer) =
                (0x8005_0033, TABLES, 0x620, 0x500);
            vcpu.set_sregs(&special)?;
            vcpu.set_regs(&kvm_regs {
                rip: entry,
                rsp: MAPPINGS - 8,
                rdi: MAPPINGS,
                rsi: DOORBELL,
                rflags: 0x202,
                ..Default::default()
            })
        };
        set_up().context("set up the micro-VM's vCPU")?;
        Ok(Self { vcpu, _vm: vm, _memory: memory })
    }

    pub fn run(&mut self, mut next: impl FnMut() -> Option<MonitorRequest>) -> Result<()> {
        let failed = |how: String| Err(Error::Monitor(how));
        loop {
            match self.vcpu.run() {
                Ok(VcpuExit::MmioRead(DOORBELL, [reply])) => match next() {
                    Some(request) => *reply = request as u8,
                    None => return Ok(()),
                },
                Ok(VcpuExit::MmioWrite(RAM.., _)) => {
                    return failed(
                        "has tried to write guest memory. Outside a drill, treat \
                         the guest as compromised, and report a bug"
                            .into(),
                    );
                }
                Ok(VcpuExit::Shutdown) => {
                    return failed(
                        "has crashed in its micro-VM. If \
                         this recurs outside a drill, report a bug with the daemon's log"
                            .into(),
                    );
                }
                Ok(VcpuExit::MmioRead(address, _) | VcpuExit::MmioWrite(address, _)) => {
                    return failed(format!(
                        "has made an invalid access to {address:#x} in its micro-VM. If this \
                         recurs outside a drill, report a bug with the daemon's log"
                    ));
                }
                Ok(_) => {
                    let reason = self.vcpu.get_kvm_run().exit_reason;
                    return failed(format!(
                        "has left its micro-VM with KVM exit reason {reason}. \
                         If this recurs outside a drill, report a bug with the daemon's log"
                    ));
                }
                Err(error) if error.errno() == libc::EINTR => {}
                Err(error) => return Err(error).context("run the micro-VM"),
            }
        }
    }
}
