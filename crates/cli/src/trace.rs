//! `yagura trace`: Yagura's built-in eBPF programs, run under the shim like any other tool.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use nix::sys::signal::{SigSet, Signal};
use yagura_probes::{Action, Event};
use yagura_wire::text::printable;

use crate::bpf;
use crate::output::Format;

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, ValueEnum)]
pub enum Topic {
    /// Program executions
    Exec,
    /// File opens
    Open,
    /// TCP connect, accept and listen calls
    Net,
}

#[derive(clap::Args)]
pub struct Args {
    /// Name of the VM to trace. The guest must run Yagura's proxy
    vm: String,
    /// Kind of event to trace: program executions, file opens or TCP connections
    topic: Topic,
    /// Copy events over the connection to the guest instead of mapping the guest's ring buffer.
    /// Slower, but needs no access to guest RAM
    #[arg(long)]
    copy: bool,
}

pub fn run(args: Args, run_dir: &Path, format: Format) -> Result<ExitCode> {
    let topic = args.topic.to_possible_value().unwrap_or_default();
    let words: Vec<_> = ["probe", topic.get_name()]
        .into_iter()
        .chain(matches!(format, Format::Json).then_some("--json"))
        .collect();
    bpf::run(bpf::Args::for_self_command(args.vm, args.copy, &words), run_dir)
}

fn describe(action: &Action) -> String {
    match action {
        Action::Exec { path, args } => {
            [std::slice::from_ref(path), args.get(1..).unwrap_or_default()].concat().join(" ")
        }
        Action::Open { path, result: errno @ ..0 } => {
            format!("{path}: {}", io::Error::from_raw_os_error(errno.saturating_neg()).kind())
        }
        Action::Open { path, .. } => path.clone(),
        Action::Connect { local, remote } => format!("connect {local} -> {remote}"),
        Action::Accept { local, remote } => format!("accept  {local} <- {remote}"),
        Action::Listen { local } => format!("listen  {local}"),
    }
}

/// Returns a pipe that receives the number of the first termination signal. If the remaining events
/// are not written within `STOP_TIMEOUT` after that, prints a warning and ends the process.
fn catch_stop() -> Result<PipeReader> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    let (reader, mut writer) = io::pipe()?;
    signals.thread_block()?;
    std::thread::spawn(move || {
        let signal = signals.wait().unwrap_or(Signal::SIGTERM);
        let _ = writer.write_all(&[signal as u8]);
        std::thread::sleep(STOP_TIMEOUT);
        // Print from another thread: standard error may be the same pipe that is not being read.
        std::thread::spawn(|| {
            eprintln!(
                "yagura: cannot print the last events: the output is not being read, or the guest is not responding"
            )
        });
        std::thread::sleep(Duration::from_millis(100));
        yagura_sandbox::exit_with_status(ExitStatus::from_raw(signal as i32))
    });
    Ok(reader)
}

/// The part of `yagura trace` that runs under the shim.
pub fn probe(topic: Topic, format: Format) -> Result<()> {
    let (topic, heading) = match topic {
        Topic::Exec => (yagura_probes::Topic::Exec, "COMMAND"),
        Topic::Open => (yagura_probes::Topic::Open, "PATH"),
        Topic::Net => (yagura_probes::Topic::Net, "CONNECTION"),
    };
    let heading =
        format!("{:>12} {:>7} {:>7} {:>5} {:16} {heading}", "TIME", "PID", "PPID", "UID", "NAME");
    let (mut heading, mut lost, mut out) = (Some(heading), 0, io::BufWriter::new(io::stdout()));
    let report = |events: &[Event], lost_so_far: u64| {
        match (heading.take(), format) {
            (Some(heading), Format::Text) => writeln!(out, "{heading}")?,
            (Some(_), Format::Json) => eprintln!("yagura: tracing"),
            (None, _) => {}
        }
        for event @ Event { time_ns, pid, ppid, uid, name, action, .. } in events {
            let (time, name, what) =
                (*time_ns as f64 / 1e9, printable(name), printable(&describe(action)));
            match format {
                Format::Text => {
                    writeln!(out, "{time:12.6} {pid:7} {ppid:7} {uid:5} {name:16} {what}")?
                }
                Format::Json => writeln!(
                    out,
                    "{}",
                    crate::output::escape_for_terminal(&serde_json::to_string(event)?)
                )?,
            }
        }
        out.flush()?;
        if lost_so_far > lost {
            eprintln!(
                "yagura: {} events were lost. Read the output faster, for example by redirecting \
                 it to a file",
                lost_so_far - lost
            );
            lost = lost_so_far;
        }
        Ok(())
    };
    let mut stop = catch_stop()?;
    match yagura_probes::trace(topic, stop.as_fd(), report) {
        Ok(()) => {
            let mut signal = [0];
            stop.read_exact(&mut signal)?;
            yagura_sandbox::exit_with_status(ExitStatus::from_raw(signal[0].into()))
        }
        Err(yagura_probes::Error::Io(error)) => Err(error.into()),
        Err(error) => {
            let message = match std::env::var(yagura_forward::names::VM) {
                Ok(vm) => yagura_wire::text::about_vm(&vm, &error),
                Err(_) => error.to_string(),
            };
            Err(anyhow::anyhow!(printable(&message)))
        }
    }
}
