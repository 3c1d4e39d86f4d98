//! The `yagura` command.
#![forbid(unsafe_code)]

mod adopt;
mod bpf;
mod cloud_init;
mod console;
mod demo;
mod doctor;
mod embedded;
mod enrol;
mod inspect;
mod lab;
mod log;
mod manual;
mod migrate;
mod output;
mod sched;
mod store;
mod store_server;
mod tool;
mod top;
mod trace;
mod vm;
mod watch;

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand};
use yagura_wire::places;

use output::Format;

/// Sees into running KVM guests and moves them, with stock QEMU and stock guest kernels.
#[derive(Parser)]
#[command(name = "yagura", version)]
struct Cli {
    /// The daemon to talk to: a lab's host, or the path of a daemon's run folder
    #[arg(long, global = true, value_name = "NAME")]
    host: Option<String>,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon that owns this host's VMs
    Daemon {
        /// [default: /etc/yagura/daemon.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Only check the config
        #[arg(long)]
        check: bool,
    },
    /// Start, adopt, inspect and stop VMs
    #[command(subcommand)]
    Vm(vm::Command),
    /// Run an unmodified eBPF tool here, against a guest's kernel
    Bpf(bpf::Args),
    /// The tools that the daemon keeps running for each VM
    #[command(subcommand)]
    Tool(tool::Command),
    /// Follow what a guest runs, opens or connects to, with no tool installed
    Trace(trace::Args),
    /// List guests' processes, from their RAM alone
    Ps(inspect::Ps),
    /// Watch the processes of every VM
    Top,
    /// Show what a guest's memory is used for
    Mem(inspect::Target),
    /// Print a guest's kernel log, even if it hangs or has panicked
    Dmesg(inspect::Target),
    /// Move a running VM to another host, whole or split
    Migrate(Box<migrate::Migrate>),
    /// Bring every remote page of a split VM home
    Unsplit(migrate::Unsplit),
    /// Follow and cancel migrations, which run in the daemon
    #[command(subcommand)]
    Job(migrate::Command),
    /// Schedule processes across VMs, by a policy
    #[command(subcommand)]
    Sched(sched::Command),
    /// Keep a guest's process from running
    Hold(sched::Target),
    /// Let a process that was held by hand run again
    Release(sched::Target),
    /// Check a guest's kernel from outside, and repair or reboot it
    #[command(subcommand)]
    Watch(watch::Command),
    /// Run a page store; list, add and drain stores
    #[command(subcommand)]
    Store(store::Command),
    /// Make the identity with which a host or a store meets the others
    Enrol(enrol::Args),
    /// Shut a host or a store out
    Revoke(enrol::Revoke),
    /// Print the path of the shim, for LD_PRELOAD
    ShimPath,
    /// Print the path of the proxy, to copy into a guest
    ProxyPath,
    /// Print cloud-init user data that installs the proxy
    CloudInit,
    /// Say which features work on this host and on a VM, and what to do about the others
    Doctor(doctor::Args),
    /// Throw-away hosts and guests, in $YAGURA_LAB
    #[command(subcommand)]
    Lab(lab::Command),
    /// Boot a guest, trace it from outside, and move it
    Demo,
    #[command(hide = true)]
    Keeper { state_dir: PathBuf },
    #[command(hide = true)]
    Manual { share: PathBuf },
    #[command(hide = true)]
    Meter,
    #[command(hide = true)]
    Monitor,
    #[command(hide = true)]
    Probe { topic: trace::Topic },
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        // Whoever closed the pipe has read all that they wanted.
        if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("yagura: {error}");
        }
        ExitCode::FAILURE
    })
}

fn run(Cli { host, json, command }: Cli) -> Result<ExitCode> {
    let format = if json { Format::Json } else { Format::Text };
    let run_dir = || run_dir(host.as_deref());
    let print_path =
        |path: PathBuf| format.report(&serde_json::json!({ "path": path }), path.display());
    match command {
        Command::Daemon { config, check: true } => check_config(config)?,
        Command::Daemon { config, .. } => daemon(config)?,
        Command::Tool(command) => block_on(tool::run(command, &run_dir()?, format))?,
        Command::Manual { share } => manual::write(Cli::command(), &share)?,
        Command::Vm(command) => block_on(vm::run(command, &run_dir()?, format))?,
        Command::Bpf(args) => return bpf::run(args, &run_dir()?),
        Command::Trace(args) => return trace::run(args, &run_dir()?, format),
        Command::Probe { topic } => trace::probe(topic, format)?,
        Command::Ps(args) => block_on(inspect::ps(args, &run_dir()?, format))?,
        Command::Top => block_on(top::run(&run_dir()?))?,
        Command::Mem(target) => block_on(inspect::mem(target, &run_dir()?, format))?,
        Command::Dmesg(target) => block_on(inspect::dmesg(target, &run_dir()?, format))?,
        Command::Migrate(args) => block_on(migrate::migrate(*args, &run_dir()?, format))?,
        Command::Unsplit(args) => block_on(migrate::unsplit(args, &run_dir()?, format))?,
        Command::Job(command) => block_on(migrate::job(command, &run_dir()?, format))?,
        Command::Sched(command) => block_on(sched::run(command, &run_dir()?, format))?,
        Command::Hold(target) => block_on(sched::by_hand(target, true, &run_dir()?, format))?,
        Command::Release(target) => block_on(sched::by_hand(target, false, &run_dir()?, format))?,
        Command::Watch(command) => block_on(watch::run(command, &run_dir()?, format))?,
        Command::Store(command) => store::run(command, &run_dir()?, format)?,
        Command::Enrol(args) => enrol::run(args, format)?,
        Command::Revoke(args) => enrol::revoke(args, format)?,
        Command::ShimPath => print_path(embedded::shim_path()?)?,
        Command::ProxyPath => print_path(embedded::proxy_path()?)?,
        Command::CloudInit => cloud_init::print()?,
        Command::Doctor(args) => doctor::run(args, &run_dir()?, format)?,
        Command::Lab(command) => return lab::run(command, format),
        Command::Demo => demo::run()?,
        Command::Keeper { state_dir } => block_on(yagura_daemon::keep(&state_dir))?,
        Command::Monitor => yagura_watchdog::monitor::serve_process(embedded::MICRO_VM),
        Command::Meter => match yagura_probes::relay(io::stdout().lock())? {},
    }
    Ok(ExitCode::SUCCESS)
}

fn run_dir(host: Option<&str>) -> Result<PathBuf> {
    let dir = match (host, places::dir_from_env("YAGURA_LAB")) {
        (None, _) => places::default_run_dir(),
        (Some(path), _) if path.contains('/') => path.into(),
        (Some(host), Some(lab)) if yagura_lab::HOSTS.contains(&host) => {
            places::lab_run_dir(&lab, host)
        }
        (Some(host), _) => {
            bail!("--host {host}: give a host of the lab in $YAGURA_LAB, or a run folder's path")
        }
    };
    Ok(std::path::absolute(dir)?)
}

fn check_config(config: Option<PathBuf>) -> Result<()> {
    let config = yagura_daemon::Config::load(config.as_deref())?;
    for (name, line) in config.tool_lines() {
        if let Err(error) = Cli::try_parse_from(["yagura".into()].into_iter().chain(line)) {
            let error = error.to_string();
            let why = error.split("\n\nUsage").next().unwrap_or_default();
            anyhow::bail!("[[tool]] {name:?}: its options: {}", why.trim_start_matches("error: "));
        }
    }
    Ok(config.check()?)
}

fn daemon(config: Option<PathBuf>) -> Result<()> {
    let config = yagura_daemon::Config::load(config.as_deref())?.with_proxy(embedded::GUEST.proxy);
    log::start();
    let runtime = tokio::runtime::Runtime::new()?;
    let mut keeper = std::process::Command::new(std::env::current_exe()?);
    keeper.arg("keeper");
    let outcome = runtime.block_on(yagura_daemon::run(config, keeper, meter, monitor, ourselves));
    // A handshake with a silent guest is not worth waiting for.
    runtime.shutdown_background();
    Ok(outcome?)
}

/// This very build, even after an upgrade has replaced its file.
const OURS: &str = "/proc/self/exe";

fn ourselves() -> std::process::Command {
    let mut command = std::process::Command::new(OURS);
    command.arg0("yagura");
    command
}

fn monitor() -> std::process::Command {
    let mut command = ourselves();
    command.arg("monitor");
    command
}

fn meter(run_dir: &Path, vm: &str) -> std::process::Command {
    let mut command = ourselves();
    command.arg("--host").arg(run_dir).args(["bpf", vm, "--copy", "--", OURS, "meter"]);
    command.env(yagura_forward::names::SPARING, "1");
    command
}

/// Runs a client command's future on this thread.
fn block_on<T, E: Into<anyhow::Error>>(future: impl Future<Output = Result<T, E>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future);
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    outcome.map_err(Into::into)
}
