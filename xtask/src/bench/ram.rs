//! What a RAM file costs a guest, against QEMU's default of private memory.

use std::process::Command;

use yagura_testkit::{Run, build_client};

use super::Args;
use super::measurements::{Measurements, in_turn, timed};
use super::migrate::warm_up;
use super::papers::Experiment;
use super::results::{MILLIS, NANOS, Results, Target};

/// The phases that `client strain` times.
const PARTS: [&str; 3] = ["first touch", "pass", "random read"];

pub fn run(args: &Args, results: &mut Results) {
    let (lab, memory) = (args.lab(), args.memory(1024, 640));
    let (client, used) = (build_client(lab.scratch()).program, (memory / 2).to_string());
    // Booted only for its kernel and initrd. The two measured guests are plain QEMUs whose init is
    // the workload.
    let vm = lab
        .up("bench", &format!("--kernel {} --link none --no-proxy --with {client}", args.kernel));
    results.set_accel_from(&vm);
    let (kernel, initrd) = vm.boot_files();
    let boot = |backend: &str| {
        let mut qemu = Command::new("qemu-system-x86_64");
        // As in the lab, since QEMU 7.2 emulates cmpxchg16b wrongly.
        qemu.args("-nodefaults -display none -serial stdio -no-reboot -cpu max,-cx16 -machine memory-backend=ram".split(' '));
        qemu.args([
            "-accel",
            &results.accel,
            "-m",
            &format!("{memory}M"),
            "-kernel",
            &kernel,
            "-initrd",
            &initrd,
        ]);
        qemu.args(["-object", &format!("{backend},id=ram,size={memory}M"), "-append"]);
        qemu.arg(format!(
            "console=ttyS0 quiet no_timer_check panic=-1 rdinit=/usr/bin/client -- strain {used}"
        ));
        qemu.start()
    };

    let (mut times, rounds) = (Measurements::default(), args.pick(7, 2));
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        for kind in in_turn(round, &["shared", "huge"]) {
            // What the workload maps, and the process that has a new RAM file open.
            let new_memory = || {
                let mut owner = args.measure("ram-file").arg(memory.to_string()).start();
                let file = owner.expect("/proc");
                warm_up(memory);
                (if kind == "shared" { file } else { kind.into() }, owner)
            };
            let (file, _owner) = new_memory();
            let mut guest = boot(&match kind {
                "shared" => format!("memory-backend-file,mem-path={file},share=on,align=2M"),
                _ => "memory-backend-ram".into(),
            });
            times.push(format!("guest {kind} boot"), timed(|| guest.expect("started")).1);
            PARTS
                .into_iter()
                .for_each(|part| times.read(&format!("guest {kind} "), &guest.expect(part)));
            drop(guest);
            let (file, _owner) = new_memory();
            let on_host = Command::new(&client).args(["strain", &used, &file]).ok();
            times.read(&format!("host {kind} "), &on_host);
        }
    }
    results.begin(Experiment::SharedRam);
    let samples = |side: &str, part: &str| {
        times.pairs(&format!("{side} shared {part}"), &format!("{side} huge {part}"))
    };
    results.add("boot", MILLIS, &samples("guest", "boot")).mark_emulation_bias();
    for part in PARTS {
        results
            .add(format!("{part}, in the guest"), NANOS, &samples("guest", part))
            .mark_emulation_bias();
        let target = if part == "first touch" { Target::RatioAtMost(2.0) } else { Target::None };
        results.add(format!("{part}, on the host"), NANOS, &samples("host", part)).target(target);
    }
}
