//! Real security monitors report the same events from the host as inside the guest.
//!
//! Debian has none of them, so `YAGURA_TEST_MONITORS` names the installed programs to compare, as in
//! `/usr/bin/sysmon:/usr/local/bin/tetragon:/usr/bin/falco`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use regex::Regex;
use yagura_testkit::{Guest, Lab, Run, eventually_within};

use crate::{CLIENT, YAGURA, new_lab};

const PROGRAMS_RUN: usize = 200;

pub struct Monitor {
    pub name: &'static str,
    /// Its installation, apart from its program.
    pub files: &'static [&'static str],
    pub config: &'static str,
    /// What follows its name, where CONFIG is the path of `config`.
    pub arguments: &'static str,
    /// A program beside it, with arguments, which prints the events of a running instance.
    reader: Option<&'static str>,
    /// Matches each part of an event that must be the same on both sides.
    fields: &'static str,
    /// For each program that runs.
    events_each: usize,
}

const MONITORS: [Monitor; 3] = [
    Monitor {
        name: "sysmon",
        files: &["/opt/sysinternalsEBPF"],
        config: r#"<Sysmon schemaversion="4.81"><HashAlgorithms>sha256</HashAlgorithms><EventFiltering>
            <RuleGroup groupRelation="or"><ProcessCreate onmatch="exclude"/></RuleGroup>
            <RuleGroup groupRelation="or"><FileCreate onmatch="exclude"/></RuleGroup>
            </EventFiltering></Sysmon>"#,
        arguments: "-accepteula -i CONFIG",
        reader: None,
        fields: r#"<EventID>\d+|<Computer>[^<]*|"(Image|CommandLine|CurrentDirectory|User|Hashes|ParentImage|ParentUser|TargetFilename)">[^<]*"#,
        events_each: 2,
    },
    Monitor {
        name: "tetragon",
        files: &["/usr/local/lib/tetragon", "/etc/tetragon"],
        config: "",
        arguments: "",
        reader: Some("tetra getevents"),
        fields: r#"^\{"process_\w+|"(cwd|binary|node_name)":"[^"]*|"arguments":"/tmp/numbered-\d+|"uid":\d+"#,
        events_each: 2,
    },
    Monitor {
        name: "falco",
        files: &["/etc/falco"],
        config: "- {rule: exec, desc: exec, priority: NOTICE, condition: evt.type = execve, \
            output: 'EXEC %user.name %proc.exepath %proc.cwd %proc.pname %proc.cmdline END'}",
        arguments: "-r CONFIG -o stdout_output.enabled=false",
        reader: None,
        fields: "EXEC .* END",
        events_each: 1,
    },
];

/// The monitors to compare, with their programs.
pub fn installed() -> Vec<(&'static Monitor, PathBuf)> {
    let Some(programs) = std::env::var_os("YAGURA_TEST_MONITORS") else {
        // Past libtest's capture of the output.
        let warning = "NOT RUN: set YAGURA_TEST_MONITORS to an installed sysmon, tetragon or falco";
        std::io::stderr().write_all(format!("\n{warning}\n").as_bytes()).unwrap();
        return Vec::new();
    };
    let with_monitor = |program: PathBuf| {
        let monitor = MONITORS.iter().find(|monitor| program.ends_with(monitor.name));
        (monitor.expect("the program is sysmon, tetragon or falco"), program)
    };
    std::env::split_paths(&programs).map(with_monitor).collect()
}

impl Monitor {
    /// Runs the workload through `sh`, and returns the events that `log` has of it, sorted.
    pub fn observe(&self, sh: impl Fn(&str), log: impl Fn() -> String) -> Vec<String> {
        let wait_for_mark = |mark: &str| {
            eventually_within(crate::kvm::LONG_TIMEOUT, "the monitor reports an event", || {
                sh(&format!("n=1; /bin/touch /tmp/{mark}-$n; sleep 1"));
                log().contains(&format!("{mark}-1"))
            });
        };
        wait_for_mark("started");
        // The shell stays, since a monitor may read about a parent some time after the event.
        sh(&format!(
            "cd /usr; for n in $(seq {PROGRAMS_RUN}); do /bin/touch /tmp/numbered-$n; done; sleep 3"
        ));
        wait_for_mark("finished");
        sh("rm /tmp/numbered-*[0-9] /tmp/started-1 /tmp/finished-1");
        let [numbered, fields] = [r"numbered-\d", self.fields].map(|re| Regex::new(re).unwrap());
        let event = |line| Vec::from_iter(fields.find_iter(line).map(|m| m.as_str())).join(" ");
        let log = log();
        let log = log.split("finished-1").next().unwrap();
        let mut events =
            Vec::from_iter(log.lines().filter(|line| numbered.is_match(line)).map(event));
        events.sort();
        events
    }

    #[track_caller]
    pub fn assert_same(&self, from_host: &[String], in_guest: &[String]) {
        let (name, counts) = (self.name, [from_host.len(), in_guest.len()]);
        println!(
            "{name}: {counts:?} events from the host and in the guest, such as {:?}",
            in_guest.first()
        );
        from_host.iter().zip(in_guest).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        assert_eq!(counts, [PROGRAMS_RUN * self.events_each; 2], "{name}");
    }
}

fn observe_from_host(monitor: &Monitor, lab: &Lab, program: &Path, config: &Path) -> Vec<String> {
    let vm = lab.guest("web");
    let log = config.with_extension("log");
    let arguments = monitor.arguments.replace("CONFIG", config.to_str().unwrap());
    let mut tool = vm.yagura(&format!("bpf web --syslog -- {} {arguments}", program.display()));
    let mut tool = tool.stdout(File::create(&log).unwrap()).spawn().unwrap();
    let events =
        monitor.observe(|script| drop(vm.sh(script).ok()), || fs::read_to_string(&log).unwrap());
    if let Some(reader) = monitor.reader {
        let reader = format!("bpf web -- {}", program.with_file_name(reader).display());
        let _execs = vm.sh("while sleep 0.2; do /bin/touch /tmp/read; done").start();
        // Given a pipe as its input, tetra would read events from there.
        let mut without_input = lab.command("sh");
        without_input.args(["-c", &format!("exec {YAGURA} {reader} </dev/null")]);
        without_input.start().expect("/tmp/read");
    }
    tool.kill().and_then(|()| tool.wait()).unwrap();
    events
}

fn observe_in_guest(monitor: &Monitor, vm: &Guest, config: &Path) -> Vec<String> {
    let arguments = monitor.arguments.replace("CONFIG", config.to_str().unwrap());
    let reader =
        monitor.reader.map_or("true".into(), |reader| format!("while sleep 1; do {reader}; done"));
    vm.sh(&format!(
        "mkdir -p /opt /var/run /var/log; rm -rf /etc/init.d
        (client syslog & sleep 1; {} {arguments} >/tmp/output & {reader}) >/tmp/log 2>/tmp/errors &",
        monitor.name
    ))
    .ok();
    monitor.observe(|script| drop(vm.sh(script).ok()), || vm.sh("cat /tmp/log").ok())
}

#[test]
#[ignore = "needs YAGURA_TEST_MONITORS; run by `cargo xtask test --all`"]
fn installed_monitors_report_the_same_events_as_inside_the_guest() {
    for (monitor, program) in installed() {
        let lab = new_lab();
        let config = lab.scratch().join("config.yaml"); // Falco insists on the extension.
        fs::write(&config, monitor.config).unwrap();
        let clean = lab.up("web", "--memory 1GiB");
        clean.sh("date -s 2030-02-03").ok();
        let from_host = observe_from_host(monitor, &lab, &program, &config);
        drop(clean);
        lab.yagura("vm stop web --force").ok();

        let reader = monitor.reader.and_then(|line| line.split(' ').next());
        let programs = [Some(program.clone()), reader.map(|name| program.with_file_name(name))];
        let mut options =
            format!("--memory 1GiB --with {} --file {}", CLIENT.program, config.display());
        options.extend(programs.iter().flatten().map(|path| format!(" --with {}", path.display())));
        options.extend(monitor.files.iter().map(|path| format!(" --file {path}")));
        let in_guest = observe_in_guest(monitor, &lab.up("web", &options), &config);
        monitor.assert_same(&from_host, &in_guest);
    }
}
