//! Cancels, cut links and dead daemons, at each stage of a migration.

use std::sync::{Arc, Barrier};

use serde_json::{Value, json};
use yagura_testkit::{Frame, Guest, Lab, Monitor, Relay, Run, eventually};

use crate::workload::{Witness, audit, number};
use crate::{assert_contains, equipped, new_lab};

/// Named by the frame that is about to pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Accepted,
    Pages,
    Devices,
    Ready,
    Verdict,
    Fate,
}

/// Calls `act` at a stage, and passes the frame on if it returns true.
pub fn at(
    stage: Stage,
    mut act: impl FnMut() -> bool + Send + 'static,
) -> impl FnMut(Frame) -> bool + Send {
    // The handshake and the hello come first.
    let (mut answers, mut done) = (-2, false);
    move |frame| {
        answers += i32::from(frame.connection == 0 && frame.is_answer);
        let now = match (frame.connection, frame.is_answer, answers) {
            (0, true, 1) => Stage::Accepted,
            (0, false, 1) => Stage::Devices,
            (0, true, 2) => Stage::Ready,
            (0, false, 2) => Stage::Verdict,
            (0, true, 3) => Stage::Fate,
            _ if !frame.bulk.is_empty() => Stage::Pages,
            _ => return true,
        };
        now != stage || std::mem::replace(&mut done, true) || act()
    }
}

/// The states of its copies, here and on the other host.
fn copies(lab: &Lab, vm: &Guest) -> [Value; 2] {
    [vm.host(), vm.other_host()]
        .map(|host| lab.yagura(&format!("--host {host} vm list --json")).json()[0]["state"].clone())
}

#[track_caller]
fn settles(lab: &Lab, vm: &Guest, moved: bool) {
    if moved {
        vm.has_moved();
    }
    eventually("just one copy is left, and runs", || {
        copies(lab, vm) == [json!("running"), Value::Null]
    });
    audit(vm);
    let notes = |host| std::fs::read_dir(lab.dir().join(host).join("moves")).unwrap().flatten();
    eventually("nothing is left to settle", || ["a", "b"].into_iter().flat_map(notes).count() == 0);
}

fn busy_guest<'a>(lab: &'a Lab, disk: &str) -> Guest<'a> {
    let vm = lab.up("web", &equipped(&format!("--link serial --memory 256M -- {disk}")));
    vm.sh("client churn 32 3000 /dev/vda").ok();
    vm
}

#[test]
fn after_a_cut_link_at_most_one_copy_runs_and_once_it_is_back_exactly_one() {
    let lab = new_lab();
    let vm = busy_guest(&lab, &crate::workload::direct_disk(&lab));
    let (store, address) = Witness::start(&lab, 1 << 30);
    use Stage::*;
    // The last four start from a VM that is split already.
    for stage in [Accepted, Pages, Devices, Ready, Verdict, Pages, Ready, Verdict, Fate] {
        let relay = Relay::to(lab.address(vm.other_host()));
        relay.mend(at(stage, || false));
        let mut job = vm
            .migrating(&relay.address, &format!("--keep 96M --replicas 1 --store {address}"))
            .start();
        eventually("the link is cut", || relay.is_cut());
        let committed = matches!(stage, Verdict | Fate);
        if committed {
            let there = if stage == Fate { "running" } else { "arriving" };
            eventually("both wait", || copies(&lab, &vm) == ["paused", there]);
            let jobs = vm.yagura("job list --json").json();
            let id = &jobs.as_array().unwrap().last().unwrap()["id"];
            assert_contains(
                vm.yagura(&format!("job cancel {id}")).fails(),
                "past its commit point",
            );
        } else {
            assert_contains(job.fails(), "lost the link");
            assert_ne!(copies(&lab, &vm)[1], "running", "{stage:?}");
            audit(&vm);
        }
        relay.mend(|_| true);
        settles(&lab, &vm, committed);
        if committed {
            job.succeeds();
        } else if vm.show()["paging"]["keep_bytes"].is_null() {
            assert_eq!(store.pages.pages(), 0);
        }
    }
}

/// Starts a migration, and returns when it has got to `stage`. It goes on once the barrier is met.
pub fn stuck_at(lab: &Lab, vm: &Guest, stage: Stage) -> (u64, Relay, Arc<Barrier>) {
    let (relay, barrier) = (Relay::to(lab.address(vm.other_host())), Arc::new(Barrier::new(2)));
    let theirs = barrier.clone();
    relay.mend(at(stage, move || [theirs.wait(), theirs.wait()].len() == 2));
    let job = vm.migrating(&relay.address, "--keep 96M --detach").json();
    barrier.wait();
    (number(&job["id"]), relay, barrier)
}

#[test]
fn a_cancel_at_any_stage_leaves_the_vm_as_it_was() {
    let lab = new_lab();
    let vm = busy_guest(&lab, &crate::workload::direct_disk(&lab));
    for stage in [Stage::Accepted, Stage::Pages, Stage::Devices, Stage::Ready] {
        let (id, _relay, barrier) = stuck_at(&lab, &vm, stage);
        assert_contains(vm.migrating("b", "").fails(), &format!("job {id} is still at work"));
        let mut cancel = vm.yagura(&format!("job cancel {id} --json")).start();
        eventually("it rolls back", || vm.yagura("job list --json").ok().contains("rolling back"));
        barrier.wait();
        assert_contains(cancel.succeeds(), r#""state": "cancelled""#);
        settles(&lab, &vm, false);
    }

    // QEMU is left fit for anyone's own save, on either host.
    for _ in 0..2 {
        lab.kill(vm.host());
        let socket = lab.dir().join(vm.host()).join("vms/web/qmp.sock");
        let capabilities = Monitor::connect(&socket).run("query-migrate-capabilities", json!({}));
        assert!(
            capabilities.as_array().unwrap().iter().all(|one| one["state"] == false),
            "{capabilities}"
        );
        lab.yagura(&format!("lab start {}", vm.host())).ok();
        vm.migrate("");
    }
}

#[test]
fn a_daemon_that_dies_in_a_migration_settles_it_when_it_is_back() {
    let lab = new_lab();
    let vm = busy_guest(&lab, &crate::workload::direct_disk(&lab));
    use Stage::*;
    for (stage, source_dies) in [
        (Pages, true),
        (Ready, true),
        (Pages, false),
        (Verdict, true),
        (Verdict, false),
        (Ready, true),
    ] {
        let (_, relay, barrier) = stuck_at(&lab, &vm, stage);
        let victim = if source_dies { vm.host() } else { vm.other_host() };
        let is_split = !vm.show()["paging"]["keep_bytes"].is_null();
        lab.kill(victim);
        barrier.wait();
        relay.mend(|_| true);
        if stage != Verdict && !is_split {
            // The keeper resumes it, if it had been stopped.
            audit(&vm);
        }
        lab.yagura(&format!("lab start {victim}")).ok();
        settles(&lab, &vm, stage == Verdict);
    }
}

#[test]
fn an_operator_settles_what_the_hosts_cannot_and_they_agree_when_they_meet_again() {
    let lab = new_lab();
    let vm = busy_guest(&lab, &crate::workload::direct_disk(&lab));
    assert_contains(vm.yagura("vm resolve web --keep").fails(), "not waiting");
    // Who is told what, after the verdict was lost.
    for (at_source, keep) in [(true, true), (false, true), (true, false), (false, false)] {
        let relay = Relay::to(lab.address(vm.other_host()));
        relay.mend(at(Stage::Verdict, || false));
        let mut job = vm.migrating(&relay.address, "--keep 96M").start();
        eventually("both wait", || relay.is_cut() && copies(&lab, &vm) == ["paused", "arriving"]);
        let (host, verdict) = (
            if at_source { vm.host() } else { vm.other_host() },
            if keep { "keep" } else { "discard" },
        );
        lab.yagura(&format!("--host {host} vm resolve web --{verdict}")).ok();
        assert_eq!(
            copies(&lab, &vm)[usize::from(!at_source)],
            if keep { json!("running") } else { Value::Null }
        );
        relay.mend(|_| true);
        job.finish();
        settles(&lab, &vm, at_source != keep);
    }
}
