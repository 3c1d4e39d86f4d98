//! A private lab for one test, which is always removed afterwards.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use serde_json::Value;
use tempfile::TempDir;

use crate::Run;

pub struct Lab {
    yagura: PathBuf,
    scratch: TempDir,
}

/// How a tool reaches the guest's rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Mapped,
    Copied,
}

impl Mode {
    pub const BOTH: [Self; 2] = [Self::Mapped, Self::Copied];
}

impl Lab {
    pub fn new(yagura: impl Into<PathBuf>) -> Self {
        let scratch = tempfile::Builder::new().prefix("yagura-").tempdir().unwrap();
        Self { yagura: yagura.into(), scratch }
    }

    /// A place for files, beside the lab.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn dir(&self) -> PathBuf {
        self.scratch().join("lab")
    }

    /// Any program, in the lab's environment.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env("YAGURA_LAB", self.dir()).env_remove("YAGURA_RUN_DIR");
        command
    }

    /// `yagura` with the words of `line`.
    pub fn yagura(&self, line: &str) -> Command {
        let mut command = self.command(&self.yagura);
        command.args(line.split_whitespace());
        command
    }

    /// The command that boots a guest.
    pub fn up_command(&self, name: &str, options: &str) -> Command {
        self.yagura(&format!("lab up {name} --owner {} {options}", std::process::id()))
    }

    #[track_caller]
    pub fn up(&self, name: &str, options: &str) -> Guest<'_> {
        self.up_command(name, options).ok();
        self.guest(name)
    }

    /// Like [`Self::up`], with additions to the kernel's command line.
    #[track_caller]
    pub fn up_with_append(&self, name: &str, options: &str, append: &str) -> Guest<'_> {
        let mut command = self.yagura(&format!("lab up {name} --owner {}", std::process::id()));
        command.args(["--append", append]).args(options.split_whitespace()).ok();
        self.guest(name)
    }

    /// A guest that is up already.
    pub fn guest(&self, name: &str) -> Guest<'_> {
        Guest { lab: self, name: name.into(), host: "a".into() }
    }

    fn node(&self, name: &str) -> Value {
        let status = self.yagura("lab status --json").json();
        let mut nodes = status["nodes"].as_array().into_iter().flatten();
        nodes.find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    /// The pid of a host's daemon or of a store, if it is running.
    pub fn node_pid(&self, node: &str) -> Option<u32> {
        Some(self.node(node)["pid"].as_u64()? as u32)
    }

    pub fn address(&self, node: &str) -> String {
        self.node(node)["address"].as_str().expect("the lab has this node").into()
    }

    /// The folder in which a store keeps its pages. A test's own store may use one too.
    pub fn store_dir(&self, node: &str) -> PathBuf {
        let id = std::fs::read_to_string(self.dir().join("lab.id")).expect("the lab is up");
        format!("/dev/shm/yagura-lab-{id}/{node}").into()
    }

    /// What a host's daemon has logged.
    pub fn log(&self, host: &str) -> String {
        std::fs::read_to_string(self.dir().join(host).join("daemon.log")).unwrap_or_default()
    }

    /// Replaces what earlier calls added to a host's config, and makes the daemon reload it.
    pub fn configure(&self, host: &str, more: &str) {
        const MARK: &str = "# Added\n";
        let file = self.dir().join(host).join("daemon.toml");
        let before = std::fs::read_to_string(&file).unwrap();
        std::fs::write(&file, [before.split(MARK).next().unwrap(), MARK, more].concat()).unwrap();
        let reloads = || {
            ["reloaded the config", "keeping the config"]
                .map(|it| self.log(host).matches(it).count())
        };
        let earlier = reloads();
        crate::signal(self.node_pid(host).unwrap(), rustix::process::Signal::HUP);
        crate::eventually("the config is read", || reloads() != earlier);
    }

    /// Kills a node, and waits until it is dead.
    pub fn kill(&self, node: &str) {
        crate::signal(
            self.node_pid(node).expect("the node is running"),
            rustix::process::Signal::KILL,
        );
        crate::eventually("the node is dead", || self.node_pid(node).is_none());
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let (_, _, errors) = self.yagura("lab down").start().finish();
        assert!(thread::panicking() || !self.dir().exists(), "the lab is still there: {errors}");
    }
}

/// When dropped, checks that nothing crashed in the guest.
pub struct Guest<'a> {
    lab: &'a Lab,
    name: String,
    /// The host on which the guest runs.
    host: Cell<&'static str>,
}

impl Guest<'_> {
    /// `yagura` on the guest's current host.
    pub fn yagura(&self, line: &str) -> Command {
        self.lab.yagura(&format!("--host {} {line}", self.host.get()))
    }

    /// The command that migrates the guest. `to` is a host's name or address.
    pub fn migrate_command(&self, to: &str, options: &str) -> Command {
        self.yagura(&format!("migrate {} --json --to {to} {options}", self.name))
    }

    /// Migrates the guest to the other host, and returns the report.
    #[track_caller]
    pub fn migrate(&self, options: &str) -> Value {
        self.migrate_via(self.other_host(), options)
    }

    /// Like [`Self::migrate`], through an address that leads to the other host.
    #[track_caller]
    pub fn migrate_via(&self, address: &str, options: &str) -> Value {
        let report = self.migrate_command(address, options).json();
        self.record_migration();
        report
    }

    /// Records that the guest now runs on the other host.
    pub fn record_migration(&self) {
        self.host.set(self.other_host());
    }

    pub fn host(&self) -> &'static str {
        self.host.get()
    }

    pub fn other_host(&self) -> &'static str {
        if self.host() == "a" { "b" } else { "a" }
    }

    /// A shell command in the guest.
    pub fn sh(&self, script: &str) -> Command {
        let mut command = self.lab.yagura(&format!("lab sh {} --", self.name));
        command.arg(script);
        command
    }

    /// A tool on the host, with the words of `line`.
    pub fn bpf(&self, mode: Mode, line: &str) -> Command {
        let copy = if mode == Mode::Copied { "--copy" } else { "" };
        self.yagura(&format!("bpf {} {copy} -- {line}", self.name))
    }

    #[track_caller]
    pub fn show(&self) -> Value {
        self.yagura(&format!("vm show {} --json", self.name)).json()
    }

    pub fn ram_file(&self) -> PathBuf {
        self.show()["ram_file"].as_str().expect("the VM has a RAM file").into()
    }

    /// The paths of the guest's kernel and initramfs. The initramfs exists until the guest stops.
    pub fn boot_files(&self) -> (String, String) {
        let file = self.lab.dir().join(format!("guests/{}/vm.toml", self.name));
        let file = std::fs::read_to_string(file).unwrap();
        let path =
            |key| file.lines().find_map(|line| line.strip_prefix(key)).unwrap().replace('"', "");
        (path("kernel = "), path("initrd = "))
    }

    pub fn qemu_pid(&self) -> u32 {
        self.show()["qemu_pid"].as_u64().expect("QEMU runs") as u32
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        let (_, console, _) =
            self.yagura(&format!("vm console {} --log", self.name)).start().finish();
        if thread::panicking() {
            let [a, b] = ["a", "b"].map(|host| self.lab.log(host));
            eprintln!("console:\n{console}\ndaemon a:\n{a}\ndaemon b:\n{b}");
        } else {
            let crashed = ["Kernel panic", "BUG:", "Oops", "segfault"]
                .iter()
                .any(|sign| console.contains(sign));
            assert!(!crashed, "{console}");
        }
    }
}
