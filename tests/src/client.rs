//! Builds the programs in `programs/`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::Run;

pub struct Client {
    /// The program, which is called `client`.
    pub program: String,
    pub static_program: String,
    /// Its eBPF half, for bpftool to load.
    pub object: String,
}

pub fn build_client(into: &Path) -> Client {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs");
    let [program, static_program, object] = ["client", "static-client", "client.bpf.o"]
        .map(|name| into.join(name).display().to_string());
    fs::create_dir_all(into).unwrap();
    let clang = || {
        let mut clang = Command::new("clang");
        clang.current_dir(&sources).args(["-O2", "-Wall", "-Werror"]);
        clang
    };
    for name in ["client", "sentry"] {
        let (object, multiarch) =
            (into.join(format!("{name}.bpf.o")), "-I/usr/include/x86_64-linux-gnu");
        let source = format!("{name}.bpf.c");
        clang()
            .args(["-g", "-target", "bpf", "-D__TARGET_ARCH_x86", multiarch, "-c", &source, "-o"])
            .arg(&object)
            .ok();
        let skeleton = Command::new("/usr/sbin/bpftool").args(["gen", "skeleton"]).arg(object).ok();
        fs::write(into.join(format!("{name}.skel.h")), skeleton).unwrap();
    }
    let parts = "client.c calls.c family.c features.c memory.c nested.c rings.c sentry.c spin.c \
         subjects.c sysmon.c timings.c";
    for (output, libraries) in [
        // pthread_cancel() loads libgcc_s, which must therefore go into guests too.
        (&program, "-lbpf -Wl,--no-as-needed -lgcc_s"),
        (&static_program, "-static -lbpf -lelf -lz"),
    ] {
        clang()
            .arg("-I")
            .arg(into)
            .args(parts.split(' '))
            .args(libraries.split(' '))
            .args(["-o", output])
            .ok();
    }
    Client { program, static_program, object }
}

/// Builds the Go program, against Debian's copy of cilium/ebpf.
pub fn build_go_client(into: &Path) -> String {
    let (program, mut go) = (into.join("gopher").display().to_string(), Command::new("go"));
    go.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/gopher"));
    go.envs([
        ("GO111MODULE", "off"),
        ("GOPATH", "/usr/share/gocode"),
        ("CGO_ENABLED", "0"),
        ("GOFLAGS", ""),
    ]);
    go.env("GOCACHE", into.join("go-cache")).args(["build", "-o", &program]).ok();
    program
}
