//! Hot-plugging the device of the proxy's link.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use tokio::time::{Instant, sleep};
use yagura_vmm::VmDir;
use yagura_vmm::spec::VmSpec;
use yagura_wire::endpoints::PROXY_PORT_NAME;

use crate::args::link_bus;
use crate::commands::{
    ChardevAdd, ChardevBackend, ChardevRemove, DeviceAdd, DeviceDel, Driver, SocketAddress,
};
use crate::migrate::POLL;
use crate::qmp::MONITOR_TIMEOUT;
use crate::{Error, Qmp};

impl Qmp {
    /// Replaces a vhost-user link's device with a serial link's, in the same slot, so that the VM is
    /// as if it had been started that way. An earlier attempt that was interrupted is resumed.
    pub async fn swap_link(&self, spec: &VmSpec, dir: &VmDir) -> Result<(), Error> {
        let is_vhost = async || {
            Ok::<_, Error>(
                self.kind_of("yagura-link")
                    .await?
                    .is_some_and(|kind| kind.starts_with("vhost-user")),
            )
        };
        if is_vhost().await? {
            // QEMU refuses this while the guest is still handling an earlier unplug request.
            let _ = self.call(DeviceDel { id: "yagura-link" }).await;
            let deadline = Instant::now() + MONITOR_TIMEOUT;
            while is_vhost().await? {
                if Instant::now() > deadline {
                    return Err(Error::UnplugTimeout);
                }
                sleep(POLL).await;
            }
        }
        self.plug_link(dir, &[link_bus(spec)]).await
    }

    /// Gives a running VM a serial link, on the first bus that has room.
    pub async fn add_link(&self, dir: &VmDir) -> Result<(), Error> {
        let devices = self.devices().await?;
        let ports =
            devices.iter().filter(|(_, kind)| ["pcie-root-port", "ioh3420"].contains(&&**kind));
        self.plug_link(dir, &Vec::from_iter(ports.map(|(id, _)| Some(&**id)).chain([None]))).await
    }

    pub async fn remove_link(&self) -> Result<(), Error> {
        self.call(DeviceDel { id: "yagura-link" }).await?;
        self.call(DeviceDel { id: "yagura-serial" }).await?;
        self.remove_chardev().await
    }

    async fn kind_of(&self, id: &str) -> Result<Option<String>, Error> {
        Ok(self.devices().await?.into_iter().find(|(name, _)| name == id).map(|(_, kind)| kind))
    }

    async fn remove_chardev(&self) -> Result<(), Error> {
        // The old device lingers a moment, and keeps its slot and its socket busy.
        let deadline = Instant::now() + MONITOR_TIMEOUT;
        while let Err(error) = self.call(ChardevRemove { id: "yagura-link" }).await {
            if !error.to_string().contains("busy") {
                break;
            }
            if Instant::now() > deadline {
                return Err(error);
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// `None` stands for the machine's own bus.
    async fn plug_link(&self, dir: &VmDir, buses: &[Option<&str>]) -> Result<(), Error> {
        if self.kind_of("yagura-link").await?.is_some() {
            return Ok(());
        }
        self.remove_chardev().await?;
        // QEMU can no longer create a file in the VM's folder, so it is passed the listener.
        let _ = std::fs::remove_file(dir.serial_link());
        self.pass_fd("yagura-link", UnixListener::bind(dir.serial_link())?.as_fd()).await?;
        let addr = SocketAddress::Fd { str: "yagura-link" };
        let backend = ChardevBackend::Socket { addr, server: true, wait: false };
        self.call(ChardevAdd { id: "yagura-link", backend }).await?;
        if self.kind_of("yagura-serial").await?.is_none() {
            let mut added = Ok(());
            for &bus in buses {
                let driver = Driver::VirtioSerialPci { max_ports: 2 };
                added = self.call(DeviceAdd { id: "yagura-serial", bus, driver }).await.map(drop);
                if added.is_ok() {
                    break;
                }
            }
            if added.is_err() {
                return self.remove_chardev().await.and(added);
            }
        }
        let driver = Driver::Virtserialport { chardev: "yagura-link", name: PROXY_PORT_NAME };
        self.call(DeviceAdd { id: "yagura-link", bus: Some("yagura-serial.0"), driver })
            .await
            .map(drop)
    }
}
