//! From a VM's description to QEMU's command line.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use yagura_vmm::spec::{HoldBy, LinkKind, Machine, NetworkKind, VmSpec};
use yagura_vmm::{Accel, VmDir};
use yagura_wire::endpoints::PROXY_PORT_NAME;

use crate::Program;

/// The id of the memory back end. It is also the RAM block's name in a migration stream.
pub(crate) const RAM_ID: &str = "pc.ram";

/// Without this option, a `-drive` is reopened whenever a migration releases or reacquires it, which QEMU
/// cannot always do once it has dropped its privileges.
const KEEP_OPEN: &str = "auto-read-only=off";

/// Everything that was decided about one launch.
pub struct Launch<'a> {
    /// With its link's kind and address filled in.
    pub spec: &'a VmSpec,
    pub accel: Accel,
    pub dir: &'a VmDir,
    pub ram_file: &'a Path,
    /// A RAM file without a path, which QEMU inherits and uses instead.
    pub inherited_ram: Option<BorrowedFd<'a>>,
    /// The user that QEMU switches to once it has opened its files.
    pub user: Option<&'a str>,
    /// For an incoming migration, the VM's exact machine type on the source.
    pub incoming: Option<&'a str>,
}

/// A value inside one of QEMU's comma-separated options.
pub fn quote(value: impl AsRef<Path>) -> String {
    value.as_ref().to_string_lossy().replace(',', ",,")
}

/// Whether a link can use the kernel's vhost-vsock. The proxy accepts only privileged ports, so this
/// needs root.
pub fn has_kernel_vsock() -> bool {
    rustix::process::geteuid().is_root() && std::fs::File::open("/dev/vhost-vsock").is_ok()
}

/// QEMU's default is the same for every VM. This one is a hash of the name (FNV-1a), so a guest keeps
/// its DHCP lease across restarts.
fn default_mac(vm: &str, card: usize) -> String {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let [a, b, c, d] = format!("{vm}/{card}").bytes().fold(0x811c_9dc5, step).to_be_bytes();
    format!("52:54:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

/// The bus of the link's device, unless that is the machine's own.
pub(crate) fn link_bus(spec: &VmSpec) -> Option<&'static str> {
    let swappable = matches!(spec.link.kind, LinkKind::VhostUser | LinkKind::Serial);
    (swappable && matches!(spec.machine, Machine::Q35)).then_some("yagura-port")
}

impl Launch<'_> {
    /// The VM starts paused, and pauses rather than exits when the guest powers off.
    pub fn args(&self, qemu: &Program) -> Vec<String> {
        let Self { spec, accel, dir, .. } = *self;
        let mut args =
            Vec::from(["-S", "-nodefaults", "-no-user-config", "-no-shutdown"].map(String::from));
        let mut add = |flag: &str, value: &str| args.extend([flag.into(), value.into()]);
        let server = |id, path| format!("socket,id={id},path={},server=on,wait=off", quote(path));

        add("-name", &format!("guest={},debug-threads=on", spec.name));
        add("-display", "none");
        add("-sandbox", "on");
        match self.user {
            Some(user) if qemu.version >= (9, 1) => add("-run-with", &format!("user={user}")),
            Some(user) => add("-runas", user),
            None => {}
        }
        let machine = match spec.machine {
            Machine::Pc => "pc",
            Machine::Q35 => "q35",
        };
        let machine = self.incoming.map_or(machine.into(), quote);
        if self.incoming.is_some() {
            add("-incoming", "defer");
        }
        add("-machine", &format!("{machine},memory-backend={RAM_ID}"));
        // Before 8.1, one vCPU can keep a stale translation of code that another patches, as a kernel
        // does for every probe. The guest then dies of a breakpoint that is no longer there.
        let single_threaded = accel == Accel::Tcg && spec.cpus.get() > 1 && qemu.version < (8, 1);
        add("-accel", if single_threaded { "tcg,thread=single" } else { accel.name() });
        add("-cpu", spec.cpu.as_deref().unwrap_or("max"));
        add("-smp", &spec.cpus.to_string());
        let inherited = self.inherited_ram.map(|fd| format!("/proc/self/fd/{}", fd.as_raw_fd()));
        let (size, file) =
            (format!("{}M", spec.memory_bytes() >> 20), inherited.unwrap_or(quote(self.ram_file)));
        // Only an aligned mapping can have huge pages. QEMU refuses one that is shorter than that.
        let align = if spec.memory_bytes() >= 2 << 20 { ",align=2M" } else { "" };
        add("-m", &size);
        let backend = format!("id={RAM_ID},size={size},mem-path={file},share=on{align}");
        add("-object", &format!("memory-backend-file,{backend}"));

        add("-chardev", &server("yagura-qmp", dir.monitor()));
        add("-mon", "chardev=yagura-qmp,mode=control");
        add("-chardev", &server("yagura-tty", dir.console()));
        add("-serial", "chardev:yagura-tty");
        if spec.hold == HoldBy::Memory || accel == Accel::Tcg {
            add("-chardev", &server("yagura-bell", dir.qtest_socket()));
            add("-object", "qtest,id=yagura-bell,chardev=yagura-bell,log=none");
        }

        for (flag, path) in [("-kernel", &spec.kernel), ("-initrd", &spec.initrd)] {
            if let Some(path) = path {
                add(flag, &path.to_string_lossy());
            }
        }
        if let Some(append) = &spec.append {
            add("-append", append);
        }
        let option = |key, value: Option<&String>| {
            value.map(|value| format!(",{key}={}", quote(value))).unwrap_or_default()
        };
        for (n, disk) in spec.disks.iter().enumerate() {
            let (file, format) = (quote(&disk.path), quote(&disk.format));
            let read_only = if disk.read_only { ",readonly=on" } else { "" };
            let cache = option("cache", disk.cache.as_ref());
            add(
                "-drive",
                &format!(
                    "{KEEP_OPEN},id=disk{n},if=none,file={file},format={format}{read_only}{cache}"
                ),
            );
            add("-device", &format!("virtio-blk-pci,drive=disk{n},bootindex={}", n + 1));
        }
        for (n, network) in spec.networks.iter().enumerate() {
            let device = network.device.as_ref();
            let backend = match network.kind {
                NetworkKind::User => (network.forward.iter())
                    .fold("user".into(), |all: String, rule| all + &option("hostfwd", Some(rule))),
                NetworkKind::Tap => {
                    format!("tap,script=no,downscript=no{}", option("ifname", device))
                }
                NetworkKind::Bridge => format!("bridge{}", option("br", device)),
            };
            add("-netdev", &format!("{backend},id=net{n}"));
            let mac = quote(network.mac.clone().unwrap_or_else(|| default_mac(&spec.name, n)));
            add("-device", &format!("virtio-net-pci,netdev=net{n},romfile=,mac={mac}"));
        }

        // The root port lets one link device be replaced by another. q35's root bus has no hot-plug.
        let bus = link_bus(spec).map(|bus| format!(",bus={bus}")).unwrap_or_default();
        if let Some(bus) = link_bus(spec) {
            add("-device", &format!("pcie-root-port,id={bus},chassis=250"));
        }
        match (spec.link.kind, spec.link.cid, &spec.link.socket) {
            (LinkKind::Vsock, Some(cid), _) => {
                add("-device", &format!("vhost-vsock-pci,id=yagura-link,guest-cid={cid}"));
            }
            (LinkKind::VhostUser, _, Some(socket)) => {
                add("-chardev", &format!("socket,id=yagura-link,path={}", quote(socket)));
                add(
                    "-device",
                    &format!("vhost-user-vsock-pci,id=yagura-link,chardev=yagura-link{bus}"),
                );
            }
            (LinkKind::Serial, ..) => {
                add("-chardev", &server("yagura-link", dir.serial_link()));
                add("-device", &format!("virtio-serial-pci,id=yagura-serial,max_ports=2{bus}"));
                let port = format!("id=yagura-link,chardev=yagura-link,name={PROXY_PORT_NAME}");
                add("-device", &format!("virtserialport,bus=yagura-serial.0,{port}"));
            }
            _ => {}
        }
        for arg in &spec.qemu_args {
            let is_drive = args.last().is_some_and(|flag| flag.trim_start_matches('-') == "drive");
            args.push(if is_drive && arg.contains("file") {
                format!("{KEEP_OPEN},{arg}")
            } else {
                arg.clone()
            });
        }
        args
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn args(version: (u32, u32)) -> String {
        args_under(Accel::Kvm, version)
    }

    fn args_under(accel: Accel, version: (u32, u32)) -> String {
        let text =
            "memory = \"1G\"\ncpus = 2\n[[disk]]\npath = \"a,snapshot=on\"\nformat = \"raw\"";
        let launch = Launch {
            spec: &toml::from_str(text).unwrap(),
            accel,
            dir: &VmDir("/d".into()),
            ram_file: Path::new("/r"),
            inherited_ram: None,
            user: Some("qemu"),
            incoming: None,
        };
        launch.args(&Program { path: "qemu".into(), version }).join(" ")
    }

    #[test]
    fn a_comma_in_a_path_adds_no_option() {
        assert!(args((7, 2)).contains("file=a,,snapshot=on,format=raw"));
    }

    #[test]
    fn tcg_is_single_threaded_only_before_qemu_8_1() {
        assert!(args_under(Accel::Tcg, (7, 2)).contains("-accel tcg,thread=single "));
        assert!(args_under(Accel::Tcg, (8, 1)).contains("-accel tcg "));
        assert!(args((7, 2)).contains("-accel kvm "));
    }

    #[test]
    fn privileges_are_dropped_with_the_flag_of_each_qemu_version() {
        assert!(args((7, 2)).contains("-runas qemu"));
        assert!(args((10, 0)).contains("-run-with user=qemu"));
    }
}
