//! Makes the guest kernel stop and continue its own processes, without an agent.
//!
//! eBPF's `bpf_send_signal` can defer a signal to an `irq_work`. We write such work items, one per
//! signal, and put them on the first CPU's `lazy_list`, which the kernel drains at its next
//! interrupt. They are stored behind the ELF note of VMCOREINFO, which has two pages, is never
//! freed, and extends at most 36 bytes into the second. The kernel's own items are not used: they
//! take one signal at a time, and the kernel may be filling one in.
//!
//! All addresses are physical, so that a stored mailbox can be used without finding the kernel
//! again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_walk::space::FRAME;
use yagura_walk::tasks::{Task, Tasks};
use yagura_walk::{Fault, Kernel, Memory, PAGE};

use super::Linux;
use super::btf::Btf;
use super::kallsyms::Symbols;
use crate::query::Query;
use crate::{Error, Mailbox, ProcessControl, Result, Signal, TargetTask};

/// How many bytes at the start of the second page are left for the note.
const NOTE_RESERVE: u64 = 128;
/// An item's flags: pending and busy, and its type.
const CLAIMED: u32 = 3;
const IRQ_WORK: u32 = 0x20;
const SIGCONT: u32 = 18;
const SIGSTOP: u32 = 19;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct IrqWorkQueue {
    /// The address and value of words that do not change during this boot.
    boot: Vec<(u64, u64)>,
    /// The last entry of every top-level page table of this boot.
    kernel_entry: u64,
    list: u64,
    /// The physical address of the items, and their kernel virtual address.
    items: u64,
    items_seen: u64,
    handler: u64,
    to_process: u32,
    item: ItemLayout,
}

/// The size of a `send_signal_irq_work`, and the offsets of its fields. Its list link comes first.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct ItemLayout {
    size: u64,
    flags: u64,
    handler: u64,
    task: u64,
    signal: u64,
    scope: u64,
}

/// A `task_struct`, with the physical addresses of the fields that show whether it still exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct TaskAddresses {
    task: u64,
    pid_at: u64,
    start_at: u64,
    exit_state_at: u64,
    references_at: u64,
}

impl ProcessControl for Linux {
    fn mailbox(&self) -> Result<&Mailbox> {
        Ok(&self.signaller.as_ref().map_err(Clone::clone)?.mailbox)
    }

    fn find_targets(
        &self,
        wanted: &BTreeSet<(u32, u64)>,
        deadline: Instant,
    ) -> Result<Vec<(TargetTask, bool)>> {
        let memory = Query::new(&self.ram, deadline);
        self.signaller.as_ref().map_err(Clone::clone)?.find(&self.tasks(&memory)?, wanted)
    }
}

pub struct Signaller {
    pub mailbox: Mailbox,
    /// In `task_struct`.
    references: u64,
    /// In `signal_struct`.
    flags: u64,
    stopping: u64,
    pending: u64,
}

impl Signaller {
    pub fn new(
        kernel: &Kernel<Query>,
        btf: &Btf,
        symbols: &Symbols,
        boot: [u64; 2],
    ) -> Result<Self> {
        let work = |field| btf.offset(&format!("send_signal_irq_work.{field}"));
        let item = ItemLayout {
            size: btf.size("send_signal_irq_work")?.next_multiple_of(8),
            flags: work("irq_work.node.a_flags")?,
            handler: work("irq_work.func")?,
            task: work("task")?,
            signal: work("sig")?,
            scope: work("type")?,
        };
        let note = kernel.u64(symbols.require("vmcoreinfo_note")?, 0)?;
        let ends =
            [item.flags + 4, item.handler + 8, item.task + 8, item.signal + 4, item.scope + 4];
        if work("irq_work.node.llist")? != 0
            || item.size > PAGE - NOTE_RESERVE
            || ends.iter().any(|&end| end > item.size)
            || !note.is_multiple_of(PAGE)
            || u64::from(kernel.u32(note, 4)?) > PAGE
        {
            return Err(Error::Missing(
                "usable space for signal work items after its VMCOREINFO note".into(),
            ));
        }
        let first_cpu = kernel.u64(symbols.require("__per_cpu_offset")?, 0)?;
        let (word, items_seen) =
            (|at| kernel.memory.word(at), note.wrapping_add(PAGE + NOTE_RESERVE));
        // Without KASLR, this is all that differs from boot to boot.
        let canary = symbols.find("init_task").zip(btf.offset("task_struct.stack_canary").ok());
        let canary = canary.and_then(|(task, at)| kernel.physical(task.wrapping_add(at) & !7).ok());
        let queue = IrqWorkQueue {
            boot: boot
                .into_iter()
                .chain(canary)
                .map(|at| Ok((at, word(at)?)))
                .collect::<Result<_>>()?,
            kernel_entry: word(kernel.map.tables.root.wrapping_add(511 * 8))? & FRAME,
            list: kernel.physical(symbols.require("lazy_list")?.wrapping_add(first_cpu) & !7)?,
            items: kernel.physical(items_seen)?,
            items_seen,
            handler: symbols.require("do_bpf_send_signal")?,
            to_process: btf.constant("PIDTYPE_TGID")? as u32,
            item,
        };
        let signal = |field| btf.offset(&format!("signal_struct.{field}"));
        Ok(Self {
            mailbox: Mailbox(queue),
            references: btf.offset("task_struct.usage")?,
            flags: signal("flags")?,
            stopping: signal("group_stop_count")?,
            pending: signal("shared_pending.signal")?,
        })
    }

    pub fn find(
        &self,
        tasks: &Tasks<Query>,
        wanted: &BTreeSet<(u32, u64)>,
    ) -> Result<Vec<(TargetTask, bool)>> {
        let mut found = BTreeMap::new();
        tasks.processes(|task| {
            if wanted.contains(&(task.pid, task.start_time)) {
                match self.target_of(tasks, &task) {
                    Ok(seen) => _ = found.insert(task.pid, seen),
                    // Otherwise the process has just exited.
                    Err(fault) if tasks.is_current(&task)? => return Err(fault),
                    Err(_) => {}
                }
            }
            Ok(())
        })?;
        Ok(found.into_values().collect())
    }

    fn target_of(&self, tasks: &Tasks<Query>, task: &Task) -> Result<(TargetTask, bool), Fault> {
        // An exiting process takes no more signals.
        const STOPPED_OR_EXITING: u32 = 1 | 4;
        let (kernel, o) = (&tasks.kernel, tasks.offsets);
        let address = |offset| kernel.physical(task.address.wrapping_add(offset));
        let signal = kernel.u64(task.address, o.signal)?;
        // Read in the order in which a stop passes through these states.
        let is_stopped = kernel.u64(signal, self.pending)? >> (SIGSTOP - 1) & 1 == 1
            || kernel.u32(signal, self.stopping)? != 0
            || kernel.u32(signal, self.flags)? & STOPPED_OR_EXITING != 0;
        let addresses = TaskAddresses {
            task: task.address,
            pid_at: address(o.tgid)?,
            start_at: address(o.start_time)?,
            exit_state_at: address(o.exit_state)?,
            references_at: address(self.references)?,
        };
        Ok((TargetTask { pid: task.pid, start_ns: task.start_time, addresses }, is_stopped))
    }
}

fn read<const N: usize>(ram: &GuestRam, address: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    Query::new(ram, Instant::now()).read(address, &mut bytes)?;
    Ok(bytes)
}

fn write(ram: &GuestRam, address: u64, bytes: &[u8]) -> Result<()> {
    ram.write(GuestAddress(address), bytes).map_err(|error| Error::Ram(error.to_string()))
}

impl TaskAddresses {
    /// Keeps the task from being freed until the kernel has handled a signal. Returns false if it
    /// has exited.
    fn take_reference(&self, ram: &GuestRam, pid: u32, start_ns: u64) -> Result<bool> {
        const DEAD: u32 = 0x10;
        let number = |address| read(ram, address).map(u32::from_le_bytes);
        let references = number(self.references_at)?;
        let is_alive = number(self.pid_at)? == pid
            && read(ram, self.start_at)? == start_ns.to_le_bytes()
            && number(self.exit_state_at)? & DEAD == 0
            && (1..1 << 30).contains(&references);
        if is_alive {
            write(ram, self.references_at, &(references + 1).to_le_bytes())?;
        }
        Ok(is_alive)
    }
}

impl IrqWorkQueue {
    /// The interrupt vector that makes the first CPU run the items at once.
    pub const VECTOR: u8 = 0xf6;

    pub fn capacity(&self) -> usize {
        ((PAGE - NOTE_RESERVE) / self.item.size) as usize
    }

    pub fn frames(&self, targets: &[TargetTask]) -> BTreeSet<u64> {
        let theirs = |TargetTask { addresses: to, .. }: &TargetTask| {
            [to.pid_at, to.start_at, to.exit_state_at, to.references_at]
        };
        let own = self.boot.iter().map(|(address, _)| *address).chain([self.list, self.items]);
        own.chain(targets.iter().flat_map(theirs)).map(|address| address / PAGE).collect()
    }

    pub fn is_current(&self, ram: &GuestRam) -> bool {
        self.boot.iter().all(|&(address, word)| read(ram, address).ok() == Some(word.to_le_bytes()))
    }

    pub fn is_same_boot(&self, other: &Self) -> bool {
        self.boot.iter().zip(&other.boot).all(|(ours, theirs)| ours == theirs)
    }

    pub fn runs_on(&self, ram: &GuestRam, cr3: GuestAddress) -> bool {
        [cr3.0 & FRAME, cr3.0 & FRAME & !PAGE].into_iter().any(|table| {
            read(ram, table + 511 * 8)
                .is_ok_and(|e| u64::from_le_bytes(e) & FRAME == self.kernel_entry)
        })
    }

    /// The first item is the last to be run.
    pub fn is_empty(&self, ram: &GuestRam) -> Result<bool> {
        Ok(u32::from_le_bytes(read(ram, self.flags_at())?) & CLAIMED == 0)
    }

    fn flags_at(&self) -> u64 {
        self.items.wrapping_add(self.item.flags)
    }

    /// Posts nothing while earlier signals are pending, since the kernel would run the newer ones
    /// first.
    pub fn post(&self, ram: &GuestRam, signals: &[(TargetTask, Signal)]) -> Result<bool> {
        let claim = || write(ram, self.flags_at(), &(IRQ_WORK | CLAIMED).to_le_bytes());
        let mut head = u64::from_le_bytes(read(ram, self.list)?);
        if head.wrapping_sub(self.items_seen) < PAGE - NOTE_RESERVE {
            return claim().map(|()| false);
        }
        if !self.is_empty(ram)? {
            return Ok(false);
        }
        let (mut items, layout) = (Vec::new(), &self.item);
        for (to, wanted) in signals.iter().take(self.capacity()) {
            if !to.addresses.take_reference(ram, to.pid, to.start_ns)? {
                continue;
            }
            let start = items.len();
            items.resize(start + layout.size as usize, 0);
            let mut set = |offset: u64, bytes: &[u8]| {
                items[start + offset as usize..][..bytes.len()].copy_from_slice(bytes);
            };
            let signal = if *wanted == Signal::Stop { SIGSTOP } else { SIGCONT };
            set(0, &head.to_le_bytes());
            set(layout.flags, &IRQ_WORK.to_le_bytes());
            set(layout.handler, &self.handler.to_le_bytes());
            set(layout.task, &to.addresses.task.to_le_bytes());
            set(layout.signal, &signal.to_le_bytes());
            set(layout.scope, &self.to_process.to_le_bytes());
            head = self.items_seen.wrapping_add(start as u64);
        }
        if !items.is_empty() {
            write(ram, self.items, &items)?;
            write(ram, self.list, &head.to_le_bytes())?;
            claim()?;
        }
        Ok(true)
    }
}
