//! `cargo xtask`: each command except `check` first installs what it needs.
#![forbid(unsafe_code)]

mod bench;
mod check;
mod fuzz;
#[cfg(test)]
mod layers;
mod setup;
mod test;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the demonstration: boot a guest, trace it from the host, and migrate it
    Demo,
    /// Install the Debian packages that compiling needs
    Setup,
    /// Run rustfmt, clippy and the unit tests that need no root, system packages or guests
    Check,
    /// Run the unit tests, and the tests on real guests
    Test(test::Args),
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
        Task::Setup => setup::install(setup::BUILD),
        Task::Check => check::check(),
        Task::Test(args) => test::test(&args),
        Task::Dist => dist().map(|package| println!("{}", package.display())),
        Task::Chaos { seed, faults } => test::chaos(seed, faults),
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

/// Fails with the name and the error of each step that failed.
fn report<'a>(steps: impl IntoIterator<Item = (&'a str, Result<()>)>) -> Result<()> {
    let failures: Vec<_> = steps
        .into_iter()
        .filter_map(|(name, result)| result.err().map(|error| format!("{name}: {error:#}")))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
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

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn every_failed_step_is_reported() {
        assert!(report([("a", Ok(()))]).is_ok());
        let steps = [("a", Err(anyhow!("one"))), ("b", Ok(())), ("c", Err(anyhow!("two")))];
        assert_eq!(report(steps).unwrap_err().to_string(), "a: one\nc: two");
    }
}
