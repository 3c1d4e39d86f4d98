//! Stock QEMU's own migration of a copy of a lab guest.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;
use yagura_testkit::{Monitor, Run, Running, eventually};

use super::MigrationGuest;

/// Yagura's default.
const DOWNTIME_LIMIT_MS: u64 = 50;
const UNLIMITED: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    /// Zero: no multifd.
    pub channels: u32,
    /// With x509 certificates, for which GnuTLS picks AES-GCM. With a pre-shared key it picks
    /// ChaCha20, at twice the cost.
    pub tls: bool,
}

/// Writes a CA and the certificates of both ends, under the names that QEMU expects.
pub fn make_certificates(dir: &Path) {
    let script = "set -e; cd \"$0\"
        key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=ca -keyout ca-key.pem -out ca-cert.pem
        for end in server client; do
            openssl req -x509 $key -subj /CN=localhost -CA ca-cert.pem -CAkey ca-key.pem \\
                -addext basicConstraints=CA:FALSE -keyout $end-key.pem -out $end-cert.pem
        done
        chmod a+r *.pem";
    Command::new("sh").args(["-c", script]).arg(dir).ok();
}

/// A QEMU with the same devices as a lab guest's.
pub struct Qemu {
    pub process: Running,
    pub monitor: Monitor,
    /// The lab guest's arguments, and the socket of its second monitor among them.
    template: (Vec<String>, String),
    dir: TempDir,
}

fn capabilities(states: &[(&str, bool)]) -> Value {
    let each = states.iter().map(|(name, state)| json!({ "capability": name, "state": state }));
    json!({ "capabilities": each.collect::<Vec<_>>() })
}

/// Sets up both ends and starts the migration. Returns its start time in Unix seconds.
fn begin([source, target]: [&mut Monitor; 2], states: &[(&str, bool)], parameters: Value) -> f64 {
    for end in [&mut *source, &mut *target] {
        end.run("migrate-set-capabilities", capabilities(&[states, &[("events", true)]].concat()));
        end.run("migrate-set-parameters", parameters.clone());
    }
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let uri = json!({ "uri": format!("tcp:{address}") });
    target.run("migrate-incoming", uri.clone());
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    source.run("migrate", uri);
    started
}

fn wait_for_status(qemu: &mut Monitor, command: &str, status: &str) {
    eventually(&format!("QEMU is {status}"), || qemu.run(command, json!({}))["status"] == status);
}

impl Qemu {
    fn template(guest: &MigrationGuest) -> (Vec<String>, String) {
        let line = fs::read_to_string(format!("/proc/{}/cmdline", guest.vm.qemu_pid())).unwrap();
        let mut words: Vec<String> = line.split_terminator('\0').skip(1).map(Into::into).collect();
        // The guest's own is removed when the guest stops.
        let initrd = guest.monitor.with_extension("initrd").display().to_string();
        let at = words.iter().position(|word| word == "-initrd").unwrap() + 1;
        fs::copy(std::mem::replace(&mut words[at], initrd.clone()), initrd).unwrap();
        (words, guest.monitor.display().to_string())
    }

    /// One that waits for a migration. Its memory is a file, or else private, and so in huge pages.
    fn incoming(template: (Vec<String>, String), is_private: bool) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let at = |name: &str| dir.path().join(name).display().to_string();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        let (mut words, mut args) = (template.0.iter(), Vec::<String>::new());
        while let Some(word) = words.next() {
            // It stays root, because post-copy needs userfaultfd.
            if ["-incoming", "-runas", "-run-with"].contains(&&**word) {
                words.next();
            } else if word.starts_with(&format!("unix:{},", template.1)) {
                args.push(format!("unix:{},server=on,wait=off", at("monitor")));
            } else if let Some((start, _)) = word.split_once(",path=") {
                let socket = at(&args.len().to_string());
                args.push(format!("{start},path={socket},server=on,wait=off"));
            } else if let Some((start, _)) = word.split_once(",mem-path=") {
                args.push(match is_private {
                    true => start.replace("memory-backend-file", "memory-backend-ram"),
                    false => format!("{start},mem-path={},share=on", at("ram")),
                });
            } else if word != "-S" {
                args.push(word.into());
            }
        }
        let mut qemu = Command::new("qemu-system-x86_64");
        let process = qemu.args(args).args(["-incoming", "defer"]).start();
        Self { process, monitor: Monitor::connect(&dir.path().join("monitor")), template, dir }
    }

    /// A paused copy of a guest, with all that is in its free pages, in private memory.
    pub fn private_copy_of(guest: &MigrationGuest) -> Self {
        let (mut copy, mut source) = (Self::incoming(Self::template(guest), true), guest.monitor());
        source.run("stop", json!({}));
        begin([&mut source, &mut copy.monitor], &[], json!({ "max-bandwidth": UNLIMITED }));
        wait_for_status(&mut copy.monitor, "query-status", "paused");
        wait_for_status(&mut source, "query-migrate", "completed");
        wait_for_status(&mut source, "query-status", "postmigrate");
        source.run("cont", json!({}));
        make_certificates(copy.dir.path());
        copy.add_certificates(copy.dir.path().into(), "client");
        copy
    }

    fn add_certificates(&mut self, dir: PathBuf, endpoint: &str) {
        let object =
            json!({ "qom-type": "tls-creds-x509", "id": "x509", "dir": dir, "endpoint": endpoint });
        self.monitor.run("object-add", object);
    }

    /// Starts a destination for [`Self::precopy`], which is not part of its time.
    pub fn destination(&self) -> Self {
        let mut target = Self::incoming(self.template.clone(), true);
        target.add_certificates(self.dir.path().into(), "server");
        target
    }

    /// Returns the seconds until the destination runs, and the downtime. This one is left paused, and
    /// can be resumed and migrated again.
    pub fn precopy(&mut self, target: &mut Self, Mode { channels, tls }: Mode) -> [f64; 2] {
        let parameters = json!({
            "max-bandwidth": UNLIMITED,
            "downtime-limit": DOWNTIME_LIMIT_MS,
            "multifd-channels": channels.max(1),
            "tls-creds": if tls { "x509" } else { "" },
            "tls-hostname": "localhost",
        });
        // Like Yagura, it throttles a guest that writes too fast.
        let states = [("multifd", channels > 0), ("auto-converge", true)];
        let started = begin([&mut self.monitor, &mut target.monitor], &states, parameters);
        let (stopped, resumed) = (self.monitor.event("STOP"), target.monitor.event("RESUME"));
        wait_for_status(&mut self.monitor, "query-status", "postmigrate");
        [resumed - started, resumed - stopped]
    }

    pub fn ram_file(&self) -> PathBuf {
        self.dir.path().join("ram")
    }

    /// Starts a guest in a new QEMU with almost no pages, so that it fetches them on demand. Also
    /// returns the source's monitor. The guest is unusable afterwards.
    pub fn postcopy(guest: &MigrationGuest, preempt: bool) -> (Self, Monitor) {
        let (mut target, mut source) =
            (Self::incoming(Self::template(guest), false), guest.monitor());
        let trickle = json!({ "max-bandwidth": 1 << 20, "max-postcopy-bandwidth": 64 << 10 });
        let states = [("postcopy-ram", true), ("postcopy-preempt", preempt)];
        begin([&mut source, &mut target.monitor], &states, trickle);
        wait_for_status(&mut source, "query-migrate", "active");
        source.run("migrate-start-postcopy", json!({}));
        target.monitor.event("RESUME");
        (target, source)
    }
}

/// Removes the bandwidth limit from post-copy's background copy, which is QEMU's default.
pub fn copy_the_rest(source: &mut Monitor) {
    source.run("migrate-set-parameters", json!({ "max-postcopy-bandwidth": UNLIMITED }));
}
