//! A lab guest's whole file system: busybox, the proxy, the agent and what was asked for.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;

use crate::guest::{Embedded, Guest, TCP_PORT};
use crate::kernel::Kernel;
use crate::programs::{find_program, libraries, require};
use crate::{Context, Error};

const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "virtio_blk",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "vsock_loopback",
    "button",
    "evdev",
];
const DIRS: &[&str] =
    &["dev", "proc", "root", "run", "sys", "tmp", "usr/bin", "usr/sbin", "var/run"];

const DIR: u32 = 0o040_755;
const TEXT: u32 = 0o100_644;
const SYMLINK: u32 = 0o120_777;
const PROGRAM: u32 = 0o100_755;

/// Modes and contents by path, which sorts each folder before what is in it.
#[derive(Default)]
struct Tree(BTreeMap<PathBuf, (u32, Vec<u8>)>);

impl Tree {
    fn add(&mut self, path: impl AsRef<Path>, mode: u32, contents: impl Into<Vec<u8>>) {
        let path = path.as_ref().strip_prefix("/").unwrap_or(path.as_ref());
        for dir in path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()) {
            self.0.entry(dir.into()).or_insert((DIR, Vec::new()));
        }
        self.0.insert(path.into(), (mode, contents.into()));
    }

    fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path.strip_prefix("/").unwrap_or(path))
    }

    /// Adds a host program, and its libraries in their own places and by links in /usr/lib.
    fn add_program(&mut self, path: impl AsRef<Path>, program: &Path) -> Result<(), Error> {
        self.add(path, PROGRAM, fs::read(program).at(program)?);
        for library in
            libraries(program).into_iter().filter(|library| !self.has(library)).collect::<Vec<_>>()
        {
            self.add(&library, PROGRAM, fs::read(&library).at(&library)?);
            // The guest has no ld.so.cache, so its loader searches only the default folders.
            let link = Path::new("/usr/lib").join(library.file_name().unwrap_or_default());
            if !self.has(&link) {
                self.add(link, SYMLINK, library.as_os_str().as_encoded_bytes());
            }
        }
        Ok(())
    }

    /// Adds a host file or folder at the same path. Symlinks are replaced by their targets' contents.
    fn add_all(&mut self, path: &Path, depth: usize) -> Result<(), Error> {
        let metadata = fs::metadata(path).at(path)?;
        if metadata.is_file() {
            let contents = fs::read(path).at(path)?;
            if contents.starts_with(b"\x7fELF") {
                return self.add_program(path, path);
            }
            self.add(path, metadata.mode(), contents);
            return Ok(());
        }
        // Links can lead nowhere, or in a circle.
        let entries = fs::read_dir(path).at(path)?.flatten().map(|entry| entry.path());
        entries
            .filter(|entry| depth < 24 && entry.exists())
            .try_for_each(|entry| self.add_all(&entry, depth + 1))
    }

    fn write(&self, file: &Path) -> io::Result<()> {
        let mut out = BufWriter::new(File::create(file)?);
        for (inode, (path, (mode, contents))) in (1..).zip(&self.0) {
            let header = NewcBuilder::new(&path.to_string_lossy()).ino(inode).mode(*mode);
            let len = contents.len().try_into().map_err(|_| io::ErrorKind::FileTooLarge)?;
            let mut entry = header.write(&mut out, len);
            entry.write_all(contents)?;
            entry.finish()?;
        }
        cpio::newc::trailer(out)?.flush()
    }
}

/// `key` is for a link over TCP.
pub fn build(
    guest: &Guest,
    kernel: &Kernel,
    embedded: Embedded,
    key: &[u8],
    file: &Path,
) -> Result<(), Error> {
    let mut tree = Tree::default();
    DIRS.iter().for_each(|dir| tree.add(dir, DIR, ""));
    tree.add_program("bin/busybox", &require("busybox", "busybox-static")?)?;
    tree.add("init", PROGRAM, include_str!("../guest/init"));
    tree.add("etc/rc", PROGRAM, include_str!("../guest/rc"));
    tree.add("etc/acpi/PWRF/00000080", PROGRAM, "#!/bin/sh\npoweroff\n");
    tree.add("etc/hostname", TEXT, &*guest.name);
    tree.add("etc/passwd", TEXT, "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n");
    tree.add("etc/group", TEXT, "root:x:0:\nnogroup:x:65534:\n");
    if let Ok(config) = fs::read(&kernel.config) {
        tree.add(format!("boot/config-{}", kernel.release), TEXT, config);
    }

    let mut inittab = include_str!("../guest/inittab").to_owned();
    tree.add("sbin/yagura-lab-agent", PROGRAM, embedded.agent);
    tree.add("sbin/yagura-proxy", PROGRAM, embedded.proxy);
    if guest.proxy && !key.is_empty() {
        tree.add("etc/yagura.key", 0o100_600, key);
        inittab += "::wait:/sbin/ifconfig eth0 10.0.2.15\n";
        inittab +=
            &format!("::respawn:/sbin/yagura-proxy --tcp {TCP_PORT} --key /etc/yagura.key\n");
    } else if guest.proxy && guest.deliver.is_none() {
        inittab += "::respawn:/sbin/yagura-proxy --vsock --serial\n";
    }
    tree.add("etc/inittab", TEXT, inittab);

    let mut modules = Vec::new();
    for name in MODULES.iter().copied().chain(guest.modules.iter().map(String::as_str)) {
        kernel.add_module(name, &mut modules)?;
    }
    let order: String = modules.iter().map(|(name, _)| format!("{name}\n")).collect();
    tree.add("etc/modules", TEXT, order);
    for (name, code) in modules {
        tree.add(format!("lib/modules/{name}.ko"), TEXT, code);
    }

    for name in &guest.with {
        let program =
            find_program(name).ok_or_else(|| Error::NoProgram(name.display().to_string()))?;
        tree.add_program(
            Path::new("usr/bin").join(program.file_name().unwrap_or_default()),
            &program,
        )?;
    }
    guest
        .files
        .iter()
        .try_for_each(|path| tree.add_all(&std::path::absolute(path).at(path)?, 0))?;
    tree.write(file).at(file)
}
