//! A libvirt domain, and commands in it through its guest agent.

use std::process::Command;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::{Run, eventually, eventually_within};

/// Under two levels of emulation, a boot or a script can take some minutes.
const SLOW_TIMEOUT: Duration = Duration::from_secs(900);

/// A libvirt daemon.
pub trait Virsh {
    /// `virsh` with the words of `line`.
    fn virsh(&self, line: &str) -> Command;
}

pub struct Domain<'a> {
    libvirt: &'a dyn Virsh,
    name: &'a str,
}

impl<'a> Domain<'a> {
    pub(crate) fn new(libvirt: &'a dyn Virsh, name: &'a str) -> Self {
        Self { libvirt, name }
    }

    /// Waits for the guest agent.
    pub fn wait_for_boot(&self) {
        eventually_within(SLOW_TIMEOUT, "the guest has booted", || {
            std::thread::sleep(Duration::from_secs(3));
            self.agent("guest-ping", json!({})).is_ok()
        });
    }

    /// The agent's response, or virsh's error output.
    fn agent(&self, command: &str, arguments: Value) -> Result<Value, String> {
        let command = json!({ "execute": command, "arguments": arguments }).to_string();
        let (_, answer, errors) = self
            .libvirt
            .virsh("qemu-agent-command --timeout 60")
            .args([self.name, &command])
            .start()
            .finish();
        Ok(serde_json::from_str::<Value>(&answer).map_err(|_| answer + &errors)?["return"].take())
    }

    /// Starts a script, once the agent answers.
    pub fn spawn(&self, script: &str) {
        // A script that reboots the guest may end the agent before it answers.
        let _ = self.exec(script);
    }

    fn exec(&self, script: &str) -> Result<Value, String> {
        let script = format!(
            "PATH=/bin:/sbin:/usr/bin:/usr/sbin; ({script}) >/tmp/out.$$ 2>&1; status=$?; cat /tmp/out.$$; exit $status"
        );
        eventually("the agent answers", || self.agent("guest-ping", json!({})).is_ok());
        let command = json!({ "path": "/bin/sh", "arg": ["-c", script], "capture-output": true });
        let mut process = Ok(Value::Null);
        // libvirt sends nothing to a paused guest, and a watch pauses one for moments.
        eventually("the domain runs", || {
            process = self.agent("guest-exec", command.clone());
            !process.as_ref().is_err_and(|why| why.contains("domain is not running"))
        });
        process
    }

    /// The output of a script, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (process, mut status) = (self.exec(script), Value::Null);
        let process =
            process.unwrap_or_else(|why| panic!("the agent did not start {script}: {why}"));
        let start = Instant::now();
        eventually_within(SLOW_TIMEOUT, "the script ends", || {
            // Each poll takes CPU time from the script.
            std::thread::sleep(Duration::from_secs(3).min(start.elapsed() / 4));
            status = self.agent("guest-exec-status", process.clone()).unwrap_or_default();
            status["exited"] == true
        });
        let output =
            BASE64_STANDARD.decode(status["out-data"].as_str().unwrap_or_default()).unwrap();
        let output = String::from_utf8_lossy(&output).into_owned();
        assert_eq!(status["exitcode"], 0, "{script}: {output}");
        output
    }

    /// The domain's state and its reason. Empty if libvirt does not know the domain.
    pub fn state(&self) -> String {
        self.libvirt.virsh("domstate --reason").arg(self.name).start().finish().1.trim().into()
    }
}
