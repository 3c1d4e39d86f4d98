//! Stock QEMU's own migration of a lab guest, to a destination QEMU that is then discarded.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;
use yagura_testkit::{Monitor, Run, Running, eventually};

use super::MigrationGuest;

#[derive(Clone, Copy, Debug)]
pub struct Mode {
    /// Zero: no multifd.
    pub channels: u32,
    pub tls: bool,
    /// Whether the destination has private memory with huge pages, rather than a RAM file like the
    /// source's.
    pub anonymous: bool,
}

pub struct StockMigration {
    pub qemu: Running,
    source: Monitor,
    target: Monitor,
    dir: TempDir,
}

fn capabilities(states: &[(&str, bool)]) -> Value {
    let each = states.iter().map(|(name, state)| json!({ "capability": name, "state": state }));
    json!({ "capabilities": each.collect::<Vec<_>>() })
}

impl StockMigration {
    pub fn start(guest: &MigrationGuest, anonymous: bool) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let at = |name: &str| dir.path().join(name).display().to_string();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();

        let line = fs::read_to_string(format!("/proc/{}/cmdline", guest.vm.qemu_pid())).unwrap();
        let line = line.replace(guest.vm.ram_file().to_str().unwrap(), &at("ram"));
        let (mut words, mut args) = (line.split_terminator('\0'), Vec::<String>::new());
        let program = words.next().unwrap();
        while let Some(word) = words.next() {
            // The destination stays root, because post-copy needs userfaultfd.
            if ["-incoming", "-runas", "-run-with"].contains(&word) {
                words.next();
            } else if word.contains(guest.monitor.to_str().unwrap()) {
                args.push(format!("unix:{},server=on,wait=off", at("monitor")));
            } else if let Some((start, _)) = word.split_once(",path=") {
                args.push(format!(
                    "{start},path={},server=on,wait=off",
                    at(&args.len().to_string())
                ));
            } else if let Some((start, _)) = word.split_once(",mem-path=").filter(|_| anonymous) {
                args.push(start.replace("memory-backend-file", "memory-backend-ram"));
            } else if word != "-S" {
                args.push(word.into());
            }
        }
        let qemu = Command::new(program).args(args).args(["-incoming", "defer"]).start();
        let [source, target] =
            [&guest.monitor, &dir.path().join("monitor")].map(|path| Monitor::connect(path));
        Self { qemu, source, target, dir }
    }

    pub fn ram_file(&self) -> PathBuf {
        self.dir.path().join("ram")
    }

    fn set(&mut self, states: &[(&str, bool)], parameters: Value) {
        for end in [&mut self.source, &mut self.target] {
            end.run(
                "migrate-set-capabilities",
                capabilities(&[states, &[("events", true)]].concat()),
            );
            end.run("migrate-set-parameters", parameters.clone());
        }
    }

    /// Starts the migration, and returns its start time in Unix seconds.
    fn begin(&mut self) -> f64 {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let uri = json!({ "uri": format!("tcp:{address}") });
        self.target.run("migrate-incoming", uri.clone());
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        self.source.run("migrate", uri);
        started
    }

    /// Returns the seconds until the destination runs, and the downtime. The source then resumes.
    pub fn precopy(mut self, mode: Mode, downtime_ms: u64) -> [f64; 2] {
        let dir = self.dir.path();
        fs::write(dir.join("keys.psk"), format!("qemu:{}\n", "5a".repeat(32))).unwrap();
        for (end, endpoint) in [(&mut self.source, "client"), (&mut self.target, "server")] {
            end.run("object-add", json!({ "qom-type": "tls-creds-psk", "id": "psk", "dir": dir, "endpoint": endpoint }));
        }
        let parameters = json!({
            "max-bandwidth": 1u64 << 40,
            "downtime-limit": downtime_ms,
            "multifd-channels": mode.channels.max(1),
            "tls-creds": if mode.tls { "psk" } else { "" },
        });
        self.set(&[("multifd", mode.channels > 0)], parameters);
        let started = self.begin();
        let (stopped, resumed) = (self.source.event("STOP"), self.target.event("RESUME"));

        let Self { qemu, mut source, .. } = self;
        drop(qemu);
        eventually("the source is done", || {
            source.run("query-status", json!({}))["status"] == "postmigrate"
        });
        source.run("cont", json!({}));
        source.run("migrate-set-capabilities", capabilities(&[("multifd", false)]));
        source.run("migrate-set-parameters", json!({ "tls-creds": "" }));
        source.run("object-del", json!({ "id": "psk" }));
        [resumed - started, resumed - stopped]
    }

    /// Starts the destination with almost no pages, so that it fetches them on demand. The source
    /// guest is unusable afterwards.
    pub fn postcopy(mut self, preempt: bool) -> Self {
        let trickle = json!({ "max-bandwidth": 1 << 20, "max-postcopy-bandwidth": 64 << 10 });
        self.set(&[("postcopy-ram", true), ("postcopy-preempt", preempt)], trickle);
        self.begin();
        eventually("the migration is active", || {
            self.source.run("query-migrate", json!({}))["status"] == "active"
        });
        self.source.run("migrate-start-postcopy", json!({}));
        self.target.event("RESUME");
        self
    }

    /// Removes the bandwidth limit from post-copy's background copy, which is QEMU's default.
    pub fn copy_the_rest(&mut self) {
        self.source.run("migrate-set-parameters", json!({ "max-postcopy-bandwidth": 1u64 << 40 }));
    }
}
