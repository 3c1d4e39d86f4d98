//! `cargo xtask`: each command first installs what it needs.
#![forbid(unsafe_code)]

mod bench;
mod fuzz;
mod setup;

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the demonstration: boot a guest, trace it from the host, and migrate it
    Demo,
    /// Run the unit tests, and the tests on real guests
    Test {
        /// Also run the tests that take minutes, and repeat the ordinary tests under QEMU 10
        #[arg(long)]
        all: bool,
        /// Run all of the tests on KVM hosts, and no others. With --all, run every test
        #[arg(long)]
        kvm: bool,
        /// Run only tests whose names contain this string
        filter: Option<String>,
    },
    /// Build the Debian package in target/dist
    Dist,
    /// Kill daemons and page stores and cut their network links while a guest migrates and pages
    Chaos {
        /// Seed for the random sequence of faults
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// Number of faults to inject
        #[arg(long, default_value_t = 200)]
        faults: u64,
    },
    /// Fuzz the parsers with cargo-fuzz
    Fuzz(fuzz::Args),
    /// Benchmark Yagura against baselines, and write a report to target/bench
    Bench(bench::Args),
}

fn main() -> Result<()> {
    env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    match Task::parse() {
        Task::Demo => {
            setup::install(setup::DEMO)?;
            let [yagura] = build(&[], ["yagura"])?;
            run(setup::as_root(yagura).arg("demo"))
        }
        Task::Test { all, kvm, filter } => {
            let go: &[_] = if Command::new("go").arg("version").output().is_ok() {
                &[]
            } else {
                &["golang-go"]
            };
            let slow = if all { setup::SLOW_TESTS } else { &[] };
            setup::install(&[setup::DEMO, setup::TESTS, setup::KVM_TESTS, go, slow].concat())?;
            if kvm && !all {
                return on_kvm_hosts(&filter, true);
            }
            let usual = run(in_the_lab(&filter).args(all.then_some("--include-ignored")));
            let usual = usual.and(on_kvm_hosts(&filter, kvm));
            if all { usual.and(with_qemu_10(&filter)) } else { usual }
        }
        Task::Dist => dist().map(|package| println!("{}", package.display())),
        Task::Chaos { seed, faults } => {
            setup::install(&[setup::DEMO, setup::TESTS].concat())?;
            let mut test = tests(&["chaos::", "--nocapture"]);
            run(test
                .env("YAGURA_CHAOS_SEED", seed.to_string())
                .env("YAGURA_CHAOS_FAULTS", faults.to_string()))
        }
        Task::Fuzz(args) => fuzz::fuzz(&args),
        Task::Bench(args) => bench::run(&args),
    }
}

/// Makes the Debian package, and returns where it is.
fn dist() -> Result<PathBuf> {
    setup::install(setup::DIST)?;
    let version = env!("CARGO_PKG_VERSION");
    let package = format!("target/dist/yagura_{version}_amd64.deb");
    let [binary] = build(&["--release"], ["yagura"])?;
    std::fs::create_dir_all("target/dist")?;
    run(Command::new("packaging/build-deb").arg(binary).args([version, &package]))?;
    Ok(package.into())
}

/// The name prefix of the tests on KVM hosts.
const KVM_TESTS: &str = "kvm::";

fn in_the_lab(filter: &Option<String>) -> Command {
    let mut test = tests(&["--skip", KVM_TESTS]);
    test.args(filter);
    test
}

/// These run one at a time and after the others, since each keeps two cores busy.
fn on_kvm_hosts(filter: &Option<String>, all: bool) -> Result<()> {
    let ignored = all.then_some("--include-ignored");
    let e2e = || cargo_test(&["--test", "e2e"]);
    let listed = e2e().args(["--list", KVM_TESTS]).stderr(Stdio::inherit()).output()?;
    ensure!(listed.status.success(), "the build failed");
    let listed = String::from_utf8_lossy(&listed.stdout);
    let names = listed.lines().filter_map(|line| line.strip_suffix(": test"));
    let names = Vec::from_iter(names.filter(|name| name.contains(filter.as_deref().unwrap_or(""))));
    if names.is_empty() {
        return Ok(());
    }
    let mut test = e2e();
    test.args(["--test-threads=1", "--exact"]).args(ignored).args(names);
    run(test.env("YAGURA_TEST_PACKAGE", std::path::absolute(dist()?)?))
}

/// The ordinary tests again, with the QEMU of Debian 12's backports first on the PATH.
fn with_qemu_10(filter: &Option<String>) -> Result<()> {
    let dir = tempfile::Builder::new().prefix("yagura-qemu-").tempdir()?;
    // libvirt runs it as another user.
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o755))?;
    let bin = yagura_testkit::unpack_qemu("bookworm-backports", dir.path());
    run(Command::new(bin.join("qemu-system-x86_64")).arg("--version"))?;
    let path = env::var_os("PATH").unwrap_or_default();
    run(in_the_lab(filter)
        .env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?))
}

fn tests(options: &[&str]) -> Command {
    let mut test = cargo_test(&[]);
    test.args(options);
    test
}

/// Arguments added to the returned command go to the test binaries.
fn cargo_test(targets: &[&str]) -> Command {
    // A script's background jobs ignore SIGINT, as would the tools that the tests end with it.
    let mut test = without_our_package(Command::new("env"));
    test.arg("--default-signal=INT").arg(cargo(&[]).get_program());
    test.args(["test", "--workspace", "--locked", "--no-fail-fast"]).args(targets).arg("--");
    // Migration needs userfaultfd and ptrace. Only the tests run as root, not the build.
    if !rustix::process::geteuid().is_root() {
        let kept = "PATH,CARGO_HOME,RUSTUP_HOME,YAGURA_CHAOS_SEED,YAGURA_CHAOS_FAULTS,YAGURA_TEST_OUTAGE,YAGURA_TEST_PACKAGE,YAGURA_TEST_TOOLS";
        test.env(
            "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER",
            format!("sudo --preserve-env={kept}"),
        );
    }
    test
}

fn cargo(args: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(args);
    without_our_package(cargo)
}

/// Removes the variables that cargo set for xtask's own package, which would make build scripts
/// rerun.
fn without_our_package(mut cargo: Command) -> Command {
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let line = [command.get_program()].into_iter().chain(command.get_args().take(3));
    ensure!(status.success(), "{:?} failed ({status})", Vec::from_iter(line).join(" ".as_ref()));
    Ok(())
}

/// Builds the programs of some packages, and returns where they are.
fn build<const N: usize>(flags: &[&str], packages: [&str; N]) -> Result<[PathBuf; N]> {
    let mut build = cargo(&["build", "--locked", "--message-format=json-render-diagnostics"]);
    build.args(flags).args(packages.iter().flat_map(|package| ["-p", package]));
    let output = build.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let built: Vec<_> = messages
        .flatten()
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect();
    let found =
        packages.iter().filter_map(|name| built.iter().find(|path| path.ends_with(name)).cloned());
    found.collect::<Vec<_>>().try_into().ok().context("cargo built no executable")
}
