//! Running commands, with deadlines.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::TIMEOUT;

pub trait Run {
    /// Starts the command, with its standard streams piped.
    fn start(&mut self) -> Running;

    /// Runs the command, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    fn ok(&mut self) -> String {
        self.start().succeeds()
    }

    /// Like [`Self::ok`], with a custom timeout.
    #[track_caller]
    fn ok_within(&mut self, timeout: Duration) -> String {
        self.start().succeeds_within(timeout)
    }

    /// Runs the command, asserts that it fails, and returns its stderr.
    #[track_caller]
    fn fails(&mut self) -> String {
        self.start().fails()
    }

    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let name = format!("{:?} {:?}", self.get_program(), self.get_args().collect::<Vec<_>>());
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{name}: {error}"));
        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(stdout).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        let stderr = thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = stderr.read_to_end(&mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Running { name, child, lines, seen: String::new(), stderr: Some(stderr) }
    }
}

/// A command that is killed if it is dropped before its end.
pub struct Running {
    name: String,
    child: Child,
    lines: Receiver<String>,
    seen: String,
    stderr: Option<JoinHandle<String>>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// For `yagura bpf`, the tool in its sandbox.
    pub fn tool_pid(&self) -> u32 {
        let child = |pid: u32| {
            let children =
                std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
            children.split(' ').next().unwrap().parse().expect("it has a child")
        };
        child(child(self.pid()))
    }

    fn next_line(&mut self, deadline: Instant) -> Option<String> {
        let line =
            self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?;
        self.seen += &line;
        self.seen.push('\n');
        Some(line)
    }

    /// Reads up to the next line that contains `text`, and returns it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.expect_any(&[text])
    }

    #[track_caller]
    pub fn expect_any(&mut self, texts: &[&str]) -> String {
        let deadline = Instant::now() + TIMEOUT;
        while let Some(line) = self.next_line(deadline) {
            if texts.iter().any(|text| line.contains(text)) {
                return line;
            }
        }
        let _ = self.child.kill();
        let (status, stdout, stderr) = self.finish();
        panic!("{} never printed {texts:?} ({status})\n{stdout}\n{stderr}", self.name)
    }

    /// Kills the command, and returns its stderr.
    pub fn kill(&mut self) -> String {
        let _ = self.child.kill();
        self.finish().2
    }

    pub fn send(&mut self, line: &str) {
        let _ = writeln!(self.child.stdin.as_ref().expect("its input is open"), "{line}");
    }

    /// Closes its input and waits. Returns its status, output and error output.
    #[track_caller]
    pub fn finish(&mut self) -> (ExitStatus, String, String) {
        self.finish_within(TIMEOUT)
    }

    #[track_caller]
    pub fn finish_within(&mut self, timeout: Duration) -> (ExitStatus, String, String) {
        self.child.stdin = None;
        let deadline = Instant::now() + timeout;
        while self.next_line(deadline).is_some() {}
        let status = loop {
            match self.child.try_wait().unwrap() {
                Some(status) => break status,
                None => {
                    assert!(Instant::now() < deadline, "{} timed out\n{}", self.name, self.seen)
                }
            }
            thread::sleep(Duration::from_millis(2));
        };
        let stderr = self.stderr.take().map(|reader| reader.join().unwrap());
        (status, self.seen.clone(), stderr.unwrap_or_default())
    }

    /// Whether the command succeeds within `timeout`. It is killed if it takes longer.
    pub fn succeeds_before(mut self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while self.child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        self.child.try_wait().unwrap().is_some_and(|status| status.success())
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        self.succeeds_within(TIMEOUT)
    }

    #[track_caller]
    fn succeeds_within(&mut self, timeout: Duration) -> String {
        let (status, stdout, stderr) = self.finish_within(timeout);
        assert!(status.success(), "{} failed ({status})\n{stdout}\n{stderr}", self.name);
        stdout
    }

    #[track_caller]
    pub fn fails(&mut self) -> String {
        let (status, stdout, stderr) = self.finish();
        assert!(!status.success(), "{} succeeded\n{stdout}\n{stderr}", self.name);
        stderr
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
