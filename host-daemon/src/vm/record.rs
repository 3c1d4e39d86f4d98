//! What the daemon keeps on disk about a VM, so that its successor can take over.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use yagura_config::atomic::Durability;
use yagura_guest_link::Transport;
use yagura_guest_ram::{Backing, PrivateRam, SharedRam};
use yagura_libvirt::{Domain, DomainRef, MemoryXml, Uri};
use yagura_migration::pager::Split;
use yagura_migration::protocol::PendingMigration;
use yagura_vmm::spec::{LinkKind, VmSpec};
use yagura_vmm::{Accel, Endpoint, Memory, UnsharedReason, VmDir, VmmProcess};

use crate::host::error::{About, Context, Error};
use crate::host::stored;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    /// With its link's kind and address filled in.
    pub spec: VmSpec,
    pub accel: Accel,
    pub accel_reason: Option<String>,
    pub ram_file: PathBuf,
    /// Why the VM stopped, once it has. Its RAM file is gone by then.
    pub stopped: Option<String>,
    pub split: Option<Split>,
    #[serde(rename = "moving")]
    pub migration: Option<PendingMigration>,
    /// Whether a second copy of the VM has also run, and may be using its stored pages.
    #[serde(default, rename = "has_rival")]
    pub has_duplicate: bool,
    /// Set if another program started the VM. `spec` then has only what could be discovered.
    pub adopted: Option<Adopted>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    Libvirt { uri: Uri, domain: DomainRef },
    Qmp(PathBuf),
}

/// The options given to `vm adopt`. They also apply to a domain's later runs.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct AdoptOptions {
    pub link: bool,
    pub proxy: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Adopted {
    pub owner: Owner,
    pub pid: u32,
    /// The process's [`VmmProcess::start_stamp`].
    #[serde(rename = "birth")]
    pub start_stamp: String,
    pub memory: Memory,
    /// QEMU's socket for a serial link.
    pub link: Option<PathBuf>,
    #[serde(rename = "wishes")]
    pub options: AdoptOptions,
    /// The persistent XML to define for an incoming domain once it runs on this host.
    pub definition: Option<String>,
    #[serde(default)]
    pub autostart: bool,
    /// Set if a split has changed how the domain's RAM is backed. A whole migration restores this.
    #[serde(default)]
    pub before_split: Option<MemoryBacking>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MemoryBacking {
    pub xml: MemoryXml,
    pub layout: Memory,
}

impl Owner {
    pub fn domain(&self) -> Option<Domain> {
        match self {
            Self::Libvirt { uri, domain } => Some(Domain::new(uri.clone(), domain.clone())),
            Self::Qmp(_) => None,
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Libvirt { domain, .. }, Self::Libvirt { domain: other, .. }) => {
                domain.uuid == other.uuid
            }
            (Self::Qmp(socket), Self::Qmp(other)) => socket == other,
            _ => false,
        }
    }
}

pub fn path(dir: &VmDir) -> PathBuf {
    dir.0.join("vm.json")
}

impl Record {
    pub fn new(
        spec: VmSpec,
        accel: Accel,
        accel_reason: Option<String>,
        ram_file: PathBuf,
    ) -> Self {
        Self {
            spec,
            accel,
            accel_reason,
            ram_file,
            stopped: None,
            split: None,
            migration: None,
            has_duplicate: false,
            adopted: None,
        }
    }

    pub fn load(dir: &VmDir) -> Result<Self, Error> {
        stored::load(&path(dir), FORMAT)
    }

    pub fn save(&self, dir: &VmDir) -> Result<(), Error> {
        stored::save(&path(dir), FORMAT, self, Durability::Host)
    }

    pub fn endpoint(&self) -> Endpoint {
        match self.adopted.as_ref().map(|adopted| &adopted.owner) {
            None => Endpoint::Own,
            Some(Owner::Qmp(socket)) => Endpoint::Socket(socket.clone()),
            Some(Owner::Libvirt { uri, domain }) => {
                Endpoint::Libvirt(Domain::new(uri.clone(), domain.clone()).into())
            }
        }
    }

    pub fn is_unlinked(&self) -> bool {
        self.spec.link.kind == LinkKind::None
    }

    pub fn unshared(&self) -> Option<UnsharedReason> {
        self.adopted.as_ref()?.memory.unshared
    }

    pub fn open_ram(&self, process: &dyn VmmProcess) -> Result<Backing, Error> {
        let (name, link) = (&self.spec.name, &self.ram_file);
        match self.adopted.as_ref().map(|adopted| &adopted.memory) {
            Some(memory) if memory.unshared.is_some() => {
                return PrivateRam::open(process.pid(), memory.pieces())
                    .map(Backing::Private)
                    .about(name);
            }
            // The pager's table is created next to the symlink, in a folder that the daemon owns.
            memory
                if link.symlink_metadata().is_err() || memory.is_some() && !link.is_symlink() =>
            {
                let bytes = memory.map_or(self.spec.memory_bytes(), |memory| memory.bytes);
                let file = process.shared_file(bytes).about(name)?;
                std::os::unix::fs::symlink(file, link).at(link)?
            }
            _ => {}
        }
        SharedRam::open(link).map(Backing::Shared).about(name)
    }

    /// Marks the VM's migration as finished.
    pub fn clear_migration(&mut self) {
        self.migration = None;
        self.adopted.iter_mut().for_each(|adopted| adopted.definition = None);
    }

    /// Frees the memory of a VM whose QEMU has exited, and records the reason.
    pub fn mark_stopped(&mut self, dir: &VmDir, why: String) {
        if self.stopped.is_none() {
            let _ = fs::remove_file(&self.ram_file);
            yagura_migration::Table::destroy(&yagura_guest_ram::split_marker(&self.ram_file));
            (self.stopped, self.split) = (Some(why), None);
            if let Err(error) = self.save(dir) {
                tracing::warn!(%error, "cannot save the state of a stopped VM. Check the free space in `state_dir`");
            }
        }
    }

    /// The addresses of the stores that the VM uses.
    pub fn stores(&self) -> impl Iterator<Item = &str> {
        self.split
            .iter()
            .flat_map(|split| &split.stores)
            .map(String::as_str)
            .filter(|address| !address.is_empty())
    }

    pub fn transport(&self, dir: &VmDir) -> Option<Transport> {
        let link = &self.spec.link;
        match link.kind {
            LinkKind::Vsock => link.cid.map(Transport::Vsock),
            LinkKind::VhostUser => link.connect.clone().map(Transport::VhostUser),
            LinkKind::Serial => {
                let theirs = self.adopted.as_ref().and_then(|adopted| adopted.link.clone());
                Some(Transport::Serial(theirs.unwrap_or_else(|| dir.serial_link())))
            }
            LinkKind::Tcp => Some(Transport::Tcp(link.address?, link.key.clone()?)),
            LinkKind::Auto | LinkKind::None => None,
        }
    }

    /// The parts of a report that need no running QEMU.
    pub fn report(&self, state: &str) -> yagura_api::Vm {
        let link = match self.spec.link.kind {
            LinkKind::Vsock => "vsock",
            LinkKind::VhostUser => "vhost-user",
            LinkKind::Serial => "serial",
            LinkKind::Tcp => "tcp",
            LinkKind::Auto | LinkKind::None => "none",
        };
        let ram_file =
            Some(&self.ram_file).filter(|_| self.stopped.is_none() && self.unshared().is_none());
        let resident_bytes = ram_file.map_or(0, |file| yagura_guest_ram::allocated_bytes(file));
        let (owner, uuid) = match self.adopted.as_ref().map(|adopted| &adopted.owner) {
            Some(Owner::Libvirt { domain, .. }) => {
                (Some("libvirt".into()), Some(domain.uuid_text()))
            }
            Some(Owner::Qmp(_)) => (Some("qmp".into()), None),
            None => (None, None),
        };
        yagura_api::Vm {
            owner,
            uuid,
            name: self.spec.name.clone(),
            state: state.into(),
            detail: self.stopped.clone(),
            qemu_pid: None,
            ram_file: ram_file.map(|file| file.display().to_string()),
            memory_bytes: self.spec.memory_bytes(),
            cpus: self.spec.cpus.get().into(),
            accel: self.accel.name().into(),
            accel_reason: self.accel_reason.clone(),
            proxy: Some(yagura_api::Proxy { link: link.into(), ..Default::default() }),
            paging: Some(yagura_api::Paging {
                resident_bytes,
                keep_bytes: self.split.as_ref().map(|split| split.keep_bytes),
                stores: self.stores().map(yagura_page_store::without_secrets).collect(),
                replicas: self.split.as_ref().map(|split| split.replicas),
                protect: self.split.as_ref().map(|split| split.protect.name().into()),
                ..Default::default()
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(json: &str) -> Result<Record, Error> {
        let dir = tempfile::tempdir().unwrap();
        let dir = VmDir(dir.path().into());
        fs::write(path(&dir), json).unwrap();
        Record::load(&dir)
    }

    #[test]
    fn a_record_of_format_1_loads() {
        let record =
            load(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/vm-format-1.json")))
                .unwrap();
        let report = record.report("running");
        assert_eq!((&*report.name, report.memory_bytes, report.cpus), ("web", 2 << 30, 2));
        assert!(matches!(record.transport(&VmDir("/".into())), Some(Transport::Vsock(7))));
    }

    #[test]
    fn a_split_record_of_format_1_loads() {
        let record = load(include_str!(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/fixtures/vm-format-1-split.json"
        )))
        .unwrap();
        let paging = record.report("running").paging.unwrap();
        assert_eq!((paging.keep_bytes(), paging.protect()), (1 << 29, "selective"));
        assert!(matches!(record.migration, Some(PendingMigration::Out(id)) if id == "a1"));
    }

    #[test]
    fn an_adopted_record_of_format_1_loads() {
        let record = load(include_str!(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/fixtures/vm-format-1-adopted.json"
        )))
        .unwrap();
        let report = record.report("running");
        assert_eq!(
            (report.owner(), report.uuid().len(), report.ram_file.is_none()),
            ("libvirt", 36, true)
        );
        assert_eq!(record.adopted.unwrap().memory.pieces()[0].0.len, 256 << 20);
    }

    #[test]
    fn a_record_of_a_newer_format_is_refused_with_its_format_number() {
        assert!(load(r#"{"format": 2}"#).unwrap_err().to_string().contains("its format is 2"));
    }
}
