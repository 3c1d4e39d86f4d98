//! `yagura evacuate`, from host a of the lab to host b.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use yagura_api::identity::Identity;
use yagura_api::{channel, peer};
use yagura_testkit::{Guest, Image, Lab, Libvirt, Run, Virsh, eventually, signal};

use crate::workload::{MIB, as_u64, verify_workload};
use crate::{YAGURA, assert_contains, new_lab, with_test_tools};

fn three_guests(lab: &Lab) -> [Guest<'_>; 3] {
    let (names, options) = (["db", "mail", "web"], with_test_tools("--link serial --memory 256M"));
    let booting = names.map(|name| lab.up_command(name, &options).start());
    booting.into_iter().for_each(|mut guest| _ = guest.succeeds());
    names.map(|name| {
        let guest = lab.guest(name);
        guest.sh("client churn 8 20000").ok();
        guest
    })
}

/// One field of each element of an array.
fn column(array: &Value, key: &str) -> Value {
    array.as_array().unwrap().iter().map(|element| element[key].clone()).collect()
}

fn vms_on(lab: &Lab, host: &str) -> Value {
    column(&lab.yagura(&format!("--host {host} vm list --json")).json(), "name")
}

/// Runs a command that must fail. Returns its JSON and its error output.
#[track_caller]
fn failing_report(lab: &Lab, line: &str) -> (Value, String) {
    let (status, report, errors) = lab.yagura(&format!("{line} --json")).start().finish();
    assert!(!status.success(), "{report}");
    (serde_json::from_str(&report).unwrap_or_else(|_| panic!("{errors}")), errors)
}

/// Returns the address of a host that refuses a request for its capacity as release 0.1.0 does.
fn old_host(lab: &Lab) -> String {
    let file = lab.scratch().join("old.pem");
    lab.yagura(&format!("enrol old --out {}", file.display())).ok();
    let (listener, identity) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Identity::load(&file).unwrap());
    let address = listener.local_addr().unwrap().to_string();
    let refuse = |mut channel: channel::Channel, _| {
        let why = "the source: the other host broke the protocol: its request is unknown";
        let refusal = peer::reply::Reply::Refused(why.into());
        channel.receive::<peer::Request>().unwrap();
        channel.send(&peer::Reply { reply: Some(refusal) }, &[]).unwrap();
    };
    std::thread::spawn(move || channel::serve(&listener, &identity, refuse));
    address
}

/// A user and a group that a test gives a grant.
const GRANTED: u32 = 61002;

/// `yagura` on host a, as [`GRANTED`].
fn with_grant(lab: &Lab, line: &str) -> Command {
    let (run_dir, copy) =
        (yagura_wire::endpoints::lab_run_dir(&lab.dir(), "a"), lab.scratch().join("yagura"));
    if !copy.exists() {
        for dir in run_dir.ancestors().take_while(|dir| dir.starts_with(lab.scratch())) {
            fs::set_permissions(dir, PermissionsExt::from_mode(0o755)).unwrap();
        }
        Command::new("cp").arg(YAGURA).arg(&copy).ok();
    }
    let mut command = Command::new(copy);
    command
        .arg("--host")
        .arg(run_dir)
        .args(line.split(' '))
        .current_dir("/")
        .uid(GRANTED)
        .gid(GRANTED);
    command
}

#[test]
fn three_vms_are_evacuated_to_a_host_with_room_for_two() {
    let lab = new_lab();
    let guests = three_guests(&lab);
    lab.configure("b", "max_vm_memory = \"640MiB\"");

    let (alias, old, dead) = (lab.address("b"), old_host(&lab), lab.address("s2"));
    lab.kill("s2");
    let line = format!("evacuate --to a b {alias} --to {old} {dead} --dry-run");
    let (plan, errors) = failing_report(&lab, &line);
    assert_eq!(column(&plan["vms"], "action"), json!(["whole", "whole", "stay"]));
    assert_eq!(plan["destinations"][1]["free_bytes"], 640 * MIB);
    for expected in [
        "destination a is not used: it is the host that is being emptied",
        "it is the same host as b",
        "runs a release of Yagura that cannot report its free memory",
        &format!("cannot reach host {dead}"),
        "store s2 is not used",
        "web: no destination has room for its 256 MiB, and it cannot be split: 2 replicas",
        "the plan leaves these VMs on this host: web",
    ] {
        assert_contains(&errors, expected);
    }
    assert_contains(lab.yagura("evacuate --to a").fails(), "no usable destination");
    assert_contains(lab.yagura("evacuate --to b c").fails(), "is neither ADDRESS:PORT nor");
    // By default, a split does without a store that is down, if the others suffice.
    let split = "migrate web --to b --keep 50% --dry-run";
    let job = lab.yagura(&format!("{split} --replicas 1 --json")).json();
    assert_contains(job["warnings"].to_string(), "store s2 is not used: Connection refused");
    assert_contains(lab.yagura(split).fails(), "store s2: Connection refused");
    lab.yagura("lab start s2").ok();
    let jobs = lab.yagura("job list --json").json();
    let shown = lab.yagura("evacuate --to b --dry-run").ok();
    assert_contains(shown, "web   256 MiB  b   split: keep 125 MiB, and the rest in s1, s2");
    assert_eq!((vms_on(&lab, "b"), lab.yagura("job list --json").json()), (json!([]), jobs));

    let report = lab.yagura("evacuate --to b --store s1 --replicas 1 --json").json();
    assert_eq!(column(&column(&report["vms"], "job"), "state"), json!(["done", "done", "done"]));
    assert_eq!((&report["remaining"], vms_on(&lab, "a")), (&json!([]), json!([])));
    guests.iter().for_each(Guest::record_migration);
    let paging: Value = guests.iter().map(|guest| guest.show()["paging"].take()).collect();
    assert_eq!(column(&paging, "keep_bytes"), json!([null, null, 125 * MIB]));
    assert_eq!((&paging[2]["stores"], &paging[2]["replicas"]), (&json!(["s1"]), &json!(1)));
    guests.iter().for_each(|guest| _ = verify_workload(guest));
    assert_contains(lab.yagura("evacuate --to b").ok(), "no VM is running on this host");
    assert_contains(lab.log("a"), "what=\"evacuate --to b\" allowed=true");

    // On the way back, the VM that is split already keeps its store.
    lab.configure("a", "max_vm_memory = \"600MiB\"");
    let back = lab.yagura("--host b evacuate --to a --dry-run --json").json();
    assert_eq!(column(&back["vms"], "stores"), json!([[], [], ["s1"]]));
    // It cannot stay split without that store.
    lab.kill("s1");
    let (_, errors) = failing_report(&lab, "--host b evacuate --to a --dry-run");
    assert_contains(errors, "it cannot be split: store s1: Connection refused");
}

#[test]
fn vms_neither_start_nor_arrive_nor_grow_beyond_max_vm_memory() {
    let lab = new_lab();
    let options = "--link serial --memory 256M";
    let [db, web] = ["db", "web"].map(|name| lab.up(name, options));
    lab.configure("a", "max_vm_memory = '600MiB'");
    let refusal = "needs 256 MiB, but `max_vm_memory` in the daemon's config leaves only";
    assert_contains(lab.up_command("mail", options).fails(), &format!("{refusal} 88 MiB"));

    // A VM that is still arriving counts with its --keep.
    lab.configure("b", "max_vm_memory = '300MiB'");
    let id = db.migrate_command("b", "--keep 100M --bandwidth 1M --detach").json()["id"].take();
    let job = || lab.yagura("job list --json").json();
    eventually("db is being sent", || job()[0]["bytes_sent"].as_u64() > Some(0));
    assert_contains(web.migrate_command("b", "").fails(), &format!("{refusal} 200 MiB"));
    web.migrate_command("b", "--keep 200M --dry-run").ok();
    lab.yagura(&format!("job cancel {id}")).ok();
    web.migrate("");
    assert_contains(db.migrate_command("b", "").fails(), &format!("{refusal} 44 MiB"));
    db.migrate("--keep 40M");
    assert_contains(db.yagura("unsplit db").fails(), &format!("{refusal} 44 MiB"));
}

#[test]
fn evacuation_goes_on_past_a_failure_and_continues_after_ctrl_c() {
    let lab = new_lab();
    let guests = three_guests(&lab);
    let socket = lab.scratch().join("qmp").display().to_string();
    let line = format!("-nodefaults -display none -m 64M -qmp unix:{socket},server=on,wait=off");
    let _qemu = Command::new("qemu-system-x86_64").args(line.split(' ')).start();
    let mut adopt = lab.yagura(&format!("vm adopt other --qmp {socket}"));
    eventually("the VM is adopted", || adopt.start().finish().0.success());

    // Ctrl-C leaves the first migration running, and starts no other.
    let mut first =
        lab.yagura("evacuate --to b --parallel 1 --bandwidth 16M --downtime 1s").start();
    let jobs = || lab.yagura("job list --json").json();
    eventually("db is being sent", || jobs()[0]["bytes_sent"].as_u64() > Some(0));
    signal(first.pid(), Signal::INT);
    assert_contains(first.fails(), "cancels one: job 1 (db)");
    assert_eq!(column(&jobs(), "state"), json!(["running"]));

    let (initrd, hidden) = (guests[1].boot_files().1, lab.scratch().join("initrd"));
    fs::rename(&initrd, &hidden).unwrap();
    let (report, errors) = failing_report(&lab, "evacuate --to b --parallel 1");
    let (vms, jobs) = (&report["vms"], column(&report["vms"], "job"));
    assert_eq!(column(vms, "action"), json!(["wait", "whole", "stay", "whole"]));
    assert_eq!(column(&jobs, "state"), json!(["done", "failed", null, "done"]));
    assert!(as_u64(&jobs[0]["rate"]) < 18 * MIB, "{jobs}");
    assert_contains(vms[1]["problem"].as_str().unwrap(), "does not exist on the destination");
    assert_contains(&errors, "other: cannot migrate: the VM was adopted with --qmp");
    assert_contains(errors, "these VMs still run on this host: mail, other");

    fs::rename(hidden, initrd).unwrap();
    lab.yagura("vm forget other").ok();
    // This job runs for as long as its destination neither answers nor closes the connection.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.yagura(&format!("migrate mail --dry-run --detach --to {}", silent.local_addr().unwrap()))
        .ok();
    let mut last = lab.yagura("evacuate --to b").start();
    last.expect("migrate whole (waits for job 4)");
    drop(silent);
    assert_contains(last.succeeds(), "mail migrated to b");
    assert_eq!((vms_on(&lab, "a"), vms_on(&lab, "b")), (json!([]), json!(["db", "mail", "web"])));
    guests.iter().for_each(Guest::record_migration);
    guests.iter().for_each(|guest| _ = verify_workload(guest));
}

#[test]
fn default_domain_is_adopted_only_when_an_operator_migrates_it_and_can_grow_afterwards() {
    let lab = new_lab();
    let image = Image::new(&lab, "");
    let [mut a, b] = ["a", "b"].map(|host| Libvirt::for_host(&lab, host, ""));
    a.start("web", &image.xml("web", "", ""));
    fs::write(image.path("spare.xml"), image.xml("spare", "", "")).unwrap();
    a.virsh("define").arg(image.path("spare.xml")).ok();

    let plan = lab.yagura("evacuate --to b --dry-run").ok();
    assert_contains(&plan, "web  320 MiB  b   migrate whole");
    assert_contains(plan, "these domains are shut off, and stay on this host: spare");
    let grant = format!("[[grant]]\ngroup = '{GRANTED}'\nvm = '.*'\naccess = 'full'");
    lab.configure("a", &format!("max_vm_memory = '1GiB'\n{grant}"));
    let room = lab.yagura("--host b evacuate --to a --dry-run --json").json();
    assert_eq!(room["destinations"][0]["free_bytes"], (1024 - 320) * MIB);
    assert_contains(lab.yagura("migrate web --to b --dry-run").ok(), "web can be migrated to b");
    assert_contains(lab.yagura("migrate spare --to b").fails(), "shut off");
    assert_contains(lab.yagura("migrate typo --to b").fails(), "typo: no such VM");
    assert_contains(with_grant(&lab, "migrate web --to b").fails(), "web: no such VM");
    let overwrite = "migrate web --to b --overwrite-disk /no/such/disk";
    assert_contains(with_grant(&lab, overwrite).fails(), "no grant allows this");
    assert_contains(with_grant(&lab, "evacuate --to b").fails(), "no grant allows this");
    assert_eq!(vms_on(&lab, "a"), json!([]));

    a.while_stopped(|| {
        assert_contains(lab.yagura("evacuate --to b").fails(), "domains may still be running");
    });
    eventually("libvirt has the domain again", || a.domain("web").state().starts_with("running"));
    lab.configure("b", "max_vm_memory = '128MiB'");
    assert_contains(lab.yagura("migrate web --to b").fails(), "needs 320 MiB, but `max_vm_memory`");
    let report = lab.yagura("evacuate --to b --overwrite-disk /no/such/disk --json").json();
    assert_eq!(report["vms"][0]["action"], "split");
    assert_contains(report["warnings"].to_string(), "no VM that leaves has this disk");
    assert_eq!((&*a.domain("web").state(), &*b.domain("web").sh("echo here")), ("", "here\n"));
    assert_contains(lab.log("a"), "what=\"vm adopt\" allowed=true");

    // Its RAM is now a memfd, which has no size limit of its own.
    for line in ["--host b keep web 50%", "--host b unsplit web"] {
        lab.configure("b", "max_vm_memory = '128MiB'");
        assert_contains(lab.yagura(line).fails(), "`max_vm_memory` in the daemon's config");
        lab.configure("b", "");
        lab.yagura(line).ok();
    }
    assert_eq!(b.domain("web").sh("echo here"), "here\n");
}
