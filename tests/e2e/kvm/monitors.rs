//! Sysmon on a KVM host, against a default domain. See [`crate::monitors`].

use std::process::Command;

use yagura_testkit::{Release, Run};

use super::*;
use crate::assert_contains;
use crate::monitors::installed;

#[test]
#[ignore = "needs YAGURA_TEST_MONITORS; run by `cargo xtask test --kvm`"]
fn sysmon_as_a_standing_tool_reports_the_same_events_as_inside_the_guest() {
    let Some((sysmon, program)) = installed().into_iter().find(|(it, _)| it.name == "sysmon")
    else {
        return;
    };
    let host = kvm_lab().host(Release::Debian13);
    let archive = host.scratch().join("sysmon.tar");
    let pack = r#"tar -chf "$0" "$@" $(ldd "$1" | grep -o '/lib/x[^ ]*' | sed 's,^,/usr,')"#;
    Command::new("sh").args(["-c", pack]).args([&archive, &program]).args(sysmon.files).ok();
    host.upload(&archive, "cat >/srv/client.iso");
    let install = |archive: &str| {
        format!(
            "tar -C / --skip-old-files -xf {archive}; ldconfig; echo '{}' >/etc/sysmon.xml",
            sysmon.config
        )
    };
    host.sh(&install("/srv/client.iso")).ok();
    let web = host.virt_install("web", LOCAL_DISK, &format!("{SMALL} {CLIENT_CD}"));
    host.yagura("vm adopt web --proxy").ok();
    let sh = |script: &str| drop(web.sh(script));

    step("from the host");
    let table =
        format!("[[tool]]\nname = 'sysmon'\ncommand = [{program:?}, '-i', '/etc/sysmon.xml']");
    host.sh(&format!(
        "cat >>/etc/yagura/daemon.toml <<'END'\n{table}\nEND\nsystemctl reload yagura"
    ))
    .ok();
    let from_host = sysmon.observe(sh, || host.sh("journalctl -t yagura-tool -o cat").ok());
    assert_contains(
        host.yagura(&format!("bpf web -- {} -c", program.display())).ok(),
        "FileCreate",
    );
    host.sh("test ! -e /etc/systemd/system/sysmon.service -a ! -e /opt/sysmon/sysmon").ok();
    host.sh("sed -i '/^..tool/,$d' /etc/yagura/daemon.toml; systemctl reload yagura").ok();

    step("inside the guest");
    web.sh(&install("/dev/sr0"));
    web.spawn(&format!("{} -accepteula -i /etc/sysmon.xml", program.display()));
    let in_guest = sysmon.observe(sh, || web.sh("journalctl -t sysmon -o cat"));
    sysmon.assert_same(&from_host, &in_guest);
}
