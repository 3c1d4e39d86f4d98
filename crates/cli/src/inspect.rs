//! `yagura ps`, `mem` and `dmesg`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use yagura_api::{Error, ListProcessesRequest, Memory, Process, ReadLogRequest, ShowMemoryRequest};
use yagura_config::Size;
use yagura_daemon::inspect;
use yagura_introspect::GuestOs;
use yagura_wire::text::{escaped, printable};

use crate::output::{Format, table};

#[derive(clap::Args)]
pub struct Ps {
    /// Name of the VM [default: all VMs on the host]
    vm: Option<String>,
    /// Read this guest RAM file, or a copy of one, instead of a VM. Needs no daemon
    #[arg(long, value_name = "FILE", conflicts_with = "vm")]
    ram: Option<PathBuf>,
    /// Also list the threads of each process
    #[arg(long)]
    threads: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Target {
    /// Name of the VM
    vm: Option<String>,
    /// Read this guest RAM file, or a copy of one, instead of a VM. Needs no daemon
    #[arg(long, value_name = "FILE")]
    ram: Option<PathBuf>,
}

fn from_file<T>(
    file: &Path,
    query: impl FnOnce(&dyn GuestOs, Instant) -> yagura_introspect::Result<T>,
) -> Result<T> {
    let deadline = yagura_daemon::query_deadline();
    let answer = yagura_introspect::open_file(file, deadline).and_then(|os| query(&*os, deadline));
    answer.map_err(|error| {
        let path = file.display().to_string();
        let message = error.to_string().replace("dmesg VM`", &format!("dmesg --ram {path}`"));
        let is_named = message.starts_with(&format!("{path} belongs"))
            || message.starts_with(&format!("RAM file {path}"));
        if is_named { anyhow!("{message}") } else { anyhow!("{path}: {message}") }
    })
}

pub async fn ps(args: Ps, run_dir: &Path, format: Format) -> Result<()> {
    let (processes, problems) = match &args.ram {
        Some(file) => {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            (from_file(file, |os, deadline| inspect::processes(&name, os, deadline))?, Vec::new())
        }
        None => {
            let mut client = yagura_api::connect(run_dir).await?;
            let listed = client.list_processes(ListProcessesRequest { name: args.vm }).await;
            let listed = listed.map_err(Error::from)?.into_inner();
            (listed.processes, listed.problems)
        }
    };
    let head =
        ["VM", "PID", "PPID", "UID", "S", "TIME", "RSS", "NAME", "COMMAND"].map(String::from);
    let rows = processes.iter().flat_map(|process| rows(process, args.threads));
    format.report(&processes, table([head].into_iter().chain(rows)))?;
    // Fail only now, so that the VMs that could be read are still listed.
    ensure!(problems.is_empty(), problems.join("\nyagura: "));
    Ok(())
}

/// The process's state letter, followed by `H` if the process is held.
pub fn state(process: &Process) -> String {
    format!("{}{}", process.state, if process.held { "H" } else { "" })
}

/// CPU time as minutes, seconds and hundredths.
pub fn format_cpu_time(ns: u64) -> String {
    let hundredths = ns / 10_000_000;
    format!("{}:{:02}.{:02}", hundredths / 6000, hundredths / 100 % 60, hundredths % 100)
}

fn rows(process: &Process, with_threads: bool) -> impl Iterator<Item = [String; 9]> {
    let Process { vm, pid, ppid, uid, cpu_ns, rss_bytes, name, cmdline, .. } = process;
    let [pid, ppid, uid] = [pid, ppid, uid].map(u32::to_string);
    let (time, rss) = (format_cpu_time(*cpu_ns), Size(*rss_bytes).to_string());
    let process_row = [
        vm.clone(),
        pid,
        ppid,
        uid,
        state(process),
        time,
        rss,
        printable(name),
        printable(cmdline),
    ];
    let threads = process.threads.iter().filter(move |_| with_threads).map(|thread| {
        let (tid, place) = (format!(" {}", thread.tid), format!("(thread on CPU {})", thread.cpu));
        let (state, none) = (thread.state.clone(), String::new);
        [
            none(),
            tid,
            none(),
            none(),
            state,
            format_cpu_time(thread.cpu_ns),
            none(),
            printable(&thread.name),
            place,
        ]
    });
    [process_row].into_iter().chain(threads)
}

pub async fn mem(target: Target, run_dir: &Path, format: Format) -> Result<()> {
    let memory = match target.ram {
        Some(file) => from_file(&file, inspect::memory)?,
        None => {
            let request = ShowMemoryRequest { name: target.vm.unwrap_or_default() };
            yagura_api::connect(run_dir)
                .await?
                .show_memory(request)
                .await
                .map_err(Error::from)?
                .into_inner()
        }
    };
    format.report(&memory, picture(&memory))
}

fn picture(memory: &Memory) -> String {
    let classes = [
        (".", "free", memory.free_bytes),
        ("K", "kernel code", memory.kernel_code_bytes),
        ("U", "user code", memory.user_code_bytes),
        ("c", "page cache", memory.page_cache_bytes),
        ("a", "anonymous", memory.anonymous_bytes),
        ("k", "other kernel memory", memory.kernel_bytes),
        ("", "total", memory.total_bytes),
    ];
    let share = |bytes: u64| format!("{:5.1}%", 100.0 * bytes as f64 / memory.total_bytes as f64);
    let legend = classes.map(|(letter, name, bytes)| {
        [letter.into(), name.into(), Size(bytes).to_string(), share(bytes)]
    });
    let lines: Vec<_> = memory.picture.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    let slice = Size(memory.total_bytes / memory.picture.len().max(1) as u64);
    format!(
        "{}\n\nEach letter shows the most common class in {slice} of guest RAM:\n{}",
        table(legend),
        lines.join("\n")
    )
}

pub async fn dmesg(target: Target, run_dir: &Path, format: Format) -> Result<()> {
    let log = match target.ram {
        Some(file) => from_file(&file, inspect::log)?,
        None => {
            let request = ReadLogRequest { name: target.vm.unwrap_or_default() };
            yagura_api::connect(run_dir)
                .await?
                .read_log(request)
                .await
                .map_err(Error::from)?
                .into_inner()
        }
    };
    if let Format::Json = format {
        return format.report(&log.lines, "");
    }
    let mut out = BufWriter::new(io::stdout());
    for record in &log.lines {
        let (seconds, micros) = (record.time_ns / 1_000_000_000, record.time_ns / 1000 % 1_000_000);
        // Timestamp every line, so that a guest cannot make one record look like two.
        for line in record.text.split('\n') {
            writeln!(out, "[{seconds:5}.{micros:06}] {}", escaped(line))?;
        }
    }
    Ok(out.flush()?)
}
