//! The command line, and the guest owner's limits that it sets.

use yagura_wire::endpoints::LAST_PRIVILEGED_PORT;
use yagura_wire::tables::paths;

pub const USAGE: &str = "\
usage: yagura-proxy [--vsock] [--serial] [--tcp PORT --key FILE] [--any-host-port] [--allow PATH]... [--no-upgrade]
       yagura-proxy announce PID

  --vsock          listen on vsock
  --serial         serve the virtio-serial port org.yagura.proxy
  --tcp PORT       listen on TCP, for a host that has the key in FILE
  --any-host-port  on vsock, also accept connections from unprivileged host ports
  --allow PATH     restrict tools to these paths and what is below them. By default they
                   may read any file, and write to the kernel's interfaces for eBPF
  --no-upgrade     never run a newer proxy that the host sends. --allow implies it

  announce PID     tell the host that a process has no secrets in its memory";

#[derive(Default)]
pub struct Options {
    pub vsock: bool,
    pub serial: bool,
    pub tcp: Option<u16>,
    pub key: Vec<u8>,
    /// Whether the host started this proxy.
    pub transient: bool,
    /// The command line, to pass to the new program in an upgrade.
    pub arguments: Vec<String>,
    no_upgrade: bool,
    any_host_port: bool,
    allowed: Vec<String>,
}

impl Options {
    pub fn parse(args: Vec<String>) -> Result<Self, String> {
        let mut options = Self { arguments: args.clone(), ..Self::default() };
        let mut args = args.into_iter();
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--vsock" => options.vsock = true,
                "--serial" => options.serial = true,
                "--no-upgrade" => options.no_upgrade = true,
                "--transient" => options.transient = true,
                "--any-host-port" => options.any_host_port = true,
                "--tcp" => {
                    options.tcp = Some(
                        args.next()
                            .and_then(|port| port.parse().ok())
                            .ok_or("--tcp needs a port")?,
                    )
                }
                "--key" => {
                    let file = args.next().unwrap_or_default();
                    options.key = yagura_wire::tcp::read_key(file.as_ref())
                        .map_err(|error| format!("--key {file}: {error}"))?;
                }
                "--allow" => match args.next() {
                    Some(path) if path.starts_with('/') => options.allowed.push(path),
                    _ => return Err("--allow needs an absolute path".into()),
                },
                _ => return Err(format!("unknown argument {arg}")),
            }
        }
        if !options.vsock && !options.serial && options.tcp.is_none() {
            return Err("one of --vsock, --serial and --tcp is required".into());
        }
        if options.tcp.is_some() == options.key.is_empty() {
            return Err("--tcp and --key must be used together".into());
        }
        Ok(options)
    }

    /// `--allow` forbids upgrades, since the host could otherwise send a proxy that ignores it.
    pub fn can_upgrade(&self) -> bool {
        !self.no_upgrade && self.allowed.is_empty()
    }

    /// Whether a vsock peer is the host's daemon. Every user of the host can connect from its
    /// address, but only a privileged one from a low port.
    pub fn accepts_peer(&self, cid: u32, port: u32) -> bool {
        cid == vsock::VMADDR_CID_HOST && (port <= LAST_PRIVILEGED_PORT || self.any_host_port)
    }

    /// Whether a tool may name this path.
    pub fn allows(&self, path: &[u8], writes: bool) -> bool {
        let own = |(process, _, fd)| process == "self" && fd < yagura_wire::FD_LIMIT;
        paths::normalise(path) == path
            && (paths::descriptor_entry(path).is_some_and(own)
                || self.allowed.is_empty() && (!writes || paths::is_kernel_interface(path))
                || self.allowed.iter().any(|entry| paths::covers(entry, path)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Options {
        Options::parse(line.split(' ').map(String::from).collect()).unwrap()
    }

    #[test]
    fn only_privileged_host_ports_are_accepted() {
        let options = parse("--vsock");
        assert!(options.accepts_peer(2, 1023));
        assert!(
            !options.accepts_peer(2, 1024)
                && !options.accepts_peer(1, 5)
                && !options.accepts_peer(3, 5)
        );
        let options = parse("--vsock --any-host-port");
        assert!(options.accepts_peer(2, 1 << 30) && !options.accepts_peer(1, 1 << 30));
    }

    #[test]
    fn allow_restricts_the_paths_that_tools_can_use() {
        let options = parse("--serial --allow /sys/kernel/btf");
        assert!(
            options.allows(b"/sys/kernel/btf/vmlinux", true)
                && options.allows(b"/proc/self/fd/3", true)
        );
        for path in ["/proc/kallsyms", "/sys/kernel/btf/../../../etc/shadow", "/proc/1/fd/3"] {
            assert!(!options.allows(path.as_bytes(), false), "{path}");
        }
        let allows = |path: &str, writes| parse("--serial").allows(path.as_bytes(), writes);
        assert!(
            allows("/bin/sh", false) && !allows("/bin/sh", true) && allows("/sys/fs/bpf/a", true)
        );
    }
}
