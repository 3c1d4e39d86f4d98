//! `yagura vm adopt` and `forget`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;
use yagura_api::{AdoptVmRequest, Adoption, Client, Error, ForgetVmRequest};

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Name or UUID of a running libvirt domain. With --qmp, the name to give the VM
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    name: Option<String>,
    /// Adopt every running libvirt domain
    #[arg(long)]
    all: bool,
    /// Adopt a QEMU process that libvirt does not manage, through this QMP socket. No other program
    /// may use the socket
    #[arg(long, value_name = "SOCKET", conflicts_with_all = ["all", "connect", "proxy"])]
    qmp: Option<PathBuf>,
    /// URI of the local libvirt daemon, such as qemu:///system [default: `libvirt` in the daemon's
    /// config]
    #[arg(long, value_name = "URI")]
    connect: Option<String>,
    /// Hot-plug a virtio-serial port for talking to Yagura's guest proxy, unless the VM already has
    /// that port or a vsock device
    #[arg(long)]
    link: bool,
    /// Install Yagura's proxy in the guest through qemu-guest-agent, and keep it running. Implies
    /// --link
    #[arg(long)]
    proxy: bool,
    /// Report which VMs could be adopted, without adopting any
    #[arg(long)]
    dry_run: bool,
}

pub async fn adopt(mut client: Client, args: Args, format: Format) -> Result<()> {
    let Args { name, all, qmp, connect, link, proxy, dry_run } = args;
    let qmp = qmp.map(std::path::absolute).transpose()?.map(|path| path.display().to_string());
    let request = AdoptVmRequest { name, qmp, libvirt: connect, link, proxy, dry_run };
    let adoptions = client.adopt_vm(request).await.map_err(Error::from)?.into_inner().adoptions;
    let line = |Adoption { name, unshared, .. }: &Adoption| {
        let state = if dry_run { "can be adopted" } else { "is adopted" };
        match unshared {
            None => format!("{name} {state}"),
            Some(why) => format!(
                "{name} {state}; {why}, so the daemon copies eBPF buffers for tools (see `yagura doctor {name}`)"
            ),
        }
    };
    let lines: Vec<_> = adoptions.iter().filter(|one| one.adopted).map(line).collect();
    match &adoptions[..] {
        [one] if !all && one.adopted => format.report(one, &lines[0])?,
        _ if all && lines.is_empty() => format.report(&adoptions, "nothing to adopt")?,
        _ if all => format.report(&adoptions, lines.join("\n"))?,
        _ => {}
    }
    let problems: Vec<_> = adoptions.iter().filter_map(|one| one.problem.as_deref()).collect();
    if !problems.is_empty() {
        bail!("{}", problems.join("\nyagura: "));
    }
    Ok(())
}

pub async fn forget(mut client: Client, name: String, format: Format) -> Result<()> {
    let forgotten = client.forget_vm(ForgetVmRequest { name: name.clone() }).await;
    let warnings = forgotten.map_err(Error::from)?.into_inner().warnings;
    warnings.iter().for_each(|warning| eprintln!("yagura: {warning}"));
    format.report(
        &json!({ "name": name, "warnings": warnings }),
        format!("{name} is no longer managed by Yagura"),
    )
}
