//! Keeps one tool running for one VM, and logs its output.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use regex::Regex;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use yagura_api::peer::tool_request::Request;
use yagura_guest_link::Status;
use yagura_wire::backoff::Backoff;
use yagura_wire::text::{escaped, printable};

use super::coverage::Tools;
use super::record::{Record, millis, now_ms};
use crate::features::tools::remote::{RemoteError, RemoteVm};
use crate::host::commands::SelfCommand;
use crate::host::sync::lock;
use crate::host::tool_config::Tool;
use crate::vm::departures::Departure;
use crate::vm::instance::Vm;
use crate::vm::registry::{Location, Registry};

const MAX_LINE: u64 = 32 << 10;
const MIN_BACKOFF: Duration = Duration::from_millis(250);
/// A run of this length also counts as a success.
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// How long a tool may run without a session. One that has lost its worker may spin forever.
const DETACHED_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a tool may take to attach. It may have to compile its programs first.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a tool gets to print its final output after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

const CLAIM_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How libbpf-tools, BCC, bpftrace, Sysmon and `yagura trace` report lost events.
static LOST: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?i)^(?:possibly )?lost ([0-9]+) (?:events|samples)|^yagura: ([0-9]+) events were lost",
    )
    .expect("the regular expression is valid")
});

pub struct Run {
    pub tools: Arc<Tools>,
    pub yagura: SelfCommand,
    pub registry: Arc<Registry>,
    pub vm: String,
    pub tool: Tool,
}

/// The output rate and the last error line of one run.
struct OutputState {
    second: Instant,
    lines: u32,
    last_error: String,
}

/// Unregisters a run's pid, however the run ends.
struct Running<'a>(&'a Run, u32);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        lock(&self.0.tools.sessions).remove(&self.1);
        self.0.change(|record| record.pid.take_if(|pid| *pid == self.1));
    }
}

impl Run {
    fn change<T>(&self, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        self.tools.change(&self.vm, &self.tool.name, change)
    }

    fn begin_gap(&self, since_ms: u64, why: &str) {
        self.tools.begin_gap(&self.vm, &self.tool.name, since_ms, why);
    }

    /// Returns when the tool is not running, and the VM is no longer on this host.
    pub async fn supervise(self) {
        let mut backoff = Backoff::new(MIN_BACKOFF, MAX_BACKOFF);
        while let Some(vm) = self.wait_until_admissible().await {
            let started = Instant::now();
            let has_failed = self.run_once(vm).await;
            if !has_failed || started.elapsed() >= MAX_BACKOFF {
                backoff.reset();
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Waits until a tool would be admitted, and no other host runs it.
    async fn wait_until_admissible(&self) -> Option<Arc<Vm>> {
        loop {
            let Location::Here(vm) = self.registry.locate(&self.vm) else { return None };
            let proxy = vm.wait_for_proxy(Duration::from_secs(1)).await.map(drop);
            let is_claimed = self.tools.is_claimed(&self.vm, &self.tool.name);
            match (proxy, vm.sessions.obstacle()) {
                (Ok(()), None) if is_claimed || vm.sessions.expects_followers() => {}
                (Ok(()), None) => return Some(vm),
                (_, Some(why)) => self.begin_gap(now_ms(), why),
                (Err(error), None) => self.begin_gap(now_ms(), &error.to_string()),
            }
            sleep(MIN_BACKOFF).await;
        }
    }

    /// Follows the VM from host to host. Returns why the tool must stop, and since when it has not
    /// covered the VM.
    async fn until_stop_is_needed(&self, mut vm: Arc<Vm>) -> (&'static str, u64) {
        loop {
            if let Some(why) = watch_local_vm(&vm).await {
                // A guest that had stopped answering was not covered from then on.
                return (why, vm.heartbeat.silent_since().map_or(now_ms(), millis));
            }
            vm = loop {
                match self.registry.locate(&self.vm) {
                    Location::Here(vm) => break vm,
                    Location::Departed(departure) if self.claim_at(departure.clone()).await => {}
                    _ => return ("the VM was migrated", now_ms()),
                }
            };
            let _ = vm.wait_for_proxy(DETACHED_TIMEOUT).await;
            // The VM has come back, with a new record.
            self.tools.ensure_covered(&self.vm, &self.tool.name);
        }
    }

    /// Tells the VM's present host that the tool runs here, until that host hangs up. Returns whether
    /// the tool should keep running.
    async fn claim_at(&self, departure: Arc<Departure>) -> bool {
        let vm =
            RemoteVm { config: self.registry.config.clone(), name: self.vm.clone(), departure };
        match vm.request(0, Request::StandingTool(self.tool.name.clone())).await {
            Ok((channel, _)) => {
                while !channel.has_message_within(Duration::ZERO) {
                    sleep(CLAIM_POLL_INTERVAL).await;
                }
            }
            Err(RemoteError::Refused(_)) => return false,
            // The tool's own session follows the VM, and updates the address.
            Err(RemoteError::Moved(_) | RemoteError::Unavailable(_)) => {}
        }
        sleep(CLAIM_POLL_INTERVAL).await;
        true
    }

    /// Returns the child and its output. The output is a terminal, since tools buffer what they
    /// write to a pipe.
    fn spawn(&self) -> io::Result<(Child, Receiver)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        let theirs = pty::unlockpt(&ours).and_then(|()| pty::ioctl_tiocgptpeer(&ours, flags))?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let output = Receiver::from_owned_fd_unchecked(ours)?;
        let mut command = Command::from((self.yagura)());
        command.arg("--host").arg(&self.registry.config.run_dir);
        command.args(self.tool.line(&self.vm)).current_dir("/").kill_on_drop(true);
        let inherited = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LANG");
        command.env_clear().envs(inherited).env("NO_COLOR", "1");
        Ok((command.stdin(Stdio::null()).stdout(theirs).stderr(Stdio::piped()).spawn()?, output))
    }

    /// Runs the tool once. Returns whether it failed or exited by itself, rather than being
    /// stopped.
    async fn run_once(&self, vm: Arc<Vm>) -> bool {
        let (counter, sessions) = watch::channel(0);
        // Under the lock, so that its first session finds it.
        let spawned = {
            let mut all = lock(&self.tools.sessions);
            self.spawn().inspect(|(child, _)| all.extend(child.id().map(|pid| (pid, counter))))
        };
        let (mut child, output) = match spawned {
            Ok(spawned) => spawned,
            Err(error) => {
                self.begin_gap(now_ms(), &format!("cannot start the tool: {error}"));
                return true;
            }
        };
        let running = Running(self, child.id().unwrap_or_default());
        self.change(|record| (record.starts, record.pid) = (record.starts + 1, Some(running.1)));
        let output_state =
            Mutex::new(OutputState { second: Instant::now(), lines: 0, last_error: String::new() });
        let (output, errors) = (Some(output), child.stderr.take());
        let logging = async {
            tokio::join!(
                self.log(output, false, &output_state),
                self.log(errors, true, &output_state)
            )
        };

        let supervision = async {
            let (why, since_ms) = tokio::select! {
                biased;
                stop = self.until_stop_is_needed(vm) => stop,
                ended = child.wait() => return Some((now_ms(), ended)),
                () = self.follow(sessions) => ("the tool is not attached", now_ms()),
            };
            self.begin_gap(since_ms, why);
            Pid::from_raw(running.1 as i32).map(|pid| kill_process(pid, Signal::TERM));
            if timeout(GRACE, child.wait()).await.is_err() {
                let _ = child.kill().await;
            }
            None
        };
        let (Some((at_ms, ended)), _) = tokio::join!(supervision, logging) else { return false };
        let how = ended.map_or_else(|error| error.to_string(), |status| status.to_string());
        self.begin_gap(
            at_ms,
            format!("the tool ended ({how}). {}", lock(&output_state).last_error)
                .trim_end_matches(['.', ' ']),
        );
        true
    }

    /// Ends the gap once the tool has attached. Returns when it has been without a session for
    /// long.
    async fn follow(&self, mut sessions: watch::Receiver<u32>) {
        if timeout(ATTACH_TIMEOUT, sessions.wait_for(|&count| count > 0)).await.is_err() {
            return;
        }
        let gap_ms = self.change(|record| record.end_gap(now_ms())).flatten();
        tracing::info!(
            vm = self.vm,
            tool = self.tool.name,
            gap_ms,
            "a gap in a standing tool's coverage has ended"
        );
        while sessions.wait_for(|&count| count == 0).await.is_ok() {
            let since_ms = now_ms();
            if timeout(DETACHED_TIMEOUT, sessions.wait_for(|&count| count > 0)).await.is_err() {
                return self.begin_gap(since_ms, "the tool is not attached");
            }
        }
    }

    async fn log(
        &self,
        pipe: Option<impl AsyncRead + Unpin>,
        is_error: bool,
        output_state: &Mutex<OutputState>,
    ) {
        let Some(mut pipe) = pipe.map(BufReader::new) else { return };
        let mut bytes = Vec::new();
        while let Ok(1..) = (&mut pipe).take(MAX_LINE).read_until(b'\n', &mut bytes).await {
            self.log_line(
                String::from_utf8_lossy(&bytes).trim_end(),
                is_error,
                &mut lock(output_state),
            );
            bytes.clear();
            // Lines that are buffered already would otherwise keep this thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn log_line(&self, line: &str, is_error: bool, output_state: &mut OutputState) {
        if let Some(lost) = lost_events(line) {
            self.change(|record| record.lost_events = record.lost_events.saturating_add(lost));
        }
        if output_state.second.elapsed() >= Duration::from_secs(1) {
            (output_state.second, output_state.lines) = (Instant::now(), 0);
        }
        output_state.lines = output_state.lines.saturating_add(1);
        if output_state.lines > self.tool.max_lines {
            self.change(|record| record.dropped_lines += 1);
        } else if !line.is_empty() {
            if is_error {
                output_state.last_error = printable(line);
            }
            let (vm, tool) = (self.vm.as_str(), &self.tool.name);
            // The prefix comes first, so that no text from the guest can imitate it.
            tracing::info!(target: "tool", vm, tool, "[{vm} {tool}] {}", escaped(&line.replace('\t', " ")));
        }
    }
}

/// Returns why a tool must be restarted, or `None` once the VM has been migrated away.
async fn watch_local_vm(vm: &Vm) -> Option<&'static str> {
    let (mut revocations, link) = (vm.sessions.revocations(), vm.link.as_ref()?);
    let (mut status, mut cpu_status) = (link.status(), link.status());
    let onlinings = |status: &Status| status.as_ref().ok().map(|welcome| welcome.cpu_onlinings);
    let before = onlinings(&cpu_status.borrow());
    let proxy_gone = async {
        // A migration replaces some links, and takes the guest away.
        while status.wait_for(Result::is_err).await.is_ok() && vm.is_migrating() {
            sleep(CLAIM_POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        () = vm.sessions.until_departed() => None,
        _ = revocations.changed() => Some(*revocations.borrow()),
        () = proxy_gone => Some("the proxy went away"),
        _ = cpu_status.wait_for(|now| before.is_some() && onlinings(now) > before) => Some("a CPU came online"),
    }
}

fn lost_events(line: &str) -> Option<u64> {
    LOST.captures(line)?.iter().skip(1).flatten().next()?.as_str().parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn losses_are_read_as_tools_report_them() {
        for line in
            ["Lost 12 events on CPU #0!", "Possibly lost 12 samples", "yagura: 12 events were lost"]
        {
            assert_eq!(super::lost_events(line), Some(12), "{line}");
        }
        assert_eq!(super::lost_events("sh 41 echo Lost 12 events"), None);
    }
}
