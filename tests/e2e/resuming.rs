//! Tools carry on while their VM migrates, or libvirt restarts, and miss nothing.

use rustix::process::Signal;
use serde_json::{Value, json};
use yagura_testkit::{Guest, Image, Libvirt, Mode, Run, Running, eventually, kill_all, signal};

use crate::reused_pages::{PAGE_POISONING, StoppedTool};
use crate::workload::as_u64;
use crate::{assert_contains, client, new_lab, with_test_tools};

const EVENTS: u64 = 60_000;

/// Tools that count numbered events, and one that counts its own calls.
struct Counters {
    tracers: Vec<Running>,
    caller: Running,
}

impl Counters {
    /// `sh` runs a script in the guest.
    fn start(vm: &Guest, sh: impl Fn(&str)) -> Self {
        let tracer = |(mode, buffer)| {
            let mut tracer =
                vm.bpf(mode, &client(&format!("receive {buffer} 4194304 {EVENTS}"))).start();
            tracer.expect("ready");
            tracer.send("go");
            tracer
        };
        let buffers = [(Mode::Mapped, "ring"), (Mode::Mapped, "perf"), (Mode::Copied, "ring")];
        let tracers = buffers.map(tracer).into();
        let mut caller = vm.bpf(Mode::Mapped, &client("tally")).start();
        caller.expect("ready");
        // A steady trickle until it is told to send the rest.
        sh(&format!(
            "rm -f /tmp/rest; (left={EVENTS}; until test -e /tmp/rest -o $left = 10; do
                client emit 10; left=$((left - 10)); usleep 30000; done
            until test -e /tmp/rest; do sleep 1; done; client emit $left) >/dev/null 2>&1 &"
        ));
        Self { tracers, caller }
    }

    #[track_caller]
    fn assert_nothing_was_missed(mut self, sh: impl Fn(&str)) {
        assert_contains(self.caller.succeeds(), "each call ran once");
        sh("touch /tmp/rest");
        self.tracers.iter_mut().for_each(|tracer| _ = tracer.expect("drained"));
        sh("client emit 1");
        for mut tracer in self.tracers {
            let counts: Value = serde_json::from_str(&tracer.expect("sent")).unwrap();
            let counts = ["sent", "received", "skipped", "lost"].map(|key| as_u64(&counts[key]));
            assert_eq!(counts, [EVENTS + 1, EVENTS + 1, 0, 0]);
            tracer.succeeds();
        }
        sh("until test $(pidof yagura-proxy | wc -w) = 1; do sleep 0.2; done");
    }
}

#[test]
fn tracer_counts_every_event_while_its_vm_migrates_whole_split_and_back() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--memory 256M"));
    let sh = |script: &str| drop(vm.sh(script).ok());
    // The first migration also replaces the guest's vsock link with a serial one.
    for journey in [&[""][..], &["--keep 50%", ""]] {
        let counters = Counters::start(&vm, sh);
        journey.iter().for_each(|options| _ = vm.migrate(options));
        counters.assert_nothing_was_missed(sh);
    }
}

#[test]
fn standing_tool_reports_each_event_once_across_a_migration() {
    let lab = new_lab();
    let vm = lab.up("web", "--link serial --memory 256M");
    let config = "[[tool]]\nname = 'snoop'\ncommand = ['execsnoop', '-n', 'echo']";
    ["a", "b"].into_iter().for_each(|host| lab.configure(host, config));
    let numbers_in = |host, word: &str| -> Vec<u32> {
        let number = |line: &str| line.split_once(word)?.1.split_whitespace().next()?.parse().ok();
        lab.log(host).lines().filter_map(number).collect()
    };
    let wait_until_seen_by = |host, word: &str| {
        eventually("the tool sees the guest", || {
            vm.sh(&format!("/bin/echo {word} 0")).ok();
            !numbers_in(host, word).is_empty()
        })
    };
    let status = || vm.yagura("tool status --json").json()[0].take();
    wait_until_seen_by("a", "started");

    let numbered =
        "n=0; until test -e /tmp/stop; do n=$((n + 1)); /bin/echo number $n; usleep 50000; done";
    vm.sh(&format!("({numbered} >/dev/null; echo $n >/tmp/count) >/dev/null 2>&1 &")).ok();
    vm.migrate("--keep 50%");
    eventually("the destination knows of the tool", || status()["covered"] == true);
    let count = vm.sh("sleep 6; touch /tmp/stop; until test -s /tmp/count; do sleep 0.1; done; cat /tmp/count").ok();
    let count: u32 = count.trim().parse().unwrap();
    eventually("the last event is logged", || numbers_in("a", "number").contains(&count));
    assert_eq!(numbers_in("a", "number"), Vec::from_iter(1..=count));
    assert_eq!((numbers_in("b", "number"), &status()["gaps"]), (vec![], &json!([])));

    // Only when the source has gone does the destination start its own.
    lab.kill("a");
    wait_until_seen_by("b", "later");
    assert_contains(
        status()["gaps"].to_string(),
        "the tool ended on the host that the VM came from",
    );
}

#[test]
fn tools_on_private_ram_use_it_directly_and_survive_libvirt_and_migration() {
    let lab = new_lab();
    let mut image = Image::new(&lab, &with_test_tools(""));
    image.append = PAGE_POISONING;
    let [mut a, b] = ["a", "b"].map(|host| Libvirt::for_host(&lab, host, ""));
    a.start("web", &image.xml("web", "", ""));
    let vm = lab.guest("web");
    vm.yagura("vm adopt web --proxy").ok();
    for scenario in ["descriptors", "family", "maps", "offsets", "threads", "waits"] {
        let expected = a.domain("web").sh(&format!("client {scenario}"));
        assert_eq!(vm.bpf(Mode::Mapped, &client(scenario)).ok(), expected, "{scenario}");
    }
    let has_queue =
        || a.domain("web").sh("ls /run/yagura-queues/*/ 2>/dev/null; true").contains('0');
    eventually("the queues' files are removed", || !has_queue());

    // With the daemon stopped too, nothing tells the host that the workers have died.
    let (tool, daemon) = (StoppedTool::new(&vm), lab.node_pid("a").unwrap());
    assert!(has_queue());
    signal(daemon, Signal::STOP);
    a.domain("web").sh(&kill_all("KILL", "yagura-proxy"));
    tool.resume_and_verify_guest(|script| {
        let output = a.domain("web").sh(script);
        signal(daemon, Signal::CONT);
        output
    });
    let pinned = || as_u64(&vm.show()["proxy"]["pinned_bytes"]);
    eventually("a new proxy has cleaned up", || {
        !has_queue() && vm.show()["proxy"]["connected"] == true
    });

    let counters = Counters::start(&vm, |script| drop(a.domain("web").sh(script)));
    assert!(pinned() > 8 << 20);
    a.while_stopped(|| eventually("the tools give up guest RAM", || pinned() == 0));
    eventually("the tools use guest RAM again", || pinned() > 8 << 20);
    vm.migrate("--keep 50%");
    counters.assert_nothing_was_missed(|script| drop(b.domain("web").sh(script)));
}
