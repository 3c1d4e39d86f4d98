//! Starts the proxy in a running guest, through qemu-guest-agent. No program stays on the guest's
//! disk.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokio::time::{sleep, timeout};
use yagura_libvirt::Domain;
use yagura_vmm::spec::LinkKind;
use yagura_wire::backoff::Backoff;
use yagura_wire::text::printable;

use crate::host::error::{About, Error};
use crate::vm::instance::Vm;

/// Creates and prints a folder from which programs can be executed. Many guests mount /run noexec.
const FIND_FOLDER: &str = r#"for place in /run /dev /var/tmp /tmp; do
    dir=$(mktemp -d "$place/yagura.XXXXXX") || continue
    file=$dir/yagura-proxy
    if echo : >"$file" && chmod 700 "$file" && "$file" 2>/dev/null; then
        printf %s "$dir"
        exit
    fi
    rm -r "$dir"
done
echo "none of /run, /dev, /var/tmp and /tmp allows executing programs" >&2
exit 1"#;
const START: &str = r#""$1/yagura-proxy" detach "$2""#;
const REMOVE: &str = r#"rm "$1/yagura-proxy"; rmdir "$1""#;
/// libvirt garbles a command that does not fit its socket's buffer.
const CHUNK_BYTES: usize = 48 << 10;

const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn require(vm: &Vm) -> Result<&Domain, Error> {
    let unavailable = |why: &str| Error::Delivery(vm.name().into(), why.into());
    let domain = vm.vmm.domain().ok_or_else(|| {
        unavailable(
            "the agent can only be reached through libvirt, and this VM is not a libvirt domain. \
             Copy the file that `yagura proxy-path` names into the guest instead",
        )
    })?;
    match domain.config().await.about(vm.name())?.has_agent {
        true => Ok(domain),
        false => Err(unavailable(
            "the domain has no channel named org.qemu.guest_agent.0. Add one with `virsh edit`",
        )),
    }
}

/// Returns once a proxy answers. Does nothing if one is already running.
pub async fn deliver(vm: &Vm) -> Result<(), Error> {
    let _guard = vm.delivering.lock().await;
    if vm.wait_for_proxy(Duration::from_millis(300)).await.is_ok() {
        return Ok(());
    }
    vm.require_uninhibited()?;
    let domain = require(vm).await?;
    let transport_flag =
        if vm.record().spec.link.kind == LinkKind::Vsock { "--vsock" } else { "--serial" };
    let start = async {
        let dir = shell(domain, FIND_FOLDER, &[]).await?;
        let started = match write(domain, &format!("{dir}/yagura-proxy"), vm.config.proxy).await {
            Ok(()) => shell(domain, START, &[&dir, transport_flag]).await,
            Err(error) => Err(error.to_string()),
        };
        let _ = shell(domain, REMOVE, &[&dir]).await;
        started
    };
    let started =
        timeout(2 * AGENT_TIMEOUT, start).await.unwrap_or(Err("the delivery timed out".into()));
    started.map_err(|why| {
        Error::Delivery(
            vm.name().into(),
            format!(
                "{}. Check that qemu-guest-agent runs in the guest, with guest-exec and the file \
                 commands allowed",
                printable(why.trim())
            ),
        )
    })?;
    vm.wait_for_proxy(AGENT_TIMEOUT / 2).await.map(drop)
}

async fn write(domain: &Domain, path: &str, contents: &[u8]) -> Result<(), yagura_libvirt::Error> {
    let handle =
        domain.agent("guest-file-open", json!({ "path": path, "mode": "w" })).await?.as_i64();
    let fill = async {
        for piece in contents.chunks(CHUNK_BYTES) {
            domain
                .agent(
                    "guest-file-write",
                    json!({ "handle": handle, "buf-b64": BASE64_STANDARD.encode(piece) }),
                )
                .await?;
        }
        Ok(())
    };
    fill.await.and(domain.agent("guest-file-close", json!({ "handle": handle })).await.map(drop))
}

/// Runs a script in the guest. Returns its output, or the reason for its failure.
async fn shell(domain: &Domain, script: &str, arguments: &[&str]) -> Result<String, String> {
    let ask = async |command, arguments| {
        domain.agent(command, arguments).await.map_err(|error| error.to_string())
    };
    let words = [&["-c", script, "sh"], arguments].concat();
    let started =
        ask("guest-exec", json!({ "path": "/bin/sh", "arg": words, "capture-output": true }))
            .await?;
    loop {
        let status = ask("guest-exec-status", json!({ "pid": started["pid"].as_i64() })).await?;
        let text = |key: &str| {
            let bytes = BASE64_STANDARD
                .decode(status[key].as_str().unwrap_or_default())
                .unwrap_or_default();
            String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]).into_owned()
        };
        match (status["exited"] == true, status["exitcode"] == 0) {
            (true, true) => return Ok(text("out-data")),
            (true, false) => {
                return Err(format!("a shell command failed in the guest: {}", text("err-data")));
            }
            _ => sleep(Duration::from_millis(30)).await,
        }
    }
}

/// Stops a proxy that was delivered through the agent. Any other proxy keeps running.
pub async fn stop_proxy(vm: &Vm) -> Result<(), Error> {
    let (_guard, Some(link)) = (vm.delivering.lock().await, &vm.link) else { return Ok(()) };
    let mut status = link.status();
    if !status.borrow().as_ref().is_ok_and(|welcome| welcome.is_transient) {
        return Ok(());
    }
    link.dismiss();
    let gone = timeout(vm.config.proxy_timeout.get().0, status.wait_for(Result::is_err)).await;
    gone.map(drop).map_err(|_| {
        Error::Refused(format!(
            "{}: the proxy did not exit when asked, and keeps running until the guest reboots. \
             To end it sooner, kill yagura-proxy in the guest",
            vm.name()
        ))
    })
}

/// Delivers the proxy again after a reboot, or whenever else it stops answering.
pub async fn run(vm: &Vm) {
    let (Some(link), Some(_)) = (&vm.link, vm.vmm.domain()) else { return };
    let mut status = link.status();
    let mut backoff = Backoff::with_factor(Duration::from_secs(3), Duration::from_secs(30), 1.5);
    loop {
        let _ = status.wait_for(Result::is_err).await;
        if timeout(backoff.delay(), status.wait_for(Result::is_ok)).await.is_ok() {
            backoff.reset();
        } else if vm.record().adopted.as_ref().is_some_and(|adopted| adopted.options.proxy)
            && vm.record().migration.is_none()
            && vm.inhibitor.reason().is_none()
        {
            let delivered = deliver(vm)
                .await
                .inspect_err(|error| tracing::debug!(%error, "cannot deliver the proxy yet"));
            if delivered.is_ok() {
                backoff.reset();
            } else {
                backoff.increase();
            }
        }
    }
}
