//! Moving and paging guests that check their own memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use std::path::Path;

use serde_json::{Value, json};
use yagura_testkit::{Guest, Mode, Monitor, Run, download_kernel, eventually};

use crate::workload::{MIB, Witness, audit, direct_disk, number};
use crate::{assert_contains, client, equipped, new_lab};

fn paging(vm: &Guest, key: &str) -> u64 {
    number(&vm.show()["paging"][key])
}

/// Waits until so many more pages have come in, within the budget all the while.
#[track_caller]
pub fn pages_in(vm: &Guest, count: u64) {
    let enough = paging(vm, "page_ins") + count;
    eventually("the guest pages", || {
        let now = &vm.show()["paging"];
        // A drain that waits for a fault lets single pages in past the budget.
        assert!(number(&now["resident_bytes"]) <= number(&now["keep_bytes"]) + MIB, "{now}");
        number(&now["page_ins"]) >= enough
    });
}

#[test]
fn a_busy_guest_goes_there_and_back_whole_and_split() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped(&format!("--kernel 6.12 --cpus 2 -- {}", direct_disk(&lab))));
    let (store, address) = Witness::start(&lab, 1 << 30);
    vm.sh("client churn 160 500 /dev/vda").ok();
    let split = format!("--keep 25% --replicas 1 --store {address}");

    let mut shell =
        vm.sh("echo waiting; until [ -e /tmp/moved ]; do sleep 0.1; done; echo done").start();
    shell.expect("waiting");
    let whole = vm.migrate("");
    assert!(whole["tracking"] == "async" && whole["store_bytes"] == 0, "{whole}");
    assert_contains(lab.yagura("ps web").fails(), "it has moved to b");
    vm.sh("touch /tmp/moved").ok();
    assert_contains(shell.succeeds(), "done");
    let before = audit(&vm);

    let report = vm.migrate(&format!("{split} --random-eviction --sync-tracking"));
    assert!(report["history"] == "reads and writes" && report["tracking"] == "sync", "{report}");
    assert!(
        number(&report["main_bytes"]) <= 128 * MIB && number(&report["store_bytes"]) > 100 * MIB
    );
    pages_in(&vm, 100_000);
    let after = audit(&vm);
    assert!(after.0 > before.0 && after.1 > before.1);

    // A daemon that dies in the middle of paging loses nothing.
    lab.kill("a");
    lab.yagura("lab start a").ok();
    pages_in(&vm, 5_000);

    let again = vm.migrate("--keep 25%");
    assert_eq!(again["tracking"], "pager");
    pages_in(&vm, 20_000);
    audit(&vm);
    assert_eq!(vm.migrate("")["store_bytes"], 0);
    eventually("the store is empty", || store.pages.pages() == 0);
    audit(&vm);

    vm.migrate(&split);
    vm.yagura("unsplit web").ok();
    assert_eq!(
        (paging(&vm, "remote_bytes"), &vm.show()["paging"]["keep_bytes"]),
        (0, &Value::Null)
    );
    eventually("the store is empty", || store.pages.pages() == 0);
    audit(&vm);
    vm.migrate("");
    audit(&vm);
}

#[test]
fn tools_work_on_a_split_guest_whose_remote_pages_stay_put() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--link serial"));
    let (store, address) = Witness::start(&lab, 1 << 30);
    vm.sh("head -c 150m /dev/urandom >/tmp/cold; md5sum /tmp/cold >/tmp/sum; client churn 8 1000")
        .ok();
    let mut tool = vm.bpf(Mode::Mapped, &client("hold kept")).start();
    tool.expect("ready");

    let report = vm.migrate(&format!("--keep 96M --replicas 1 --store {address} --observe 500ms"));
    tool.send("");
    assert_contains(tool.finish().2, "the VM is migrating to another host");
    // What the guest was using came along, although there was no room for most of the rest.
    let fetched = paging(&vm, "page_ins");
    audit(&vm);
    assert!(paging(&vm, "page_ins") - fetched < 1000, "{report}");

    assert_contains(vm.yagura("ps web").ok(), "client churn 8");
    assert!(number(&vm.yagura("mem web --json").json()["page_cache_bytes"]) > 150 * MIB);
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
    assert_contains(
        lab.yagura(&format!("ps --ram {}", vm.ram_file().display())).fails(),
        "split VM",
    );

    let (remote, again) = (paging(&vm, "remote_bytes"), vm.migrate("--keep 96M"));
    assert!(remote > 100 * MIB && number(&again["bytes_sent"]) < 120 * MIB, "{again}");
    // Every other copy is deleted, apart from those of pages that have come in since.
    eventually("the store holds nothing stale", || {
        store.pages.pages() as u64 <= paging(&vm, "remote_bytes") / 4096 + paging(&vm, "page_ins")
    });
    vm.sh("md5sum -c /tmp/sum").ok();
    assert!(paging(&vm, "page_outs") > 10_000);
    vm.yagura("vm stop web --force").ok();
    eventually("its pages are freed", || store.pages.pages() == 0);
}

#[test]
#[ignore = "a rarer migration; run by `cargo xtask test --all`"]
fn a_split_guests_kernel_is_found_despite_a_wrong_hint() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped(""));
    vm.sh("head -c 150m /dev/urandom >/tmp/cold").ok();
    vm.yagura("ps web").ok();
    let file = |host: &str| lab.dir().join(host).join("vms/web/kernel.json");
    let hint = std::fs::read_to_string(file("a")).unwrap();

    vm.migrate("--keep 96M");
    let restart = |stored: &str| {
        lab.kill("b");
        std::fs::write(file("b"), stored).unwrap();
        lab.yagura("lab start b").ok();
        assert_contains(vm.yagura("ps web").ok(), "kthreadd");
        assert_eq!(std::fs::read_to_string(file("b")).unwrap(), hint);
    };
    for offset in [0, 12345, u64::MAX] {
        restart(&json!({"format": 1, "offset": offset}).to_string());
    }
    restart("");
}

/// Returns the report of the split.
fn survives(options: &str, keep: &str, prepare: impl Fn(&Guest)) -> Value {
    let lab = new_lab();
    let vm = lab.up("web", &equipped(options));
    vm.sh("client churn 96 2000; client spend 200").ok();
    prepare(&vm);
    let report = vm.migrate(&format!("--keep {keep}"));
    audit(&vm);
    vm.sh("client spend 250").ok();
    vm.migrate("");
    audit(&vm);
    assert_eq!(vm.sh("client spend 250; dmesg | grep -c pagealloc: || true").ok(), "0\n");
    assert!(number(&report["store_bytes"]) > 0, "{report}");
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    report
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn memory_beyond_the_pci_hole_moves_on_pc() {
    assert!(number(&survives("--memory 4G", "128M", |_| {})["free_bytes"]) > 150 * MIB);
}

#[test]
fn memory_beyond_the_pci_hole_moves_on_q35() {
    let report = survives("--memory 4G --machine q35 --kernel 6.12", "128M", |_| {});
    assert!(number(&report["free_bytes"]) > 150 * MIB);
}

#[test]
fn free_pages_stay_zero_for_a_guest_that_relies_on_it() {
    survives("--append init_on_free=1 --append init_on_alloc=0", "25%", |_| {});
}

#[test]
#[ignore = "downloads a kernel; run by `cargo xtask test --all`"]
fn poisoned_free_pages_are_sent() {
    // The cloud kernels cannot poison.
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("full-kernel");
    let options = format!(
        "--kernel {} --append page_poison=1",
        download_kernel("bookworm", "linux-image-amd64", &dir)
    );
    assert_eq!(survives(&options, "25%", |_| {})["free_bytes"], 0);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn a_guest_that_cannot_be_read_moves_with_every_page_sealed() {
    let report = survives("", "25% --protect selective", |vm| {
        let (ram, mut start) =
            (File::options().read(true).write(true).open(vm.ram_file()).unwrap(), [0; 10]);
        for offset in (0..512 * MIB).step_by(4096) {
            if ram.read_exact_at(&mut start, offset).is_ok() && &start == b"OSRELEASE=" {
                ram.write_all_at(b"NO", offset).unwrap();
            }
        }
    });
    assert_contains(report["warnings"][0].as_str().unwrap(), "no running Linux kernel");
    assert!(report["free_bytes"] == 0 && report["unsealed_bytes"] == 0, "{report}");
}

#[test]
fn a_guest_that_outruns_the_link_is_throttled() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--link serial --memory 256M"));
    vm.sh("client churn 16 0").ok();
    let report = vm.migrate("--bandwidth 40M/s --downtime 100ms");
    assert!(report["throttle_percent"].as_f64() > Some(49.0), "{report}");
    assert!(number(&report["rate"]) < 44 * MIB, "{report}");
    audit(&vm);
}

#[test]
#[ignore = "a rarer migration; run by `cargo xtask test --all`"]
fn a_balloon_inflates_while_one_vcpu_pages() {
    let lab = new_lab();
    let socket = lab.scratch().join("monitor");
    let devices =
        format!("-device virtio-balloon-pci -qmp unix:{},server=on,wait=off", socket.display());
    let vm =
        lab.up("web", &equipped(&format!("--link serial --module virtio_balloon -- {devices}")));
    vm.sh("client churn 96 500; client spend 200").ok();
    vm.migrate("--keep 96M");
    let mut monitor = Monitor::connect(&socket);
    for size in [280 * MIB, 512 * MIB] {
        vm.sh("client spend 64").ok();
        monitor.run("balloon", json!({ "value": size }));
        eventually("the balloon has its size", || {
            monitor.run("query-balloon", json!({}))["actual"] == size
        });
        audit(&vm);
    }
    vm.sh("client spend 200").ok();

    // Paused by someone else, it arrives paused.
    monitor.run("stop", json!({}));
    vm.migrate("--keep 96M");
    assert_eq!(vm.show()["state"], "paused");
    Monitor::connect(&socket).run("cont", json!({}));
    audit(&vm);
}

#[test]
fn what_cannot_work_is_refused_before_anything_moves() {
    let lab = new_lab();
    let vm = lab.up("web", &format!("--memory 256M -- {}", direct_disk(&lab)));
    let (pid, (_, small)) = (vm.qemu_pid(), Witness::start(&lab, 64 * MIB));
    let refusal = |to: &str, options: &str| vm.migrating(to, options).fails();
    assert_contains(refusal("c", ""), r#""c" is neither ADDRESS:PORT nor one of the [hosts]"#);
    assert_contains(refusal("a", ""), "a VM of this name exists");
    assert_contains(refusal(&lab.address("s1"), ""), "not as a host");
    assert_contains(
        refusal("b", "--keep 1M"),
        "--keep must be between 16 MiB and the VM's 256 MiB",
    );
    assert_contains(refusal("b", "--store s1"), "--store needs --keep");
    assert_contains(
        refusal("b", &format!("--keep 25% --replicas 1 --store {small}")),
        "have room for 64 MiB",
    );
    lab.kill("s2");
    assert_contains(refusal("b", "--keep 25%"), "store s2: Connection refused");

    let plan = vm.migrating("b", "--keep 25% --replicas 1 --store s1 --dry-run").json();
    assert!(plan["bytes_sent"] == 0 && number(&plan["store_bytes"]) > 0, "{plan}");
    assert_eq!(lab.yagura("--host b vm list --json").json(), json!([]));
    assert!(vm.qemu_pid() == pid && vm.show()["proxy"]["link"] == "vhost-user");
    lab.kill("b");
    assert_contains(refusal("b", ""), "cannot reach host b");

    let memory = "-m 256M,maxmem=1G -object memory-backend-ram,id=m,size=256M -device virtio-mem-pci,memdev=m";
    let elastic = lab.up("elastic", &format!("--memory 256M --link none -- {memory}"));
    assert_contains(elastic.migrating("b", "").fails(), "its device virtio-mem-pci");
    let filled = lab.up("filled", "--memory 256M --link none -- -mem-prealloc");
    assert_contains(
        filled.migrating("b", "--keep 50%").fails(),
        "prealloc=on keeps all of its memory",
    );
}
