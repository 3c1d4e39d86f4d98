//! Tries features for real, where that leaves no trace.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::timeout;
use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_guest_ram::{Mode, PAGE, Uffd};
use yagura_vmm::VmmProcess;
use yagura_wire::text::printable;

use super::verdict::{Problem, Verdict};
use crate::host::commands::SelfCommand;
use crate::host::config::Config;
use crate::host::error::Error;
use crate::host::stores;
use crate::vm::heartbeat;
use crate::vm::instance::Vm;

/// A tool first reads the guest's BTF, which takes long on a busy host.
const TOOL_TIMEOUT: Duration = Duration::from_secs(120);

pub const SECURITY_RULES: &str = "Install Yagura's package, which has rules for AppArmor and SELinux, and \
    see the kernel's log for denials";

/// Connects to each of the daemons at these addresses. It blocks.
pub fn hosts<'a>(config: &Config, addresses: impl IntoIterator<Item = &'a String>) -> Verdict {
    let connect = |address: &String| {
        let channel = Channel::connect(address, &config.identity()?, Role::Host);
        channel.map_err(|error| Error::Peer(address.clone(), error))
    };
    let remedy = "Start the daemon on that host, and check its `listen` setting, its \
        certificate and any firewall";
    match addresses.into_iter().map(connect).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Verdict::Untried,
        Ok(_) => Verdict::Works,
        Err(error) => Verdict::No(Problem::new(error, remedy)),
    }
}

/// Asks each store for its free space. It blocks.
pub fn stores(config: &Config) -> Verdict {
    let ask = |address: &String| {
        let stores = stores::connect(config, "doctor", std::slice::from_ref(address), 1);
        stores
            .map_err(|error| error.to_string())?
            .room()
            .map(drop)
            .map_err(|error| error.to_string())
    };
    let asked = config.stores.get().values().try_for_each(ask);
    Verdict::tried(
        asked.err().map(|why| {
            Problem::new(why, "Start that store, or remove it from the daemon's config")
        }),
    )
}

/// Has QEMU make a userfaultfd, as a migration would, but registers no memory with it. It blocks.
pub fn write_tracking(process: &Arc<dyn VmmProcess>, ram_file: &std::path::Path) -> Verdict {
    let attempt = || -> Result<(), Box<dyn std::error::Error>> {
        let mapping = process.clone().ram_mapping(ram_file)?;
        let uffd = Uffd::new(
            mapping.new_private_userfaultfd()?,
            mapping.base(),
            ram_file.metadata()?.len() / PAGE,
        );
        Ok(uffd.enable(Mode::TrapWrites)?)
    };
    Verdict::tried(attempt().err().map(|error| Problem::new(error, SECURITY_RULES)))
}

/// Runs `yagura trace` until it has attached its program. Returns whether it has mapped guest
/// memory.
pub async fn tool(yagura: SelfCommand, vm: &Vm) -> Result<bool, String> {
    let link = vm.wait_for_proxy(Duration::ZERO).await.map_err(|error| error.to_string())?;
    timeout(heartbeat::TIMEOUT, link.confirm()).await.map_err(|_| heartbeat::NO_ANSWER)?;

    let (mut command, before) = (tokio::process::Command::from(yagura()), vm.ram.pins_made());
    command.arg("--host").arg(&vm.config.run_dir).args(["trace", vm.name(), "exec"]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().map_err(|error| error.to_string())?;
    let (output, errors) = child
        .stdout
        .take()
        .zip(child.stderr.take())
        .ok_or("cannot capture the output of `yagura trace`")?;
    let attach = async {
        // It prints its heading once it is attached and can miss no event.
        if let Ok(1..) = BufReader::new(output).read_line(&mut String::new()).await {
            return Ok(vm.ram.pins_made() > before);
        }
        let mut error_output = Vec::new();
        let _ = errors.take(4096).read_to_end(&mut error_output).await;
        Err(printable(String::from_utf8_lossy(&error_output).trim().trim_start_matches("yagura: ")))
    };
    let late = || Err(format!("a tool did not attach within {TOOL_TIMEOUT:?}"));
    timeout(TOOL_TIMEOUT, attach).await.unwrap_or_else(|_| late())
}
