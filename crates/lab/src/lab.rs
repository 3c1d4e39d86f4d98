//! The lab's folder, its hosts and its stores.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::net::TcpStream;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::process::{Pid, PidfdFlags, geteuid};
use yagura_api::identity::{self, Role};
use yagura_api::{Client, ListVmsRequest, StopVmRequest};
use yagura_wire::endpoints::{STATE_LOCK, dir_from_env, lab_run_dir};

use crate::helper::GuestDir;
use crate::node::{Node, POLL, STOP_TIMEOUT};
use crate::programs::cache_dir;
use crate::{Context, Error, refused};

/// Guests start on the first.
pub const HOSTS: [&str; 2] = ["a", "b"];
pub const STORES: [&str; 2] = ["s1", "s2"];
/// A store uses memory only for the pages that it is given.
const STORE_CAPACITY: &str = "64GiB";
const CA_DIR: &str = "authority";
/// Marks a folder as a lab, and names the lab's folder for RAM files and its loopback address.
const MARKER: &str = "lab.id";

pub struct NodeStatus {
    pub name: &'static str,
    /// `None` if it is dead.
    pub pid: Option<u32>,
    pub address: String,
}

fn nodes() -> impl Iterator<Item = &'static str> {
    HOSTS.into_iter().chain(STORES)
}

#[derive(Clone)]
pub struct Lab {
    root: PathBuf,
}

impl Lab {
    pub fn at(root: &Path) -> Result<Self, Error> {
        // Whoever can write there decides what the lab's daemons run.
        let ours = |dir: Metadata| dir.uid() == geteuid().as_raw() && dir.mode() & 0o002 == 0;
        if !root.metadata().map_or(true, ours) {
            return Err(Error::NotOurs(root.into()));
        }
        Ok(Self { root: std::path::absolute(root).at(root)? })
    }

    pub fn from_env() -> Result<Self, Error> {
        Self::at(&dir_from_env("YAGURA_LAB").ok_or(Error::NoLab)?)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn guest_dir(&self, name: &str) -> Result<GuestDir, Error> {
        if !yagura_vmm::spec::is_valid_name(name) {
            return Err(Error::BadName(name.into()));
        }
        Ok(GuestDir(self.root.join("guests").join(name)))
    }

    fn node(&self, name: &str) -> Node {
        Node(self.root.join(name).join(if HOSTS.contains(&name) {
            "daemon.pid"
        } else {
            "store.pid"
        }))
    }

    /// The folders that are the lab's own.
    fn dirs(&self) -> impl Iterator<Item = PathBuf> {
        nodes().chain([CA_DIR, "guests"]).map(|name| self.root.join(name))
    }

    pub fn ca_file(&self) -> PathBuf {
        self.root.join(CA_DIR).join("authority.pem")
    }

    /// A certificate file that any store may use to join the lab.
    pub fn store_certificate_file(&self) -> PathBuf {
        self.certificate_file(STORES[0])
    }

    /// Where any store of the lab saves its pages when it stops.
    pub fn saved_pages(&self) -> PathBuf {
        self.root.join(STORES[0]).join("saved")
    }

    fn certificate_file(&self, node: &str) -> PathBuf {
        self.root.join(node).join("identity.pem")
    }

    /// Each lab has a loopback address of its own, so that a node finds its port free when it restarts.
    fn address(&self, node: &str) -> String {
        let [a, b, c, ..] = self.id().unwrap_or(0).to_le_bytes();
        let port = 17471 + nodes().position(|name| name == node).unwrap_or(0);
        format!("127.{}.{b}.{}:{port}", 1 + a % 254, 1 + c % 254)
    }

    fn janitor(&self) -> Node {
        Node(self.root.join("janitor.pid"))
    }

    pub(crate) fn exists(&self) -> bool {
        self.id().is_some()
    }

    fn id(&self) -> Option<u64> {
        u64::from_str_radix(&fs::read_to_string(self.root.join(MARKER)).ok()?, 16).ok()
    }

    /// `None` unless the lab exists.
    fn ram_dir(&self) -> Option<PathBuf> {
        Some(format!("/dev/shm/yagura-lab-{:x}", self.id()?).into())
    }

    pub(crate) async fn client(&self, host: &str) -> Result<Client, Error> {
        Ok(yagura_api::connect(&lab_run_dir(&self.root, host)).await?)
    }

    /// Keeps other processes from starting or stopping nodes meanwhile.
    fn lock(&self) -> Result<File, Error> {
        let dir = File::open(&self.root).at(&self.root)?;
        dir.lock().at(&self.root)?;
        Ok(dir)
    }

    /// Makes the lab if there is none, and starts its dead nodes. With an `owner`, it is taken down
    /// when that process ends, however it does.
    pub(crate) async fn open(&self, owner: Option<u32>) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.root).at(&self.root)?;
        Self::at(&self.root)?;
        let _lock = self.lock()?;
        if !self.exists() {
            // `down` removes these, so they must not be existing folders of the user's.
            if let Some(taken) = self.dirs().find(|path| path.exists()) {
                return Err(Error::Io(taken, std::io::ErrorKind::AlreadyExists.into()));
            }
            let id = format!("{:x}", RandomState::new().hash_one(&self.root));
            fs::write(self.root.join(MARKER), id).at(&self.root)?;
        }
        if let Some(owner) = owner.filter(|_| self.janitor().pid().is_none()) {
            let args = ["lab", "janitor", &owner.to_string()];
            self.janitor()
                .start(|run| run.args(args).env("YAGURA_LAB", &self.root), async || true)
                .await?;
        }
        for node in nodes() {
            self.start_node(node).await?;
        }
        Ok(())
    }

    async fn start_node(&self, node: &str) -> Result<(), Error> {
        if self.node(node).pid().is_some() {
            return Ok(());
        }
        let (file, role) = (
            self.certificate_file(node),
            if HOSTS.contains(&node) { Role::Host } else { Role::Store },
        );
        if !file.exists() {
            identity::save(&file, &identity::enrol(&self.ca_file(), node, role)?).at(&file)?;
        }
        if role == Role::Host {
            return self.start_host(node).await;
        }
        let (address, dir) = (self.address(node), self.ram_dir().ok_or(Error::NoLab)?.join(node));
        let args =
            ["store", "serve", "--listen", &address, "--capacity", STORE_CAPACITY, "--identity"];
        self.node(node)
            .start(
                |run| {
                    run.args(args)
                        .arg(&file)
                        .arg("--dir")
                        .arg(dir)
                        .arg("--save-dir")
                        .arg(self.saved_pages())
                },
                async || TcpStream::connect(&address).is_ok(),
            )
            .await
    }

    async fn start_host(&self, host: &str) -> Result<(), Error> {
        let (dir, ram_dir) = (self.root.join(host), self.ram_dir().ok_or(Error::NoLab)?);
        let config = dir.join("daemon.toml");
        if !config.exists() {
            let mut table = toml::Table::new();
            for (key, path) in [
                ("run_dir", lab_run_dir(&self.root, host)),
                ("state_dir", dir.clone()),
                ("ram_dir", ram_dir.join(host)),
                ("cache_dir", cache_dir()?),
                ("identity", self.certificate_file(host)),
            ] {
                table.insert(key.into(), path.display().to_string().into());
            }
            table.insert("listen".into(), self.address(host).into());
            table.insert("lab".into(), true.into());
            // Not as tables with headings, so that a key can be added at the end of the file.
            let entries =
                [("hosts", HOSTS), ("stores", STORES)].into_iter().flat_map(|(key, names)| {
                    names.map(|name| format!("{key}.{name} = \"{}\"\n", self.address(name)))
                });
            fs::write(&config, table.to_string() + &entries.collect::<String>()).at(&config)?;
        }
        let ready = async || self.client(host).await.is_ok();
        self.node(host).start(|run| run.args(["daemon", "--config"]).arg(&config), ready).await
    }

    /// Restarts a dead node.
    pub async fn start(&self, node: &str) -> Result<(), Error> {
        if !self.exists() {
            return Err(Error::NotCreated(self.root.clone()));
        }
        if !nodes().any(|name| name == node) {
            return Err(Error::NoNode(node.into()));
        }
        let _lock = self.lock()?;
        self.start_node(node).await
    }

    pub fn status(&self) -> Vec<NodeStatus> {
        let status =
            |name| NodeStatus { name, pid: self.node(name).pid(), address: self.address(name) };
        nodes().filter(|_| self.exists()).map(status).collect()
    }

    /// Ends every guest and node, and removes their files.
    pub async fn down(&self) -> Result<(), Error> {
        let Ok(_lock) = self.lock() else { return Ok(()) };
        let Some(ram_dir) = self.ram_dir() else { return Ok(()) };
        // A stopping daemon first finishes any VM start that is under way, so once restarted it knows
        // every VM. With both stopped, no VM can migrate to a host that has been emptied already.
        for host in HOSTS {
            self.node(host).stop().await;
        }
        for host in HOSTS {
            let vms = fs::read_dir(self.root.join(host).join("vms"));
            if vms.is_ok_and(|mut vms| vms.next().is_some()) {
                self.start_host(host).await?;
                self.stop_all(host).await?;
                self.node(host).stop().await;
            }
        }
        for store in STORES {
            self.node(store).stop().await;
        }
        for guest in fs::read_dir(self.root.join("guests")).into_iter().flatten().flatten() {
            GuestDir(guest.path()).helper().stop().await;
        }
        self.janitor().stop().await;

        let mut state_locks = Vec::new();
        for host in HOSTS {
            state_locks.extend(self.lock_state_dir(host).await?);
        }
        for dir in self.dirs().chain([ram_dir]).filter(|dir| dir.exists()) {
            fs::remove_dir_all(&dir).at(&dir)?;
        }
        for file in ["janitor.pid", "janitor.log", MARKER] {
            let _ = fs::remove_file(self.root.join(file));
        }
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }

    /// Keeps a stopped daemon's keeper, which outlives it, from writing to the host's folder. Returns
    /// `None` if no daemon has run there.
    async fn lock_state_dir(&self, host: &str) -> Result<Option<File>, Error> {
        let path = self.root.join(host).join(STATE_LOCK);
        if !path.exists() {
            return Ok(None);
        }
        let (file, deadline) = (File::open(&path).at(&path)?, Instant::now() + STOP_TIMEOUT);
        while file.try_lock().is_err() {
            if Instant::now() > deadline {
                return Err(Error::StateLocked(path));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(Some(file))
    }

    async fn stop_all(&self, host: &str) -> Result<(), Error> {
        let mut client = self.client(host).await?;
        for vm in client.list_vms(ListVmsRequest {}).await.map_err(refused)?.into_inner().vms {
            match client.stop_vm(StopVmRequest { name: vm.name, grace_ms: 0 }).await {
                // The daemon was already removing it, as a leftover of a migration.
                Err(status) if status.code() == yagura_api::Code::NotFound => {}
                stopped => _ = stopped.map_err(refused)?,
            }
        }
        Ok(())
    }

    /// Waits for the owner to exit, and then takes the lab down.
    pub async fn run_janitor(&self, owner: u32) -> Result<(), Error> {
        let pid = Pid::from_raw(owner as i32);
        if let Some(Ok(owner)) =
            pid.map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()))
        {
            let mut ended = [rustix::event::PollFd::new(&owner, rustix::event::PollFlags::IN)];
            let _ = rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, None));
        }
        self.down().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn down_deletes_nothing_while_a_keeper_is_at_work() {
        let root = tempfile::tempdir().unwrap();
        let (lab, state_dir) = (Lab::at(root.path()).unwrap(), root.path().join("b"));
        fs::write(root.path().join(MARKER), "0").and_then(|()| fs::create_dir(&state_dir)).unwrap();
        let keeper = File::create(state_dir.join(STATE_LOCK)).unwrap();
        keeper.lock().unwrap();

        let mut down = std::pin::pin!(lab.down());
        assert!(tokio::time::timeout(10 * POLL, &mut down).await.is_err());
        assert!(state_dir.join(STATE_LOCK).exists());
        drop(keeper);
        down.await.unwrap();
        assert!(!root.path().exists());
    }
}
