//! Stops a tool, lets the guest reuse the pages that the tool had mapped, and continues the tool.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use yagura_testkit::{Guest, Lab, Mode, Run, Running, eventually, kill_all, signal};

use crate::workload::as_u64;
use crate::{client, new_lab, with_test_tools};

/// The kernel then checks each free page as it hands it out.
pub const PAGE_POISONING: &str = "page_poison=1 init_on_alloc=0";

/// Has `client churn` take all but the last of the free memory.
const FILL_MEMORY: &str = "rm -f /tmp/churn; client churn $(awk '/^MemAvailable/ {print int($2 / 1024) - 12}' /proc/meminfo) 100000";
const CHECK_MEMORY: &str = "client audit | cut -d' ' -f1; killall client; sleep 1
    client spend $(awk '/^MemAvailable/ {print int($2 / 1024) - 8}' /proc/meminfo)
    dmesg | grep -cE 'pagealloc|BUG:|Oops|Bad page' || true";

/// Two instances of a tool: one stopped at a random point, usually in a call, and one just before
/// it writes a request.
pub struct StoppedTool([(Running, Pid); 2]);

impl StoppedTool {
    pub fn new(vm: &Guest) -> Self {
        Self(["busy", "busy wait"].map(|line| {
            let mut tool = vm.bpf(Mode::Mapped, &client(line)).start();
            tool.expect("busy");
            assert!(as_u64(&vm.show()["proxy"]["pinned_bytes"]) > 0);
            let pid = tool.tool_pid();
            signal(pid, Signal::STOP);
            (tool, Pid::from_raw(pid as i32).unwrap())
        }))
    }

    /// Continues the tool, unless the daemon has killed it, while the guest checks its memory. `sh`
    /// runs a script in the guest.
    #[track_caller]
    pub fn resume_and_verify_guest(mut self, sh: impl Fn(&str) -> String) {
        sh(FILL_MEMORY);
        for (tool, pid) in &mut self.0 {
            tool.send("");
            let _ = kill_process(*pid, Signal::CONT);
        }
        sleep(Duration::from_secs(1));
        assert_eq!(
            sh(CHECK_MEMORY),
            "0\n0\n",
            "the workload found bad pages (first line), or the kernel logged errors (second line)"
        );
        self.0.iter_mut().for_each(|(tool, _)| _ = tool.kill());
    }
}

/// Runs `event` with the daemon stopped too, so that only the shim's own checks protect the guest.
#[track_caller]
fn check_stopped_tool_across(lab: &Lab, vm: &Guest, event: impl FnOnce()) {
    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let (tool, daemon) = (StoppedTool::new(vm), lab.node_pid("a").unwrap());
    signal(daemon, Signal::STOP);
    let _continued = ContinueOnDrop(daemon);
    event();
    tool.resume_and_verify_guest(|script| vm.sh(script).ok());
}

struct ContinueOnDrop(u32);

impl Drop for ContinueOnDrop {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

/// A command that a reboot cuts off may never return.
fn succeeds_soon(vm: &Guest, script: &str) -> bool {
    vm.sh(script).start().succeeds_before(Duration::from_secs(10))
}

fn reboot_by(vm: &Guest, command: &str) {
    vm.sh("touch /tmp/old").ok();
    let _rebooting = vm.sh(command).start();
    eventually("the guest is back", || succeeds_soon(vm, "test ! -e /tmp/old"));
}

/// Options for a guest that can boot a copy of its own kernel with `client kexec`.
pub fn with_second_kernel(lab: &Lab, options: &str) -> String {
    let seed = lab.up("seed", options);
    let (kernel, initramfs) = seed.boot_files();
    let copies = ["vmlinuz", "initramfs"].map(|name| lab.scratch().join(name));
    std::fs::copy(kernel, &copies[0]).and(std::fs::copy(initramfs, &copies[1])).unwrap();
    drop(seed);
    lab.yagura("vm stop seed --force").ok();
    format!("{options} --with {} --with {}", copies[0].display(), copies[1].display())
}

#[test]
fn stopped_tool_cannot_corrupt_the_guest_after_its_worker_is_killed() {
    let lab = new_lab();
    // The serial link goes through the stopped daemon, so the tool does not learn that the worker
    // exited.
    let vm =
        lab.up_with_append("web", &with_test_tools("--link serial --memory 256M"), PAGE_POISONING);
    check_stopped_tool_across(&lab, &vm, || drop(vm.sh(&kill_all("KILL", "yagura-proxy")).ok()));
}

#[test]
#[ignore = "takes minutes; run by `cargo xtask test --all`"]
fn stopped_tool_cannot_corrupt_the_guest_after_kexec_hibernation_or_reset() {
    let lab = new_lab();
    let swap = lab.scratch().join("swap");
    std::fs::File::create(&swap).unwrap().set_len(512 << 20).unwrap();
    let options =
        with_second_kernel(&lab, &with_test_tools("--kernel 6.12 --link serial --memory 384M"));
    let disk = format!("-drive if=virtio,format=raw,file={}", swap.display());
    let vm = lab.up_with_append("web", &format!("{options} -- {disk}"), PAGE_POISONING);
    check_stopped_tool_across(&lab, &vm, || {
        reboot_by(&vm, "cd /usr/bin; client kexec vmlinuz initramfs")
    });

    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let tool = StoppedTool::new(&vm);
    reboot_by(&vm, "reboot -f");
    tool.resume_and_verify_guest(|script| vm.sh(script).ok());

    // The first way reads the image back at once, and the second after a reset.
    let hibernate = |mode: &str| {
        format!(
            "swapoff /dev/vda; set -e; mkswap /dev/vda; swapon /dev/vda; echo /dev/vda >/sys/power/resume
            echo {mode} >/sys/power/disk; echo disk >/sys/power/state"
        )
    };
    check_stopped_tool_across(&lab, &vm, || {
        drop(
            vm.sh(&format!("{}; {}", hibernate("test_resume"), kill_all("KILL", "yagura-proxy")))
                .ok(),
        )
    });

    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let tool = StoppedTool::new(&vm);
    reboot_by(&vm, &hibernate("reboot"));
    let _resuming = vm.sh("echo /dev/vda >/sys/power/resume").start();
    eventually("the guest has resumed", || succeeds_soon(&vm, "test -e /tmp/old"));
    tool.resume_and_verify_guest(|script| vm.sh(script).ok());
}
