//! `cargo xtask fuzz`: runs the targets in tests/fuzz, one after another.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use yagura_testkit::{Lab, Run, signal};

use crate::{build, cargo, run, setup};

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";
const TARGETS: [&str; 8] =
    ["btf", "kernel", "walk", "session", "serial", "records", "devices", "peer"];

#[derive(clap::Args)]
pub struct Args {
    /// Fuzz targets to run [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// Seconds to run each target
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

/// Copies the RAM of a guest that has some processes and modules.
fn take_image(to: &Path) -> Result<()> {
    let [yagura] = build(&[], ["yagura"])?;
    let lab = Lab::new(yagura);
    let vm = lab.up("fuzz", "--kernel 6.12 --memory 256M --cpus 2 --link serial");
    vm.sh("for n in $(seq 20); do sleep 9999 >/dev/null 2>&1 & done; sleep 1").ok();
    let (qemu, file) = (vm.qemu_pid(), vm.ram_file());
    signal(qemu, Signal::STOP);
    let copied = fs::copy(file, to);
    signal(qemu, Signal::CONT);
    Ok(copied.map(drop)?)
}

pub fn fuzz(args: &Args) -> Result<()> {
    setup::install(&[setup::DEMO, &["g++"]].concat())?;
    let dir = std::path::absolute("target/fuzz")?;
    let (program, image) = (dir.join("bin/cargo-fuzz"), dir.join("image.ram"));
    if !program.exists() {
        run(cargo(&["install", "--locked", "--debug", CARGO_FUZZ, "--root"]).arg(&dir))?;
    }
    // Reuse the image: the corpus is valid only for the image that it was generated with.
    if !image.exists() {
        take_image(&image)?;
    }
    // Sanitizers need a nightly compiler. Overflow checks and the targets' own guards replace them.
    let mut cargo_fuzz = crate::without_our_package(Command::new(&program));
    cargo_fuzz.args(["build", "--sanitizer=none", "--fuzz-dir=tests/fuzz", "--features=engine"]);
    run(cargo_fuzz.args(["--codegen-units=16", "--target-dir"]).arg(&dir))?;
    let mut failed = Vec::new();
    for target in
        TARGETS.iter().filter(|&&one| args.targets.is_empty() || args.targets.contains(&one.into()))
    {
        let (corpus, findings) =
            (dir.join("corpus").join(target), format!("tests/fuzz/findings/{target}/"));
        fs::create_dir_all(&corpus).and(fs::create_dir_all(&findings))?;
        let mut fuzzer = Command::new(dir.join("x86_64-unknown-linux-gnu/release").join(target));
        fuzzer.arg(corpus).env("YAGURA_FUZZ_RAM", &image);
        fuzzer.args([
            "-dict=tests/fuzz/words.dict",
            "-timeout=60",
            "-len_control=0",
            "-max_len=2048",
        ]);
        fuzzer.args([
            format!("-max_total_time={}", args.seconds),
            format!("-artifact_prefix={findings}"),
        ]);
        eprintln!("== {target}");
        failed.extend(run(&mut fuzzer).err().map(|_| *target));
    }
    ensure!(
        failed.is_empty(),
        "{} failed; the inputs are in tests/fuzz/findings",
        failed.join(", ")
    );
    Ok(())
}
