//! What the host reads from a guest's RAM agrees with what the guest says of itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;
use yagura_guest_ram::GuestAddress;
use yagura_introspect::{Activity, GuestOs, PageClass, PageUser};
use yagura_testkit::{Guest, Lab, Run, TIMEOUT, eventually};

use crate::{CLIENT, assert_contains, new_lab};

#[test]
fn matches_the_guest_on_linux_6_1_with_4_level_paging_pti_and_the_pc_pci_hole() {
    check("--kernel 6.1 --memory 4GiB --append no5lvl --append pti=on");
}

#[test]
fn matches_the_guest_on_linux_6_12_without_kaslr_and_with_the_q35_pci_hole() {
    check("--kernel 6.12 --machine q35 --memory 3GiB --append nokaslr");
}

#[test]
fn fresh_reading_sees_the_new_name_of_a_process_that_had_been_idle() {
    let lab = new_lab();
    let vm = boot_without_proxy(&lab, "");
    let pid = vm.sh("mkfifo /tmp/go; (read line </tmp/go; exec sleep 999) & echo $!").ok();
    let wait_for =
        |stat| vm.sh(&format!("until grep -q '{stat}' /proc/{}/stat; do :; done", pid.trim())).ok();
    wait_for(") S");

    // Every reading gets the same timestamp, so the meter's periodic sweep reads no counters.
    let (mut meter, now) = (open(&vm).meter().unwrap(), Instant::now());
    let mut new_names = || {
        let mut names = Vec::new();
        let mut collect = |activity| {
            if let Activity::Seen(identity) = activity {
                names.push(identity.name);
            }
        };
        meter.read(now, new_deadline(), true, &mut collect).unwrap();
        names
    };
    assert!(!new_names().contains(&b"sleep".into()));
    vm.sh("echo >/tmp/go").ok();
    wait_for("(sleep) S");
    assert!(new_names().contains(&b"sleep".into()));
}

/// A guest with no proxy, and no link to one.
pub fn boot_without_proxy<'a>(lab: &'a Lab, options: &str) -> Guest<'a> {
    lab.up("web", &format!("--link none --no-proxy --with {} {options}", CLIENT.program))
}

fn new_deadline() -> Instant {
    Instant::now() + TIMEOUT
}

fn open(vm: &Guest) -> Arc<dyn GuestOs> {
    yagura_introspect::open_file(&vm.ram_file(), new_deadline()).unwrap()
}

pub fn check(options: &str) {
    let lab = new_lab();
    let vm = boot_without_proxy(&lab, &format!("--cpus 2 --append hugepages=2 {options}"));
    let group = "/sys/fs/cgroup/a/b";
    let mut subject = vm
        .sh(&format!("mkdir -p {group}; echo $$ >{group}/cgroup.procs; exec client subject"))
        .start();
    let numbers =
        |line: &str| -> Vec<u64> { line.split(' ').filter_map(|word| word.parse().ok()).collect() };
    let mut pages = Vec::new();
    let pids = loop {
        let line = subject.expect("p");
        match line.strip_prefix("page ") {
            Some(page) => pages.push((page.split(' ').next().unwrap().to_owned(), numbers(page))),
            None => break numbers(&line),
        }
    };

    // Longer than the arguments that it is written over.
    let title = "sshd: /usr/sbin/sshd -D [listener] 0 of 10-100 startups";
    let pid: u64 = vm
        .sh(&format!("T='{title}' client retitle T >/tmp/pid 2>&1; cat /tmp/pid"))
        .ok()
        .trim()
        .parse()
        .unwrap();
    let processes = lab.yagura("ps web --json").json();
    let retitled = processes.as_array().unwrap().iter().find(|process| process["pid"] == pid);
    assert_eq!(retitled.unwrap()["cmdline"], title);

    // With a process spinning in user mode, a vCPU's page tables are mostly that one's.
    let mut spinner = vm.sh("echo spinning; taskset -c 0 sh -c 'while :; do :; done'").start();
    spinner.expect("spinning");
    check_process_list(&lab, &vm, pids[0]);
    drop(spinner);
    check_page_classes(&vm, &pages, pids[0] as u32, pids[1] as u32);
    check_free_memory(&lab, &vm);
    check_kernel_log(&lab, &vm);
    check_process_list_during_fork_storm(&vm);
}

/// Each process's stat, status, cmdline and cgroup files.
fn read_proc_files(vm: &Guest) -> BTreeMap<u64, Vec<String>> {
    let unhex = |hex: &str| {
        let bytes =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    };
    let parse = |line: &str| {
        let (pid, files) = line.split_once(' ').unwrap();
        (pid.parse().unwrap(), files.split(' ').map(unhex).collect())
    };
    vm.sh("exec client procs").ok().lines().map(parse).collect()
}

fn check_process_list(lab: &Lab, vm: &Guest, subject: u64) {
    let before = read_proc_files(vm);
    let listed = lab.yagura("ps --json").json();
    let after = read_proc_files(vm);
    let from_host: BTreeMap<u64, &Value> =
        listed.as_array().unwrap().iter().map(|p| (p["pid"].as_u64().unwrap(), p)).collect();
    for pid in from_host.keys().filter(|&pid| pid < before.keys().last().unwrap()) {
        assert!(before.contains_key(pid), "{} is not in /proc", from_host[pid]);
    }

    let mut compared = 0;
    for (pid, files) in after.iter().filter(|(pid, _)| before.contains_key(pid)) {
        let from_host = from_host.get(pid).unwrap_or_else(|| panic!("{files:?} was missed"));
        let [stat, status, cmdline, cgroup] = &files[..] else { panic!("{files:?}") };
        let (name, rest) = stat.split_once('(').unwrap().1.rsplit_once(") ").unwrap();
        let stat: Vec<&str> = rest.split(' ').collect();
        let field = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key));
            line.map_or(0, |rest| rest.split_whitespace().next().unwrap().parse::<u64>().unwrap())
        };
        let context = format!("{from_host} against {files:?}");
        assert!(
            from_host["vm"] == "web"
                && from_host["ppid"] == field("PPid:")
                && from_host["uid"] == field("Uid:"),
            "{context}"
        );
        assert_eq!(from_host["cgroup"], cgroup.trim().trim_start_matches("0::"), "{context}");
        // The remaining checks need a process that did not run meanwhile. Kernel threads may run at
        // any time.
        if before[pid][0] == files[0] && field("Pid:") != 2 && field("PPid:") != 2 && stat[0] != "R"
        {
            assert_eq!(from_host["name"], name, "{context}");
            assert_eq!(
                from_host["cmdline"],
                cmdline.trim_end_matches('\0').replace('\0', " "),
                "{context}"
            );
            // The agent has a thread for each command.
            if name.starts_with("yagura-lab") {
                continue;
            }
            assert_eq!(from_host["state"], stat[0], "{context}");
            assert_eq!(
                from_host["threads"].as_array().unwrap().len() as u64,
                field("Threads:"),
                "{context}"
            );
            // /proc gives ticks of 10 ms, and in some kernels leaves out per-CPU shares of the RSS.
            let ticks: u64 = stat[11..13].iter().map(|ticks| ticks.parse::<u64>().unwrap()).sum();
            assert!(
                (from_host["cpu_ns"].as_u64().unwrap() / 10_000_000).abs_diff(ticks) <= 2,
                "{context}"
            );
            assert!(
                (from_host["rss_bytes"].as_u64().unwrap() / 1024).abs_diff(field("VmRSS:")) <= 768,
                "{context}"
            );
            compared += 1;
        }
    }
    assert!(compared >= 5, "only {compared} were compared in full");
    assert!(
        from_host.values().any(|process| process["state"] == "Z")
            && from_host[&2]["name"] == "kthreadd"
    );
    let threads = from_host[&subject]["threads"].as_array().unwrap();
    assert!(
        threads.iter().all(|thread| thread["cpu"] == 1) && threads[1]["name"] == "helper",
        "{threads:?}"
    );
    assert_eq!(from_host[&subject]["cgroup"], "/a/b");

    for line in [
        "ps web --threads".into(),
        "ps web --json".into(),
        format!("ps --ram {}", vm.ram_file().display()),
    ] {
        let shown = lab.yagura(&line).ok();
        assert!(shown.contains("櫓\u{fffd}") && !shown.contains(['\x1b', '\u{9b}']), "{shown}");
    }
}

fn check_page_classes(vm: &Guest, pages: &[(String, Vec<u64>)], pid: u32, child: u32) {
    let (os, mut runs) = (open(vm), BTreeMap::new());
    os.page_usage()
        .unwrap()
        .classify(new_deadline(), &mut |run| _ = runs.insert(run.start.0, run.class))
        .unwrap();
    for (label, numbers) in pages {
        let (address, frame) = (numbers[0], numbers[1]);
        let (class, pids) = match &**label {
            "shared" => (PageClass::Anonymous, vec![pid, child]),
            "cache" => (PageClass::PageCache, vec![pid]),
            "code" => (PageClass::UserCode, vec![pid]),
            _ => (PageClass::Anonymous, vec![pid]),
        };
        assert_eq!(runs.range(..=frame).next_back().unwrap().1, &class, "{label}");
        if label == "used" {
            continue;
        }
        let users = os
            .clone()
            .page_owners()
            .unwrap()
            .page_users(GuestAddress(frame), new_deadline())
            .unwrap();
        let expected: Vec<_> = pids.into_iter().map(|pid| PageUser { pid, address }).collect();
        if label == "code" {
            assert!(users.contains(&expected[0]), "{users:?}");
        } else {
            assert_eq!(users, expected, "{label}");
            let mut text = [0; 10];
            os.process_memory()
                .unwrap()
                .read_process(pid, address, &mut text, new_deadline())
                .unwrap();
            assert_eq!(&text, b"known text");
        }
    }
    let text = vm.sh("awk -F- '/Kernel code/ {print $1}' /proc/iomem").ok();
    let text = u64::from_str_radix(text.trim(), 16).unwrap() + (1 << 20);
    assert_eq!(runs.range(..=text).next_back().unwrap().1, &PageClass::KernelCode);
    assert_contains(
        os.process_memory()
            .unwrap()
            .read_process(pid, 8, &mut [0], new_deadline())
            .unwrap_err()
            .to_string(),
        "nothing is mapped",
    );
    assert_contains(
        os.processes().unwrap().list(Instant::now()).unwrap_err().to_string(),
        "ran out of time",
    );
}

fn check_free_memory(lab: &Lab, vm: &Guest) {
    let sum = "awk '{n = 1; for (i = 5; i <= NF; i++) {sum += $i * n; n *= 2}} END {printf \"%d\", sum}' /proc/buddyinfo";
    let resident = || vm.show()["paging"]["resident_bytes"].as_u64().unwrap();
    for line in ["mem web --json".into(), format!("mem --json --ram {}", vm.ram_file().display())] {
        // The guest's own reading disturbs the count, and per-CPU lists drain in their own time.
        eventually("free memory is what /proc/buddyinfo says", || {
            let pages: u64 = vm.sh(sum).ok().trim().parse().unwrap();
            let (before, memory) = (resident(), lab.yagura(&line).json());
            let bytes = |key: &str| memory[format!("{key}_bytes")].as_u64().unwrap();
            let classes = ["free", "code", "page_cache", "anonymous", "kernel"];
            assert_eq!(classes.map(bytes).iter().sum::<u64>(), bytes("total"));
            assert!(resident() < before + (8 << 20), "untouched RAM became resident");
            (bytes("free") / 4096).abs_diff(pages) <= 256
        });
    }
    assert_contains(lab.yagura("mem web").ok(), "................");
}

fn check_kernel_log(lab: &Lab, vm: &Guest) {
    // More than the ring holds, so that it wraps.
    vm.sh("echo on >/proc/sys/kernel/printk_devkmsg; for i in $(seq 400); do printf '<6>%d %0800d\n' $i 0 >/dev/kmsg; done").ok();
    let from_guest = vm.sh(r"printf '<5>last \033[2J\n' >/dev/kmsg; dmesg").ok();
    let from_host = lab.yagura("dmesg web").ok();
    let from_host: BTreeSet<_> = from_host.lines().collect();
    assert!(from_guest.lines().count() > 100);
    for line in from_guest.replace('\x1b', "\\u{1b}").lines().skip(5) {
        assert!(from_host.contains(line), "{line}");
    }
    let records = lab.yagura("dmesg web --json").json();
    assert!(
        records.as_array().unwrap().iter().any(|r| r["text"] == "last \x1b[2J" && r["level"] == 5)
    );
}

fn check_process_list_during_fork_storm(vm: &Guest) {
    let loops = ["apples", "pears"].map(|tag| {
        let mut running = vm.sh(&format!("echo $$; exec client exec-loop {tag}")).start();
        (running.expect("").parse::<u32>().unwrap(), tag, running)
    });
    let mut threaded = vm.sh("echo $$; exec client exec-loop plums threaded").start();
    let threaded_pid = threaded.expect("").parse().unwrap();
    let _storm = vm.sh("client storm").start();
    let (os, mut long_lived, mut short_lived) =
        (open(vm), BTreeSet::from([1, 2, threaded_pid]), BTreeSet::new());
    let (mut walks, mut texts_seen, deadline) = (0, 0, new_deadline());
    // Keep going until enough processes have come and gone, however slow the guest is.
    while walks < 10_000 || short_lived.len() < 500 || long_lived.len() < 12 || texts_seen < 1000 {
        let processes = os.processes().unwrap().list(deadline).unwrap();
        let pids: BTreeSet<u32> = processes.iter().map(|process| process.pid).collect();
        let missed: Vec<_> = long_lived.difference(&pids).collect();
        assert!(missed.is_empty(), "walk {walks} missed {missed:?}");
        for process in &processes {
            match &process.name[..] {
                b"lasting" => _ = long_lived.insert(process.pid),
                b"passing" => _ = short_lived.insert(process.pid),
                _ => {}
            }
        }
        for (pid, tag, _) in &loops {
            let process = processes.iter().find(|process| process.pid == *pid).unwrap();
            let text = String::from_utf8_lossy(&process.cmdline);
            assert!(text.is_empty() || text.ends_with(&format!("exec-loop {tag}")), "{text}");
            texts_seen += text.len().min(1);
        }
        walks += 1;
    }
}

#[test]
fn introspection_follows_reboots_and_reads_a_panicked_guest() {
    let lab = new_lab();
    let next = lab.up("next", "--kernel 6.12 --link none --no-proxy");
    let (kernel, initramfs) = next.boot_files();
    let hmp = format!("-monitor unix:{}/hmp,server=on,wait=off", lab.scratch().display());
    let vm = boot_without_proxy(
        &lab,
        &format!("--kernel 6.1 --memory 1GiB --with {kernel} --with {initramfs} -- {hmp}"),
    );
    lab.yagura("vm stop next --force").ok();

    let sources = ["web".into(), format!("--ram {}", vm.ram_file().display())];
    let boots = [
        ("reboot -f", "6.1."),
        ("cd /usr/bin; client kexec vmlinuz* initramfs", "6.12."),
        ("reboot -f", "6.1."),
    ];
    for (boot, (reboot, release)) in boots.into_iter().enumerate() {
        vm.sh(&format!("touch /tmp/old; echo boot {boot} ends >/dev/kmsg")).ok();
        let old = open(&vm);
        assert_contains(lab.yagura("dmesg web").ok(), &format!("boot {boot} ends"));
        let _rebooting = vm.sh(reboot).start();
        eventually("the guest is back", || {
            vm.sh("test ! -e /tmp/old").start().finish().0.success()
        });
        assert!(!old.is_current());
        for source in &sources {
            let log = lab.yagura(&format!("dmesg {source}")).ok();
            assert!(
                log.contains(&format!("Linux version {release}")) && !log.contains(" ends"),
                "{log}"
            );
        }
    }

    // Stopped in its firmware, a guest still has all of its last kernel in RAM.
    let monitor = |command: &str| {
        let mut socket = UnixStream::connect(lab.scratch().join("hmp")).unwrap();
        writeln!(socket, "{command}\ninfo status").unwrap();
        assert!(BufReader::new(socket).lines().any(|line| line.unwrap().contains("VM status:")));
    };
    monitor("stop");
    monitor("system_reset");
    eventually("the old kernel is no longer recognised", || {
        lab.yagura("ps").start().finish().2.contains("web: no running Linux kernel")
    });
    assert_eq!(vm.show()["state"], "paused");
    monitor("cont");
    eventually("the guest is back", || vm.sh("true").start().finish().0.success());

    let _crashing = vm.sh("echo c >/proc/sysrq-trigger").start();
    eventually("the panic is read", || lab.yagura("dmesg web").ok().contains("Kernel panic"));
    assert_contains(lab.yagura("ps web").ok(), "kthreadd");
    lab.yagura("vm stop web --force").ok();
}
