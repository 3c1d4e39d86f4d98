//! Bringing up a lab guest.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use toml::{Table, Value};
use yagura_api::{AwaitProxyRequest, Client, ShowVmRequest, StartVmRequest, StopVmRequest, Vm};
use yagura_qemu::args::{has_kernel_vsock, quote};
use yagura_vmm::VmDir;
use yagura_wire::endpoints::LAB_PORT_NAME;
use yagura_wire::text::printable;

use crate::helper::GuestDir;
use crate::kernel::Kernel;
use crate::programs::require;
use crate::{Context, Error, HOSTS, Lab, initramfs, refused};

pub(crate) const TCP_PORT: u16 = 5947;
const BOOT_TIMEOUT: Duration = Duration::from_secs(240);

/// The statically linked programs that go into every guest.
#[derive(Clone, Copy)]
pub struct Embedded {
    pub proxy: &'static [u8],
    pub agent: &'static [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The kernel's vhost-vsock where root has it, else the lab's vhost-user back end.
    Vsock,
    VhostUser,
    Serial,
    /// Through a user-mode network card of its own.
    Tcp,
    None,
}

#[derive(Clone)]
pub struct Guest {
    pub name: String,
    /// A series or a .deb file. By default, the oldest series that is available.
    pub kernel: Option<String>,
    pub cpus: u16,
    pub memory: String,
    pub machine: String,
    pub append: String,
    /// Host programs to put on the guest's PATH.
    pub with: Vec<PathBuf>,
    /// Host files and folders to put in the same places.
    pub files: Vec<PathBuf>,
    /// More modules to load.
    pub modules: Vec<String>,
    pub link: Link,
    /// Whether the proxy is started. It is in /sbin either way.
    pub proxy: bool,
    /// How the daemon delivers the proxy instead, if it does.
    pub deliver: Option<String>,
    pub hold: String,
    pub opaque: bool,
    pub overcommit: bool,
    pub qemu_args: Vec<String>,
}

impl Guest {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            kernel: None,
            cpus: 1,
            memory: "512MiB".into(),
            machine: "pc".into(),
            append: String::new(),
            with: Vec::new(),
            files: Vec::new(),
            modules: Vec::new(),
            link: Link::Vsock,
            proxy: true,
            deliver: None,
            hold: "proxy".into(),
            opaque: false,
            overcommit: false,
            qemu_args: Vec::new(),
        }
    }

    fn uses_back_end(&self) -> bool {
        self.link == Link::VhostUser || self.link == Link::Vsock && !has_kernel_vsock()
    }

    fn vm_file(&self, kernel: &Kernel, dir: &GuestDir, tcp: Option<SocketAddr>) -> Table {
        fn table<const N: usize>(pairs: [(&str, Value); N]) -> Table {
            pairs.into_iter().map(|(key, value)| (key.into(), value)).collect()
        }
        let path = |path: &Path| Value::from(path.display().to_string());
        let link = match self.link {
            _ if self.uses_back_end() => table([
                ("kind", "vhost-user".into()),
                ("socket", path(&dir.vhost_socket())),
                ("connect", path(&dir.connect_socket())),
            ]),
            Link::Serial => table([("kind", "serial".into())]),
            Link::Tcp => table([
                ("kind", "tcp".into()),
                ("address", tcp.map(|address| address.to_string()).unwrap_or_default().into()),
                ("key", path(&dir.0.join("key"))),
            ]),
            Link::None => table([("kind", "none".into())]),
            _ => table([("kind", "vsock".into())]),
        };
        let agent_port = [
            "-chardev".into(),
            format!("socket,id=lab,path={}", quote(dir.port_socket())),
            "-device".into(),
            "virtio-serial-pci,id=lab-serial,max_ports=2".into(),
            "-device".into(),
            format!("virtserialport,bus=lab-serial.0,chardev=lab,name={LAB_PORT_NAME}"),
        ];
        let card = tcp.map_or(Vec::new(), |address| {
            let network = format!("user,id=lab-link,restrict=on,hostfwd=tcp:{address}-:{TCP_PORT}");
            ["-netdev", &network, "-device", "virtio-net-pci,netdev=lab-link,romfile="]
                .map(String::from)
                .into()
        });
        // Under emulation on a busy host, the kernel's check of its timer can fail.
        let append = format!("console=ttyS0 quiet no_timer_check {}", self.append);
        let mut file = table([
            ("name", self.name.clone().into()),
            ("memory", self.memory.clone().into()),
            ("cpus", i64::from(self.cpus).into()),
            ("machine", self.machine.clone().into()),
            // QEMU 7.2 emulates cmpxchg16b with stale flags, and an interrupt just then crashes the guest.
            ("cpu", "max,cx16=off".into()),
            ("kernel", path(&kernel.image)),
            ("initrd", path(&dir.initramfs())),
            ("overcommit", self.overcommit.into()),
            ("append", append.trim_end().into()),
            ("qemu_args", [&agent_port, &card[..], &self.qemu_args[..]].concat().into()),
            ("hold", self.hold.clone().into()),
            ("link", link.into()),
        ]);
        file.extend(self.deliver.clone().map(|how| ("proxy".into(), how.into())));
        if self.opaque {
            file.extend(table([
                ("memory", "opaque".into()),
                ("memory_size", self.memory.clone().into()),
            ]));
        }
        file
    }
}

impl Lab {
    /// Starts a guest, and the lab first if need be. Returns once the guest answers. A failure or
    /// Ctrl-C undoes it all.
    pub async fn up(
        &self,
        guest: &Guest,
        embedded: Embedded,
        owner: Option<u32>,
    ) -> Result<Vm, Error> {
        let dir = self.guest_dir(&guest.name)?;
        require("qemu-system-x86_64", "qemu-system-x86")?;
        let kernel = Kernel::get(guest.kernel.as_deref())?;
        let interrupted = crate::interruption();

        let new_lab = !self.exists();
        let attempt = async {
            self.open(owner).await?;
            let mut client = self.client(HOSTS[0]).await?;
            fs::create_dir_all(&dir.0).at(&dir.0)?;
            let claim = File::open(&dir.0).at(&dir.0)?;
            let mut taken = claim.try_lock().is_err();
            for host in HOSTS {
                let known = self
                    .client(host)
                    .await?
                    .show_vm(ShowVmRequest { name: guest.name.clone() })
                    .await;
                taken |= known.is_ok_and(|vm| vm.get_ref().state != "stopped");
            }
            if taken {
                return Err(Error::Exists(guest.name.clone()));
            }
            let outcome = tokio::select! {
                outcome = self.boot(&mut client, guest, &kernel, embedded, &dir) => outcome,
                () = interrupted => Err(Error::Interrupted),
            };
            if outcome.is_err() {
                let _ =
                    client.stop_vm(StopVmRequest { name: guest.name.clone(), grace_ms: 0 }).await;
                dir.clear().await;
                let _ = fs::remove_dir(&dir.0);
            }
            outcome
        };
        let outcome = attempt.await;
        // Another guest may have joined meanwhile.
        let guests = fs::read_dir(self.root().join("guests")).map_or(0, Iterator::count);
        if outcome.is_err() && new_lab && guests == 0 {
            self.down().await?;
        }
        outcome
    }

    async fn boot(
        &self,
        client: &mut Client,
        guest: &Guest,
        kernel: &Kernel,
        embedded: Embedded,
        dir: &GuestDir,
    ) -> Result<Vm, Error> {
        dir.clear().await;
        let (mut tcp, mut key) = (None, Vec::new());
        if guest.link == Link::Tcp {
            let (free, file) = (TcpListener::bind("127.0.0.1:0"), dir.0.join("key"));
            tcp = Some(free.and_then(|free| free.local_addr()).at(&dir.0)?);
            key = fs::read("/proc/sys/kernel/random/uuid").at(&file)?;
            fs::write(&file, &key).at(&file)?;
        }
        initramfs::build(guest, kernel, embedded, &key, &dir.initramfs())?;
        let (file, contents) = (dir.0.join("vm.toml"), guest.vm_file(kernel, dir, tcp).to_string());
        fs::write(&file, &contents).at(&file)?;
        let vsock = guest.uses_back_end().then_some("--vsock");
        let ready = async || dir.shell_socket().exists();
        dir.helper()
            .start(|run| run.args(["lab", "helper"]).args(vsock).arg(&dir.0), ready)
            .await?;
        let start = StartVmRequest { path: file.display().to_string(), contents: contents.into() };
        client.start_vm(start).await.map_err(refused)?;

        let (name, deadline) = (guest.name.clone(), Instant::now() + BOOT_TIMEOUT);
        let log = VmDir(self.root().join(HOSTS[0]).join("vms").join(&name)).console_log();
        while !self.agent_responds(&name) {
            let console = fs::read(&log).unwrap_or_default();
            let console = String::from_utf8_lossy(&console);
            if console.contains("Kernel panic")
                || dir.helper().pid().is_none()
                || Instant::now() > deadline
            {
                let lines: Vec<_> = console.lines().map(printable).collect();
                let console = lines[lines.len().saturating_sub(30)..].join("\n");
                return Err(Error::NoAnswer { name, console });
            }
            sleep(Duration::from_millis(50)).await;
        }
        if guest.proxy && guest.link != Link::None {
            let request = AwaitProxyRequest {
                name: name.clone(),
                timeout_ms: 60_000,
                clocks: false,
                for_tool: false,
            };
            client.await_proxy(request).await.map_err(refused)?;
        }
        Ok(client.show_vm(ShowVmRequest { name }).await.map_err(refused)?.into_inner())
    }
}
