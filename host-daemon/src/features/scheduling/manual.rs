//! Manual holds: `yagura hold` and `yagura release`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use yagura_guest_link::Link;
use yagura_scheduler::{ManualHoldError, ProcessInfo, Target};

use super::holds;
use super::scheduler::{LINGER, Scheduler};
use super::signals::Signals;
use crate::host::error::Error;
use crate::host::sync::lock;
use crate::vm::instance::Vm;

/// How long to wait for CPU accounting to start, which may require loading a meter into the guest.
const ACCOUNTING_TIMEOUT: Duration = Duration::from_secs(90);

/// Waits for the guest to apply the holds. The error has the pids that are not held, and the
/// reason.
async fn confirm(
    vm: &Vm,
    link: Option<&Link>,
    mut held: Vec<u32>,
) -> Result<(), (Vec<u32>, String)> {
    let Some(link) = link else {
        let _ = vm.subscriber::<Signals>().apply().await;
        let problem = vm.subscriber::<Signals>().problem();
        let prefix = format!("{}: ", vm.name());
        return problem.map_or(Ok(()), |why| Err((held, why.trim_start_matches(&prefix).into())));
    };
    let Ok(welcome) = timeout(vm.config.proxy_timeout.get().0, link.confirm()).await else {
        return Err((
            held,
            "the proxy did not confirm the change, and may be too old. Check it with `yagura \
             doctor VM`, and try again"
                .into(),
        ));
    };
    if let Some(pid) = held.iter().find(|pid| welcome.ending.contains(pid)) {
        return Err((
            Vec::new(),
            format!(
                "process {pid} was sent a signal to terminate. It is held only after it \
                 has had 90 s to exit"
            ),
        ));
    }
    held.retain(|pid| welcome.unheld.contains(pid));
    if held.is_empty() { Ok(()) } else { Err((held, welcome.hold_problem.clone())) }
}

impl Scheduler {
    /// Holds or releases processes manually. Returns once the guest has applied the change.
    pub async fn set_manual_hold(
        &self,
        vm: &Vm,
        process: &str,
        hold: bool,
    ) -> Result<Vec<ProcessInfo>, Error> {
        let refused = |why| Error::Hold { vm: vm.name().into(), process: process.into(), why };
        let target = Arc::new(Target::parse(process).map_err(Error::InvalidRequest)?);
        let link =
            match holds::is_through_memory(vm) {
                true => None,
                false => Some(vm.wait_for_proxy(vm.config.proxy_timeout.get().0).await.map_err(
                    |error| match error {
                        Error::NoLink(_) | Error::Link(..)
                            if !vm.record().spec.is_opaque() && vm.record().adopted.is_none() =>
                        {
                            Error::NoProxyForHold(error.into())
                        }
                        error => error,
                    },
                )?),
            };
        lock(&self.unreadable).remove(vm.name());
        let change = async || {
            let (name, target, file) = (vm.name().to_owned(), target.clone(), self.file.clone());
            self.run_on_loop(move |state| {
                let now = Instant::now();
                state.wanted_until = Some(now + LINGER);
                state.engine.has(&name).then(|| {
                    let changed = state.engine.set_manual_hold(&name, &target, hold, now);
                    changed.inspect(|_| state.tick(now, &file))
                })
            })
            .await
        };
        let deadline = Instant::now() + ACCOUNTING_TIMEOUT;
        let changed = loop {
            match change().await? {
                // Wait before retrying, since each attempt blocks the loop.
                Some(Err(ManualHoldError::ScanIncomplete)) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(500)).await
                }
                Some(changed) => break changed.map_err(|why| refused(why.to_string()))?,
                None => {}
            }
            let late = (Instant::now() > deadline).then(|| {
                "timed out reading the guest's processes. Try again. If this recurs, check the VM \
                 with `yagura doctor VM`"
                    .into()
            });
            if let Some(why) = lock(&self.unreadable).get(vm.name()).cloned().or(late) {
                return Err(refused(why));
            }
            sleep(Duration::from_millis(2)).await;
        };

        let (name, held) = (vm.name().to_owned(), changed.iter().filter(|_| hold));
        if let Err((unheld, why)) = confirm(vm, link, held.map(|one| one.id.pid).collect()).await {
            self.run_on_loop(move |state| {
                for pid in unheld {
                    let _ = state.engine.set_manual_hold(
                        &name,
                        &Target::Pid(pid),
                        false,
                        Instant::now(),
                    );
                }
            })
            .await?;
            return Err(refused(why));
        }
        Ok(changed)
    }
}
