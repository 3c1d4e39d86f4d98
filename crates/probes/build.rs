//! Compiles the eBPF programs. CO-RE adapts them to each guest's kernel when they are loaded.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets this"));
    for name in ["meter", "trace"] {
        let mut clang = Command::new("clang");
        clang.args([
            "-O2",
            "-g",
            "-Wall",
            "-Werror",
            "-target",
            "bpf",
            "-I/usr/include/x86_64-linux-gnu",
        ]);
        clang.args(["-c", &format!("bpf/{name}.c"), "-o"]).arg(out.join(format!("{name}.o")));
        assert!(
            clang.status().is_ok_and(|status| status.success()),
            "cannot compile bpf/{name}.c. Install its build dependencies: sudo apt-get install clang libbpf-dev"
        );
    }
}
