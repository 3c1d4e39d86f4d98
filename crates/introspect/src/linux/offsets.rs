//! Everything that the walkers need, from the kernel's own types. Where kernels differ, the types
//! are asked what exists: version numbers lie, because of backports.

use yagura_walk::pages::Node;
use yagura_walk::tasks::{Cgroups, PerCpu};
use yagura_walk::{Kernel, Memory, log, pages, tasks};

use super::btf::Btf;
use super::kallsyms::Symbols;
use super::vmcoreinfo::Vmcoreinfo;
use crate::{Error, Result};

pub fn tasks<M: Memory>(
    kernel: &Kernel<M>,
    btf: &Btf,
    symbols: &Symbols,
) -> Result<tasks::Offsets> {
    let task = |field| btf.offset(&format!("task_struct.{field}"));
    let mm = |field| btf.offset(&format!("mm_struct.{field}"));
    let per_cpu = |counters| {
        let cpus = kernel.u32(symbols.require("nr_cpu_ids")?, 0)?.min(8192);
        Ok::<_, Error>(PerCpu { counters, bases: symbols.require("__per_cpu_offset")?, cpus })
    };
    let (stride, rss_per_cpu) = match mm("rss_stat.counters") {
        Err(_) => (8, None),
        Ok(counters) => {
            let counters = counters.saturating_sub(mm("rss_stat.count")?);
            (btf.size("percpu_counter")?, Some(per_cpu(counters)?))
        }
    };
    let current = || per_cpu(symbols.require("runqueues")?.wrapping_add(btf.offset("rq.curr")?));
    let rss = |kind| Ok::<_, Error>(mm("rss_stat.count")? + stride * btf.constant(kind)?.min(8));
    let cgroups = || {
        Ok::<_, Error>(Cgroups {
            to_node: [task("cgroups")?, btf.offset("css_set.dfl_cgrp")?, btf.offset("cgroup.kn")?],
            name: btf.offset("kernfs_node.name")?,
            parent: btf.offset("kernfs_node.__parent kernfs_node.parent")?,
        })
    };
    Ok(tasks::Offsets {
        init_task: symbols.require("init_task")?,
        tasks: task("tasks")?,
        thread_node: task("thread_node")?,
        start_time: task("start_time")?,
        pid: task("pid")?,
        tgid: task("tgid")?,
        comm: task("comm")?,
        state: task("__state").or_else(|_| task("state"))?,
        exit_state: task("exit_state")?,
        cpu: task("thread_info.cpu").or_else(|_| task("cpu"))?,
        runtime: task("se.sum_exec_runtime")?,
        real_parent: task("real_parent")?,
        real_cred: task("real_cred")?,
        signal: task("signal")?,
        mm: task("mm")?,
        uid: btf.offset("cred.uid")?,
        thread_head: btf.offset("signal_struct.thread_head")?,
        dead_runtime: btf.offset("signal_struct.sum_sched_runtime")?,
        pgd: mm("pgd")?,
        context_id: mm("context.ctx_id")?,
        start_code: mm("start_code")?,
        end_code: mm("end_code")?,
        arg_start: mm("arg_start")?,
        arg_end: mm("arg_end")?,
        env_start: mm("env_start")?,
        env_end: mm("env_end")?,
        rss: [rss("MM_FILEPAGES")?, rss("MM_ANONPAGES")?, rss("MM_SHMEMPAGES")?],
        rss_per_cpu,
        cgroups: cgroups().ok(),
        flags: task("flags")?,
        start_boottime: task("start_boottime")?,
        reaped: [btf.offset("signal_struct.cutime")?, btf.offset("signal_struct.cstime")?],
        total_forks: symbols.require("total_forks")?,
        nr_threads: symbols.require("nr_threads")?,
        current: current().ok(),
    })
}

pub fn pages(btf: &Btf, info: &Vmcoreinfo, vmemmap: u64) -> Result<pages::Offsets> {
    let page = |field| btf.offset(&format!("page.{field}"));
    let area = |field| btf.offset(&format!("vm_area_struct.{field}"));
    let chain = |field| btf.offset(&format!("anon_vma_chain.{field}"));
    let flag = |name| btf.constant(name).map_or(0, |bit| 1 << (bit % 64));
    let marker =
        |name| info.number(&format!("PAGE_{name}_MAPCOUNT_VALUE")).map(|value| value as u32);
    let (size, first_index) = (btf.size("page")?, area("vm_pgoff")?);
    Ok(pages::Offsets {
        vmemmap,
        size,
        head: page("compound_info").or_else(|_| page("compound_head"))?,
        head_is_mask: size.is_power_of_two() && btf.has("zone.vmemmap_tails"),
        mapping: page("mapping")?,
        index: page("__folio_index").or_else(|_| page("index"))?,
        private: page("private")?,
        mapcount: page("_mapcount")?,
        refcount: page("_refcount")?,
        kernel_flags: flag("PG_slab") | flag("PG_reserved"),
        buddy: marker("BUDDY").ok_or(Error::Missing("marker for free pages".into()))?,
        hugetlb: marker("HUGETLB"),
        file_root: btf.offset("address_space.i_mmap")?,
        anon_root: btf.offset("anon_vma.rb_root")?,
        chain: Node { link: chain("rb")?, subtree_last: chain("rb_subtree_last")? },
        chain_area: chain("vma")?,
        area: Node { link: area("shared.rb")?, subtree_last: area("shared.rb_subtree_last")? },
        start: area("vm_start")?,
        end: area("vm_end")?,
        first_index,
        first_anon_index: match (area("__vm_anon_pgoff_lo"), area("__vm_anon_pgoff_hi")) {
            (Ok(low), Ok(high)) => [low, high],
            _ => [first_index, first_index + 4],
        },
        flags: area("vm_flags").or_else(|_| area("flags"))?,
        mm: area("vm_mm")?,
    })
}

pub fn log(btf: &Btf, symbols: &Symbols) -> Result<log::Offsets> {
    let ring = |field| btf.offset(&format!("printk_ringbuffer.{field}"));
    Ok(log::Offsets {
        prb: symbols.require("prb")?,
        count_bits: ring("desc_ring.count_bits")?,
        descs: ring("desc_ring.descs")?,
        infos: ring("desc_ring.infos")?,
        head_id: ring("desc_ring.head_id")?,
        tail_id: ring("desc_ring.tail_id")?,
        size_bits: ring("text_data_ring.size_bits")?,
        data: ring("text_data_ring.data")?,
        desc_size: btf.size("prb_desc")?,
        state: btf.offset("prb_desc.state_var")?,
        begin: btf.offset("prb_desc.text_blk_lpos.begin")?,
        next: btf.offset("prb_desc.text_blk_lpos.next")?,
        info_size: btf.size("printk_info")?,
        time: btf.offset("printk_info.ts_nsec")?,
        text_len: btf.offset("printk_info.text_len")?,
        level_bit: btf
            .bit("printk_info.level")
            .ok_or(Error::Missing("field printk_info.level".into()))?,
    })
}
