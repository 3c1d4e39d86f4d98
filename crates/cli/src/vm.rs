//! `yagura vm`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use yagura_api::{
    Error, ListVmsRequest, ResolveRequest, ShowVmRequest, StartVmRequest, StopVmRequest, Vm,
};
use yagura_config::Size;

use crate::output::{Format, table};
use crate::{adopt, console};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a new QEMU VM from a TOML definition file
    Start {
        /// VM file that defines the VM's memory, CPUs, disks and networks
        #[arg(value_name = "FILE.toml")]
        file: PathBuf,
    },
    /// Start managing a running libvirt domain or QEMU process, without restarting it
    Adopt(adopt::Args),
    /// Stop managing an adopted VM and undo what adoption added. The VM keeps running
    Forget {
        /// Name of the adopted VM
        vm: String,
    },
    /// List the VMs that Yagura manages on this host
    List,
    /// Show a VM's state, memory, paging, guest proxy and attached tools
    Show {
        /// Name of the VM
        vm: String,
    },
    /// Connect to a VM's serial console. Press Ctrl-] to disconnect
    Console(console::Args),
    /// Shut a VM down, and delete the daemon's state for it. Disk images are kept
    Stop {
        /// Name of the VM
        vm: String,
        /// Seconds to wait for the guest to shut down before powering it off
        #[arg(long, value_name = "SECONDS", default_value_t = 30)]
        timeout: u32,
        /// Power the VM off immediately, without a guest shutdown
        #[arg(long, conflicts_with = "timeout")]
        force: bool,
    },
    /// Resolve an interrupted migration when the other host is permanently gone, or has rebooted
    /// and cannot tell whether its copy ran. If the VM runs on both hosts, its disks will be
    /// corrupted
    #[command(group = clap::ArgGroup::new("verdict").required(true))]
    Resolve {
        /// Name of the VM whose migration was interrupted
        vm: String,
        /// Resume this host's copy of the VM. Safe only if the other host's copy is not running,
        /// and has not written to the disks since the switchover
        #[arg(long, group = "verdict")]
        keep: bool,
        /// Discard this host's copy of the VM. If no other copy runs, the VM can then be booted
        /// afresh from its disks. On the source, this also undefines a libvirt domain
        #[arg(long, group = "verdict")]
        discard: bool,
    },
}

pub async fn run(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    match command {
        Command::Start { file } => {
            let contents = crate::read_file(&file)?;
            let path = std::path::absolute(&file)?.display().to_string();
            let vm =
                client.start_vm(StartVmRequest { path, contents }).await.map_err(Error::from)?;
            format.report(vm.get_ref(), started(vm.get_ref()))
        }
        Command::Adopt(args) => adopt::adopt(client, args, format).await,
        Command::Forget { vm } => adopt::forget(client, vm, format).await,
        Command::List => {
            let vms =
                client.list_vms(ListVmsRequest {}).await.map_err(Error::from)?.into_inner().vms;
            format.report(&vms, list(&vms))
        }
        Command::Show { vm: name } => {
            let vm = client.show_vm(ShowVmRequest { name }).await.map_err(Error::from)?;
            format.report(vm.get_ref(), show(vm.get_ref()))
        }
        Command::Resolve { vm, keep, .. } => {
            client.resolve(ResolveRequest { name: vm.clone(), keep }).await.map_err(Error::from)?;
            let how = if keep { "is kept on this host" } else { "has been discarded on this host" };
            format.report(&json!({ "name": vm, "kept": keep }), format!("{vm} {how}"))
        }
        Command::Console(args) => console::run(client, args).await,
        Command::Stop { vm, timeout, force } => {
            let grace_ms = if force { 0 } else { timeout.saturating_mul(1000) };
            let request = StopVmRequest { name: vm.clone(), grace_ms };
            let forced = client.stop_vm(request).await.map_err(Error::from)?.get_ref().forced;
            let how = if forced { "was powered off" } else { "has stopped" };
            format.report(&json!({ "name": vm, "forced": forced }), format!("{vm} {how}"))
        }
    }
}

fn accel(vm: &Vm) -> String {
    match (&*vm.accel, &vm.accel_reason) {
        ("kvm", _) => "KVM".into(),
        (_, None) => "emulation".into(),
        (_, Some(reason)) => format!("emulation ({reason})"),
    }
}

pub fn started(vm: &Vm) -> String {
    format!("{} is running under {}", vm.name, accel(vm))
}

fn list(vms: &[Vm]) -> String {
    let row = |vm: &Vm| {
        let proxy = vm.proxy.as_ref().filter(|proxy| proxy.connected);
        [
            vm.name.clone(),
            vm.state.clone(),
            vm.cpus.to_string(),
            Size(vm.memory_bytes).to_string(),
            vm.accel.clone(),
            proxy.map_or("-", |proxy| &proxy.link).into(),
            proxy.map_or("-", |proxy| proxy.kernel()).into(),
        ]
    };
    let head = ["NAME", "STATE", "CPUS", "MEMORY", "ACCEL", "PROXY", "KERNEL"].map(String::from);
    table([head].into_iter().chain(vms.iter().map(row)))
}

fn show(vm: &Vm) -> String {
    let (proxy, paging) =
        (vm.proxy.clone().unwrap_or_default(), vm.paging.clone().unwrap_or_default());
    let tools = format!("{}, mapping {}", proxy.tools, Size(proxy.pinned_bytes));
    let split = |keep| {
        let (remote, stores) = (Size(paging.remote_bytes), paging.stores.join(", "));
        format!(
            "keeps up to {} on this host; {remote} in {stores}; protection: {}",
            Size(keep),
            paging.protect()
        )
    };
    let copies = |replicas| {
        let remarks = [
            (paging.short_bytes, "; too few replicas for"),
            (paging.unverified_bytes, "; replicas not yet verified for"),
            (paging.unreadable_bytes, "; no readable replica for"),
        ];
        let remarks = remarks.into_iter().filter(|(bytes, _)| *bytes > 0);
        remarks.fold(format!("{replicas} of each page"), |text, (bytes, words)| {
            format!("{text}{words} {}", Size(bytes))
        })
    };
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let waited = now.saturating_sub(paging.stalled_since());
    let rows = [
        ("name", Some(vm.name.clone())),
        ("state", Some(vm.state.clone())),
        ("because", vm.detail.clone()),
        ("adopted from", vm.owner.clone()),
        ("uuid", vm.uuid.clone()),
        ("cpus", Some(vm.cpus.to_string())),
        (
            "memory",
            Some(format!("{}, {} resident", Size(vm.memory_bytes), Size(paging.resident_bytes))),
        ),
        ("split", paging.keep_bytes.map(split)),
        (
            "paging",
            paging.keep_bytes.map(|_| {
                let (ins, outs, uploads) = (paging.page_ins, paging.page_outs, paging.page_uploads);
                format!("{ins} pages in, {outs} out, of which {uploads} were uploaded")
            }),
        ),
        ("copies", paging.replicas.map(copies)),
        (
            "bad copies",
            (paging.bad_copies > 0).then(|| format!("{} found so far", paging.bad_copies)),
        ),
        ("stores", Some(paging.problems.join("; ")).filter(|problems| !problems.is_empty())),
        ("stalled", paging.stall.as_ref().map(|why| format!("for {waited} s: {why}"))),
        ("runs under", Some(accel(vm))),
        ("qemu pid", vm.qemu_pid.map(|pid| pid.to_string())),
        ("ram file", vm.ram_file.clone()),
        ("link", Some(proxy.link)),
        ("proxy", proxy.version.or(proxy.problem)),
        ("kernel", proxy.kernel),
        ("tools", proxy.connected.then_some(tools)),
    ];
    table(rows.into_iter().filter_map(|(key, value)| Some([key.into(), value?])))
}
