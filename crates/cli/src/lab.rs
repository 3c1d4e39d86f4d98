//! `yagura lab`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;
use yagura_lab::{Guest, Lab, Link};

use crate::console::Filter;
use crate::output::{Format, table};
use crate::{block_on, embedded, vm};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Boot a guest in the lab, first starting the lab's hosts and page stores if they are not
    /// running
    Up(Box<Up>),
    /// Run a command as root in a lab guest's busybox shell
    Sh {
        /// Name of the lab guest
        name: String,
        /// Shell command to run in the guest
        #[arg(last = true, required = true, value_name = "SHELL-COMMAND")]
        command: Vec<OsString>,
    },
    /// List the lab's hosts and page stores, with their PIDs and addresses
    Status,
    /// Restart a lab host or page store that has exited
    Start {
        /// Name of the host or page store: a, b, s1 or s2
        node: String,
    },
    /// Stop all of the lab's guests, hosts and page stores, and delete their files
    Down,
    /// Internal: run the helper process of a lab guest
    #[command(hide = true)]
    Helper {
        /// Serve the guest's vhost-user vsock device
        #[arg(long)]
        vsock: bool,
        /// The guest's directory in the lab
        dir: PathBuf,
    },
    /// Internal: take the lab down when its owner process exits
    #[command(hide = true)]
    Janitor {
        /// PID of the process to wait for
        owner: u32,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LinkArg {
    Vsock,
    VhostUser,
    Serial,
    Tcp,
    None,
}

#[derive(clap::Args)]
pub struct Up {
    /// Name to give the new guest
    name: String,
    /// Guest kernel: a version of Debian's cloud kernel, or a Debian kernel package. Separate the
    /// files with commas if the kernel comes in several packages [default: 6.1, or 6.12 if apt has
    /// no 6.1]
    #[arg(long, value_name = "6.1|6.12|FILE.deb")]
    kernel: Option<String>,
    /// Number of vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u16>,
    /// Size of the guest's RAM, with a unit [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// QEMU machine type [default: pc]
    #[arg(long, value_parser = ["pc", "q35"])]
    machine: Option<String>,
    /// Arguments to add to the guest kernel's command line. Can be repeated
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// Copy a host program and its libraries into the guest, onto its PATH. Can be repeated
    #[arg(long, value_name = "PROGRAM")]
    with: Vec<PathBuf>,
    /// Copy a host file or directory to the same path in the guest. Can be repeated
    #[arg(long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// Load an additional kernel module in the guest. Can be repeated
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Transport between the host and Yagura's proxy in the guest
    #[arg(long, value_enum, default_value = "vsock")]
    link: LinkArg,
    /// Do not start Yagura's proxy in the guest
    #[arg(long)]
    no_proxy: bool,
    /// Have the daemon add Yagura's proxy to the initrd, like the `proxy` key of a VM file. With
    /// `outside`, the guest's init runs in a PID namespace that hides the proxy
    #[arg(long, value_parser = ["initramfs", "outside"], conflicts_with = "no_proxy")]
    deliver: Option<String>,
    /// How to hold (suspend) guest processes: through the proxy in the guest, or by writing to
    /// guest memory [default: proxy]
    #[arg(long, value_parser = ["proxy", "memory"])]
    hold: Option<String>,
    /// Never read the guest's RAM from the host, as if the RAM were encrypted
    #[arg(long)]
    opaque: bool,
    /// Start the guest even if the host's RAM directory lacks room for all of the guest's memory
    #[arg(long)]
    overcommit: bool,
    /// Take the whole lab down when the process with this PID exits
    #[arg(long, value_name = "PID")]
    owner: Option<u32>,
    /// Arguments to add to QEMU's command line
    #[arg(last = true, value_name = "QEMU-ARGS")]
    qemu_args: Vec<String>,
}

impl Up {
    fn guest(self) -> Guest {
        let default = Guest::named(&self.name);
        Guest {
            name: self.name,
            kernel: self.kernel,
            cpus: self.cpus.unwrap_or(default.cpus),
            memory: self.memory.unwrap_or(default.memory),
            machine: self.machine.unwrap_or(default.machine),
            append: self.append.join(" "),
            with: self.with,
            files: self.file,
            modules: self.module,
            link: match self.link {
                LinkArg::Vsock => Link::Vsock,
                LinkArg::VhostUser => Link::VhostUser,
                LinkArg::Serial => Link::Serial,
                LinkArg::Tcp => Link::Tcp,
                LinkArg::None => Link::None,
            },
            proxy: !self.no_proxy,
            deliver: self.deliver,
            hold: self.hold.unwrap_or(default.hold),
            opaque: self.opaque,
            overcommit: self.overcommit,
            qemu_args: self.qemu_args,
        }
    }
}

pub fn run(command: Command, format: Format) -> Result<ExitCode> {
    let lab = Lab::from_env;
    match command {
        Command::Up(up) => {
            let owner = up.owner;
            let vm = block_on(lab()?.up(&up.guest(), embedded::GUEST, owner))?;
            format.report(&vm, vm::started(&vm))?;
        }
        Command::Sh { name, command } => {
            let command = command.join(" ".as_ref()).into_encoded_bytes();
            let status =
                lab()?.sh(&name, &command, filtered(io::stdout()), filtered(io::stderr()))?;
            return Ok((status as u8).into());
        }
        Command::Status => {
            let nodes = lab()?.status();
            let json: Vec<_> = nodes
                .iter()
                .map(|n| json!({ "name": n.name, "pid": n.pid, "address": n.address }))
                .collect();
            let rows = (nodes.iter()).map(|node| {
                [
                    node.name.into(),
                    node.pid.map_or("dead".into(), |pid| pid.to_string()),
                    node.address.clone(),
                ]
            });
            let text =
                table([["NODE", "PID", "ADDRESS"].map(String::from)].into_iter().chain(rows));
            format.report(&json!({ "nodes": json }), text)?;
        }
        Command::Start { node } => block_on(lab()?.start(&node))?,
        Command::Down => block_on(lab()?.down())?,
        Command::Helper { vsock, dir } => yagura_lab::helper::run(&dir, vsock)?,
        Command::Janitor { owner } => block_on(lab()?.run_janitor(owner))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Filters control sequences out of a guest's output if `out` is a terminal.
fn filtered<W: Write + IsTerminal>(out: W) -> impl Write {
    struct Filtered<W>(W, Option<Filter>);
    impl<W: Write> Write for Filtered<W> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            match &mut self.1 {
                Some(filter) => self.0.write_all(&filter.pass(bytes)).map(|()| bytes.len()),
                None => self.0.write(bytes),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            self.0.flush()
        }
    }
    let filter = out.is_terminal().then(Filter::default);
    Filtered(out, filter)
}
