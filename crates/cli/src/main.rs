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
mod evacuate;
mod inspect;
mod keep;
mod lab;
mod log;
mod manual;
mod migrate;
mod output;
mod sched;
mod setup;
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
use yagura_wire::endpoints;

use output::Format;

/// Inspect and live-migrate running KVM guests, with stock QEMU and stock guest kernels
#[derive(Parser)]
#[command(name = "yagura", version)]
struct Cli {
    /// Daemon to connect to: the path of its run directory, or a host of the lab in $YAGURA_LAB (a
    /// or b) [default: $YAGURA_RUN_DIR, else lab host a if $YAGURA_LAB is set, else /run/yagura]
    #[arg(long, global = true, value_name = "NAME")]
    host: Option<String>,
    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon that manages this host's VMs
    Daemon {
        /// Daemon config file [default: /etc/yagura/daemon.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Validate the config file and exit, without starting the daemon
        #[arg(long)]
        check: bool,
    },
    /// Start, adopt, inspect and stop VMs
    #[command(subcommand)]
    Vm(vm::Command),
    /// Run an unmodified eBPF tool on the host, against a guest's kernel
    Bpf(bpf::Args),
    /// Inspect standing tools: the eBPF tools that the daemon keeps running for each VM
    #[command(subcommand)]
    Tool(tool::Command),
    /// Trace a guest's program executions, file opens or TCP connections with built-in eBPF
    /// programs
    Trace(trace::Args),
    /// List guest processes by reading guest RAM, with no agent in the guest
    Ps(inspect::Ps),
    /// Show a live, sortable list of the processes in all VMs
    Top,
    /// Show what a guest's memory is used for
    Mem(inspect::Target),
    /// Print a guest's kernel log from its RAM, even if the guest has hung or panicked
    Dmesg(inspect::Target),
    /// Live-migrate a VM to another host, optionally splitting its RAM between that host and page
    /// stores
    Migrate(Box<migrate::Migrate>),
    /// Migrate every running VM and libvirt domain off this host, and split those that fit on no
    /// destination
    Evacuate(evacuate::Args),
    /// Change how much of a split VM's RAM stays on this host, while the VM runs
    Keep(keep::Args),
    /// Fetch all of a split VM's memory from its page stores back into the host's RAM
    Unsplit(migrate::Unsplit),
    /// List, wait for and cancel the daemon's background jobs, such as migrations
    #[command(subcommand)]
    Job(migrate::Command),
    /// Schedule guest processes across VMs according to a policy
    #[command(subcommand)]
    Sched(sched::Command),
    /// Suspend a guest process until `yagura release` resumes it
    Hold(sched::Target),
    /// Resume a guest process that `yagura hold` suspended
    Release(sched::Target),
    /// Monitor a guest's kernel from the host for tampering and hangs, and optionally repair or
    /// reboot the guest
    #[command(subcommand)]
    Watch(watch::Command),
    /// Run and manage page stores: the servers that keep the part of a split VM's RAM that is not
    /// on its host
    #[command(subcommand)]
    Store(store::Command),
    /// Prepare this host for migration: its certificates, its page store and its list of other
    /// hosts. Run it on the first host, and then run the command that it prints on each other host
    Setup(setup::Args),
    /// Issue the certificate with which a host or page store authenticates to the others
    Enrol(enrol::Args),
    /// Revoke the certificates of a host or page store
    Revoke(enrol::Revoke),
    /// Print the path of the shim, the LD_PRELOAD library that forwards a tool's eBPF calls to the
    /// VM named in $YAGURA_VM
    ShimPath,
    /// Print the path of the guest proxy, the program to copy into a guest so that the host can run
    /// eBPF tools against it
    ProxyPath,
    /// Print cloud-init user data that installs Yagura's guest proxy as a systemd service
    CloudInit,
    /// Check which features work on this host and on a VM, and suggest fixes for those that do not
    Doctor(doctor::Args),
    /// Run disposable hosts, page stores and guests on this machine, in the directory $YAGURA_LAB
    #[command(subcommand)]
    Lab(lab::Command),
    /// Run a demonstration that boots disposable guests, then traces, schedules and migrates them
    Demo,
    /// Internal: run the keeper, which cleans up if the daemon dies
    #[command(hide = true)]
    Keeper {
        /// The daemon's state directory
        state_dir: PathBuf,
    },
    /// Internal: generate the man pages, shell completions and command reference
    #[command(hide = true)]
    Manual {
        /// Directory to write to, laid out like /usr/share
        share: PathBuf,
    },
    /// Internal: report the CPU time of an opaque guest's processes to the daemon
    #[command(hide = true)]
    Meter,
    /// Internal: run a watch's checks in an isolated process
    #[command(hide = true)]
    Monitor,
    /// Internal: run the part of `yagura trace` that loads the eBPF programs
    #[command(hide = true)]
    Probe {
        /// Kind of event to trace
        topic: trace::Topic,
    },
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        // A broken pipe only means that the reader has seen enough, so print nothing.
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
        Command::Evacuate(args) => block_on(evacuate::run(args, &run_dir()?, format))?,
        Command::Keep(args) => block_on(keep::run(args, &run_dir()?, format))?,
        Command::Unsplit(args) => block_on(migrate::unsplit(args, &run_dir()?, format))?,
        Command::Job(command) => block_on(migrate::job(command, &run_dir()?, format))?,
        Command::Sched(command) => block_on(sched::run(command, &run_dir()?, format))?,
        Command::Hold(target) => {
            block_on(sched::hold_or_release(target, true, &run_dir()?, format))?
        }
        Command::Release(target) => {
            block_on(sched::hold_or_release(target, false, &run_dir()?, format))?
        }
        Command::Watch(command) => block_on(watch::run(command, &run_dir()?, format))?,
        Command::Store(command) => store::run(command, &run_dir()?, format)?,
        Command::Setup(args) => setup::run(args, format)?,
        Command::Enrol(args) => enrol::run(args, format)?,
        Command::Revoke(args) => enrol::revoke(args, format)?,
        Command::ShimPath => print_path(embedded::shim_path()?)?,
        Command::ProxyPath => print_path(embedded::proxy_path()?)?,
        Command::CloudInit => cloud_init::print()?,
        Command::Doctor(args) => doctor::run(args, &run_dir()?, format)?,
        Command::Lab(command) => return lab::run(command, format),
        Command::Demo => demo::run()?,
        Command::Keeper { state_dir } => block_on(yagura_daemon::run_keeper(&state_dir))?,
        Command::Monitor => yagura_watchdog::monitor::serve_process(embedded::MICRO_VM),
        Command::Meter => match yagura_probes::run_meter(io::stdout().lock())? {},
    }
    Ok(ExitCode::SUCCESS)
}

fn run_dir(host: Option<&str>) -> Result<PathBuf> {
    let dir = match (host, endpoints::dir_from_env("YAGURA_LAB")) {
        (None, _) => endpoints::default_run_dir(),
        (Some(path), _) if path.contains('/') => path.into(),
        (Some(host), Some(lab)) if yagura_lab::HOSTS.contains(&host) => {
            endpoints::lab_run_dir(&lab, host)
        }
        (Some(host), _) => {
            bail!(
                "--host {host}: this option selects only a daemon on this machine. Give its run directory, or with $YAGURA_LAB set, a lab host (a or b). For another machine, run yagura there."
            )
        }
    };
    Ok(std::path::absolute(dir)?)
}

fn check_config(config: Option<PathBuf>) -> Result<()> {
    let config = yagura_daemon::Config::load(config.as_deref())?;
    for (name, line) in config.tool_lines() {
        let parsed =
            Cli::try_parse_from(["yagura".into()].into_iter().chain(line)).map_err(|error| {
                let error = error.to_string();
                let why = error.split("\n\nUsage").next().unwrap_or_default();
                let why = why.split("\n\nFor more information").next().unwrap_or_default();
                anyhow::anyhow!(
                    "[[tool]] {name:?}: invalid options: {}\nCorrect `options` in the daemon's \
                 config. `yagura bpf --help` lists them.",
                    why.trim_start_matches("error: ")
                )
            })?;
        if let Command::Bpf(args) = parsed.command {
            args.find_program().map_err(|error| anyhow::anyhow!("[[tool]] {name:?}: {error}"))?;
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
    let commands = yagura_daemon::Commands { meter, monitor, yagura: self_command };
    let outcome = runtime.block_on(yagura_daemon::run(config, keeper, commands));
    // Do not wait for handshakes with guests that are not responding.
    runtime.shutdown_background();
    Ok(outcome?)
}

/// The running executable, even if an upgrade has replaced its file.
const SELF_EXE: &str = "/proc/self/exe";

fn self_command() -> std::process::Command {
    let mut command = std::process::Command::new(SELF_EXE);
    command.arg0("yagura");
    command
}

fn monitor() -> std::process::Command {
    let mut command = self_command();
    command.arg("monitor");
    command
}

fn meter(run_dir: &Path, vm: &str) -> std::process::Command {
    let mut command = self_command();
    command.arg("--host").arg(run_dir).args(["bpf", vm, "--copy", "--", SELF_EXE, "meter"]);
    command.env(yagura_forward::names::SPARING, "1");
    command
}

/// Reads a file that the user has named.
fn read_file(file: &Path) -> Result<Vec<u8>> {
    yagura_wire::file::read(file).map_err(|error| {
        anyhow::anyhow!("{}: {}", file.display(), yagura_wire::os_error::with_remedy(&error))
    })
}

/// Runs a client command's future on this thread.
fn block_on<T, E: Into<anyhow::Error>>(future: impl Future<Output = Result<T, E>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future);
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    outcome.map_err(Into::into)
}
