//! `yagura demo`: traces a guest with the host's tools, schedules it against a second guest, and
//! then migrates it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use yagura_lab::{Guest, Lab, find_program};
use yagura_wire::endpoints::lab_run_dir;

use crate::{block_on, embedded, vm};

const VM: &str = "demo";
const OTHER: &str = "batch";
const TIMEOUT: Duration = Duration::from_secs(120);
const REQUIRED_PROGRAMS: &[(&str, &str)] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("bpftool", "bpftool"),
    ("execsnoop", "libbpf-tools"),
];

pub fn run() -> Result<()> {
    let missing = REQUIRED_PROGRAMS.iter().filter(|(program, _)| find_program(program).is_none());
    let packages: Vec<_> = missing.map(|(_, package)| *package).collect();
    ensure!(
        packages.is_empty(),
        "the demo needs packages that are not installed. Run: sudo apt-get install {}",
        packages.join(" ")
    );

    let dir = tempfile::Builder::new().prefix("yagura-demo-").tempdir()?;
    let lab = Lab::at(dir.path())?;
    let result = block_on(async {
        let interrupted = yagura_lab::interruption();
        heading("Booting two stock Debian kernels under stock QEMU")?;
        for name in [VM, OTHER] {
            let vm = lab.up(&Guest::named(name), embedded::GUEST, Some(std::process::id())).await?;
            writeln!(io::stdout(), "{}", vm::started(&vm))?;
        }
        let lab = lab.clone();
        tokio::select! {
            biased;
            () = interrupted => bail!("interrupted"),
            result = tokio::task::spawn_blocking(move || run_steps(&lab)) => result?,
        }
    });
    // Keep the directory: if `lab.down()` is interrupted, the lab's cleanup process needs it.
    let _ = dir.keep();
    block_on(lab.down())?;
    let _ = std::fs::remove_dir(lab.root());
    result
}

fn heading(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "\n== {text}")
}

fn run_steps(lab: &Lab) -> Result<()> {
    heading("The guest runs its own kernel, and has neither bpftool nor execsnoop")?;
    in_guest(lab, "uname -r; which bpftool execsnoop || echo no bpftool, no execsnoop")?;

    heading("The host's execsnoop sees the guest's processes")?;
    let (mut snoop, lines) = spawn_lines(&mut on_host(lab, &["execsnoop"])?)?;
    let traced = (|| {
        let next = || {
            lines.recv_timeout(TIMEOUT).map_err(|_| {
                anyhow!(
                    "timed out waiting for output from execsnoop. Run the demo again, and check \
                     the host with `yagura doctor` if it fails again."
                )
            })
        };
        let mut seen = vec![next()?];
        // execsnoop prints its header before it starts tracing, so run commands until it reports
        // one.
        loop {
            lab.sh(VM, b"", io::sink(), io::sink())?;
            if lines.recv_timeout(Duration::from_millis(500)) != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        in_guest(lab, "/bin/ls /etc >/dev/null; /bin/sleep 0.1; /bin/echo hello from the guest")?;
        while !seen.last().is_some_and(|line| line.starts_with("echo")) {
            seen.extend(Some(next()?).filter(|line| !line.starts_with("sh ")));
        }
        writeln!(io::stdout(), "\n{}", seen.join("\n"))?;

        heading(
            "The host's bpftool lists the eBPF programs that execsnoop has loaded in the guest",
        )?;
        let status = on_host(lab, &["bpftool", "prog", "list"])?.status()?;
        ensure!(
            status.success(),
            "bpftool failed. See its error above, and check the host \
             with `yagura doctor`."
        );
        Ok(())
    })();
    kill_process(Pid::from_child(&snoop), Signal::INT)?;
    snoop.wait()?;
    traced?;
    schedule(lab)?;
    migrate_split(lab)?;

    heading("To try more")?;
    let next = "export YAGURA_LAB=$(mktemp -d)\nyagura lab up web\nyagura top\nyagura bpf web -- opensnoop\nyagura migrate web --to b --keep 25%\nyagura lab down";
    Ok(writeln!(io::stdout(), "{next}")?)
}

fn schedule(lab: &Lab) -> Result<()> {
    let sh = |vm, script: &str| lab.sh(vm, script.as_bytes(), io::stdout(), io::stderr());
    let policy = lab.root().join("idle.toml");
    std::fs::write(&policy, format!("[[idle]]\nvm = \"{OTHER}\"\nprocess = \"md5sum\"\n"))?;
    heading(&format!("A scan runs in {OTHER}, and a policy gives it only idle CPU time"))?;
    sh(OTHER, "md5sum /dev/zero &")?;
    yagura(lab, &format!("sched apply {}", policy.display()))?;
    let show = || {
        thread::sleep(Duration::from_millis(1500));
        yagura(lab, "sched status")
    };
    show()?;
    heading(&format!("{VM} gets busy, and the scan in the other VM is held"))?;
    sh(VM, "yes >/dev/null &")?;
    show()?;
    heading(&format!("{VM} goes idle, and the scan resumes"))?;
    sh(VM, "killall yes")?;
    show()?;
    yagura(lab, "sched clear")?;
    std::fs::remove_file(policy)?;
    yagura(lab, &format!("vm stop {OTHER} --force"))
}

/// Cycles through 32 files of random bytes, verifying each file's checksum and then rewriting it.
const WORKLOAD: &str = r#"cd /tmp
renew() { head -c 3m /dev/urandom >$1; md5sum $1 >$1.sum; }
for n in $(seq 0 31); do renew $n; done
(n=0; until [ -e stop ]; do md5sum -cs $((n % 32)).sum || touch bad; renew $((n % 32)); n=$((n + 1)); done
 echo $n >turns) &"#;

fn migrate_split(lab: &Lab) -> Result<()> {
    if std::fs::File::open("/dev/userfaultfd").is_err() {
        return Ok(heading(
            "Skipping the migration: it needs /dev/userfaultfd. Run the demo as root to see it",
        )?);
    }
    heading("A workload fills 96 MiB with random data, and keeps checking and rewriting it")?;
    ensure!(
        lab.sh(VM, WORKLOAD.as_bytes(), io::stdout(), io::stderr())? == 0,
        "the workload for the migration step did not start in the demo's guest, {VM}. Run the \
         demo again, and report a bug if it fails again."
    );
    heading(
        "The guest migrates to a host that keeps a quarter of its RAM. The rest goes to page stores, encrypted",
    )?;
    yagura(lab, &format!("migrate {VM} --to b --keep 25%"))?;
    heading("The guest fetches remote pages on demand, and its data is intact")?;
    lab.sh(
        VM,
        b"cd /tmp; touch stop; until [ -s turns ]; do sleep 0.1; done",
        io::sink(),
        io::sink(),
    )?;
    in_guest(
        lab,
        "cd /tmp; [ ! -e bad ] && md5sum -cs *.sum && echo every file is good, after $(cat turns) rewrites",
    )?;
    heading("Tools on the destination host now reach the guest")?;
    yagura(lab, &format!("--host b bpf {VM} -- uname -r"))?;
    yagura(lab, &format!("--host b vm show {VM}"))
}

fn yagura(lab: &Lab, line: &str) -> Result<()> {
    writeln!(io::stdout(), "host$ yagura {line}")?;
    let mut command = Command::new(env::current_exe()?);
    command.env("YAGURA_LAB", lab.root()).env_remove("YAGURA_RUN_DIR");
    ensure!(
        command.args(line.split(' ')).status()?.success(),
        "`yagura {line}` failed. See its error above, and check the host with `yagura doctor`."
    );
    Ok(())
}

fn in_guest(lab: &Lab, command: &str) -> Result<()> {
    writeln!(io::stdout(), "guest# {command}")?;
    let status = lab.sh(VM, command.as_bytes(), io::stdout(), io::stderr())?;
    ensure!(
        status == 0,
        "{VM}: the command above failed in the guest, with status {status}. If it was the check \
         after the migration, the guest's memory is corrupt. Report a bug with the demo's output."
    );
    Ok(())
}

fn on_host(lab: &Lab, tool: &[&str]) -> Result<Command> {
    writeln!(io::stdout(), "host$ yagura bpf {VM} -- {}", tool.join(" "))?;
    let mut command = Command::new(env::current_exe()?);
    command.env("YAGURA_RUN_DIR", lab_run_dir(lab.root(), yagura_lab::HOSTS[0]));
    // Line-buffer the tool's output, although it goes to a pipe.
    command.args(["bpf", VM, "--", "stdbuf", "-oL"]).args(find_program(tool[0])).args(&tool[1..]);
    Ok(command)
}

fn spawn_lines(command: &mut Command) -> Result<(Child, Receiver<String>)> {
    let (output, input) = io::pipe()?;
    let child = command.stdin(Stdio::null()).stdout(input).spawn()?;
    command.stdout(Stdio::null());
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    Ok((child, lines))
}
