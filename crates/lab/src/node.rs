//! A background process of the lab.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use tokio::time::{Instant, sleep};

use yagura_qemu::PidFile;

use crate::{Context, Error};

pub const POLL: Duration = Duration::from_millis(5);
pub const STOP_TIMEOUT: Duration = Duration::from_secs(15);

/// Identified by its pid file.
pub struct Node(pub PathBuf);

impl Node {
    fn log(&self) -> PathBuf {
        self.0.with_extension("log")
    }

    pub fn pid(&self) -> Option<u32> {
        PidFile(self.0.clone()).pid().ok()?
    }

    /// Runs this same executable with the arguments that `describe` adds, out of reach of the
    /// terminal's signals, and waits until `ready`.
    pub async fn start(
        &self,
        describe: impl FnOnce(&mut Command) -> &mut Command,
        ready: impl AsyncFn() -> bool,
    ) -> Result<(), Error> {
        let log = File::options().create(true).append(true).open(self.log()).at(self.log())?;
        let mut command = Command::new(std::env::current_exe().at("/proc/self/exe")?);
        describe(&mut command).stdout(log.try_clone().at(self.log())?).stderr(log);
        let mut child = PidFile(self.0.clone()).spawn(command).at(&self.0)?;

        let deadline = Instant::now() + Duration::from_secs(90);
        while !ready().await {
            if !matches!(child.try_wait(), Ok(None)) || Instant::now() > deadline {
                self.stop().await;
                let log = fs::read_to_string(self.log()).unwrap_or_default();
                let node = self.0.with_extension("").display().to_string();
                let last = log.lines().last().unwrap_or("").trim_start_matches("yagura: ");
                // The lab chooses a node's address, so the node's advice to change it is of no use.
                let log = match last.split_once(". ") {
                    Some((cause, _)) if cause.starts_with("cannot listen on") => {
                        format!("{cause}. `ss -ltnp` shows which program has that port")
                    }
                    _ => last.to_owned(),
                };
                return Err(Error::NodeFailed { node, log });
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Ends the process, unless it is this one, and waits for that.
    pub async fn stop(&self) {
        let other = |&pid: &u32| pid != std::process::id();
        let Some(pid) = self.pid().filter(other).and_then(|pid| Pid::from_raw(pid as i32)) else {
            return;
        };
        for signal in [Signal::TERM, Signal::KILL] {
            let deadline = Instant::now() + STOP_TIMEOUT;
            let _ = rustix::process::kill_process(pid, signal);
            while Instant::now() < deadline {
                if self.pid().is_none() {
                    let _ = rustix::process::waitpid(Some(pid), WaitOptions::NOHANG);
                    return;
                }
                sleep(POLL).await;
            }
        }
    }
}
