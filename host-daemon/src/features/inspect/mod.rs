//! `ps`, `mem` and `dmesg`: converts what introspection finds to the API's types.

use std::time::Instant;

use yagura_api::{Log, LogLine, Memory, Process, Thread};
use yagura_guest_ram::PAGE;
use yagura_introspect::{GuestOs, PageClass, PageRun, Result};

/// How many slices of RAM a picture has.
const SLICES: usize = 512;

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn processes(vm: &str, os: &dyn GuestOs, deadline: Instant) -> Result<Vec<Process>> {
    let thread = |thread: &yagura_introspect::Thread| Thread {
        tid: thread.tid,
        state: thread.state.into(),
        name: text(&thread.name),
        cpu: thread.cpu,
        cpu_ns: thread.cpu_ns,
    };
    let process = |process: yagura_introspect::Process| Process {
        vm: vm.into(),
        pid: process.pid,
        ppid: process.ppid,
        uid: process.uid,
        state: process.state.into(),
        name: text(&process.name),
        cmdline: text(&process.cmdline),
        cpu_ns: process.cpu_ns,
        rss_bytes: process.rss_bytes,
        cgroup: text(&process.resource_group),
        start_ns: process.start_ns,
        threads: process.threads.iter().map(thread).collect(),
        held: false,
    };
    Ok(os.processes()?.list(deadline)?.into_iter().map(process).collect())
}

pub fn memory(os: &dyn GuestOs, deadline: Instant) -> Result<Memory> {
    let usage = os.page_usage()?;
    let per_slice = usage.page_count().div_ceil(SLICES as u64).max(1);
    let (mut slices, mut done) = (vec![[0; PageClass::ALL.len()]; SLICES], 0);
    let mut count = |run: PageRun| {
        let end = done + run.pages;
        // Memory may have been hot-plugged since it was counted.
        slices.resize(slices.len().max(end.div_ceil(per_slice) as usize), Default::default());
        while done < end {
            let part = (per_slice - done % per_slice).min(end - done);
            slices[(done / per_slice) as usize][run.class as usize] += part;
            done += part;
        }
    };
    yagura_guest_ram::with_read_cache(|| usage.classify(deadline, &mut count))?;
    slices.truncate(done.div_ceil(per_slice) as usize);
    let [
        free_bytes,
        kernel_code_bytes,
        user_code_bytes,
        page_cache_bytes,
        anonymous_bytes,
        kernel_bytes,
    ] = PageClass::ALL.map(|class| slices.iter().map(|slice| slice[class as usize] * PAGE).sum());
    let commonest = |slice: &[u64; 6]| {
        ".KUcak".chars().zip(slice).max_by_key(|(_, pages)| **pages).map(|(letter, _)| letter)
    };
    Ok(Memory {
        total_bytes: done * PAGE,
        free_bytes,
        code_bytes: kernel_code_bytes + user_code_bytes,
        kernel_code_bytes,
        user_code_bytes,
        page_cache_bytes,
        anonymous_bytes,
        kernel_bytes,
        picture: slices.iter().filter_map(commonest).collect(),
        release: os.release().into(),
    })
}

pub fn log(os: &dyn GuestOs, deadline: Instant) -> Result<Log> {
    let line = |line: yagura_introspect::LogLine| LogLine {
        time_ns: line.time_ns,
        level: line.level.into(),
        text: text(&line.text),
    };
    Ok(Log { lines: os.log()?.lines(deadline)?.into_iter().map(line).collect() })
}
