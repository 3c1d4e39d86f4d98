//! Runs each tool in the guest and from the host, against the same activity, and compares their reports.
//!
//! Counts and times differ from run to run. What must agree is how the tool ends, its headings, and
//! which traces of the activity it shows. A tool must show some, unless it is listed as only starting.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use yagura_testkit::{Guest, Lab, Mode, Run, Running, is_alive, signal};

use crate::{YAGURA, new_lab, with_test_tools};

const ACTIVITY: &str = r#"
    cd /tmp; cp /bin/busybox yg-actor; ln -sf yg-actor ash
    su carol -c "/tmp/ash -c 'cat /etc/yg-missing; /bin/sleep 0.02'"
    echo data >yg-file; stat yg-file; stat -f yg-file; cat yg-file; sync; rm yg-file
    dd if=/dev/vda of=/dev/vda bs=4k count=8 iflag=direct oflag=direct conv=notrunc,fsync
    mkdir -p yg-mount; mount -t tmpfs none yg-mount; umount yg-mount
    nc -l -p 4711 & until echo data | nc 127.0.0.1 4711; do sleep 0.05; done; wait
    sleep 9 & kill -USR1 $!; client poke; client emit 1; echo 'echo yg-typed' | bash --norc -i
"#;
/// Each stands for something that the activity did, as a report would show it.
const ACTIVITY_MARKERS: &[&str] = &[
    "/etc/yg-missing",
    "yg-file",
    "yg-mount",
    "yg-typed",
    "4711",
    "vda",
    "/bin/sleep",
    "carol",
    "|@",
    "|*",
];

/// For tools that show none of those: texts that one line of the output must all contain.
const OWN_EVIDENCE: &[(&str, &[&str])] = &[
    ("capable", &["umount", "CAP_SYS_ADMIN"]),
    ("capable.bt", &["umount", "CAP_SYS_ADMIN"]),
    ("exitsnoop", &["umount"]),
    ("hardirqs", &["virtio"]),
    ("killsnoop", &["sh", " 10 "]),
    ("killsnoop.bt", &["sh", " 10 "]),
    ("ksnoop", &["tcp_sendmsg("]),
    ("offcputime", &["do_nanosleep"]),
    ("pidpersec.bt", &["PIDs/sec", "@: "]),
    ("runqslower", &["sh"]),
    ("setuids.bt", &["4242"]),
    ("sigsnoop", &["sh", " 10 "]),
    ("slabratetop", &["mnt_cache"]),
    ("softirqs", &["net_rx"]),
    ("syncsnoop.bt", &["sys_enter_sync"]),
    ("syscount", &["umount2"]),
    ("syscount.bt", &["@process[sh]"]),
    ("vfscount.bt", &["vfs_unlink"]),
    ("vfsstat.bt", &["vfs_open"]),
    ("wakeuptime", &["hrtimer_wakeup"]),
];
/// The activity causes no event that these report, or none that can be told from any other.
const ONLY_STARTED: &str = "biolatency.bt biotop drsnoop ext4dist ext4slower fsdist fsslower gethostlatency klockstat llcstat loads.bt naptime.bt numamove oomkill statsnoop swapin.bt vfsstat writeback.bt";

/// The libbpf tools that need arguments.
const LIBBPF_ARGUMENTS: &[(&str, &str)] = &[
    ("biotop", "-C"),
    ("execsnoop", "-U -u 4242"),
    ("filetop", "-C -r 500"),
    ("fsdist", "-t ext4"),
    ("fsslower", "-t ext4"),
    ("funclatency", "/usr/bin/client:probed"),
    ("ksnoop", "trace tcp_sendmsg"),
    ("runqslower", "10"),
    ("slabratetop", "-C -r 500"),
    ("syscount", "-T 500"),
    ("tcptop", "-C"),
];
const BPFTOOL: &[&str] = &[
    "btf dump file /sys/kernel/btf/virtio_blk format c",
    "btf dump map name client.bss",
    "cgroup tree",
    "feature list_builtins helpers",
    "feature probe kernel",
    "link show",
    "map dump name compared",
    "map getnext name compared",
    "map lookup name compared key 0 0 0 0",
    "net show",
    "perf show",
    "prog dump xlated name on_run",
    "prog show name on_run",
    "struct_ops show",
];
const BCC: &[&str] = &[
    "execsnoop-bpfcc -U",
    "opensnoop-bpfcc -x",
    "tcpconnect-bpfcc",
    "tcpaccept-bpfcc",
    "biolatency-bpfcc -D",
    "bashreadline-bpfcc",
];
const SCRIPTS: &str = "bashreadline biolatency bitesize capable cpuwalk dcsnoop execsnoop gethostlatency killsnoop loads naptime opensnoop pidpersec runqlat runqlen setuids statsnoop swapin syncsnoop syscount tcpaccept tcpconnect tcplife threadsnoop vfscount vfsstat writeback";

#[derive(Debug, PartialEq)]
struct Report {
    succeeded: bool,
    /// The first line of output, without numbers.
    heading: String,
    markers: BTreeSet<String>,
}

struct Comparison<'a> {
    vm: Guest<'a>,
    page: String,
    differences: Vec<String>,
}

impl<'a> Comparison<'a> {
    fn new(lab: &'a Lab, options: &str) -> Self {
        let disk = lab.scratch().join("disk");
        fs::write(&disk, vec![0; 1 << 20]).unwrap();
        let disk = format!("-drive file={},format=raw,if=virtio", disk.display());
        let vm = lab.up(
            "web",
            &with_test_tools(&format!("--kernel 6.1 --file /usr/bin/bash {options} -- {disk}")),
        );
        vm.sh("echo carol:x:4242:0::/:/bin/sh >>/etc/passwd; ln -s /usr/bin/bash /bin/bash").ok();
        Self { vm, page: String::new(), differences: Vec::new() }
    }

    fn attachments(&self) -> String {
        self.vm.sh("grep -hE '^(link_id|prog_id|map_id)' /proc/[0-9]*/fdinfo/* 2>/dev/null | sort -u; bpftool perf").ok()
    }

    fn observe(
        &self,
        name: &str,
        mut tool: Running,
        interrupt: impl Fn(&Running),
    ) -> (Report, String) {
        // biolatency-bpfcc searches the kernel's symbols between two attachments, which is slow in
        // the guest.
        let enough = if name.starts_with("biolatency-bpfcc") { 3000 } else { 30 };
        let (mut last, mut stable_for) = (String::new(), 0);
        while is_alive(tool.pid()) && stable_for < enough {
            sleep(Duration::from_millis(300));
            let now = self.attachments();
            // A tool that finds nothing to attach to still creates its maps.
            let step = if now.contains("link_id") || now.contains("pid ") {
                10
            } else {
                u32::from(now.contains("map_id"))
            };
            stable_for = if std::mem::replace(&mut last, now.clone()) == now {
                stable_for + step
            } else {
                0
            };
        }
        let is_interrupted = is_alive(tool.pid());
        if is_interrupted {
            self.vm
                .sh(&format!("for round in 1 2; do ({ACTIVITY}) >/dev/null 2>&1; sleep 0.6; done"))
                .ok();
            // bpftrace misses a SIGINT that arrives while it is busy with events.
            for tick in (0..600).take_while(|_| is_alive(tool.pid())) {
                if tick % 100 == 0 {
                    interrupt(&tool);
                }
                sleep(Duration::from_millis(100));
            }
        }
        let (status, output, errors) = tool.finish();
        yagura_testkit::eventually("the tool has detached", || {
            !self.attachments().contains("link_id")
        });
        // offcputime has no heading. Its first stack is arbitrary, or one that the kernel had no
        // room for.
        let is_heading = |line: &&str| match name {
            "offcputime" => line.trim() == "__schedule",
            _ => !line.trim().is_empty(),
        };
        let first = output.lines().find(is_heading).unwrap_or_default();
        let heading = first
            .split(|c: char| !c.is_alphabetic())
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ");
        let is_shown = |marker: &&str| match marker.parse::<u16>() {
            Ok(_) => output.lines().any(|line| {
                line.contains(marker) && (line.contains("127.0.0.1") || line.contains("::"))
            }),
            Err(_) => output.contains(marker),
        };
        let has_line =
            |texts: &[&str]| output.lines().any(|line| texts.iter().all(|it| line.contains(it)));
        let own =
            OWN_EVIDENCE.iter().filter(|(tool, texts)| *tool == program(name) && has_line(texts));
        let own = own.flat_map(|(_, texts)| texts.iter().map(|text| text.trim()));
        let markers = ACTIVITY_MARKERS.iter().copied().filter(is_shown).chain(own);
        let markers = markers.map(Into::into).collect();
        // A shell reports a signal as 128 plus its number.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let succeeded = status.success() || is_interrupted && signal == Some(Signal::INT.as_raw());
        (Report { succeeded, heading, markers }, errors)
    }

    /// `guest` is how the tool does in the guest.
    fn record_result(&mut self, name: &str, guest: &str, same: Result<String, String>) {
        let verdict = same.as_ref().map_or("**differs**", |_| "the same");
        let shown = same.as_deref().unwrap_or_default().replace('|', "\\|");
        writeln!(self.page, "| `{name}` | {guest} | {verdict} | {shown} |").unwrap();
        eprintln!("{name}: {guest}, {verdict} {}", same.as_ref().unwrap_or_else(|how| how));
        self.differences.extend(same.err().map(|how| format!("{name}: {how}")));
    }

    fn section(&mut self, title: &str) {
        writeln!(self.page, "\n## {title}\n\n| Tool | In the guest | From the host | What both show |\n|---|---|---|---|").unwrap();
    }

    fn compare(&mut self, line: &str) {
        self.compare_as(line, line, self.vm.bpf(Mode::Mapped, line));
    }

    fn compare_as(&mut self, name: &str, in_guest: &str, mut on_host: Command) {
        if selected_tools()
            .is_some_and(|names| !names.split(',').any(|wanted| program(name) == wanted))
        {
            return;
        }
        let tool = self
            .vm
            .sh(&format!(
                "echo $$ >/tmp/tool; PYTHONUNBUFFERED=1 PATH=/usr/sbin:$PATH exec {in_guest}"
            ))
            .start();
        let (guest_result, stderr) =
            self.observe(name, tool, |_| drop(self.vm.sh("kill -INT $(cat /tmp/tool); true").ok()));
        let (host_result, errors) =
            self.observe(name, on_host.env("PYTHONUNBUFFERED", "1").start(), |tool| {
                signal(tool.pid(), Signal::INT)
            });
        let shown = |marker: &String| {
            if marker.starts_with('|') { "a histogram".into() } else { format!("`{marker}`") }
        };
        let both = match guest_result.succeeded {
            true => guest_result.markers.iter().map(shown).collect::<Vec<_>>().join(", "),
            false => stderr.lines().last().unwrap_or_default().chars().take(90).collect(),
        };
        let same = if host_result == guest_result {
            Ok(both)
        } else {
            Err(format!("{host_result:?}\n{errors:.900}\nagainst {guest_result:?}\n{stderr:.900}"))
        };
        let outcome = match (guest_result.succeeded, guest_result.markers.is_empty()) {
            (false, _) => "fails",
            (true, true) => "only starts",
            (true, false) => "works",
        };
        if outcome == "only starts" && !ONLY_STARTED.split(' ').any(|tool| tool == program(name)) {
            self.differences.push(format!("{name}: shows nothing of the activity"));
        }
        self.record_result(name, outcome, same);
    }

    /// bpftool's output must be identical on both sides.
    fn bpftool(&mut self) {
        self.section("bpftool");
        let set_up =
            "bpftool map create /sys/fs/bpf/m type array key 4 value 4 entries 2 name compared
            bpftool prog loadall /usr/bin/client.bpf.o /sys/fs/bpf/compared";
        self.vm.sh(set_up).ok();
        for line in BPFTOOL.iter().map(|line| format!("bpftool {line}")) {
            let outcome = |mut command: Command| {
                let (status, output, _) = command.start().finish();
                // Each side rounds two clocks, and their wall clocks differ a little.
                (
                    status.success(),
                    output
                        .lines()
                        .filter(|line| !line.contains("loaded_at"))
                        .collect::<Vec<_>>()
                        .join("\n"),
                )
            };
            let (guest_result, host_result) =
                (outcome(self.vm.sh(&line)), outcome(self.vm.bpf(Mode::Mapped, &line)));
            let first = host_result
                .1
                .lines()
                .zip(guest_result.1.lines())
                .find(|(host_result, guest_result)| host_result != guest_result);
            let same = if host_result == guest_result {
                Ok("every letter".into())
            } else {
                Err(format!("{first:?}, {} against {}", host_result.0, guest_result.0))
            };
            let outcome = match (
                guest_result.0,
                guest_result
                    .1
                    .lines()
                    .any(|it| !it.is_empty() && !it.ends_with(':') && !it.starts_with("ID ")),
            ) {
                (false, _) => "fails",
                (true, false) => "only starts",
                (true, true) => "works",
            };
            self.record_result(&line, outcome, same);
        }
        self.vm.sh("rm -r /sys/fs/bpf/m /sys/fs/bpf/compared").ok();
    }

    fn libbpf_tool(&mut self, name: &str) {
        let arguments = LIBBPF_ARGUMENTS
            .iter()
            .find(|(tool, _)| *tool == name)
            .map_or("", |(_, arguments)| arguments);
        let line = format!("{name} {arguments}");
        // funclatency runs a shell to locate the program.
        let option = if name == "funclatency" { "--guest-path /usr/bin/client" } else { "" };
        self.compare_as(line.trim(), &line, self.vm.yagura(&format!("bpf web {option} -- {line}")));
    }

    fn script(&mut self, name: &str) {
        let line = format!("bpftrace /usr/sbin/{name}.bt");
        let on_host = self.vm.yagura(&format!("bpf web --host-path /usr/sbin/{name}.bt -- {line}"));
        self.compare_as(&format!("{name}.bt"), &line, on_host);
    }

    fn finish(self) -> String {
        assert!(self.differences.is_empty(), "{}", self.differences.join("\n\n"));
        self.page.clone()
    }
}

fn program(line: &str) -> &str {
    line.split(' ').next().unwrap()
}

/// A comma-separated list of tools, for a quick run. Only their rows of the page are rewritten.
fn selected_tools() -> Option<String> {
    std::env::var("YAGURA_TEST_TOOLS").ok()
}

fn file_options(paths: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    paths.into_iter().map(|path| format!("--file {} ", path.as_ref())).collect()
}

#[test]
fn sample_of_tools_reports_the_same_from_host_and_guest() {
    let (lab, tools) = (new_lab(), ["bashreadline", "opensnoop", "tcpconnect"]);
    let options =
        "--memory 1GiB ".to_owned() + &file_options(tools.map(|tool| format!("/usr/sbin/{tool}")));
    let mut comparison = Comparison::new(&lab, &options);
    comparison.bpftool();
    tools.into_iter().for_each(|tool| comparison.libbpf_tool(tool));

    // `pid` is the guest's, even though the tool runs in its own PID namespace.
    let program = "BEGIN { printf(\"begun\\n\"); } t:syscalls:sys_enter_getpriority { printf(\"by %d\\n\", pid); exit(); } END { printf(\"ended\\n\"); }";
    let mut tool = comparison.vm.bpf(Mode::Mapped, "bpftrace -B none -e").arg(program).start();
    tool.expect("begun");
    let pid = comparison.vm.sh("sleep 1; echo $$; exec client emit 1").ok();
    assert!(tool.succeeds().contains(&format!("by {pid}ended\n")));
    let page = comparison.finish();
    assert!(
        ["`yg-typed`", "`4711`", "`/etc/yg-missing`"].iter().all(|marker| page.contains(marker)),
        "{page}"
    );
}

/// Unpacks the headers that BCC compiles against, and returns the script that puts them in place.
fn headers(release: &str, into: &Path) -> String {
    let packages = format!(
        "linux-headers-{release} linux-headers-{}",
        release.replace("cloud-amd64", "common")
    );
    let unpack = format!(
        "apt-get download {packages} && for deb in *.deb; do dpkg -x $deb .; done; rm *.deb"
    );
    fs::create_dir(into).unwrap();
    Command::new("sh").args(["-c", &unpack]).current_dir(into).ok();
    let common = release.replace("cloud-amd64", "common");
    format!(
        "mv {}/usr/src /usr; mkdir /lib/modules/{release}; cd /lib/modules/{release}
        ln -s /usr/src/linux-headers-{release} build; ln -s /usr/src/linux-headers-{common} source",
        into.display()
    )
}

#[test]
#[ignore = "takes most of an hour, and writes docs/compatibility.md; run by `cargo xtask test --all`"]
fn every_tool_reports_the_same_from_host_and_guest() {
    let lab = new_lab();
    let listed = Command::new("dpkg").args(["-L", "libbpf-tools"]).ok();
    let tools: Vec<_> = listed.lines().filter_map(|path| path.strip_prefix("/usr/sbin/")).collect();
    let release = lab.up("first", "--kernel 6.1").sh("uname -r").ok();
    lab.yagura("vm stop first --force").ok();
    let unpacked = lab.scratch().join("headers");
    let place_headers = headers(release.trim(), &unpacked);
    let programs =
        tools.iter().copied().chain(BCC.iter().filter_map(|line| line.split(' ').next()));
    let python = [
        "/usr/bin/python3",
        "/usr/lib/python3.11",
        "/usr/lib/python3/dist-packages/bcc",
        "/usr/lib/x86_64-linux-gnu/libbcc.so.0",
        "/lib/x86_64-linux-gnu/librt.so.1",
    ];
    // For the scripts that include <sys/socket.h>.
    let libc = ["asm-generic", "linux", "x86_64-linux-gnu/asm", "x86_64-linux-gnu/bits"]
        .into_iter()
        .chain(["x86_64-linux-gnu/gnu", "x86_64-linux-gnu/sys", "endian.h", "stdc-predef.h"])
        .chain(["features.h", "features-time64.h"]);
    let more = file_options(libc.map(|name| format!("/usr/include/{name}")))
        + &file_options(programs.map(|name| format!("/usr/sbin/{name}")))
        + &file_options(python)
        + &file_options([unpacked.join("usr/src").to_str().unwrap()]);
    let scripts = file_options(SCRIPTS.split(' ').map(|name| format!("/usr/sbin/{name}.bt")));
    let mut comparison = Comparison::new(
        &lab,
        &format!("--memory 3GiB --file /usr/bin/bpftrace {scripts} {more} --with {YAGURA}"),
    );
    comparison.vm.sh(&place_headers).ok();
    // As in any Debian.
    comparison.vm.sh("ln -s /lib/x86_64-linux-gnu/libc.so.6 /usr/lib/x86_64-linux-gnu").ok();

    comparison.bpftool();
    comparison.section("BCC");
    BCC.iter().for_each(|line| comparison.compare(line));
    comparison.section("aya");
    for topic in ["exec", "open", "net"] {
        let line = format!("trace web {topic}");
        comparison.compare_as(
            &format!("yagura trace VM {topic}"),
            &format!("yagura probe {topic}"),
            comparison.vm.yagura(&line),
        );
    }
    comparison.section("libbpf-tools");
    tools.iter().for_each(|tool| comparison.libbpf_tool(tool));
    comparison.section("bpftrace");
    SCRIPTS.split(' ').for_each(|name| comparison.script(name));

    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/compatibility.md");
    let mut page = include_str!("../compatibility-head.md").replace("RELEASE", release.trim())
        + &comparison.page;
    if selected_tools().is_some() {
        let tool = |row: &str| {
            Some(row.strip_prefix("| `")?.split([' ', '`']).next()?.to_owned())
                .filter(|name| !["bpftool", "yagura"].contains(&&**name))
        };
        let renewed = |old| {
            let is_same = |new: &&str| match tool(old) {
                None => new.split(" | ").next() == old.split(" | ").next(),
                name => tool(new) == name,
            };
            page.lines().find(is_same).unwrap_or(old)
        };
        let before = fs::read_to_string(&file).unwrap();
        page = before.lines().map(|old| format!("{}\n", renewed(old))).collect();
    }
    fs::write(file, page).unwrap();
    comparison.finish();
}
