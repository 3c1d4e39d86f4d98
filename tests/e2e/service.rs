//! Standing tools, grants, metrics, reloads and the manual.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use yagura_testkit::{Guest, Lab, Run, eventually, is_alive, signal, unpack_package};

use crate::{YAGURA, assert_contains, new_lab, source_path};

const TOOLS_CONFIG: &str = r#"
[[tool]]
name = "snoop"
vm = "we."
command = ["sh", "-c", "logger -t probe by syslog; echo Lost 3 events; exec execsnoop"]

[[tool]]
name = "broken"
command = ["sh", "-c", "echo no luck >&2; exit 7"]
"#;

fn tool_status(vm: &Guest, tool: &str) -> Value {
    let all = vm.yagura("tool status --json").json();
    all.as_array().unwrap().iter().find(|one| one["tool"] == tool).cloned().unwrap_or_default()
}

fn assert_tool_sees(lab: &Lab, vm: &Guest, word: &str) {
    eventually("the tool has seen the guest", || {
        let _ = vm.sh(&format!("/bin/echo {word}")).start().finish();
        lab.log(vm.host())
            .lines()
            .any(|line| line.contains("[web snoop] echo") && line.contains(word))
    });
    assert_eq!(tool_status(vm, "snoop")["covered"], true);
}

fn last_gap_cause(vm: &Guest) -> String {
    let gap = tool_status(vm, "snoop")["gaps"].as_array().unwrap().last().unwrap().clone();
    assert!(gap["end_ms"].as_u64() > gap["start_ms"].as_u64(), "{gap}");
    gap["why"].as_str().unwrap().into()
}

fn check_metrics(lab: &Lab, address: &str) {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    let page = answer.split_once("\r\n\r\n").unwrap().1;
    for line in [
        r#"yagura_tool_covered{vm="web",tool="snoop"} 1"#,
        r#"yagura_tool_covered{vm="web",tool="broken"} 0"#,
        r#"yagura_proxy_connected{vm="web"} 1"#,
        r#"yagura_paging_replicas{vm="web"} 2"#,
    ] {
        assert_contains(page, line);
    }
    assert!(!page.contains("yagura_page_in_seconds_count{vm=\"web\"} 0\n"), "{page}");

    let rules = source_path("packaging/root/usr/share/doc/yagura/examples/alerts.yml");
    let text = fs::read_to_string(&rules).unwrap();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|word| word.starts_with("yagura_"))
        .for_each(|name| assert_contains(page, &format!("\n{name}{{")));
    let dir = lab.scratch().join("prometheus");
    unpack_package("prometheus", &dir);
    let promtool = || Command::new(dir.join("usr/bin/promtool"));
    promtool().args(["check", "rules"]).arg(rules).ok();
    let mut check = promtool().args(["check", "metrics"]).start();
    check.send(page);
    check.succeeds();
}

#[test]
fn standing_tool_is_restarted_and_its_gaps_are_reported() {
    let lab = new_lab();
    let vm = lab.up("web", "--link serial");
    assert_contains(lab.yagura("tool status").ok(), "NOT COVERED: no [[tool]] matches this VM");
    let metrics = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    lab.configure("a", TOOLS_CONFIG);
    lab.configure("b", &format!("metrics = '{metrics}'\n{TOOLS_CONFIG}"));
    assert_contains(
        lab.log("b"),
        "only take effect after a restart of the daemon keys=\"metrics\"",
    );

    assert_tool_sees(&lab, &vm, "at-first");
    assert!(
        lab.log("a")
            .lines()
            .any(|line| line.contains("[web snoop] <13>") && line.contains("probe: by syslog"))
    );
    assert_eq!(tool_status(&vm, "snoop")["lost_events"], 3);
    assert_guest_cannot_forge_log_lines(&lab, &vm);
    eventually("the broken tool is restarted", || {
        tool_status(&vm, "broken")["starts"].as_u64() > Some(2)
    });
    assert_contains(
        lab.yagura("tool status").ok(),
        "NOT COVERED: the tool ended (exit status: 7). no luck",
    );

    // A bad config changes nothing.
    let pid = tool_status(&vm, "snoop")["pid"].clone();
    lab.configure("a", "[[tool]]\nname = 'x'\ncomand = []");
    assert_contains(lab.log("a"), "The nearest is `command`");
    lab.configure("a", TOOLS_CONFIG);
    assert_eq!(tool_status(&vm, "snoop")["pid"], pid);

    signal(pid.as_u64().unwrap() as u32, Signal::KILL);
    assert_tool_sees(&lab, &vm, "after-its-crash");
    assert_contains(last_gap_cause(&vm), "SIGKILL");

    vm.sh("(sleep 0.2; reboot -f) >/dev/null 2>&1 &").ok();
    eventually("a gap begins", || tool_status(&vm, "snoop")["covered"] == false);
    assert_tool_sees(&lab, &vm, "after-a-reboot");
    let cause = last_gap_cause(&vm);
    assert!(["the guest rebooted", "the proxy went away"].contains(&&*cause), "{cause}");
    assert_contains(lab.yagura("tool status").ok(), &cause);

    vm.migrate("--keep 25%");
    // The source's instance carries on until its config no longer has it.
    lab.configure("a", "");
    assert_tool_sees(&lab, &vm, "after-a-move");
    assert_contains(lab.log("b"), "audit vm=\"web\" peer=127.0.0.1:");
    assert_eq!(lab.yagura("tool status --json").ok().trim(), "[]");

    let pid = tool_status(&vm, "snoop")["pid"].as_u64().unwrap() as u32;
    let state_file = lab.dir().join("b/tools.json");
    eventually("the gaps are saved to disk", || {
        fs::read_to_string(&state_file).is_ok_and(|state_file| {
            state_file.matches("\"end_ms\"").count() > state_file.matches("null").count()
        })
    });
    lab.kill("b");
    eventually("the tool exits with its daemon", || !is_alive(pid));
    lab.yagura("lab start b").ok();
    assert_tool_sees(&lab, &vm, "after-the-daemons-crash");
    assert_eq!(last_gap_cause(&vm), "the daemon was not running");

    vm.yagura("watch start web").ok();
    check_metrics(&lab, &metrics);
}

fn assert_guest_cannot_forge_log_lines(lab: &Lab, vm: &Guest) {
    // execsnoop prints a process's name as it is.
    vm.sh(
        r#"name=$(printf '/tmp/\n[db x] \033[2J'); cp /bin/busybox "$name"; "$name" forged; true"#,
    )
    .ok();
    eventually("the event is logged", || lab.log("a").contains("forged"));
    let log = lab.log("a");
    assert_contains(&log, "[web snoop] [db x]");
    assert!(!log.contains("\n[db x]") && !log.contains("\x1b[2J"), "{log}");
}

#[test]
fn grants_control_access_and_every_request_is_audited() {
    const READERS: u32 = 61001;
    const OWNERS: u32 = 61002;
    const OTHERS: u32 = 61003;
    let lab = new_lab();
    let vm = lab.up("web", "--link serial");
    vm.sh("sleep 9999 >/dev/null 2>&1 &").ok();
    let grant = |group, vm, access| {
        format!("[[grant]]\ngroup = '{group}'\nvm = '{vm}'\naccess = '{access}'\n")
    };
    let other_grants = grant(READERS, "web", "read-only") + &grant(OTHERS, "we", "full");
    lab.configure("a", &(grant(OWNERS, "w.*", "full") + &other_grants));

    let run_dir = yagura_wire::endpoints::lab_run_dir(&lab.dir(), "a");
    for dir in run_dir.ancestors().take_while(|dir| dir.starts_with(lab.scratch())) {
        fs::set_permissions(dir, PermissionsExt::from_mode(0o755)).unwrap();
    }
    Command::new("cp").arg(YAGURA).arg(lab.scratch()).ok();
    let as_user = |id: u32, line: &str| {
        let mut command = Command::new(lab.scratch().join("yagura"));
        command.arg("--host").arg(&run_dir).args(line.split(' ')).current_dir("/").uid(id).gid(id);
        command
    };
    assert_contains(as_user(61004, "vm list").fails(), "may only be used by the daemon's owner");

    assert_eq!(as_user(OTHERS, "vm list --json").ok().trim(), "[]");
    assert_eq!(as_user(OTHERS, "ps --json").ok().trim(), "[]");
    for line in ["vm show web", "ps web", "dmesg web", "vm stop web", "trace web exec"] {
        assert_contains(as_user(OTHERS, line).fails(), "web: you have no grant");
    }

    assert_contains(as_user(READERS, "vm list").ok(), "web");
    assert_contains(as_user(READERS, "ps").ok(), "sleep");
    for line in [
        "trace web exec",
        "bpf web -- true",
        "hold web sleep",
        "migrate web --to b",
        "watch start web",
        "vm console web --log",
        "vm stop web",
    ] {
        assert_contains(as_user(READERS, line).fails(), "web: your grant for this VM is read-only");
    }
    // The tool socket checks grants itself, even if the tool bypasses the `yagura` command.
    let shim = lab.scratch().join("shim.so");
    fs::write(&shim, fs::read(lab.yagura("shim-path").ok().trim()).unwrap()).unwrap();
    let mut drop_in = Command::new("/usr/sbin/bpftool");
    drop_in
        .args(["map", "list"])
        .env("LD_PRELOAD", shim)
        .env("YAGURA_VM", "web")
        .env("YAGURA_RUN_DIR", &run_dir);
    assert_contains(drop_in.uid(READERS).gid(READERS).fails(), "read-only");

    as_user(OWNERS, "hold web sleep").ok();
    as_user(OWNERS, "release web sleep").ok();
    as_user(OWNERS, "migrate web --to b --dry-run").ok();
    for line in [
        "sched clear",
        "store list",
        "vm forget web",
        "watch start web --isolation thread",
        "migrate web --to b --protect none",
        &format!("migrate web --to {}", lab.address("b")),
    ] {
        assert_contains(as_user(OWNERS, line).fails(), "no grant allows this");
    }
    let mut tool = as_user(OWNERS, "trace web exec").start();
    tool.expect("COMMAND");
    assert_eq!(vm.show()["proxy"]["pinned_bytes"], 0);
    let script = "echo waiting; read go; /usr/sbin/bpftool map list";
    let mut late = as_user(OWNERS, "bpf web -- sh -c").arg(script).start();
    late.expect("waiting");
    let mut console = as_user(OWNERS, "vm console web").start();
    eventually("the console is attached", || lab.log("a").contains("\"vm console\" allowed=true"));
    lab.configure("a", &other_grants);
    assert_contains(tool.fails(), "your grant was withdrawn");
    assert_contains(console.fails(), "your grant was withdrawn");
    late.send("go");
    assert_contains(late.fails(), "web: you may no longer use the daemon");

    let log = lab.log("a");
    for (uid, what, allowed) in [
        (READERS, "hold sleep", false),
        (READERS, "migrate --to b", false),
        (OWNERS, "migrate --to b --protect none", false),
        (OWNERS, "watch start", false),
        (OWNERS, "hold sleep", true),
        (OWNERS, "trace web exec", true),
    ] {
        let parts =
            [format!("audit vm=\"web\" uid={uid}"), what.into(), format!("allowed={allowed}")];
        assert!(
            log.lines().any(|line| parts.iter().all(|part| line.contains(part))),
            "{parts:?}\n{log}"
        );
    }
}

#[test]
fn packaged_config_is_valid_and_the_command_reference_is_current() {
    let lab = new_lab();
    lab.yagura("manual").arg(lab.scratch()).ok();
    let written = fs::read_to_string(lab.scratch().join("doc/yagura/commands.md")).unwrap();
    let committed = fs::read_to_string(source_path("docs/commands.md")).unwrap();
    assert!(
        written == committed,
        "run `yagura manual DIR`, and copy DIR/doc/yagura/commands.md to docs"
    );

    // With every example uncommented, and with a BOM and CRLF line ends as Notepad saves it.
    let config = fs::read_to_string(source_path("packaging/root/etc/yagura/daemon.toml")).unwrap();
    let config = config.replace("\n#", "\r\n").replace("/etc/yagura/", "");
    let file = lab.scratch().join("daemon.toml");
    fs::write(&file, format!("\u{feff}{config}")).unwrap();
    let check = || lab.yagura(&format!("daemon --check --config {}", file.display()));
    assert_contains(check().fails(), "host.pem");
    lab.yagura("enrol me --out host.pem --authority authority.pem").current_dir(lab.scratch()).ok();
    check().ok();
    fs::write(&file, "[[tool]]\nname = 'x'\ncommand = ['true']\noptions = ['--coppy']").unwrap();
    assert_contains(
        check().fails(),
        "[[tool]] \"x\": invalid options: unexpected argument '--coppy'",
    );
    fs::write(&file, "[[tool]]\nname = 'x'\ncommand = ['no-such-snoop']").unwrap();
    assert_contains(check().fails(), "no-such-snoop");
}
