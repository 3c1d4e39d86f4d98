//! Serves a client of a VM's console: forwards its input, and streams the output to it.

use std::sync::Arc;

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tonic::{Status, Streaming};
use yagura_api::{ConsoleInput, ConsoleOutput};

use crate::api::access::{Caller, WITHDRAWN};
use crate::host::error::Error;
use crate::vm::console;
use crate::vm::registry::Registry;

/// The first input message names the VM. For a stopped VM, only its console log is sent.
pub async fn serve(
    registry: Arc<Registry>,
    caller: Caller,
    mut input: Streaming<ConsoleInput>,
) -> Result<mpsc::Receiver<Result<ConsoleOutput, Status>>, Status> {
    let first = input.message().await?.unwrap_or_default();
    caller.authorize_change(&registry.config, &first.name, "vm console")?;
    registry.show(&first.name)?;
    let (viewer, output) = mpsc::channel(16);
    let Ok(vm) = registry.live(&first.name) else {
        let data = console::logged(&registry.dir(&first.name));
        let _ = viewer.try_send(Ok(ConsoleOutput { data }));
        return Ok(output);
    };

    let (history, mut live) =
        vm.console.as_ref().map(|console| console.watch()).ok_or_else(|| {
            Error::Refused(format!(
                "{}: cannot open the console of an adopted VM: it belongs to the program \
                 that started the VM. For a libvirt domain, use `virsh console`",
                vm.name()
            ))
        })?;
    let name = first.name.clone();
    let typing = async move {
        let mut next = Some(first);
        while let Some((console, ConsoleInput { data, .. })) = vm.console.as_ref().zip(next) {
            let _ = console.send(&data).await;
            next = input.message().await.ok().flatten();
        }
        // The viewer may go on reading after its input ends.
        drop(vm);
        std::future::pending().await
    };
    tokio::spawn(async move {
        let showing = async {
            let mut next = Ok(history);
            loop {
                let data = match next {
                    Ok(data) => data,
                    Err(RecvError::Lagged(_)) => b"\r\n[output was skipped]\r\n".into(),
                    Err(RecvError::Closed) => return,
                };
                let _ = viewer.send(Ok(ConsoleOutput { data })).await;
                next = live.recv().await;
            }
        };
        let is_revoked = tokio::select! {
            () = typing => false,
            () = showing => false,
            () = viewer.closed() => false,
            () = caller.until_revoked(&registry.config, &name) => true,
        };
        if is_revoked {
            let _ = viewer.send(Err(Error::Denied(WITHDRAWN.into()).into())).await;
        }
    });
    Ok(output)
}
