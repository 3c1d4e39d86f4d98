//! The VM file.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, de};
use yagura_config::{FileError, Size};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct VmSpec {
    /// By default, the file's name without its extension.
    #[serde(default)]
    pub name: String,
    pub memory: Memory,
    /// The memory's size, if `memory` is opaque.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_size: Option<Size>,
    #[serde(default, skip_serializing_if = "HoldBy::is_proxy")]
    pub hold: HoldBy,
    #[serde(default = "one")]
    pub cpus: NonZeroU16,
    #[serde(default)]
    pub machine: Machine,
    #[serde(default)]
    pub accel: AccelChoice,
    /// QEMU's `-cpu`.
    pub cpu: Option<String>,
    /// Start even if the RAM folder could not hold all of the memory.
    #[serde(default)]
    pub overcommit: bool,
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub append: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Delivery>,
    #[serde(default, rename = "disk")]
    pub disks: Vec<Disk>,
    #[serde(default, rename = "network")]
    pub networks: Vec<Network>,
    #[serde(default)]
    pub link: Link,
    #[serde(default)]
    pub qemu_args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// The host cannot, or must not, read it.
    Opaque,
    #[serde(untagged)]
    Readable(Size),
}

impl<'de> Deserialize<'de> for Memory {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(from)? {
            word if word.as_str() == Some("opaque") => Ok(Self::Opaque),
            size => Size::deserialize(size)
                .map(Self::Readable)
                .map_err(|e| de::Error::custom(e.message())),
        }
    }
}

/// How the scheduler holds the guest's processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HoldBy {
    #[default]
    Proxy,
    Memory,
}

impl HoldBy {
    fn is_proxy(&self) -> bool {
        *self == Self::Proxy
    }
}

/// How the daemon gets the proxy into a guest whose kernel it boots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    /// It runs beside the guest's init.
    Initramfs,
    /// The guest's init runs in a PID namespace, and the proxy outside.
    Outside,
}

fn one() -> NonZeroU16 {
    NonZeroU16::MIN
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Machine {
    #[default]
    Pc,
    Q35,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AccelChoice {
    #[default]
    Auto,
    Kvm,
    Tcg,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Disk {
    pub path: PathBuf,
    /// Never guessed: a guest could make a raw disk look like a qcow2 that names a host file.
    pub format: String,
    #[serde(default)]
    pub read_only: bool,
    pub cache: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub kind: NetworkKind,
    /// The tap device or the bridge.
    pub device: Option<String>,
    pub mac: Option<String>,
    /// For `user`: QEMU's `hostfwd` rules.
    #[serde(default)]
    pub forward: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkKind {
    User,
    Tap,
    Bridge,
}

/// How the host reaches the guest's proxy.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    #[serde(default)]
    pub kind: LinkKind,
    /// For `vsock`: the guest's address.
    pub cid: Option<u32>,
    /// For `vhost-user`: the back end's socket for QEMU, and its socket for connections.
    pub socket: Option<PathBuf>,
    pub connect: Option<PathBuf>,
    /// For `tcp`: where the proxy listens, and the file with the key that it has too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<std::net::SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkKind {
    #[default]
    Auto,
    Vsock,
    VhostUser,
    Serial,
    Tcp,
    None,
}

/// Whether `name` is safe in a path, a QEMU option and a log line.
pub fn is_valid_name(name: &str) -> bool {
    name.len() <= 48
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The rule that [`is_valid_name`] checks, for error messages.
pub const NAME_RULE: &str = "a name is up to 48 letters, digits, '-', '_' and '.', and starts \
                             with a letter or digit";

impl VmSpec {
    /// For a VM that has no file.
    pub fn bare(name: String, memory: Size, cpus: NonZeroU16) -> Self {
        let (memory_size, hold, machine, accel, cpu, overcommit, kernel, initrd) =
            Default::default();
        let (append, proxy, disks, networks, link, qemu_args) = Default::default();
        let memory = Memory::Readable(memory);
        Self {
            name,
            memory,
            memory_size,
            hold,
            cpus,
            machine,
            accel,
            cpu,
            overcommit,
            kernel,
            initrd,
            append,
            proxy,
            disks,
            networks,
            link,
            qemu_args,
        }
    }

    /// Parses and checks the contents of the file at the absolute `path`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, FileError> {
        let file = path.display().to_string();
        let mut spec: Self = yagura_config::parse(&file, bytes)?;
        if spec.name.is_empty() {
            spec.name = path.file_stem().unwrap_or_default().to_string_lossy().into();
        }
        let Self { kernel, initrd, disks, link, .. } = &mut spec;
        let optional = [kernel, initrd, &mut link.socket, &mut link.connect, &mut link.key]
            .into_iter()
            .flatten();
        for named in optional.chain(disks.iter_mut().map(|disk| &mut disk.path)) {
            *named = path.parent().unwrap_or(path).join(&*named);
        }
        spec.check().map_err(|(key, problem)| {
            let sets_key =
                |line: &str| line.split('=').next().is_some_and(|left| left.trim() == key);
            let text = String::from_utf8_lossy(bytes);
            let mut lines = text.lines().enumerate().filter(|(_, line)| sets_key(line));
            let line = lines.next().filter(|_| lines.next().is_none()).map(|(at, _)| at + 1);
            FileError { file, line, problem }
        })?;
        Ok(spec)
    }

    pub fn memory_bytes(&self) -> u64 {
        match self.memory {
            Memory::Readable(size) => size.0,
            Memory::Opaque => self.memory_size.map_or(0, |size| size.0),
        }
    }

    pub fn is_opaque(&self) -> bool {
        self.memory == Memory::Opaque
    }

    fn has_qemu_flag(&self, name: &str) -> bool {
        self.qemu_args.iter().any(|arg| arg.starts_with('-') && arg.trim_start_matches('-') == name)
    }

    /// Whether a reboot is to end the VM.
    pub fn never_reboots(&self) -> bool {
        self.has_qemu_flag("no-reboot")
    }

    /// The first mistake that types alone do not catch, and the key that it is about.
    fn check(&self) -> Result<(), (&'static str, String)> {
        let require = |condition: bool, key, problem: &str| {
            condition.then_some(()).ok_or((key, problem.into()))
        };
        require(is_valid_name(&self.name), "name", &format!("{:?}: {NAME_RULE}", self.name))?;
        let problem =
            "memory = \"opaque\" needs memory_size, and memory_size is not allowed otherwise";
        require(self.is_opaque() == self.memory_size.is_some(), "memory", problem)?;
        let problem = "opaque memory cannot be written to, so hold = \"memory\" cannot work. Use hold = \"proxy\"";
        require(!self.is_opaque() || self.hold.is_proxy(), "hold", problem)?;
        let whole = self.memory_bytes() >= 16 << 20 && self.memory_bytes().is_multiple_of(1 << 20);
        require(
            whole,
            if self.is_opaque() { "memory_size" } else { "memory" },
            "memory must be a whole number of MiB, and at least 16 MiB",
        )?;
        require(
            !self.has_qemu_flag("daemonize"),
            "qemu_args",
            "Yagura already runs QEMU in the background. Remove -daemonize from qemu_args",
        )?;
        let direct = self.kernel.is_some();
        let bootable = direct || !self.disks.is_empty() || !self.qemu_args.is_empty();
        require(bootable, "kernel", "there is nothing to boot. Set kernel or add a [[disk]]")?;
        require(direct || self.initrd.is_none(), "initrd", "initrd needs a kernel")?;
        require(direct || self.append.is_none(), "append", "append needs a kernel")?;
        let has_local_link = !matches!(self.link.kind, LinkKind::Tcp | LinkKind::None);
        let problem = "proxy needs an initrd, and a link over vsock or serial";
        require(self.proxy.is_none() || self.initrd.is_some() && has_local_link, "proxy", problem)?;

        let disks = self.disks.iter().map(|disk| ("path", Some(&disk.path)));
        let boot = [("kernel", self.kernel.as_ref()), ("initrd", self.initrd.as_ref())];
        for (key, path) in boot.into_iter().chain(disks) {
            if let Some((path, Err(error))) = path.map(|path| (path, path.metadata())) {
                return Err((key, format!("{}: {error}", path.display())));
            }
        }
        for network in &self.networks {
            let user = network.kind == NetworkKind::User;
            let problem =
                "a tap or bridge network needs a device, and a user network must not have one";
            require(user != network.device.is_some(), "device", problem)?;
            require(
                user || network.forward.is_empty(),
                "forward",
                "forward is allowed only on a network with kind = \"user\"",
            )?;
        }
        let Link { kind, cid, socket, connect, address, key } = &self.link;
        let (is_tcp, problem) = (
            *kind == LinkKind::Tcp,
            "a tcp link needs both address and key, and other kinds of link allow neither",
        );
        require(address.is_some() == is_tcp && key.is_some() == is_tcp, "address", problem)?;
        if let Some((key, Err(error))) =
            key.as_ref().map(|key| (key, yagura_wire::tcp::read_key(key)))
        {
            return Err(("key", format!("{}: {error}", key.display())));
        }
        let external = *kind == LinkKind::VhostUser;
        let problem = "a vhost-user link needs both socket and connect, and other kinds of link allow neither";
        require(socket.is_some() == external && connect.is_some() == external, "socket", problem)?;
        let usable = |cid| *kind == LinkKind::Vsock && (3..u32::MAX).contains(&cid);
        require(
            cid.is_none_or(usable),
            "cid",
            "cid is allowed only on a vsock link, and must be from 3 to 4294967294",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<VmSpec, String> {
        VmSpec::parse(Path::new("/dev/web.toml"), text.as_bytes()).map_err(|e| e.to_string())
    }

    #[test]
    fn a_file_with_bom_and_crlf_parses_and_round_trips() {
        let spec = parse("\u{feff}memory = \"2 gb\"\r\nkernel = \"null\"\r\n").unwrap();
        let spec: VmSpec = serde_json::from_value(serde_json::to_value(spec).unwrap()).unwrap();
        assert_eq!((&*spec.name, spec.memory_bytes()), ("web", 2 << 30));
        assert_eq!(spec.kernel.unwrap(), Path::new("/dev/null"));
    }

    #[test]
    fn opaque_memory_needs_memory_size() {
        let opaque = "kernel = \"null\"\nmemory = \"opaque\"\n";
        assert!(
            parse(opaque).unwrap_err().contains("line 2: memory = \"opaque\" needs memory_size")
        );
        let sized = format!("{opaque}memory_size = \"1G\"\n");
        assert!(
            parse(&format!("{sized}hold = \"memory\"")).unwrap_err().contains("line 4: opaque")
        );
        let stored = serde_json::to_value(parse(&sized).unwrap()).unwrap();
        let spec: VmSpec = serde_json::from_value(stored).unwrap();
        assert_eq!((spec.is_opaque(), spec.memory_bytes()), (true, 1 << 30));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (rest, expected) in [
            ("cpsu = 2", "line 3: unknown field `cpsu`"),
            ("cpus = 0", "line 3: invalid value"),
            ("cpus 2", "line 3: "),
            ("name = \"../x\"", "line 3: \"../x\": a name is"),
            ("initrd = \"gone\"", "line 3: /dev/gone: No such file"),
            ("[[disk]]\npath = \"null\"", "line 3: missing field `format`"),
            ("[[network]]\nkind = \"tap\"", "needs a device"),
            ("[link]\nkind = \"vsokc\"", "line 4: unknown variant `vsokc`"),
        ] {
            let error = parse(&format!("memory = \"1G\"\nkernel = \"null\"\n{rest}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        assert!(parse("memory = 512").unwrap_err().contains("line 1: 512 is not a size"));
        assert_eq!(parse("cpus = 1").unwrap_err(), "/dev/web.toml: missing field `memory`");
    }
}
