//! `yagura bpf`: runs the tool with our stdio, forwards signals to it, and exits with its status.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};
use goblin::elf::program_header::PT_INTERP;
use goblin::elf::{Elf, ProgramHeader};
use nix::unistd::{Gid, Uid};
use yagura_api::AwaitProxyRequest;
use yagura_forward::{CARRIER, backstop, names};
use yagura_sandbox::{Broker, Sandbox, User, continue_in_child, run_client};
use yagura_wire::endpoints::TOOL_SOCKET;
use yagura_wire::tables::tools;

use crate::{block_on, embedded};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Name of the VM whose kernel the tool runs against. The guest must run Yagura's proxy
    vm: String,
    /// How to intercept the tool's system calls [default: auto, the fastest method that misses
    /// none]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "rewrite", "zpoline", "trap", "preload"])]
    hook: Option<String>,
    /// Copy ring buffers and arrays over the connection to the guest instead of mapping them.
    /// Slower, but the tool gets no access to guest RAM
    #[arg(long)]
    copy: bool,
    /// Look up this absolute path, and everything below it, in the guest. Can be repeated
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    guest_path: Vec<PathBuf>,
    /// Look up this absolute path, and everything below it, on the host. Can be repeated
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    host_path: Vec<PathBuf>,
    /// Hide this absolute path, and everything below it, from the tool. Can be repeated
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    hide: Vec<PathBuf>,
    /// Show the tool a private, empty directory in place of this existing host directory. Can be
    /// repeated
    #[arg(long, value_name = "DIR", value_parser = existing_dir)]
    scratch: Vec<PathBuf>,
    /// Show the tool the guest's wall-clock time. This is the default
    #[arg(long)]
    guest_time: bool,
    /// Show the tool the host's wall-clock time instead of the guest's
    #[arg(long, conflicts_with = "guest_time")]
    host_time: bool,
    /// Print the tool's syslog messages on standard output, and kill the tool when standard output
    /// is no longer read
    #[arg(long)]
    syslog: bool,
    /// Log on standard error whether each system call goes to the guest or the host, and why
    #[arg(long)]
    explain: bool,
    /// User to run the tool as. Only root can use this option [default: for root, a user ID
    /// reserved for the VM; otherwise the caller]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Let the tool use the host's network [default: only a private loopback interface]
    #[arg(long)]
    network: bool,
    /// Run the tool without the sandbox, with your own privileges and namespaces
    #[arg(long, conflicts_with_all = ["user", "scratch", "syslog"])]
    no_sandbox: bool,
    /// Internal: run a tool that the shim was preloaded into, with the caller's user and network,
    /// and return when its first process exits
    #[arg(long, hide = true)]
    drop_in: bool,
    /// The eBPF tool to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn absolute(path: &str) -> Result<PathBuf> {
    ensure!(
        path.starts_with('/') && !path.contains(':'),
        "the path must be absolute and must not contain a colon"
    );
    Ok(path.into())
}

fn existing_dir(path: &str) -> Result<PathBuf> {
    let path = absolute(path)?;
    ensure!(path.is_dir(), "the path is not an existing directory. Create the directory first.");
    Ok(path)
}

impl Args {
    /// Arguments for running one of Yagura's hidden subcommands as the tool. Uses the running
    /// executable, even if an upgrade has replaced its file.
    pub fn for_self_command(vm: String, copy: bool, words: &[&str]) -> Self {
        let command = ["/proc/self/exe"].iter().chain(words).map(OsString::from).collect();
        Self { vm, copy, command, ..Self::default() }
    }

    /// Fails if the tool's program is not installed.
    pub fn find_program(&self) -> Result<PathBuf> {
        let name = &self.command[0];
        yagura_lab::find_program(name).ok_or_else(|| {
            anyhow!(
                "{}: command not found. Install it on this host, or give its path.",
                name.display()
            )
        })
    }

    fn tool(&self, program: &Path, shim: &Path) -> Result<Command> {
        let name = program.display();
        let metadata = program.metadata().map_err(|error| anyhow!("{name}: {error}"))?;
        let is_setuid_to_other_user =
            metadata.mode() & 0o4000 != 0 && metadata.uid() != rustix::process::getuid().as_raw();
        ensure!(
            !is_setuid_to_other_user,
            "cannot run {name}: it is set-user-ID, so Yagura's shim library cannot be preloaded \
             into it. If it is sudo, put it before `yagura bpf` instead. Otherwise run a copy of \
             the program that is not set-user-ID."
        );
        let mut command = Command::new(program);
        if is_static(program) == Some(true) {
            command = Command::new(CARRIER);
            command.env(names::LOAD, program);
        }
        let preload =
            [shim.into()].into_iter().chain(env::var_os("LD_PRELOAD")).collect::<Vec<OsString>>();
        command.arg0(&self.command[0]).args(&self.command[1..]);
        command.env("LD_PRELOAD", preload.join(OsStr::new(":"))).env(names::VM, &self.vm);
        command.envs(self.hook.iter().map(|hook| (names::HOOK, hook)));
        let switches = [
            (names::COPY, self.copy),
            (names::EXPLAIN, self.explain),
            (names::HOST_TIME, self.host_time),
            (names::NO_SANDBOX, self.no_sandbox),
        ];
        command.envs(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| (name, "1")));
        let host_paths = [&self.host_path[..], &self.scratch].concat();
        for (name, paths) in [
            (names::GUEST_PATHS, &self.guest_path),
            (names::HOST_PATHS, &host_paths),
            (names::HIDDEN_PATHS, &self.hide),
        ] {
            command.envs((!paths.is_empty()).then_some((name, env::join_paths(paths)?)));
        }
        Ok(command)
    }

    fn user(&self, vm_user_id: Option<u32>) -> Result<Option<User>> {
        if !rustix::process::geteuid().is_root() {
            ensure!(
                self.user.is_none(),
                "only root can use --user. Run the command as root, or leave the option out."
            );
            return Ok(None);
        }
        if self.drop_in {
            return Ok(Some(User { uid: Uid::from_raw(0), gid: Gid::from_raw(0) }));
        }
        let Some(name) = &self.user else {
            let id = vm_user_id.context("cannot choose a user for the tool: the running daemon is older than this command. Restart the daemon, or pass --user.")?;
            return Ok(Some(User { uid: Uid::from_raw(id), gid: Gid::from_raw(id) }));
        };
        let account = nix::unistd::User::from_name(name)?;
        let account = account.with_context(|| {
            format!(
                "--user {name}: no such user on this host. Give an existing account, or leave \
                 the option out."
            )
        })?;
        Ok(Some(User { uid: account.uid, gid: account.gid }))
    }
}

pub fn run(args: Args, run_dir: &Path) -> Result<ExitCode> {
    let name = &args.command[0];
    let Ok(program) = args.find_program().inspect_err(|error| eprintln!("yagura: {error}")) else {
        return Ok(127.into());
    };
    let shim = if args.no_sandbox { embedded::shim_path()? } else { yagura_sandbox::SHIM.into() };
    let mut command = args.tool(&program, &shim)?;
    // The shim would report a missing proxy too, but only at the tool's first forwarded call.
    let proxy = block_on(async {
        let request = AwaitProxyRequest {
            name: args.vm.clone(),
            timeout_ms: 0,
            for_tool: true,
            clocks: true,
        };
        Ok::<_, yagura_api::Error>(yagura_api::connect(run_dir).await?.await_proxy(request).await?)
    })?
    .into_inner();
    command.env(names::KERNEL, proxy.kernel());
    let clocks = proxy.clocks.unwrap_or_default();
    command.env(names::TIME_SHIFT, clocks.realtime_ns.to_string());
    // The shim installs this filter too, but may never get to run in some programs.
    backstop::install().map_err(|e| {
        anyhow!(
            "cannot install the seccomp filter that keeps the tool's eBPF calls from the host's \
             kernel: {e}. Run the tool on Linux 5.14 or later with CONFIG_SECCOMP_FILTER, outside \
             any container or sandbox that forbids seccomp."
        )
    })?;
    if args.no_sandbox {
        eprintln!(
            "yagura: {}: {}",
            program.display(),
            command.env("YAGURA_RUN_DIR", run_dir).exec()
        );
        return Ok(126.into());
    }

    command.env(names::BROKER, yagura_sandbox::BROKER);
    let real_program = program.canonicalize()?;
    let tool = tools::find(&real_program);
    let client_of = tool.filter(|tool| tool.is_client(&real_program, &args.command[1..]));
    let (user, broker) = (
        args.user(proxy.tool_user_id)?,
        Broker { daemon: run_dir.join(TOOL_SOCKET), vm: args.vm, copy: args.copy },
    );
    let files = args.command[1..].iter().map(PathBuf::from).filter(|word| word.is_file());
    let exposed_paths = args.host_path.iter().cloned().chain([program]).chain(files).collect();
    let run = || {
        if let Some(tool) = client_of
            && let Some(status) = run_client(&broker, tool.program, &command, name)?
        {
            return Ok(status);
        }
        let sandbox = Sandbox {
            user,
            shim: embedded::SHIM,
            instance: tool.filter(|_| client_of.is_none()).map(|tool| tool.program),
            program: real_program,
            early_status: args.drop_in.then(continue_in_child).transpose()?,
            clock_shifts: [clocks.monotonic_ns, clocks.boottime_ns],
            exposed_paths,
            scratch: args.scratch,
            syslog: args.syslog,
            network: args.network || args.drop_in,
            broker,
        };
        sandbox.run(command)
    };
    let ended = run().map_err(|error| eprintln!("yagura: {error}"));
    ended.map_or(Ok(126.into()), |status| yagura_sandbox::exit_with_status(status))
}

/// `None` for a script, or anything else that is not ELF.
fn is_static(program: &Path) -> Option<bool> {
    let mut head = Vec::new();
    io::copy(&mut io::Read::take(File::open(program).ok()?, 4096), &mut head).ok()?;
    let header = Elf::parse_header(&head).ok()?;
    let context = goblin::container::Ctx::new(header.container().ok()?, header.endianness().ok()?);
    let segments =
        ProgramHeader::parse(&head, header.e_phoff as usize, header.e_phnum.into(), context);
    Some(!segments.ok()?.iter().any(|segment| segment.p_type == PT_INTERP))
}
