//! Forwarded calls behave as they do in the guest, and never reach the host's kernel.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use yagura_testkit::{Mode, Run};

use crate::{CLIENT, assert_contains, client, new_lab, with_test_tools};

#[test]
fn forwarded_calls_match_the_guest_over_vsock() {
    check_calls("--kernel 6.1");
}

#[test]
fn forwarded_calls_match_the_guest_over_virtio_serial() {
    check_calls("--kernel 6.12 --link serial --cpus 2");
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn forwarded_calls_match_the_guest_in_ram_above_the_pci_hole() {
    // Linux hands out its highest memory first.
    check_calls("--kernel 6.12 --machine q35 --memory 3GiB");
}

fn check_calls(options: &str) {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(options));
    for scenario in
        "arena descriptors errors family maps offsets own-probes signals threads unseen waits"
            .split(' ')
    {
        let expected = vm.sh(&format!("client {scenario}")).ok();
        for mode in Mode::BOTH {
            assert_eq!(vm.bpf(mode, &client(scenario)).ok(), expected, "{scenario}, {mode:?}");
        }
    }
}

#[test]
fn no_call_is_lost_when_the_proxy_stops_polling() {
    let lab = new_lab();
    assert_eq!(lab.up("web", "").bpf(Mode::Mapped, &client("dozing 20000")).ok(), "");
}

#[test]
fn tool_keeps_its_stdio_exit_status_and_signals_with_and_without_the_sandbox() {
    let lab = new_lab();
    let vm = lab.up("web", "");
    for options in ["", "--no-sandbox"] {
        let sh = |script| vm.yagura(&format!("bpf web {options} -- sh -c")).arg(script).start();
        let mut shell = sh("read a; echo $a $(uname -n); exit 7");
        shell.send("hello");
        let (status, output, _) = shell.finish();
        assert_eq!((status.code(), &*output), (Some(7), "hello web\n"));

        let mut sleeper = sh("echo ready; exec sleep 999");
        sleeper.expect("ready");
        yagura_testkit::signal(sleeper.pid(), Signal::TERM);
        assert_eq!(sleeper.finish().0.signal(), Some(Signal::TERM.as_raw()));
    }

    let shim = lab.yagura("shim-path").ok();
    let mut drop_in = lab.command("/usr/sbin/bpftool");
    drop_in.args(["btf", "list"]).env("LD_PRELOAD", shim.trim()).env("YAGURA_VM", "web");
    assert_contains(drop_in.ok(), "virtio_console");

    // Clearing the environment does not remove the shim. A program that the shim is never loaded
    // into is killed with SIGSYS.
    assert_contains(
        vm.bpf(Mode::Mapped, "env -i /usr/sbin/bpftool btf list").ok(),
        "virtio_console",
    );
    let script = lab.scratch().join("script");
    std::fs::write(&script, format!("#!{} errors\n", CLIENT.static_program)).unwrap();
    std::fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let without_shim = vm.yagura("bpf web --no-sandbox --").arg(script).start().finish();
    assert_eq!(without_shim.0.signal(), Some(Signal::SYS.as_raw()), "{without_shim:?}");

    let link = vm.bpf(Mode::Mapped, "ln -s x /sys/kernel/btf/y").fails();
    assert_contains(link, "/sys/kernel/btf/y: the path is in the guest");

    // bpftool would mount a bpffs on the host for this.
    let pin = format!(
        "bpftool map create {}/m type hash key 4 value 4 entries 1 name m",
        lab.scratch().display()
    );
    assert_contains(vm.bpf(Mode::Mapped, &pin).fails(), "a tool can mount only");
}

#[test]
fn calls_fail_with_a_reason_when_there_is_no_guest() {
    let lab = new_lab();
    let shim = lab.yagura("shim-path").ok();
    for (vm, why) in [("web", "web: cannot reach the daemon"), ("", "YAGURA_VM is not set")] {
        let mut tool = lab.command(&CLIENT.program);
        let errors =
            tool.arg("descriptors").env("LD_PRELOAD", shim.trim()).env("YAGURA_VM", vm).fails();
        assert_contains(&errors, why);
        assert_contains(&errors, "Link has been severed");
    }
}
