//! What the network and the stores get to see, and what becomes of their lies.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, Mutex};

use yagura_testkit::{Lab, Relay, Run, eventually};

use crate::workload::{Lie, MIB, Witness, audit, number};
use crate::{CLIENT, assert_contains, equipped, new_lab};

type Marks = Arc<Mutex<BTreeSet<String>>>;

/// Finds the marks that `client plant` fills whole pages with.
fn find_marks(bytes: &[u8], marks: &Marks) {
    for sample in bytes.chunks_exact(2048).map(|part| &part[..80]).filter(|s| s[..64] == s[16..]) {
        if let Some(start) = (0..16).find(|&at| sample[at] == b'[' && sample[at + 15] == b']') {
            let mark = String::from_utf8_lossy(&sample[start + 1..start + 15]);
            marks.lock().unwrap().insert(mark.trim_end_matches('.').into());
        }
    }
}

fn tapped(lab: &Lab, node: &str, marks: &Marks) -> Relay {
    let (relay, marks) = (Relay::to(lab.address(node)), marks.clone());
    relay.mend(move |frame| {
        [frame.tls, frame.bulk].into_iter().for_each(|part| find_marks(part, &marks));
        true
    });
    relay
}

fn search_store(lab: &Lab, marks: &Marks) {
    for file in fs::read_dir(lab.store_dir("s1")).unwrap() {
        find_marks(&fs::read(file.unwrap().path()).unwrap_or_default(), marks);
    }
}

/// Those that have been found since the last call.
fn found(marks: &Marks) -> String {
    Vec::from_iter(std::mem::take(&mut *marks.lock().unwrap())).join(" ")
}

#[test]
fn secrets_show_neither_on_the_wire_nor_in_a_store() {
    let (lab, marks) = (new_lab(), Marks::default());
    let vm = lab.up("web", &equipped("--link serial"));
    let [a, b, store] = ["a", "b", "s1"].map(|node| tapped(&lab, node, &marks));
    let split = format!("--keep 64M --replicas 1 --store {}", store.address);
    vm.sh("client plant used; client spend 200 freed").ok();

    let report = vm.migrate_by(&b.address, &split);
    assert!(number(&report["free_bytes"]) > 150 * MIB && report["unsealed_bytes"] == 0, "{report}");
    vm.sh("client spend 200 freed").ok();
    assert!(number(&vm.show()["paging"]["page_outs"]) > 30_000);
    search_store(&lab, &marks);
    vm.migrate_by(&a.address, "");
    assert_eq!(found(&marks), "");

    // The same search finds them without protection.
    vm.sh("client spend 200 freed").ok();
    let report = vm.migrate_by(&b.address, &format!("{split} --protect none"));
    assert_contains(report["warnings"][0].as_str().unwrap(), "can read and change");
    assert!(number(&report["free_bytes"]) > 150 * MIB);
    assert_contains(found(&marks), "used-fixed used-named used-other");
    vm.sh("client spend 200 freed").ok();
    found(&marks);
    search_store(&lab, &marks);
    assert_contains(found(&marks), "freed");

    // Inside TLS, only the store sees them.
    vm.migrate("");
    ["a", "b"].into_iter().for_each(|host| lab.configure(host, "pages_in_tls = true"));
    found(&marks);
    vm.migrate_by(&b.address, &format!("{split} --protect none"));
    vm.sh("client spend 200 freed").ok();
    assert_eq!(found(&marks), "");
    search_store(&lab, &marks);
    assert_contains(found(&marks), "freed");
    vm.yagura("unsplit web").ok();
    assert_eq!(found(&marks), "");
}

#[test]
fn rules_exempt_what_they_name_and_nothing_else() {
    let (lab, marks) = (new_lab(), Marks::default());
    let vm = lab.up("web", &equipped("--kernel 6.12"));
    let [a, b, store] = ["a", "b", "s1"].map(|node| tapped(&lab, node, &marks));
    let [_, by_pid, told, untold, ..] =
        ["name", "pid", "told", "untold", "range", "vars", "vault", "fork sh"]
            .map(|names| vm.sh(&format!("client plant {names}")).ok());
    vm.sh(&format!("yagura-proxy announce {told}")).ok();
    let as_nobody = format!("su nobody -c '/sbin/yagura-proxy announce {}'", untold.trim());
    assert_contains(vm.sh(&as_nobody).fails(), "only root can announce");
    vm.sh("su nobody -c 'touch /run/yagura-announced/1-1'").fails();

    let (file, program) = (lab.scratch().join("policy.toml"), &CLIENT.program);
    let policy = format!(
        r#"exempt = [
            {{ code = true }},
            {{ process = "name" }},
            {{ process = "fork" }},
            {{ pid = {} }},
            {{ announced = true }},
            {{ process = "range", start = 0x500000000000, length = "2M" }},
            {{ process = "vars", program = "{program}", pointer = "planted", size = "planted_len", checks_own_data = true }},
        ]
        "#,
        by_pid.trim()
    );
    let selective = format!("--protect selective --policy {}", file.display());
    let exempt = "name-fixed name-named name-other pid-fixed pid-named pid-other range-fixed told-fixed told-named told-other vars-named";

    // The first move changes the link, over which the announcement must come again.
    fs::write(&file, format!("{policy}[[seal]]\nprocess = \"vault\"")).unwrap();
    let reconnects = || eventually("the proxy is back", || vm.show()["proxy"]["connected"] == true);
    vm.migrate_by(&b.address, "");
    reconnects();
    vm.migrate_by(&a.address, &selective);
    assert_eq!(found(&marks), exempt);

    // With room for all, what the store sees is page-outs.
    fs::write(&file, policy).unwrap();
    reconnects();
    let report = vm.migrate_by(
        &b.address,
        &format!("{selective} --keep 50% --replicas 1 --store {}", store.address),
    );
    assert_eq!((found(&marks), &report["store_bytes"]), (format!("code {exempt}"), &0.into()));
    // A page is sealed if the kernel's records of it have left first, which they do unless they are in
    // use. Reading smaps uses them, and not the pages.
    vm.sh("killall name").ok();
    eventually("exempt pages are paged out as they are", || {
        let keep_records = "while grep -q VmFlags /proc/$pid/smaps; do wc /proc/$pid/smaps; done";
        vm.sh(&format!(
            "client plant name >/tmp/pid; read pid </tmp/pid; {keep_records} >/dev/null 2>&1 &"
        ))
        .ok();
        vm.sh("client spend 300; killall name").ok();
        marks.lock().unwrap().iter().any(|mark| mark.starts_with("name"))
    });
    let allowed = format!("code {exempt}");
    assert!(found(&marks).split(' ').all(|mark| allowed.split(' ').any(|one| one == mark)));
    vm.yagura("unsplit web").ok();
}

#[test]
fn a_lying_store_stalls_the_guest_and_never_fools_it() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--link serial"));
    let (store, address) = Witness::start(&lab, 1 << 30);
    vm.sh("client churn 128 200").ok();

    // On its way to the host, too.
    let relay = Relay::to(lab.address("b"));
    relay.mend(|frame| {
        frame.bulk.iter_mut().take(1).for_each(|byte| *byte ^= 1);
        true
    });
    assert_contains(vm.migrating(&relay.address, "").fails(), "it was changed on the way");

    vm.migrate(&format!("--keep 96M --replicas 1 --store {address}"));
    let stall = || vm.show()["paging"]["stall"].as_str().map(String::from);
    for lie in [Lie::Flip, Lie::Swap, Lie::Replay, Lie::Withhold] {
        *store.lie.lock().unwrap() = Some(lie);
        let named = if lie == Lie::Withhold { "does not have page" } else { "fails its check" };
        eventually("the guest waits", || {
            stall().is_some_and(|why| why.contains(named) && why.contains(&address))
        });
        *store.lie.lock().unwrap() = None;
        audit(&vm);
        assert_eq!(stall(), None);
    }
}
