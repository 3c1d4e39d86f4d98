//! A QMP connection to QEMU, separate from the daemon's.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::{TIMEOUT, eventually};

pub struct Monitor {
    socket: BufReader<UnixStream>,
    events: Vec<Value>,
}

impl Monitor {
    pub fn connect(path: &Path) -> Self {
        let mut socket = None;
        eventually("QEMU listens", || {
            socket = UnixStream::connect(path).ok();
            socket.is_some()
        });
        let socket = socket.unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut monitor = Self { socket: BufReader::new(socket), events: Vec::new() };
        monitor.run("qmp_capabilities", json!({}));
        monitor
    }

    fn next(&mut self) -> Value {
        let mut line = String::new();
        self.socket.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("QEMU keeps its monitor open")
    }

    #[track_caller]
    pub fn run(&mut self, command: &str, arguments: Value) -> Value {
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        self.socket.get_mut().write_all(line.as_bytes()).unwrap();
        loop {
            let mut message = self.next();
            assert!(message["error"].is_null(), "{command}: {message}");
            if !message["return"].is_null() {
                return message["return"].take();
            }
            self.events.push(message);
        }
    }

    /// The 64-bit word at a guest-physical address.
    pub fn read_word(&mut self, address: u64) -> u64 {
        let line = json!({ "command-line": format!("xp /1gx {address:#x}") });
        let answer = self.run("human-monitor-command", line);
        let (_, digits) = answer.as_str().and_then(|it| it.trim().rsplit_once("0x")).unwrap();
        u64::from_str_radix(digits, 16).unwrap()
    }

    /// Waits for the next event of this name, and returns its time in seconds.
    pub fn event(&mut self, name: &str) -> f64 {
        loop {
            let event = if self.events.is_empty() { self.next() } else { self.events.remove(0) };
            assert!(
                event["data"]["status"] != "failed",
                "{}",
                self.run("query-migrate", json!({}))
            );
            if event["event"] == name {
                let part = |unit| event["timestamp"][unit].as_f64().unwrap();
                return part("seconds") + part("microseconds") / 1e6;
            }
        }
    }
}
