//! Keeps one tool running for one VM, and logs what it says.

use std::convert::Infallible;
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
use yagura_guest_link::{Link, Status};
use yagura_wire::text::{escaped, printable};

use super::Tool;
use super::record::{Record, millis, now_ms};
use crate::lock;
use crate::registry::Registry;
use crate::vm::Vm;

const LONGEST_LINE: u64 = 32 << 10;
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// A run of this length also counts as a success.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A tool that has lost its worker may spin on for ever.
const DETACHED: Duration = Duration::from_secs(30);
/// Longer, since a tool may have its programs to compile first.
const UNATTACHED: Duration = Duration::from_secs(300);
/// For a tool to say its last words.
const GRACE: Duration = Duration::from_secs(2);

/// How libbpf-tools, BCC, bpftrace, Sysmon and `yagura trace` say it.
static LOST: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?i)^(?:possibly )?lost ([0-9]+) (?:events|samples)|^yagura: ([0-9]+) events were lost",
    )
    .expect("it is valid")
});

pub struct Run {
    pub registry: Arc<Registry>,
    pub vm: Arc<Vm>,
    pub tool: Tool,
}

/// What one run has said.
struct Said {
    second: Instant,
    lines: u32,
    last_error: String,
}

/// Takes a run out of the books, however it ends.
struct Running<'a>(&'a Run, u32);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        lock(&self.0.registry.tools.sessions).remove(&self.1);
        self.0.change(|record| record.pid.take_if(|pid| *pid == self.1));
    }
}

impl Run {
    fn change<T>(&self, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        self.registry.tools.change(self.vm.name(), &self.tool.name, change)
    }

    fn uncover(&self, since_ms: u64, why: &str) {
        self.registry.tools.uncover(self.vm.name(), &self.tool.name, since_ms, why);
    }

    pub async fn keep(self) -> Infallible {
        let mut pause = Duration::ZERO;
        loop {
            let (link, started) = (self.reach().await, Instant::now());
            let has_failed = self.once(link).await;
            pause = match has_failed && started.elapsed() < LONGEST_PAUSE {
                true => (2 * pause).clamp(LEAST_PAUSE, LONGEST_PAUSE),
                false => LEAST_PAUSE,
            };
            sleep(pause).await;
        }
    }

    /// Waits until a tool would be admitted.
    async fn reach(&self) -> &Link {
        loop {
            let why = match (
                self.vm.reach_proxy(Duration::from_secs(1)).await,
                self.vm.loans.obstacle(&self.vm),
            ) {
                (Ok(link), None) => return link,
                (_, Some(why)) => why.into(),
                (Err(error), None) => error.to_string(),
            };
            self.uncover(now_ms(), &why);
            sleep(LEAST_PAUSE).await;
        }
    }

    /// Returns it with its output, which is a terminal, since tools hold back what they write to a pipe.
    fn spawn(&self) -> io::Result<(Child, Receiver)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        let theirs = pty::unlockpt(&ours).and_then(|()| pty::ioctl_tiocgptpeer(&ours, flags))?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let output = Receiver::from_owned_fd_unchecked(ours)?;
        let mut command = Command::from((self.registry.ours)());
        command.arg("--host").arg(&self.registry.config.run_dir);
        command.args(self.tool.line(self.vm.name())).current_dir("/").kill_on_drop(true);
        let inherited = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LANG");
        command.env_clear().envs(inherited).env("NO_COLOR", "1");
        Ok((command.stdin(Stdio::null()).stdout(theirs).stderr(Stdio::piped()).spawn()?, output))
    }

    /// Returns whether the end was the tool's own doing.
    async fn once(&self, link: &Link) -> bool {
        let (mut recalls, mut status) = (self.vm.loans.recalls(), link.status());
        let mut news = link.status();
        let onlinings = |status: &Status| status.as_ref().ok().map(|welcome| welcome.cpu_onlinings);
        let before = onlinings(&news.borrow());
        let (counter, sessions) = watch::channel(0);
        // Under the lock, so that its first session finds it.
        let spawned = {
            let mut all = lock(&self.registry.tools.sessions);
            self.spawn().inspect(|(child, _)| all.extend(child.id().map(|pid| (pid, counter))))
        };
        let (mut child, output) = match spawned {
            Ok(spawned) => spawned,
            Err(error) => {
                self.uncover(now_ms(), &format!("it cannot be started: {error}"));
                return true;
            }
        };
        let running = Running(self, child.id().unwrap_or_default());
        self.change(|record| (record.starts, record.pid) = (record.starts + 1, Some(running.1)));
        let said = Mutex::new(Said { second: Instant::now(), lines: 0, last_error: String::new() });
        let (output, errors) = (Some(output), child.stderr.take());
        let logging =
            async { tokio::join!(self.log(output, false, &said), self.log(errors, true, &said)) };

        let life = async {
            let why = tokio::select! {
                biased;
                _ = recalls.changed() => *recalls.borrow(),
                _ = status.wait_for(Result::is_err) => "the proxy went away",
                _ = news.wait_for(|now| onlinings(now) > before) => "a CPU came online",
                ended = child.wait() => return Some((now_ms(), ended)),
                () = self.follow(sessions) => "it is not attached",
            };
            // A guest that had stopped answering was not covered from then on.
            self.uncover(self.vm.heartbeat.silent_since().map_or(now_ms(), millis), why);
            Pid::from_raw(running.1 as i32).map(|pid| kill_process(pid, Signal::TERM));
            if timeout(GRACE, child.wait()).await.is_err() {
                let _ = child.kill().await;
            }
            None
        };
        let (Some((at_ms, ended)), _) = tokio::join!(life, logging) else { return false };
        let how = ended.map_or_else(|error| error.to_string(), |status| status.to_string());
        self.uncover(
            at_ms,
            format!("the tool ended ({how}). {}", lock(&said).last_error)
                .trim_end_matches(['.', ' ']),
        );
        true
    }

    /// Ends the gap once the tool has attached. Returns when it has been without a session for long.
    async fn follow(&self, mut sessions: watch::Receiver<u32>) {
        if timeout(UNATTACHED, sessions.wait_for(|&count| count > 0)).await.is_err() {
            return;
        }
        let gap_ms = self.change(|record| record.cover(now_ms())).flatten();
        tracing::info!(vm = self.vm.name(), tool = self.tool.name, gap_ms, "a gap has ended");
        while sessions.wait_for(|&count| count == 0).await.is_ok() {
            let since_ms = now_ms();
            if timeout(DETACHED, sessions.wait_for(|&count| count > 0)).await.is_err() {
                return self.uncover(since_ms, "it is not attached");
            }
        }
    }

    async fn log(&self, pipe: Option<impl AsyncRead + Unpin>, is_error: bool, said: &Mutex<Said>) {
        let Some(mut pipe) = pipe.map(BufReader::new) else { return };
        let mut bytes = Vec::new();
        while let Ok(1..) = (&mut pipe).take(LONGEST_LINE).read_until(b'\n', &mut bytes).await {
            self.note(String::from_utf8_lossy(&bytes).trim_end(), is_error, &mut lock(said));
            bytes.clear();
            // Lines that are buffered already would otherwise keep this thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn note(&self, line: &str, is_error: bool, said: &mut Said) {
        if let Some(lost) = lost_events(line) {
            self.change(|record| record.lost_events = record.lost_events.saturating_add(lost));
        }
        if said.second.elapsed() >= Duration::from_secs(1) {
            (said.second, said.lines) = (Instant::now(), 0);
        }
        said.lines = said.lines.saturating_add(1);
        if said.lines > self.tool.max_lines {
            self.change(|record| record.dropped_lines += 1);
        } else if !line.is_empty() {
            if is_error {
                said.last_error = printable(line);
            }
            let (vm, tool) = (self.vm.name(), &self.tool.name);
            // The stamp comes first, where nothing that the guest says can pass for it.
            tracing::info!(target: "tool", vm, tool, "[{vm} {tool}] {}", escaped(&line.replace('\t', " ")));
        }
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
