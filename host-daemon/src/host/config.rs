//! The daemon's config file, and the folders that it names.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::unistd::{Group, User};
use rustix::process::geteuid;
use serde::Deserialize;
use yagura_api::identity::{self, Identity};
use yagura_config::{Size, TimeSpan};
use yagura_libvirt::Uri;
use yagura_wire::endpoints::SYSTEM_RUN_DIR;

use crate::host::error::{Context, Error};
use crate::host::grants::Grant;
use crate::host::members::{self, Names};
use crate::host::sync::lock;
use crate::host::tool_config::{self, Tool};
use crate::host::users::{self, Role};

/// The subfolder of the state folder that contains the VMs.
pub(crate) const VMS: &str = "vms";
pub(crate) const SYSTEM_CONFIG: &str = "/etc/yagura/daemon.toml";

/// A setting that a reload can change.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "T")]
pub(crate) struct Reloadable<T>(Mutex<Arc<T>>);

impl<T> From<T> for Reloadable<T> {
    fn from(value: T) -> Self {
        Self(Mutex::new(value.into()))
    }
}

impl<T> Reloadable<T> {
    pub fn get(&self) -> Arc<T> {
        lock(&self.0).clone()
    }

    fn set(&self, value: T) {
        *lock(&self.0) = value.into();
    }

    fn update_from(&self, other: &Self) {
        *lock(&self.0) = other.get();
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Holds the sockets.
    pub(crate) run_dir: PathBuf,
    /// Holds a folder for each VM.
    pub(crate) state_dir: PathBuf,
    /// Holds the RAM files; should be on a tmpfs.
    pub(crate) ram_dir: PathBuf,
    /// Remembers whether KVM works. By default, `state_dir`.
    cache_dir: Option<PathBuf>,
    /// Who, besides the daemon's owner, may use the sockets. Its members can have QEMU open any
    /// file as the daemon's user, so they are as trusted as that user.
    pub(crate) group: Option<String>,
    pub(crate) qemu: PathBuf,
    /// The user that every QEMU runs as, if the daemon is root. By default, each has its own user
    /// id.
    qemu_user: Option<String>,
    /// How long a tool waits for a proxy that is not connected.
    pub(crate) proxy_timeout: Reloadable<TimeSpan>,
    /// How long a guest's reboot waits for a tool to unmap guest memory before the tool is killed.
    pub(crate) release_timeout: Reloadable<TimeSpan>,
    /// How long each step of a switchover may take before the migration is rolled back.
    pub(crate) switchover_timeout: Reloadable<TimeSpan>,
    /// The most memory that the daemon gives to this host's VMs in total.
    pub(crate) max_vm_memory: Reloadable<Option<Size>>,
    /// The address to listen on for incoming migrations. Without it, none is accepted.
    pub(crate) listen: Option<String>,
    /// The host's certificate file, from `yagura setup` or `yagura enrol`.
    pub(crate) identity: PathBuf,
    /// Whether pages travel inside TLS, on the connections that this daemon opens.
    pages_in_tls: Reloadable<bool>,
    /// Names for addresses: those in the file, and those in the member list.
    pub(crate) hosts: Reloadable<BTreeMap<String, String>>,
    pub(crate) stores: Reloadable<BTreeMap<String, String>>,
    /// The `hosts` and `stores` in the file.
    #[serde(skip)]
    pub(crate) written: Reloadable<Names>,
    /// Set by `yagura lab`: stores on one machine count as separate.
    pub(crate) lab: bool,
    pub(crate) libvirt: Uri,
    pub(crate) adopt_all: Reloadable<AdoptAll>,
    /// The address to serve Prometheus metrics on. Without it, they are not served.
    pub(crate) metrics: Option<String>,
    #[serde(rename = "grant")]
    pub(crate) grants: Reloadable<Vec<Grant>>,
    #[serde(rename = "tool")]
    pub(crate) tools: Reloadable<Vec<Tool>>,
    /// The config file that was named explicitly, if any.
    #[serde(skip)]
    file: Option<PathBuf>,
    /// The program that is delivered to guests.
    #[serde(skip)]
    pub(crate) proxy: &'static [u8],
}

/// Whether every libvirt domain is adopted when it starts, and with which options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AdoptAll {
    No,
    AsIs,
    Link,
    Proxy,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            run_dir: SYSTEM_RUN_DIR.into(),
            state_dir: "/var/lib/yagura".into(),
            ram_dir: "/dev/shm/yagura".into(),
            cache_dir: None,
            group: None,
            qemu: "qemu-system-x86_64".into(),
            qemu_user: None,
            proxy_timeout: TimeSpan(Duration::from_secs(5)).into(),
            release_timeout: TimeSpan(Duration::from_secs(10)).into(),
            switchover_timeout: TimeSpan(Duration::from_secs(60)).into(),
            max_vm_memory: Reloadable::default(),
            listen: None,
            identity: identity::SYSTEM_HOST.into(),
            pages_in_tls: Reloadable::default(),
            hosts: Reloadable::default(),
            stores: Reloadable::default(),
            written: Reloadable::default(),
            lab: false,
            libvirt: Uri::default(),
            adopt_all: AdoptAll::No.into(),
            metrics: None,
            grants: Reloadable::default(),
            tools: Reloadable::default(),
            file: None,
            proxy: &[],
        }
    }
}

impl Config {
    /// Reads `file`, or else the system's config if there is one.
    pub fn load(file: Option<&Path>) -> Result<Self, Error> {
        let system = Some(Path::new(SYSTEM_CONFIG)).filter(|path| path.exists());
        let given = file.map(Path::to_owned);
        let Some(file) = file.or(system) else { return Ok(Self::default()) };
        let mut config: Self = yagura_config::parse(
            &file.to_string_lossy(),
            &yagura_wire::file::read(file).at(file)?,
        )?;
        let base = std::path::absolute(file).at(file)?.with_file_name("");
        let Self { run_dir, state_dir, ram_dir, cache_dir, identity, .. } = &mut config;
        for dir in [run_dir, state_dir, ram_dir, identity].into_iter().chain(cache_dir) {
            *dir = base.join(&*dir);
        }
        config.file = given;
        tool_config::check(&config.tools.get()).map_err(|problem| yagura_config::FileError {
            file: file.display().to_string(),
            line: None,
            problem,
        })?;
        let [hosts, stores] = [&config.hosts, &config.stores].map(|names| (*names.get()).clone());
        config.written.set(Names { hosts, stores });
        config.update_names();
        Ok(config)
    }

    /// Looks for what would keep a daemon from starting, and changes nothing.
    pub fn check(&self) -> Result<(), Error> {
        self.shared_qemu_user()?;
        self.group_id()?;
        self.listen.iter().try_for_each(|_| self.identity().map(drop))
    }

    /// Each standing tool's name and arguments. Only the command-line parser can validate them.
    pub fn tool_lines(&self) -> Vec<(String, Vec<String>)> {
        self.tools.get().iter().map(|tool| (tool.name.clone(), tool.line("VM"))).collect()
    }

    /// Reads the file again. Returns the changed keys that only take effect after a restart.
    pub(crate) fn reload(&self) -> Result<Vec<&'static str>, Error> {
        let new = Self::load(self.file.as_deref())?;
        self.proxy_timeout.update_from(&new.proxy_timeout);
        self.release_timeout.update_from(&new.release_timeout);
        self.switchover_timeout.update_from(&new.switchover_timeout);
        self.max_vm_memory.update_from(&new.max_vm_memory);
        self.pages_in_tls.update_from(&new.pages_in_tls);
        self.written.update_from(&new.written);
        self.update_names();
        self.adopt_all.update_from(&new.adopt_all);
        self.grants.update_from(&new.grants);
        self.tools.update_from(&new.tools);
        macro_rules! changed {
            ($($key:ident),*) => { [$((self.$key != new.$key).then_some(stringify!($key))),*] };
        }
        let fixed = changed!(
            run_dir, state_dir, ram_dir, cache_dir, group, qemu, qemu_user, listen, identity, lab,
            libvirt, metrics
        );
        Ok(fixed.into_iter().flatten().collect())
    }

    /// Sets `hosts` and `stores` from the file and the member list. An unreadable list is left out,
    /// since it must not keep the daemon from paging. The daemon's check of the list reports it.
    pub(crate) fn update_names(&self) {
        static UPDATE: Mutex<()> = Mutex::new(());
        let _one_at_a_time = lock(&UPDATE);
        let list = members::load(&self.state_dir).ok().flatten().unwrap_or_default();
        let Names { hosts, stores } = (*self.written.get()).clone().with(&list);
        self.hosts.set(hosts);
        self.stores.set(stores);
    }

    pub(crate) fn group_id(&self) -> Result<Option<u32>, Error> {
        let find = |name: &String| match Group::from_name(name) {
            Ok(Some(group)) => Ok(group.gid.as_raw()),
            _ => Err(Error::NoAccount { kind: "group", name: name.clone(), key: "group" }),
        };
        self.group.as_ref().map(find).transpose()
    }

    pub fn with_proxy(self, proxy: &'static [u8]) -> Self {
        Self { proxy, ..self }
    }

    pub(crate) fn ram_file(&self, vm: &str) -> PathBuf {
        self.ram_dir.join(format!("{vm}.ram"))
    }

    pub(crate) fn vms_dir(&self) -> PathBuf {
        self.state_dir.join(VMS)
    }

    pub(crate) fn cache_dir(&self) -> &Path {
        self.cache_dir.as_ref().unwrap_or(&self.state_dir)
    }

    pub(crate) fn identity(&self) -> Result<Identity, Error> {
        Ok(Identity::load(&self.identity)?.with_bulk_in_tls(*self.pages_in_tls.get()))
    }

    pub(crate) fn host_address(&self, host: &str) -> Result<String, Error> {
        address("host", &self.hosts.get(), host)
    }

    pub(crate) fn store_address(&self, store: &str) -> Result<String, Error> {
        if store.contains('@') && !store.contains("://") {
            return Err(Error::InvalidRequest(
                "the address of a store with a password must start with redis://, rediss://, \
                 valkey:// or valkeys://"
                    .into(),
            ));
        }
        if store.contains("://") {
            Ok(store.into())
        } else {
            address("store", &self.stores.get(), store)
        }
    }

    /// The display name of the store at an address.
    pub(crate) fn store_name(&self, address: &str) -> String {
        let stores = self.stores.get();
        let known = stores.iter().find(|(_, at)| *at == address);
        known.map_or_else(|| yagura_page_store::without_secrets(address), |(name, _)| name.clone())
    }

    fn users_dir(&self) -> PathBuf {
        self.state_dir.join("users")
    }

    pub(crate) fn user_id(&self, vm: &str, role: Role) -> Result<u32, Error> {
        users::id(&self.users_dir(), vm, role)
    }

    /// The user that a VM's QEMU must switch to, in QEMU's notation. `None` if the daemon is not
    /// root and so has no privileges to drop.
    pub(crate) fn qemu_user(&self, vm: &str) -> Result<Option<String>, Error> {
        match self.shared_qemu_user()? {
            Some(name) => Ok(Some(name.into())),
            None if !geteuid().is_root() => Ok(None),
            None => self.user_id(vm, Role::Qemu).map(|id| Some(format!("{id}:{id}"))),
        }
    }

    fn shared_qemu_user(&self) -> Result<Option<&str>, Error> {
        let Some(name) = self.qemu_user.as_ref().filter(|_| geteuid().is_root()) else {
            return Ok(None);
        };
        match User::from_name(name) {
            Ok(Some(user)) if !user.uid.is_root() => Ok(Some(name)),
            _ => Err(Error::NoAccount {
                kind: "unprivileged user",
                name: name.clone(),
                key: "qemu_user",
            }),
        }
    }

    pub(crate) fn make_dirs(&self) -> Result<(), Error> {
        self.shared_qemu_user()?;
        // The sockets have their own permissions, and the group must be able to reach them.
        make_dir(&self.run_dir, 0o755)?;
        let private =
            [&self.state_dir, &self.vms_dir(), &self.users_dir(), &self.ram_dir, self.cache_dir()];
        private.into_iter().try_for_each(|dir| make_dir(dir, 0o700))
    }
}

fn address(
    kind: &'static str,
    known: &BTreeMap<String, String>,
    name: &str,
) -> Result<String, Error> {
    let has_port = name.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let address = known.get(name).cloned().or(has_port.then(|| name.into()));
    address.ok_or_else(|| Error::NoPeer {
        kind,
        name: name.into(),
        known: known.keys().cloned().collect(),
    })
}

/// An existing folder keeps its mode, but is refused if another user could replace files in it.
fn make_dir(dir: &Path, mode: u32) -> Result<(), Error> {
    if !dir.exists() {
        fs::create_dir_all(dir).at(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(mode)).at(dir)?;
    }
    let metadata = dir.metadata().at(dir)?;
    let (others_write, sticky) = (metadata.mode() & 0o002 != 0, metadata.mode() & 0o1000 != 0);
    if ![0, geteuid().as_raw()].contains(&metadata.uid()) || others_write && !sticky {
        return Err(Error::UnsafeDir(dir.into()));
    }
    Ok(())
}
