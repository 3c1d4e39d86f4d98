//! Migration and paging of guests that check their own memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use std::path::Path;

use serde_json::{Value, json};
use yagura_testkit::{Guest, Mode, Monitor, Run, download_kernel, eventually};

use crate::workload::{MIB, TestStore, as_u64, direct_io_disk, verify_workload};
use crate::{assert_contains, client, new_lab, with_test_tools};

fn paging_counter(vm: &Guest, key: &str) -> u64 {
    as_u64(&vm.show()["paging"][key])
}

/// Waits until `count` more pages have been paged in, and checks meanwhile that resident memory
/// stays within the budget.
#[track_caller]
pub fn wait_for_page_ins(vm: &Guest, count: u64) {
    let enough = paging_counter(vm, "page_ins") + count;
    eventually("the guest pages", || {
        let now = &vm.show()["paging"];
        // A drain that waits for a fault lets single pages in past the budget.
        assert!(as_u64(&now["resident_bytes"]) <= as_u64(&now["keep_bytes"]) + MIB, "{now}");
        as_u64(&now["page_ins"]) >= enough
    });
}

#[test]
fn busy_guest_migrates_both_ways_whole_and_split() {
    let lab = new_lab();
    let vm = lab.up(
        "web",
        &with_test_tools(&format!("--kernel 6.12 --cpus 2 -- {}", direct_io_disk(&lab))),
    );
    let (store, address) = TestStore::start(&lab, 1 << 30);
    vm.sh("client churn 160 500 /dev/vda").ok();
    let split = format!("--keep 25% --replicas 1 --store {address}");

    let mut shell =
        vm.sh("echo waiting; until [ -e /tmp/moved ]; do sleep 0.1; done; echo done").start();
    shell.expect("waiting");
    let whole = vm.migrate("");
    assert!(whole["tracking"] == "async" && whole["store_bytes"] == 0, "{whole}");
    assert_contains(lab.yagura("ps web").fails(), "the VM was migrated to b");
    vm.sh("touch /tmp/moved").ok();
    assert_contains(shell.succeeds(), "done");
    let before = verify_workload(&vm);

    let report = vm.migrate(&format!("{split} --random-eviction --sync-tracking"));
    assert!(report["history"] == "reads and writes" && report["tracking"] == "sync", "{report}");
    assert!(
        as_u64(&report["main_bytes"]) <= 128 * MIB && as_u64(&report["store_bytes"]) > 100 * MIB
    );
    wait_for_page_ins(&vm, 100_000);
    let after = verify_workload(&vm);
    assert!(after.0 > before.0 && after.1 > before.1);

    // A daemon that dies in the middle of paging loses nothing.
    lab.kill("a");
    lab.yagura("lab start a").ok();
    wait_for_page_ins(&vm, 5_000);

    let again = vm.migrate("--keep 25%");
    assert_eq!(again["tracking"], "pager");
    wait_for_page_ins(&vm, 20_000);
    verify_workload(&vm);
    assert_eq!(vm.migrate("")["store_bytes"], 0);
    eventually("the store is empty", || store.pages.pages() == 0);
    verify_workload(&vm);

    vm.migrate(&split);
    vm.yagura("unsplit web").ok();
    assert_eq!(
        (paging_counter(&vm, "remote_bytes"), &vm.show()["paging"]["keep_bytes"]),
        (0, &Value::Null)
    );
    eventually("the store is empty", || store.pages.pages() == 0);
    verify_workload(&vm);
    vm.migrate("");
    verify_workload(&vm);
}

/// How much of its RAM file QEMU maps as huge pages.
fn huge_bytes(vm: &Guest) -> u64 {
    let counts = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", vm.qemu_pid())).unwrap();
    let line = counts.lines().find_map(|line| line.strip_prefix("ShmemPmdMapped:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
fn guest_runs_on_huge_pages_until_they_must_be_split_for_eviction() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial"));
    vm.sh("client keep 200 /tmp/sweep").ok();
    // Checks and changes each page.
    let sweep = || vm.sh("timeout 200 cat /tmp/sweep").ok().trim().parse::<f64>().unwrap();
    assert!(huge_bytes(&vm) > 200 * MIB);
    // Its monitor maps some of them too.
    vm.yagura("watch start web").ok();
    vm.migrate("--keep 400M");
    sweep();
    assert!(huge_bytes(&vm) > 150 * MIB && paging_counter(&vm, "page_outs") == 0);

    lab.kill("b");
    lab.yagura("lab start b").ok();
    vm.yagura("keep web 96M").ok();
    sweep();
    wait_for_page_ins(&vm, 0);
    assert!(paging_counter(&vm, "page_ins") > 25_000 && huge_bytes(&vm) < 50 * MIB);

    vm.yagura("unsplit web").ok();
    sweep();
    assert!(huge_bytes(&vm) > 150 * MIB);
}

#[test]
fn tools_work_on_a_split_guest_and_migration_leaves_remote_pages_in_the_store() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial"));
    let (store, address) = TestStore::start(&lab, 1 << 30);
    vm.sh("head -c 150m /dev/urandom >/tmp/cold; md5sum /tmp/cold >/tmp/sum; client churn 8 1000")
        .ok();
    let mut tool = vm.bpf(Mode::Mapped, &client("hold kept")).start();
    tool.expect("ready");

    let report = vm.migrate(&format!("--keep 96M --replicas 1 --store {address} --observe 500ms"));
    tool.send("");
    assert_eq!(tool.succeeds(), "ready\nmapped 1, looked up 1\n");
    // The guest's working set was migrated, although there was no room for most of the rest.
    let fetched = paging_counter(&vm, "page_ins");
    verify_workload(&vm);
    assert!(paging_counter(&vm, "page_ins") - fetched < 1000, "{report}");

    assert_contains(vm.yagura("ps web").ok(), "client churn 8");
    assert!(as_u64(&vm.yagura("mem web --json").json()["page_cache_bytes"]) > 150 * MIB);
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
    assert_contains(
        lab.yagura(&format!("ps --ram {}", vm.ram_file().display())).fails(),
        "split VM",
    );

    let (remote, again) = (paging_counter(&vm, "remote_bytes"), vm.migrate("--keep 96M"));
    assert!(remote > 100 * MIB && as_u64(&again["bytes_sent"]) < 120 * MIB, "{again}");
    // All other replicas are deleted, except those of pages that have been paged in since.
    eventually("the store holds nothing stale", || {
        store.pages.pages() as u64
            <= paging_counter(&vm, "remote_bytes") / 4096 + paging_counter(&vm, "page_ins")
    });
    vm.sh("md5sum -c /tmp/sum").ok();
    assert!(paging_counter(&vm, "page_outs") > 10_000);
    vm.yagura("vm stop web --force").ok();
    eventually("its pages are freed", || store.pages.pages() == 0);
}

#[test]
#[ignore = "a rarer migration; run by `cargo xtask test --all`"]
fn kernel_of_a_split_guest_is_found_despite_a_wrong_hint() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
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

/// Migrates a guest split and then back whole, and verifies its memory. Returns the first
/// migration's report.
fn check_split_and_back(options: &str, keep: &str, prepare: impl Fn(&Guest)) -> Value {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(options));
    vm.sh("client churn 96 2000; client spend 200").ok();
    prepare(&vm);
    let report = vm.migrate(&format!("--keep {keep}"));
    verify_workload(&vm);
    vm.sh("client spend 250").ok();
    vm.migrate("");
    verify_workload(&vm);
    assert_eq!(vm.sh("client spend 250; dmesg | grep -c pagealloc: || true").ok(), "0\n");
    assert!(as_u64(&report["store_bytes"]) > 0, "{report}");
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    report
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn memory_above_the_pci_hole_migrates_on_pc() {
    assert!(as_u64(&check_split_and_back("--memory 4G", "128M", |_| {})["free_bytes"]) > 150 * MIB);
}

#[test]
fn memory_above_the_pci_hole_migrates_on_q35() {
    let report = check_split_and_back("--memory 4G --machine q35 --kernel 6.12", "128M", |_| {});
    assert!(as_u64(&report["free_bytes"]) > 150 * MIB);
}

#[test]
fn free_pages_stay_zero_with_init_on_free() {
    check_split_and_back("--append init_on_free=1 --append init_on_alloc=0", "25%", |_| {});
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
    assert_eq!(check_split_and_back(&options, "25%", |_| {})["free_bytes"], 0);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn every_page_is_encrypted_when_introspection_fails() {
    let report = check_split_and_back("", "25% --protect selective", |vm| {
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
fn guest_that_dirties_memory_faster_than_the_link_is_throttled() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial --memory 256M"));
    vm.sh("client churn 16 0").ok();
    let report = vm.migrate("--bandwidth 40M/s --downtime 100ms");
    assert!(report["throttle_percent"].as_f64() > Some(49.0), "{report}");
    assert!(as_u64(&report["rate"]) < 44 * MIB, "{report}");
    verify_workload(&vm);
}

#[test]
#[ignore = "a rarer migration; run by `cargo xtask test --all`"]
fn balloon_inflates_while_a_single_vcpu_guest_pages() {
    let lab = new_lab();
    let socket = lab.scratch().join("monitor");
    let devices =
        format!("-device virtio-balloon-pci -qmp unix:{},server=on,wait=off", socket.display());
    let vm = lab.up(
        "web",
        &with_test_tools(&format!("--link serial --module virtio_balloon -- {devices}")),
    );
    vm.sh("client churn 96 500; client spend 200").ok();
    vm.migrate("--keep 96M");
    let mut monitor = Monitor::connect(&socket);
    for size in [280 * MIB, 512 * MIB] {
        vm.sh("client spend 64").ok();
        monitor.run("balloon", json!({ "value": size }));
        eventually("the balloon reaches its target size", || {
            monitor.run("query-balloon", json!({}))["actual"] == size
        });
        verify_workload(&vm);
    }
    vm.sh("client spend 200").ok();

    // A VM that another program paused is still paused on the destination.
    monitor.run("stop", json!({}));
    vm.migrate("--keep 96M");
    assert_eq!(vm.show()["state"], "paused");
    Monitor::connect(&socket).run("cont", json!({}));
    verify_workload(&vm);
}

#[test]
fn impossible_migrations_are_refused_before_they_start() {
    let lab = new_lab();
    let vm = lab.up("web", &format!("--memory 256M -- {}", direct_io_disk(&lab)));
    let (pid, (_, small)) = (vm.qemu_pid(), TestStore::start(&lab, 64 * MIB));
    let migrate_error = |to: &str, options: &str| vm.migrate_command(to, options).fails();
    assert_contains(
        migrate_error("c", ""),
        r#""c" is neither ADDRESS:PORT nor one of the [hosts]"#,
    );
    assert_contains(migrate_error("a", ""), "a VM of this name exists");
    assert_contains(migrate_error(&lab.address("s1"), ""), "is not a host certificate");
    assert_contains(
        migrate_error("b", "--keep 1M"),
        "--keep must be between 16 MiB and the VM's 256 MiB",
    );
    assert_contains(migrate_error("b", "--store s1"), "--store needs --keep");
    assert_contains(
        migrate_error("b", &format!("--keep 25% --replicas 1 --store {small}")),
        "have room for 64 MiB",
    );
    lab.kill("s2");
    assert_contains(migrate_error("b", "--keep 25%"), "store s2: Connection refused");

    let plan = vm.migrate_command("b", "--keep 25% --replicas 1 --store s1 --dry-run").json();
    assert!(plan["bytes_sent"] == 0 && as_u64(&plan["store_bytes"]) > 0, "{plan}");
    assert_eq!(lab.yagura("--host b vm list --json").json(), json!([]));
    assert!(vm.qemu_pid() == pid && vm.show()["proxy"]["link"] == "vhost-user");
    lab.kill("b");
    assert_contains(migrate_error("b", ""), "cannot reach host b");

    let memory = "-m 256M,maxmem=1G -object memory-backend-ram,id=m,size=256M -device virtio-mem-pci,memdev=m";
    let elastic = lab.up("elastic", &format!("--memory 256M --link none -- {memory}"));
    assert_contains(elastic.migrate_command("b", "").fails(), "its device virtio-mem-pci");
    let filled = lab.up("filled", "--memory 256M --link none -- -mem-prealloc");
    assert_contains(
        filled.migrate_command("b", "--keep 50%").fails(),
        "prealloc=on keeps all of its memory",
    );
}
