//! The addresses and offsets that the checks need for one boot, from the kernel's own symbols and
//! types.

use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use yagura_checks::input::{Credentials, LivenessOffsets, Modules, Patches, Plan, Tasks};
use yagura_checks::patches;
use yagura_guest_ram::GuestRam;
use yagura_introspect::Query;
use yagura_introspect::linux::{Btf, Description, Linux, Symbols};
use yagura_walk::Kernel;

use crate::error::{Error, Result};

pub struct Profile {
    pub(crate) plan: Plan,
    pub(crate) symbols: Symbols,
    /// `None` in a kernel without modules.
    pub(crate) modules: Option<ModuleLayout>,
    /// Values that distinguish this boot from any other.
    pub(crate) boot: Vec<u64>,
    pub(crate) rodata: Range<u64>,
}

pub(crate) fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(10)
}

struct Lookup<'a> {
    btf: Btf<'a>,
    symbols: &'a Symbols,
    kernel: Kernel<'a, Query<'a>>,
}

impl Profile {
    pub fn new(os: &Linux, ram: &GuestRam) -> Result<Self> {
        let Description { map, symbols, btf } = os.describe(deadline())?;
        let kernel = Kernel { memory: &Query::new(ram, deadline()), map };
        let lookup = Lookup { btf: Btf::parse(&btf)?, symbols: &symbols, kernel };
        let has_modules = symbols.find("modules").is_some();
        let mut plan = Plan {
            liveness: lookup.liveness()?,
            patches: lookup.patches()?,
            modules: if has_modules { lookup.modules()? } else { Modules::zeroed() },
            tasks: lookup.tasks()?,
            credentials: lookup.credentials()?,
            ..Plan::zeroed()
        };
        plan.set_address_map(map);
        if ram.regions().len() > plan.regions.len() {
            return Err(Error::TooLarge("memory regions"));
        }
        for (slot, region) in plan.regions.iter_mut().zip(ram.regions()) {
            *slot = [region.start.0, region.extent.len, region.extent.offset];
        }
        if u64::from(lookup.kernel.u32(plan.liveness.system_state, 0)?) != plan.liveness.running {
            return Err(Error::Busy("the guest is booting or shutting down"));
        }
        let canary = lookup.within("init_task", "task_struct.stack_canary");
        let canary = canary.map_or(Ok(0), |address| lookup.kernel.u64(address, 0))?;
        Ok(Self {
            boot: vec![plan.patches.text[0], map.phys_base, map.direct_base, canary],
            modules: has_modules.then(|| ModuleLayout::new(&lookup.btf)).transpose()?,
            rodata: symbols.require("__start_rodata")?..symbols.require("__end_rodata")?,
            plan,
            symbols,
        })
    }

    pub(crate) fn kernel<'a>(&self, memory: &'a Query<'a>) -> Kernel<'a, Query<'a>> {
        Kernel { memory, map: self.plan.address_map() }
    }
}

/// Offsets in `struct module`. Those of features that the kernel was built without are `None`.
pub struct ModuleLayout {
    /// The start and the length of the code, and of the read-only data.
    pub text: [u64; 2],
    pub rodata: [u64; 2],
    /// Whether both lengths count from one start.
    pub is_contiguous: bool,
    /// Each table's pointer and count.
    pub jumps: Option<[u64; 2]>,
    pub calls: Option<[u64; 2]>,
    pub symbols: [u64; 2],
    pub strings: u64,
}

impl ModuleLayout {
    pub fn new(btf: &Btf) -> Result<Self> {
        let field = |name: &str| btf.offset(&format!("module.{name}"));
        let pair = |first, second| Ok::<_, Error>([field(first)?, field(second)?]);
        let part = |kind| {
            let skip = btf.constant(kind)?.min(16) * btf.size("module_memory")?;
            Ok::<_, Error>(pair("mem.base", "mem.size")?.map(|offset| offset + skip))
        };
        let is_contiguous = btf.has("module.core_layout");
        let [text, rodata] = match is_contiguous {
            true => ["core_layout.text_size", "core_layout.ro_size"]
                .map(|len| pair("core_layout.base", len)),
            false => ["MOD_TEXT", "MOD_RODATA"].map(part),
        };
        Ok(Self {
            text: text?,
            rodata: rodata?,
            is_contiguous,
            jumps: pair("jump_entries", "num_jump_entries").ok(),
            calls: pair("static_call_sites", "num_static_call_sites").ok(),
            symbols: pair("core_kallsyms.symtab", "core_kallsyms.num_symtab")?,
            strings: field("core_kallsyms.strtab")?,
        })
    }
}

impl Lookup<'_> {
    /// Returns zero for a symbol that this kernel was built without.
    fn symbol(&self, name: &str) -> u64 {
        self.symbols.find(name).unwrap_or(0)
    }

    fn optional(&self, field: &str) -> u64 {
        self.btf.offset(field).unwrap_or(0)
    }

    fn within(&self, symbol: &str, field: &str) -> Result<u64> {
        Ok(self.symbols.require(symbol)?.wrapping_add(self.btf.offset(field)?))
    }

    fn owner(&self, mutex: &str) -> u64 {
        self.within(mutex, "mutex.owner mutex.rtmutex.owner").unwrap_or(0)
    }

    fn liveness(&self) -> Result<LivenessOffsets> {
        let (symbols, queue) = (self.symbols, |field| self.btf.offset(&format!("rq.{field}")));
        Ok(LivenessOffsets {
            system_state: symbols.require("system_state")?,
            running: self.btf.constant("SYSTEM_RUNNING")?,
            panic_cpu: symbols.require("panic_cpu")?,
            crash_image: self.symbol("kexec_crash_image"),
            core_header: self.symbol("elfcorehdr_addr"),
            die_counter: symbols.require("die_counter")?,
            jiffies: symbols.require("jiffies_64")?,
            last_tick: self.symbol("last_jiffies_update"),
            timer: self.within("tick_cpu_device", "tick_device.evtdev")?,
            next_event: self.btf.offset("clock_event_device.next_event")?,
            cpu_count: self.kernel.u32(symbols.require("nr_cpu_ids")?, 0)?.into(),
            cpu_bases: symbols.require("__per_cpu_offset")?,
            run_queue: symbols.require("runqueues")?,
            // A macro, and so not in BTF. On kernels that have renumbered it, only the other signs
            // of a stall are used.
            need_resched: if symbols.find("resched_curr_lazy").is_some() { 0 } else { 1 << 3 },
            current: queue("curr")?,
            idle: queue("idle")?,
            clock: queue("clock")?,
            switches: queue("nr_switches")?,
            runnable: queue("nr_running")?,
        })
    }

    fn patches(&self) -> Result<Patches> {
        let value =
            |name| self.symbols.find(name).map_or(Ok(0), |address| self.kernel.u64(address, 0));
        const ATOMIC_NOP: u64 = 9;
        let nop = match value("ideal_nops")? {
            0 => patches::NOP,
            table => {
                patches::instruction(&self.kernel, self.kernel.u64(table, 8 * ATOMIC_NOP)?, 5)?
            }
        };
        let has_cpus = self.kernel.u32(self.symbols.require("nr_cpu_ids")?, 0)? > 1;
        let locks = [
            "text_mutex",
            "jump_label_mutex",
            "static_call_mutex",
            "ftrace_lock",
            "direct_mutex",
            "kprobe_mutex",
        ];
        Ok(Patches {
            text: [self.symbols.require("_stext")?, self.symbols.require("_etext")?],
            locks: locks.map(|name| self.owner(name)),
            may_restore_lock_prefixes: has_cpus.into(),
            nop,
            return_zero: self.symbol("__static_call_return0"),
            return_thunks: [self.symbol("__x86_return_thunk"), value("x86_return_thunk")?],
            ftrace_pages: self.symbol("ftrace_pages_start"),
            page_next: self.optional("ftrace_page.next"),
            page_records: self.optional("ftrace_page.records"),
            page_count: self.optional("ftrace_page.index"),
            record_size: self.btf.size("dyn_ftrace").unwrap_or(0),
            ftrace_callers: ["ftrace_caller", "ftrace_regs_caller"].map(|name| self.symbol(name)),
            ftrace_ops: self.symbol("ftrace_ops_list"),
            ops_next: self.optional("ftrace_ops.next"),
            ops_trampoline: self.optional("ftrace_ops.trampoline"),
            bpf_symbols: self.symbol("bpf_kallsyms"),
            bpf_start: self
                .optional("bpf_ksym.start")
                .wrapping_sub(self.optional("bpf_ksym.lnode")),
            kprobes: self.symbol("kprobe_table"),
            aggregate: self.symbol("aggr_pre_handler"),
            probe_address: self.optional("kprobe.addr"),
            probe_handler: self.optional("kprobe.pre_handler"),
            probe_opcode: self.optional("kprobe.opcode"),
            probe_displaced: self.optional("optimized_kprobe.optinsn.copied_insn"),
            probe_detour: self.optional("optimized_kprobe.optinsn.insn"),
        })
    }

    fn modules(&self) -> Result<Modules> {
        let module = |field| self.btf.offset(&format!("module.{field}"));
        Ok(Modules {
            list: self.symbols.require("modules")?,
            lock: self.owner("module_mutex"),
            tree: self.within("mod_tree", "mod_tree_root.root.tree").unwrap_or(0),
            node_module: self
                .optional("mod_tree_node.mod")
                .wrapping_sub(self.optional("mod_tree_node.node")),
            link: module("list")?,
            state: module("state")?,
            name: module("name")?,
            sysfs_dir: module("mkobj.kobj.sd")?,
            sysfs_dir_id: self.btf.offset("kernfs_node.id")?,
        })
    }

    fn tasks(&self) -> Result<Tasks> {
        const WRITER_BIAS: u64 = 1 << 30;
        let task = |field| self.btf.offset(&format!("task_struct.{field}"));
        let is_real_time = self.symbols.find("rt_write_lock").is_some();
        Ok(Tasks {
            list: self.within("init_task", "task_struct.tasks")?,
            lock: [
                self.symbols.require("tasklist_lock")?,
                if is_real_time { WRITER_BIAS } else { 0xff },
            ],
            pids: self.within("init_pid_ns", "pid_namespace.idr.idr_rt.xa_head")?,
            slots: self.btf.offset("xa_node.slots")?,
            holders: self.btf.offset("pid.tasks")?,
            pid_links: task("pid_links")?,
            link: task("tasks")?,
            thread_link: task("thread_node")?,
            pid: task("pid")?,
            tgid: task("tgid")?,
            name: task("comm")?,
            start_time: task("start_time")?,
        })
    }

    fn credentials(&self) -> Result<Credentials> {
        let task = |field| self.btf.offset(&format!("task_struct.{field}"));
        let cred = |field| self.btf.offset(&format!("cred.{field}"));
        let missing = || yagura_introspect::Error::Missing("field task_struct.in_execve".into());
        Ok(Credentials {
            real: task("real_cred")?,
            acting: task("cred")?,
            execs: task("self_exec_id")?,
            in_exec: self.btf.bit("task_struct.in_execve").ok_or_else(missing)?,
            on_cpu: task("on_cpu").unwrap_or(0),
            switches: [task("nvcsw")?, task("nivcsw")?],
            ids: cred("uid")?,
            capabilities: [cred("cap_permitted")?, cred("cap_effective")?],
            namespace: cred("user_ns")?,
            user: cred("user")?,
            user_id: self.btf.offset("user_struct.uid")?,
            first_namespace: self.symbols.require("init_user_ns")?,
        })
    }
}
