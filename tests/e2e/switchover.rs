//! Cancels, cut links and dead daemons, at each stage of a migration.

use std::sync::{Arc, Barrier};

use serde_json::{Value, json};
use yagura_testkit::{Frame, Guest, Lab, Monitor, Relay, Run, eventually};

use crate::workload::{TestStore, as_u64, verify_workload};
use crate::{assert_contains, new_lab, with_test_tools};

/// A stage of a migration, named after the frame that is about to pass through the relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// A part of a read-only image that the destination lacks.
    Image,
    Accepted,
    /// A part of a disk that is mirrored.
    Disk,
    Pages,
    Devices,
    Ready,
    Decision,
    DestinationState,
}

/// Returns a relay hook that calls `action` at `stage`, and forwards the frame if that returns
/// true.
pub fn hook_at_stage(
    stage: Stage,
    action: impl FnMut() -> bool + Send + 'static,
) -> impl FnMut(Frame) -> bool + Send {
    hook_at_stage_after(0, stage, action)
}

/// Like [`hook_at_stage`], where the destination asks so many times for digests or missing disks.
pub fn hook_at_stage_after(
    questions: i32,
    stage: Stage,
    mut action: impl FnMut() -> bool + Send + 'static,
) -> impl FnMut(Frame) -> bool + Send {
    // The handshake and the hello come first.
    let (mut responses, mut done) = (-2 - questions, false);
    move |frame| {
        responses += i32::from(frame.connection == 0 && frame.is_response);
        let now = match (frame.connection, frame.is_response, responses) {
            (0, false, 0) if frame.tls.len() > 64 << 10 => Stage::Image,
            (0, true, 1) => Stage::Accepted,
            (0, false, 1) => Stage::Devices,
            (0, true, 2) => Stage::Ready,
            (0, false, 2) => Stage::Decision,
            (0, true, 3) => Stage::DestinationState,
            _ if frame.tls.is_empty() && frame.bulk.len() > 16 << 10 => Stage::Disk,
            _ if !frame.tls.is_empty() && !frame.bulk.is_empty() => Stage::Pages,
            _ => return true,
        };
        now != stage || std::mem::replace(&mut done, true) || action()
    }
}

/// The VM's state on its current host and on the other host.
fn vm_states(lab: &Lab, vm: &Guest) -> [Value; 2] {
    [vm.host(), vm.other_host()]
        .map(|host| lab.yagura(&format!("--host {host} vm list --json")).json()[0]["state"].clone())
}

#[track_caller]
fn assert_settles(lab: &Lab, vm: &Guest, migrated: bool) {
    if migrated {
        vm.record_migration();
    }
    eventually("just one copy is left, and runs", || {
        vm_states(lab, vm) == [json!("running"), Value::Null]
    });
    verify_workload(vm);
    let journals = |host| std::fs::read_dir(lab.dir().join(host).join("moves")).unwrap().flatten();
    eventually("no migration journal is left", || {
        ["a", "b"].into_iter().flat_map(journals).count() == 0
    });
}

fn boot_busy_guest<'a>(lab: &'a Lab, disk: &str) -> Guest<'a> {
    let vm = lab.up("web", &with_test_tools(&format!("--link serial --memory 256M -- {disk}")));
    vm.sh("client churn 32 3000 /dev/vda").ok();
    vm
}

#[test]
fn at_most_one_copy_runs_while_the_link_is_cut_and_exactly_one_afterwards() {
    let lab = new_lab();
    let vm = boot_busy_guest(&lab, &crate::workload::direct_io_disk(&lab));
    let (store, address) = TestStore::start(&lab, 1 << 30);
    use Stage::*;
    // The last four start from a VM that is split already.
    for stage in
        [Accepted, Pages, Devices, Ready, Decision, Pages, Ready, Decision, DestinationState]
    {
        let relay = Relay::to(lab.address(vm.other_host()));
        relay.reconnect(hook_at_stage(stage, || false));
        let mut job = vm
            .migrate_command(&relay.address, &format!("--keep 96M --replicas 1 --store {address}"))
            .start();
        eventually("the link is cut", || relay.is_cut());
        let committed = matches!(stage, Decision | DestinationState);
        if committed {
            let destination_state = if stage == DestinationState { "running" } else { "arriving" };
            eventually("both hosts are waiting", || {
                vm_states(&lab, &vm) == ["paused", destination_state]
            });
            let jobs = vm.yagura("job list --json").json();
            let id = &jobs.as_array().unwrap().last().unwrap()["id"];
            assert_contains(
                vm.yagura(&format!("job cancel {id}")).fails(),
                "past its commit point",
            );
        } else {
            assert_contains(job.fails(), "lost the connection to the other host");
            assert_ne!(vm_states(&lab, &vm)[1], "running", "{stage:?}");
            verify_workload(&vm);
        }
        relay.reconnect(|_| true);
        assert_settles(&lab, &vm, committed);
        if committed {
            job.succeeds();
        } else if vm.show()["paging"]["keep_bytes"].is_null() {
            assert_eq!(store.pages.pages(), 0);
        }
    }
}

/// Starts a migration, and returns when it has reached `stage`. It continues once the caller waits
/// on the barrier.
pub fn start_migration_blocked_at(
    lab: &Lab,
    vm: &Guest,
    stage: Stage,
) -> (u64, Relay, Arc<Barrier>) {
    let (relay, barrier) = (Relay::to(lab.address(vm.other_host())), Arc::new(Barrier::new(2)));
    let hook_barrier = barrier.clone();
    relay.reconnect(hook_at_stage(stage, move || {
        [hook_barrier.wait(), hook_barrier.wait()].len() == 2
    }));
    let job = vm.migrate_command(&relay.address, "--keep 96M --detach").json();
    barrier.wait();
    (as_u64(&job["id"]), relay, barrier)
}

#[test]
fn cancel_at_any_stage_leaves_the_vm_unchanged() {
    let lab = new_lab();
    let vm = boot_busy_guest(&lab, &crate::workload::direct_io_disk(&lab));
    for stage in [Stage::Accepted, Stage::Pages, Stage::Devices, Stage::Ready] {
        let (id, _relay, barrier) = start_migration_blocked_at(&lab, &vm, stage);
        assert_contains(vm.migrate_command("b", "").fails(), &format!("job {id} is still running"));
        let mut cancel = vm.yagura(&format!("job cancel {id} --json")).start();
        eventually("the migration rolls back", || {
            vm.yagura("job list --json").ok().contains("rolling back")
        });
        barrier.wait();
        assert_contains(cancel.succeeds(), r#""state": "cancelled""#);
        assert_settles(&lab, &vm, false);
    }

    // On both hosts, QEMU's migration capabilities are reset, so that another program can save the
    // VM.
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
fn restarted_daemon_resolves_an_interrupted_migration() {
    let lab = new_lab();
    let vm = boot_busy_guest(&lab, &crate::workload::direct_io_disk(&lab));
    use Stage::*;
    for (stage, source_dies) in [
        (Pages, true),
        (Ready, true),
        (Pages, false),
        (Decision, true),
        (Decision, false),
        (Ready, true),
    ] {
        let (_, relay, barrier) = start_migration_blocked_at(&lab, &vm, stage);
        let victim = if source_dies { vm.host() } else { vm.other_host() };
        let is_split = !vm.show()["paging"]["keep_bytes"].is_null();
        lab.kill(victim);
        barrier.wait();
        relay.reconnect(|_| true);
        if stage != Decision && !is_split {
            // The keeper resumes the VM, if it had been paused.
            verify_workload(&vm);
        }
        lab.yagura(&format!("lab start {victim}")).ok();
        assert_settles(&lab, &vm, stage == Decision);
    }
}

#[test]
fn operator_resolves_a_migration_and_the_hosts_agree_after_reconnecting() {
    let lab = new_lab();
    let vm = boot_busy_guest(&lab, &crate::workload::direct_io_disk(&lab));
    assert_contains(vm.yagura("vm resolve web --keep").fails(), "not waiting");
    // Which host the operator resolves it on, and how, after the source's decision was lost.
    for (at_source, keep) in [(true, true), (false, true), (true, false), (false, false)] {
        let relay = Relay::to(lab.address(vm.other_host()));
        relay.reconnect(hook_at_stage(Stage::Decision, || false));
        let mut job = vm.migrate_command(&relay.address, "--keep 96M").start();
        eventually("both hosts are waiting", || {
            relay.is_cut() && vm_states(&lab, &vm) == ["paused", "arriving"]
        });
        let (host, choice) = (
            if at_source { vm.host() } else { vm.other_host() },
            if keep { "keep" } else { "discard" },
        );
        lab.yagura(&format!("--host {host} vm resolve web --{choice}")).ok();
        assert_eq!(
            vm_states(&lab, &vm)[usize::from(!at_source)],
            if keep { json!("running") } else { Value::Null }
        );
        relay.reconnect(|_| true);
        job.finish();
        assert_settles(&lab, &vm, at_source != keep);
    }
}
