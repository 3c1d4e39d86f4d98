//! `cargo xtask check`: the checks that need no root, no guests, and only the build's packages.

use anyhow::Result;

use crate::{cargo, report, run, setup, test};

pub fn check() -> Result<()> {
    let rustfmt = ("rustfmt", run(&mut cargo(&["fmt", "--all", "--check"])));
    if let Err(missing) = setup::require_build_packages() {
        return report([rustfmt, ("clippy and unit tests", Err(missing))]);
    }
    report([rustfmt, ("clippy", clippy()), ("unit tests", test::unprivileged_unit_tests())])
}

fn clippy() -> Result<()> {
    let mut clippy = cargo(&["clippy", "--workspace", "--all-targets", "--locked"]);
    run(clippy.args(["--features", "yagura-fuzz/targets", "--", "-D", "warnings"]))
}
