//! Notices a guest that has stopped answering, such as one whose kernel has panicked.
//!
//! No connection closes then. The link is left as it is, since a guest that is merely slow must not
//! lose its tools and holds. Only what is reported of it changes.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use crate::host::sync::lock;
use crate::vm::machine::Machine;

const INTERVAL: Duration = Duration::from_secs(2);
pub const TIMEOUT: Duration = Duration::from_secs(4);

pub const NO_ANSWER: &str =
    "the proxy has stopped answering. The guest may have panicked or hung. See `yagura dmesg`";

#[derive(Default)]
pub struct Heartbeat(Mutex<Option<SystemTime>>);

impl Heartbeat {
    /// When the proxy last answered, if its next answer is overdue.
    pub fn silent_since(&self) -> Option<SystemTime> {
        *lock(&self.0)
    }

    pub async fn run(&self, vm: &Machine) -> Infallible {
        let Some(link) = &vm.link else { return std::future::pending().await };
        let mut status = link.status();
        loop {
            let _ = status.wait_for(Result::is_ok).await;
            let beat = async {
                loop {
                    *lock(&self.0) = None;
                    let answered = SystemTime::now();
                    sleep(INTERVAL).await;
                    // A paused guest reads nothing, so requests would only pile up.
                    let is_running = || vm.is_running();
                    while !is_running() || timeout(TIMEOUT, link.confirm()).await.is_err() {
                        if !is_running() {
                            sleep(INTERVAL).await;
                        } else if lock(&self.0).replace(answered).is_none() {
                            tracing::warn!(vm = vm.name(), "{NO_ANSWER}");
                        }
                    }
                }
            };
            tokio::select! {
                () = beat => {}
                _ = status.wait_for(Result::is_err) => {}
            }
        }
    }
}
