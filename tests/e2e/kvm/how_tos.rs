//! Runs the pages of docs/how-to from their text, and compares the output that they show.
//!
//! In a `console` block, a line such as `host-b# command` is a command, which must succeed. Its
//! prompt names a host or a guest, and the lines up to the next prompt are its output.
//!
//! - Spacing, blank lines, numbers, and the units of sizes and ages may differ.
//! - A line of `...` matches any lines, and `...` at the end of a line matches the rest of it.
//! - A command with the comment `# repeat until ...` is repeated until its output matches.
//! - A guest's command with the comment `# never returns` is only started.
//!
//! With `--nocapture`, the test prints each command's real output, to copy into the pages.

use std::time::{Duration, Instant};
use std::{fs, thread};

use yagura_testkit::{Host, Release, Run};

use super::{LOCAL_DISK, LONG_TIMEOUT, SMALL, kvm_lab, step};
use crate::source_path;

/// In the order in which they run. The last needs the shared RAM that a split gives web.
const PAGES: [&str; 5] =
    ["first-steps", "monitor-vms", "scheduling-policy", "migrate-and-split", "guard-a-kernel"];

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn every_how_to_works_as_written() {
    step("booting two hosts");
    let lab = kvm_lab();
    let hosts = lab.two_hosts_without_yagura(Release::Debian13);
    let [a, b] = &hosts;
    step("booting two guests");
    a.virt_install("web", LOCAL_DISK, SMALL);
    a.virt_install("batch", LOCAL_DISK, "--memory 256 --vcpus 1");
    allow_ssh(a, b);
    let package = lab.package.file_name().unwrap().display();
    hosts.iter().for_each(|host| host.upload(&lab.package, &format!("cat >{package}")));

    for page in PAGES {
        for command in commands(page) {
            step(&format!("{page}: {}# {}", command.prompt, command.script));
            command.check(&hosts);
        }
        // That page ends by removing the package, which the others need.
        if page == "first-steps" {
            for host in &hosts {
                host.sh(&format!("dpkg -i {package}")).ok();
            }
        }
    }
}

/// Lets root on host a log in to host b.
fn allow_ssh(a: &Host, b: &Host) {
    let key =
        a.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cat .ssh/id_ed25519.pub").ok();
    b.sh(&format!("echo '{}' >>.ssh/authorized_keys", key.trim())).ok();
    a.sh("ssh -oStrictHostKeyChecking=accept-new 192.0.2.2 true").ok();
}

struct ShownCommand {
    prompt: String,
    script: String,
    comment: String,
    output: String,
}

fn commands(page: &str) -> Vec<ShownCommand> {
    let text = fs::read_to_string(source_path(&format!("docs/how-to/{page}.md"))).unwrap();
    let mut commands = Vec::new();
    for rest in text.split("```console\n").skip(1) {
        let mut lines = rest.lines().take_while(|line| *line != "```").peekable();
        while let Some(line) = lines.next() {
            let (prompt, line) =
                split_prompt(line).unwrap_or_else(|| panic!("{page}: no prompt in {line:?}"));
            let (script, comment) = line.split_once("  # ").unwrap_or((line, ""));
            let mut script = script.trim_end().to_owned();
            if script.ends_with("<<'EOF'") {
                let body = Vec::from_iter(lines.by_ref().take_while(|line| *line != "EOF"));
                script += &format!("\n{}\nEOF", body.join("\n"));
            }
            let output = std::iter::from_fn(|| lines.next_if(|line| split_prompt(line).is_none()));
            let output = Vec::from_iter(output).join("\n");
            let (prompt, comment) = (prompt.into(), comment.into());
            commands.push(ShownCommand { prompt, script, comment, output });
        }
    }
    commands
}

fn split_prompt(line: &str) -> Option<(&str, &str)> {
    let prompts = ["host", "host-a", "host-b", "web", "batch"];
    line.split_once("# ").filter(|(prompt, _)| prompts.contains(prompt))
}

impl ShownCommand {
    /// Whether it succeeded, and what it printed on both streams.
    fn run(&self, [a, b]: &[Host; 2]) -> (bool, String) {
        let host = match &*self.prompt {
            "host" | "host-a" => a,
            "host-b" => b,
            guest if self.comment == "never returns" => {
                a.domain(guest).spawn(&self.script);
                return (true, String::new());
            }
            guest => return (true, a.domain(guest).sh(&self.script)),
        };
        let mut shell = host.sh(&format!("exec 2>&1; {}", self.script)).start();
        let (status, output, _) = shell.finish_within(LONG_TIMEOUT);
        (status.success(), output)
    }

    fn check(&self, hosts: &[Host; 2]) {
        let deadline = Instant::now() + LONG_TIMEOUT;
        loop {
            let (succeeded, output) = self.run(hosts);
            if succeeded && matches(&self.output, &output) {
                eprint!("{output}");
                return;
            }
            assert!(
                self.comment.starts_with("repeat until") && Instant::now() < deadline,
                "`{}` {} and printed:\n{output}\nThe page shows:\n{}",
                self.script,
                if succeeded { "succeeded" } else { "failed" },
                self.output
            );
            thread::sleep(Duration::from_secs(3));
        }
    }
}

fn matches(shown: &str, printed: &str) -> bool {
    lines_match(&normalize(shown), &normalize(printed))
}

fn lines_match(shown: &[String], printed: &[String]) -> bool {
    match (shown, printed) {
        ([gap, shown @ ..], _) if gap == "..." => {
            (0..=printed.len()).any(|skipped| lines_match(shown, &printed[skipped..]))
        }
        ([line, shown @ ..], [actual, printed @ ..]) => {
            line.strip_suffix("...").map_or(line == actual, |start| actual.starts_with(start))
                && lines_match(shown, printed)
        }
        _ => shown.is_empty() && printed.is_empty(),
    }
}

/// The lines that are not blank, without spaces, and with `0` for each number, size or age.
fn normalize(text: &str) -> Vec<String> {
    let normalize_line = |line: &str| {
        let mut result = String::new();
        for c in line.chars().filter(|c| !c.is_whitespace()) {
            result.push(if c.is_ascii_digit() { '0' } else { c });
            let endings = ["00", "0.0", "0B", "0KiB", "0MiB", "0GiB", "0s", "0min"];
            if let Some(ending) = endings.iter().find(|ending| result.ends_with(**ending)) {
                result.truncate(result.len() - ending.len() + 1);
            }
        }
        result
    };
    text.lines().map(normalize_line).filter(|line| !line.is_empty()).collect()
}

#[test]
fn only_numbers_spacing_and_omissions_may_differ() {
    assert!(matches("web  1.5 GiB in 2 s", "web 512 MiB  in 0.25 s\n\n"));
    assert!(matches("a\n...\nd: ...\n...", "a\nb\nc\nd: e"));
    assert!(!matches("1 md5sum", "1 md5sum held"));
    assert!(!matches("a\nc", "a\nb\nc"));
    assert!(!matches("...\nb\n...", "a\nc"));
    assert!(!matches("", "a warning"));
}

#[test]
fn every_how_to_has_commands_and_is_run() {
    assert_eq!(fs::read_dir(source_path("docs/how-to")).unwrap().count(), PAGES.len());
    assert!(PAGES.iter().all(|page| !commands(page).is_empty()));
}
