//! KVM hosts: Debian VMs with systemd, AppArmor, `qemu:///system` and Yagura's package.
//!
//! ```text
//! tests --ssh on loopback--> host a, 192.0.2.1 <--Unix socket--> host b, 192.0.2.2
//!                            exports /srv/shared by NFS          mounts it
//! ```
//!
//! Where the machine has no working nested KVM, QEMU's emulator provides AMD's SVM, and the host's real
//! kvm_amd runs on that. So KVM's own code is tested everywhere, but not at the speed of hardware.

mod host;
mod image;

use std::path::PathBuf;
use std::thread;

pub use host::Host;
pub use image::Release;

use crate::Run;

/// What hosts are made from.
pub struct KvmLab {
    /// Where images are kept between runs.
    pub cache: PathBuf,
    /// Yagura's Debian package.
    pub package: PathBuf,
    /// Whether this machine can run a hypervisor under its own KVM.
    pub has_nested_kvm: bool,
}

impl KvmLab {
    /// One host, with the package installed and nothing configured.
    pub fn host(&self, release: Release) -> Host {
        let host = Host::start(self, release, 1, None);
        host.wait_for_boot();
        host.install_package(&self.package);
        host
    }

    /// Hosts `a` and `b`, which share /srv/shared by NFS.
    pub fn two_hosts_without_yagura(&self, release: Release) -> [Host; 2] {
        let a = Host::start(self, release, 1, None);
        let b = Host::start(self, release, 2, Some(&a));
        on_both(&a, &b, Host::wait_for_boot);

        // As on a small site, the NFS server is itself a KVM host, and uses the files directly.
        a.sh("echo /srv/export /srv/shared none bind >>/etc/fstab; mount /srv/shared
              systemctl enable --now nfs-server")
            .ok();
        b.sh("echo 192.0.2.1:/srv/export /srv/shared nfs4 noauto >>/etc/fstab; mount /srv/shared")
            .ok();
        [a, b]
    }

    /// Hosts `a` and `b`, set up for migration. Their page stores are `a-store` and `b-store`.
    pub fn two_hosts(&self, release: Release) -> [Host; 2] {
        let [a, b] = self.two_hosts_without_yagura(release);
        on_both(&a, &b, |host| host.install_package(&self.package));

        let setup = a.yagura("setup --json").json();
        b.yagura(&format!("setup --join {}", setup["token"].as_str().unwrap())).ok();
        [a, b]
    }
}

/// Does the same on two hosts at once.
fn on_both(a: &Host, b: &Host, work: impl Fn(&Host) + Sync) {
    thread::scope(|scope| {
        scope.spawn(|| work(a));
        work(b);
    });
}
