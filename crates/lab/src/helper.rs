//! The helper process of each lab guest. It lives as long as the guest has a QEMU on either host,
//! whatever happens to the daemons.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use yagura_wire::mux::HostEnd;

use crate::node::Node;
use crate::{Context, Error, vsock};

pub(crate) struct GuestDir(pub PathBuf);

impl GuestDir {
    pub fn initramfs(&self) -> PathBuf {
        self.0.join("initramfs")
    }

    /// QEMU connects the agent's port here.
    pub fn port_socket(&self) -> PathBuf {
        self.0.join("port.sock")
    }

    /// Each connection here reaches the agent.
    pub fn shell_socket(&self) -> PathBuf {
        self.0.join("sh.sock")
    }

    pub fn vhost_socket(&self) -> PathBuf {
        self.0.join("vhost.sock")
    }

    pub fn connect_socket(&self) -> PathBuf {
        self.0.join("vsock.sock")
    }

    pub fn helper(&self) -> Node {
        Node(self.0.join("helper.pid"))
    }

    /// Leaves the folder empty.
    pub async fn clear(&self) {
        self.helper().stop().await;
        for file in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// Serves the guest whose folder is `dir`, until its QEMU is gone.
pub fn run(dir: &Path, with_vsock: bool) -> Result<(), Error> {
    let dir = GuestDir(dir.into());
    let listen = |path: PathBuf| UnixListener::bind(&path).at(path);
    if with_vsock {
        vsock::start(listen(dir.vhost_socket())?, listen(dir.connect_socket())?)
            .at(dir.vhost_socket())?;
    }
    let qemu = listen(dir.port_socket())?;
    // Last, since this one tells `lab up` that the helper is ready.
    let shells = listen(dir.shell_socket())?;
    let (end, handle) = HostEnd::new().at(&dir.0)?;
    thread::spawn(move || shells.incoming().flatten().for_each(|shell| handle.open(shell)));
    let (port, _) = qemu.accept().at(dir.port_socket())?;
    // A migration's destination QEMU connects before the source exits. One whose migration failed
    // has disconnected by the time that it is accepted.
    qemu.set_nonblocking(true).at(dir.port_socket())?;
    let ports = [port].into_iter().chain(qemu.incoming().map_while(Result::ok));
    let _ = end.run(ports.map(Into::into));
    let _ = fs::remove_file(dir.initramfs());
    Ok(())
}
