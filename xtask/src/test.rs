//! `cargo xtask test` and `cargo xtask chaos`.
//!
//! A unit test that needs root or a system package, or takes seconds, belongs in a module named
//! `system_tests`. `cargo xtask check` skips those modules, and `cargo xtask test` runs them.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::{cargo, dist, report, run, setup, without_our_package};

/// Part of the name of each unit test that `cargo xtask check` skips.
const SYSTEM_TESTS: &str = "system_tests::";
/// The name prefix of the tests on KVM hosts.
const KVM_TESTS: &str = "kvm::";

const UNIT: &[&str] = &["--lib", "--bins"];
const INTEGRATION: &[&str] = &["--test", "*"];
const E2E: &[&str] = &["--test", "e2e"];
const DOC: &[&str] = &["--doc"];

/// The variables that the tests still need after sudo.
const PRESERVED_ENV: &str = "PATH,CARGO_HOME,RUSTUP_HOME,YAGURA_CHAOS_SEED,YAGURA_CHAOS_FAULTS,YAGURA_TEST_MONITORS,YAGURA_TEST_OUTAGE,YAGURA_TEST_PACKAGE,YAGURA_TEST_TOOLS";

#[derive(clap::Args)]
pub struct Args {
    /// Also run the tests that take minutes, and repeat the ordinary tests under QEMU 10
    #[arg(long)]
    all: bool,
    /// Run all of the tests on KVM hosts, and no others. With --all, run every test
    #[arg(long)]
    kvm: bool,
    /// Skip the unit tests that `cargo xtask check` runs
    #[arg(long, conflicts_with_all = ["all", "kvm", "filter"])]
    after_check: bool,
    /// Run only tests whose names contain this string
    filter: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum User {
    Current,
    /// Migration needs userfaultfd and ptrace. Only the tests run as root, not the build.
    Root,
}

pub fn test(args: &Args) -> Result<()> {
    let has_go = Command::new("go").arg("version").output().is_ok();
    let go: &[_] = if has_go { &[] } else { &["golang-go"] };
    let slow = if args.all { setup::SLOW_TESTS } else { &[] };
    setup::install(&[setup::DEMO, setup::TESTS, setup::KVM_TESTS, go, slow].concat())?;
    if args.kvm && !args.all {
        return on_kvm_hosts(args);
    }
    report([
        ("tests on this host", on_this_host(args, args.all, None)),
        ("tests on KVM hosts", on_kvm_hosts(args)),
        ("tests under QEMU 10", if args.all { with_qemu_10(args) } else { Ok(()) }),
    ])
}

pub fn unprivileged_unit_tests() -> Result<()> {
    run(cargo_test(UNIT, User::Current).args(["--skip", SYSTEM_TESTS]))
}

pub fn chaos(seed: u64, faults: u64) -> Result<()> {
    setup::install(&[setup::DEMO, setup::TESTS].concat())?;
    run(cargo_test(E2E, User::Root)
        .args(["chaos::", "--nocapture"])
        .env("YAGURA_CHAOS_SEED", seed.to_string())
        .env("YAGURA_CHAOS_FAULTS", faults.to_string()))
}

/// Runs all but the tests on KVM hosts, with `path` as their PATH if it is given.
fn on_this_host(args: &Args, include_ignored: bool, path: Option<&OsStr>) -> Result<()> {
    let run_tests = |targets, selection: &[&str]| {
        run(cargo_test(targets, User::Root)
            .args(selection)
            .args(include_ignored.then_some("--include-ignored"))
            .args(&args.filter)
            .envs(path.map(|path| ("PATH", path))))
    };
    report([
        ("unit", run_tests(UNIT, args.after_check.then_some(SYSTEM_TESTS).as_slice())),
        ("integration", run_tests(INTEGRATION, &["--skip", KVM_TESTS])),
        ("doc", run_tests(DOC, &[])),
    ])
}

/// These run one at a time and after the others, since each keeps two cores busy.
fn on_kvm_hosts(args: &Args) -> Result<()> {
    let e2e = || cargo_test(E2E, User::Root);
    let listed = e2e().args(["--list", KVM_TESTS]).stderr(Stdio::inherit()).output()?;
    ensure!(listed.status.success(), "the build failed");
    let listed = String::from_utf8_lossy(&listed.stdout);
    let filter = args.filter.as_deref().unwrap_or("");
    let names = listed.lines().filter_map(|line| line.strip_suffix(": test"));
    let names = Vec::from_iter(names.filter(|name| name.contains(filter)));
    if names.is_empty() {
        return Ok(());
    }
    let mut test = e2e();
    test.args(["--test-threads=1", "--exact"]);
    test.args(args.kvm.then_some("--include-ignored")).args(names);
    run(test.env("YAGURA_TEST_PACKAGE", std::path::absolute(dist()?)?))
}

/// The ordinary tests again, with the QEMU of Debian 12's backports first on the PATH.
fn with_qemu_10(args: &Args) -> Result<()> {
    let dir = tempfile::Builder::new().prefix("yagura-qemu-").tempdir()?;
    // libvirt runs it as another user.
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o755))?;
    let bin = yagura_testkit::unpack_qemu("bookworm-backports", dir.path());
    run(Command::new(bin.join("qemu-system-x86_64")).arg("--version"))?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?;
    on_this_host(args, false, Some(&path))
}

/// Arguments added to the returned command go to the test binaries.
fn cargo_test(targets: &[&str], user: User) -> Command {
    // A script's background jobs ignore SIGINT, as would the tools that the tests end with it.
    let mut test = without_our_package(Command::new("env"));
    test.arg("--default-signal=INT").arg(cargo(&[]).get_program());
    // Always the whole workspace: fewer packages would change features, and so compile again.
    test.args(["test", "--workspace", "--locked", "--no-fail-fast"]).args(targets).arg("--");

    let mut runner = String::new();
    if user == User::Root && !rustix::process::geteuid().is_root() {
        runner = format!("sudo --preserve-env={PRESERVED_ENV} ");
    }
    // Unlocks libtest's --report-time. Set for cargo, it would rebuild everything. The value names
    // one crate, so that a compiler that a test starts still refuses unstable features.
    runner += "env RUSTC_BOOTSTRAP=test";
    test.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    // rustdoc parses these itself, outside the runner.
    if targets != DOC {
        test.args(["-Zunstable-options", "--report-time"]);
    }
    test
}
