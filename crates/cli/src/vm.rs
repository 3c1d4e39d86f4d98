//! `yagura vm`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde_json::json;
use yagura_api::{
    Error, ListVmsRequest, ResolveRequest, ShowVmRequest, StartVmRequest, StopVmRequest, Vm,
};
use yagura_qemu::files::Size;

use crate::output::{Format, table};
use crate::{adopt, console};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the VM that a file describes
    Start {
        #[arg(value_name = "FILE.toml")]
        file: PathBuf,
    },
    /// Take on a running libvirt domain, or any QEMU, without restarting it
    Adopt(adopt::Args),
    /// Leave an adopted VM as it was
    Forget { vm: String },
    /// List this host's VMs
    List,
    /// Show one VM
    Show { vm: String },
    /// Join a VM's serial console; Ctrl-] leaves it
    Console(console::Args),
    /// Shut a VM down, and remove all that the daemon keeps for it
    Stop {
        vm: String,
        /// How long the guest gets to shut down before it is cut off
        #[arg(long, value_name = "SECONDS", default_value_t = 30)]
        timeout: u32,
        /// Cut the guest off at once
        #[arg(long, conflicts_with = "timeout")]
        force: bool,
    },
    /// Settle a migration whose other host is gone for good. If its copy runs too, the disks are spoilt
    #[command(group = clap::ArgGroup::new("verdict").required(true))]
    Resolve {
        vm: String,
        /// Run the copy on this host
        #[arg(long, group = "verdict")]
        keep: bool,
        /// Discard the copy on this host
        #[arg(long, group = "verdict")]
        discard: bool,
    },
}

pub async fn run(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    match command {
        Command::Start { file } => {
            let contents =
                yagura_wire::file::read(&file).map_err(|e| anyhow!("{}: {e}", file.display()))?;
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
            let how = if keep { "belongs to this host" } else { "has been discarded here" };
            format.report(&json!({ "name": vm, "kept": keep }), format!("{vm} {how}"))
        }
        Command::Console(args) => console::run(client, args).await,
        Command::Stop { vm, timeout, force } => {
            let grace_ms = if force { 0 } else { timeout.saturating_mul(1000) };
            let request = StopVmRequest { name: vm.clone(), grace_ms };
            let forced = client.stop_vm(request).await.map_err(Error::from)?.get_ref().forced;
            let how = if forced { "was cut off" } else { "has stopped" };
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
        format!("keeps {}; {remote} in {stores}; protects {}", Size(keep), paging.protect())
    };
    let copies = |replicas| {
        let remarks = [
            (paging.short_bytes, ", but fewer of"),
            (paging.unverified_bytes, "; still checking those of"),
            (paging.unreadable_bytes, "; none can be read of"),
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
