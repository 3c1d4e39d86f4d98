//! A tool that is stopped while the guest takes back the pages that it shared, and then continued.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use yagura_testkit::{Guest, Lab, Mode, Run, Running, eventually, signal};

use crate::workload::number;
use crate::{client, equipped, new_lab};

/// The kernel then checks each free page as it hands it out.
pub const POISON: &str = "page_poison=1 init_on_alloc=0";

/// Has `client churn` take all but the last of the free memory.
const FILL: &str = "rm -f /tmp/churn; client churn $(awk '/^MemAvailable/ {print int($2 / 1024) - 12}' /proc/meminfo) 100000";
const CHECK: &str = "client audit | cut -d' ' -f1; killall client; sleep 1
    client spend $(awk '/^MemAvailable/ {print int($2 / 1024) - 8}' /proc/meminfo)
    dmesg | grep -cE 'pagealloc|BUG:|Oops|Bad page' || true";

/// One copy of it is stopped at random, which is mostly in a call, and one just before it writes a request.
pub struct StoppedTool([(Running, Pid); 2]);

impl StoppedTool {
    pub fn new(vm: &Guest) -> Self {
        Self(["busy", "busy wait"].map(|line| {
            let mut tool = vm.bpf(Mode::Mapped, &client(line)).start();
            tool.expect("busy");
            assert!(number(&vm.show()["proxy"]["pinned_bytes"]) > 0);
            let pid = tool.tool_pid();
            signal(pid, Signal::STOP);
            (tool, Pid::from_raw(pid as i32).unwrap())
        }))
    }

    /// Continues it, unless the daemon has killed it, while the guest that `sh` reaches checks its memory.
    #[track_caller]
    pub fn does_no_harm(mut self, sh: impl Fn(&str) -> String) {
        sh(FILL);
        for (tool, pid) in &mut self.0 {
            tool.send("");
            let _ = kill_process(*pid, Signal::CONT);
        }
        sleep(Duration::from_secs(1));
        assert_eq!(sh(CHECK), "0\n0\n", "bad pages in use, and complaints of the kernel's");
        self.0.iter_mut().for_each(|(tool, _)| _ = tool.kill());
    }
}

/// With the daemon stopped too, so that nothing but the tool's own care protects the guest.
#[track_caller]
fn survives(lab: &Lab, vm: &Guest, event: impl FnOnce()) {
    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let (tool, daemon) = (StoppedTool::new(vm), lab.daemon("a").unwrap());
    signal(daemon, Signal::STOP);
    let _continued = Continued(daemon);
    event();
    tool.does_no_harm(|script| vm.sh(script).ok());
}

struct Continued(u32);

impl Drop for Continued {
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

/// Options for a guest that can boot its like with `client kexec`.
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
fn a_killed_worker_leaves_the_guest_unharmed() {
    let lab = new_lab();
    // This link goes through the stopped daemon, so the tool does not hear of the worker's end.
    let vm = lab.up_with_append("web", &equipped("--link serial --memory 256M"), POISON);
    survives(&lab, &vm, || drop(vm.sh("killall -9 yagura-proxy").ok()));
}

#[test]
#[ignore = "takes minutes; run by `cargo xtask test --all`"]
fn kexec_hibernation_and_a_reset_leave_the_guest_unharmed() {
    let lab = new_lab();
    let swap = lab.scratch().join("swap");
    std::fs::File::create(&swap).unwrap().set_len(512 << 20).unwrap();
    let options = with_second_kernel(&lab, &equipped("--kernel 6.12 --link serial --memory 384M"));
    let disk = format!("-drive if=virtio,format=raw,file={}", swap.display());
    let vm = lab.up_with_append("web", &format!("{options} -- {disk}"), POISON);
    survives(&lab, &vm, || reboot_by(&vm, "cd /usr/bin; client kexec vmlinuz initramfs"));

    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let tool = StoppedTool::new(&vm);
    reboot_by(&vm, "reboot -f");
    tool.does_no_harm(|script| vm.sh(script).ok());

    // The first way reads the image back at once, and the second after a reset.
    let hibernate = |mode: &str| {
        format!(
            "swapoff /dev/vda; set -e; mkswap /dev/vda; swapon /dev/vda; echo /dev/vda >/sys/power/resume
            echo {mode} >/sys/power/disk; echo disk >/sys/power/state"
        )
    };
    survives(&lab, &vm, || {
        drop(vm.sh(&format!("{}; killall -9 yagura-proxy", hibernate("test_resume"))).ok())
    });

    eventually("the proxy is connected", || vm.show()["proxy"]["connected"] == true);
    let tool = StoppedTool::new(&vm);
    reboot_by(&vm, &hibernate("reboot"));
    let _resuming = vm.sh("echo /dev/vda >/sys/power/resume").start();
    eventually("it has resumed", || succeeds_soon(&vm, "test -e /tmp/old"));
    tool.does_no_harm(|script| vm.sh(script).ok());
}
