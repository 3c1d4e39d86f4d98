//! `yagura cloud-init`: user data that installs the proxy as a service.
//!
//! OpenStack allows only 64 KiB of user data, so the proxy binary is not included. Instead, an
//! installer receives it from the daemon over the VM's link. The installer is in Python, which
//! cloud-init itself requires.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;

const INSTALLER: &str = include_str!("install_proxy.py");

/// The proxy's systemd unit. It starts before the guest's ordinary services and stops after them,
/// so it loads its drivers itself. `KillMode=mixed` lets the workers outlive a stop until the host
/// has unmapped their pages. `--vsock` is conditional because a guest may lack vsock.
const UNIT: &str = "[Unit]
Description=Yagura's guest proxy
DefaultDependencies=no
RequiresMountsFor=/usr/local
After=systemd-remount-fs.service sys-kernel-tracing.mount sys-kernel-debug.mount
Before=sysinit.target shutdown.target
Conflicts=shutdown.target

[Service]
Environment=PROXY=/usr/local/sbin/yagura-proxy
ExecStartPre=-/sbin/modprobe -qa virtio_console vmw_vsock_virtio_transport
ExecStart=/bin/sh -c '[ -e /dev/vsock ] && set -- --vsock; [ -x $$PROXY ] || python3 /usr/local/lib/yagura/install_proxy.py $$PROXY; exec $$PROXY --serial $$1'
KillMode=mixed
Restart=always
RestartSec=1

[Install]
WantedBy=sysinit.target
";

/// Prints the user data as JSON, which is valid YAML.
pub fn print() -> Result<()> {
    let config = json!({
        "write_files": [
            { "path": "/usr/local/lib/yagura/install_proxy.py", "content": INSTALLER },
            { "path": "/etc/systemd/system/yagura-proxy.service", "content": UNIT },
        ],
        "runcmd": [["systemctl", "enable", "--now", "--no-block", "yagura-proxy.service"]],
    });
    Ok(writeln!(io::stdout(), "#cloud-config\n{config:#}")?)
}
