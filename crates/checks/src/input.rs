//! The input of the checks: the kernel's addresses and offsets, and the baseline of the guarded
//! bytes.
//!
//! ```text
//! Plan | Span... | Site... | padding to a page | the bytes of each span
//! ```
//!
//! Every field is an address or an offset, unless it says otherwise.

use bytemuck::{Pod, Zeroable};
use yagura_walk::{AddressMap, PAGE, PageTables};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Plan {
    /// Each region's physical address, length, and offset in the RAM file. QEMU has 256 slots for
    /// DIMMs.
    pub regions: [[u64; 3]; 512],
    pub map: [u64; 6],
    pub liveness: LivenessOffsets,
    pub patches: Patches,
    pub modules: Modules,
    pub tasks: Tasks,
    pub credentials: Credentials,
    /// How many spans and sites follow the plan.
    pub spans: u64,
    pub sites: u64,
}

impl Plan {
    pub fn set_address_map(&mut self, map: AddressMap) {
        let AddressMap { tables, phys_base, image_len, direct_base, direct_len } = map;
        self.map =
            [tables.root, tables.levels.into(), phys_base, image_len, direct_base, direct_len];
    }

    pub fn address_map(&self) -> AddressMap {
        let [root, levels, phys_base, image_len, direct_base, direct_len] = self.map;
        let tables = PageTables { root, levels: levels as u32 };
        AddressMap { tables, phys_base, image_len, direct_base, direct_len }
    }

    /// The offset of the baseline's bytes within the input.
    pub fn bytes_at(&self) -> usize {
        let tables =
            self.spans as usize * size_of::<Span>() + self.sites as usize * size_of::<Site>();
        (size_of::<Self>() + tables).next_multiple_of(PAGE as usize)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LivenessOffsets {
    pub system_state: u64,
    /// The value of `system_state` between the end of a boot and the start of a shutdown.
    pub running: u64,
    pub panic_cpu: u64,
    /// Points at the kdump kernel, once one is loaded. Zero without kdump, as is the next.
    pub crash_image: u64,
    /// All ones, unless this is a kdump kernel.
    pub core_header: u64,
    pub die_counter: u64,
    pub jiffies: u64,
    /// The time of the last change of jiffies; each CPU's pointer to its timer; and that timer's
    /// next event. Zero with a periodic tick.
    pub last_tick: u64,
    pub timer: u64,
    pub next_event: u64,
    pub cpu_count: u64,
    pub cpu_bases: u64,
    pub run_queue: u64,
    /// The flag of a task that has been asked to reschedule.
    pub need_resched: u64,
    // In `rq`.
    pub current: u64,
    pub idle: u64,
    pub clock: u64,
    pub switches: u64,
    pub runnable: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Patches {
    pub text: [u64; 2],
    /// The owner fields of the mutexes that are held while text and its patch records disagree.
    pub locks: [u64; 6],
    /// Whether lock prefixes may have been patched out, to be restored when a second CPU comes
    /// online.
    pub may_restore_lock_prefixes: u64,
    /// The five-byte NOP. Before 5.13 it depends on the CPU.
    pub nop: u64,
    pub return_zero: u64,
    pub return_thunks: [u64; 2],
    pub ftrace_pages: u64,
    // In `ftrace_page`.
    pub page_next: u64,
    pub page_records: u64,
    pub page_count: u64,
    pub record_size: u64,
    pub ftrace_callers: [u64; 2],
    pub ftrace_ops: u64,
    // In `ftrace_ops`.
    pub ops_next: u64,
    pub ops_trampoline: u64,
    pub bpf_symbols: u64,
    /// From a `bpf_ksym`'s link to its start.
    pub bpf_start: u64,
    pub kprobes: u64,
    /// The handler of a probe that may have been turned into a jump.
    pub aggregate: u64,
    // In `optimized_kprobe`, which starts with a `kprobe`, which starts with its link.
    pub probe_address: u64,
    pub probe_handler: u64,
    pub probe_opcode: u64,
    pub probe_displaced: u64,
    pub probe_detour: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Modules {
    pub list: u64,
    pub lock: u64,
    /// The root of the tree by which the kernel finds the module for an address.
    pub tree: u64,
    /// The offset from a node of that tree to its module pointer.
    pub node_module: u64,
    // In `module`.
    pub link: u64,
    pub state: u64,
    pub name: u64,
    pub sysfs_dir: u64,
    /// In `kernfs_node`.
    pub sysfs_dir_id: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tasks {
    pub list: u64,
    /// The list's lock, and the bits that are all set while it is changed.
    pub lock: [u64; 2],
    /// The root of the table of pids.
    pub pids: u64,
    /// In `xa_node`.
    pub slots: u64,
    /// In `pid`.
    pub holders: u64,
    // In `task_struct`.
    pub pid_links: u64,
    pub link: u64,
    pub thread_link: u64,
    pub pid: u64,
    pub tgid: u64,
    pub name: u64,
    pub start_time: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Credentials {
    // In `task_struct`.
    pub real: u64,
    pub acting: u64,
    pub execs: u64,
    /// In bits.
    pub in_exec: u64,
    pub on_cpu: u64,
    pub switches: [u64; 2],
    // In `cred`: the first of eight ids, and the permitted and effective capabilities.
    pub ids: u64,
    pub capabilities: [u64; 2],
    pub namespace: u64,
    pub user: u64,
    /// In `user_struct`.
    pub user_id: u64,
    pub first_namespace: u64,
}

/// Guarded bytes, by virtual address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    /// Their offset in [`CheckInput::bytes`].
    pub at: u64,
    pub is_code: u64,
    /// The module that owns them, and its [load id](crate::modules::load_id). Zero for the kernel.
    pub module: u64,
    pub load: u64,
}

/// An instruction that the kernel may rewrite. They are sorted by address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub address: u64,
    pub len: u64,
    pub kind: u64,
    /// The address of the key that determines the instruction's form.
    pub key: u64,
    pub target: u64,
}

/// Baselines are stored with these numbers.
impl Site {
    /// A jump to `target`, or none. The key's lowest bit inverts it.
    pub const JUMP_LABEL: u64 = 0;
    /// A call of the function in the key; a jump to it; and the operand of a conditional jump to it.
    pub const STATIC_CALL: u64 = 1;
    pub const STATIC_JUMP: u64 = 2;
    pub const STATIC_BRANCH: u64 = 3;
    /// Where ftrace calls the current tracer.
    pub const TRACER: u64 = 4;
    /// Where kernels before 6.1 jump to the XDP programs.
    pub const DISPATCHER: u64 = 5;
}

pub struct CheckInput<'a> {
    pub plan: &'a Plan,
    pub spans: &'a [Span],
    pub sites: &'a [Site],
    pub bytes: &'a [u8],
}

impl<'a> CheckInput<'a> {
    /// The daemon builds the input itself, so a malformed one panics.
    pub fn new(all: &'a [u8]) -> Self {
        let (plan, rest) = all.split_at(size_of::<Plan>());
        let plan: &Plan = bytemuck::from_bytes(plan);
        let (spans, rest) = rest.split_at(plan.spans as usize * size_of::<Span>());
        let sites = bytemuck::cast_slice(&rest[..plan.sites as usize * size_of::<Site>()]);
        Self { plan, spans: bytemuck::cast_slice(spans), sites, bytes: &all[plan.bytes_at()..] }
    }

    /// The baseline's bytes from an address up to the end of its span.
    pub fn original(&self, address: u64) -> Option<&'a [u8]> {
        let span = self.spans.iter().find(|span| address.wrapping_sub(span.address) < span.len)?;
        Some(&self.bytes_of(span)[(address - span.address) as usize..])
    }

    pub fn bytes_of(&self, span: &Span) -> &'a [u8] {
        &self.bytes[span.at as usize..][..span.len as usize]
    }
}
