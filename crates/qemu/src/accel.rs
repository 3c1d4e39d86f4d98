//! Whether KVM really works here.
//!
//! /dev/kvm can exist where no kernel would boot in useful time: under some nested hypervisors, a
//! guest's ring 0 is emulated a thousand times too slowly. So a tiny firmware is booted that counts
//! down in ring 0, on a budget of CPU time.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use serde::{Deserialize, Serialize};
use yagura_vmm::Accel;

use crate::{Error, Program};

/// A cached probe result. It is valid for one boot of the host and one QEMU.
#[derive(Deserialize, Serialize)]
struct ProbeResult {
    setting: String,
    obstacle: Option<String>,
}

/// Why KVM cannot be used, or `None` if it can. The answer is remembered in `cache_dir`.
pub async fn kvm_unusable_reason(
    qemu: &Program,
    cache_dir: &Path,
) -> Result<Option<String>, Error> {
    if let Err(error) = fs::File::options().read(true).write(true).open("/dev/kvm") {
        return Ok(Some(format!("cannot open /dev/kvm: {error}")));
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let (setting, cache) = (format!("{} {qemu:?}", boot.trim()), cache_dir.join("kvm.json"));
    let cached = fs::read(&cache).ok().and_then(|json| serde_json::from_slice(&json).ok());
    if let Some(ProbeResult { obstacle, .. }) =
        cached.filter(|v: &ProbeResult| v.setting == setting)
    {
        return Ok(obstacle);
    }
    let result = ProbeResult { setting, obstacle: probe(qemu, Accel::Kvm, cache_dir).await? };
    // Any other failure may be transient, so it is not cached.
    if matches!(result.obstacle.as_deref(), None | Some(TOO_SLOW)) {
        fs::write(cache, serde_json::to_vec(&result).map_err(io::Error::from)?)?;
    }
    Ok(result.obstacle)
}

const TOO_SLOW: &str = "KVM runs a guest's kernel far too slowly on this host";
/// The exit status that the firmware asks for.
const FINISHED: i32 = 0x2a << 1 | 1;

fn firmware() -> Vec<u8> {
    let mut rom = vec![0xf4; 64 << 10];
    // At the reset vector, in 16-bit mode.
    rom[0xfff0..0xfffe].copy_from_slice(&[
        0x66, 0xb9, 0x00, 0x00, 0x00, 0x01, // mov ecx, 1 << 24
        0x66, 0x49, // dec ecx
        0x75, 0xfc, // jnz back
        0xb0, 0x2a, // mov al, 0x2a
        0xe6, 0xf4, // out 0xf4, al
    ]);
    rom
}

async fn probe(qemu: &Program, accel: Accel, dir: &Path) -> Result<Option<String>, Error> {
    let rom = dir.join(format!("probe-{}.rom", std::process::id()));
    fs::write(&rom, firmware())?;
    let mut command = tokio::process::Command::new(&qemu.path);
    command.args(["-nodefaults", "-display", "none", "-m", "16", "-cpu", "max", "-accel"]);
    command.args([accel.name(), "-device", "isa-debug-exit,iobase=0xf4", "-bios"]).arg(&rom);
    // CPU time, so that a busy host is not taken for a slow one.
    let budget = Rlimit { current: Some(2), maximum: Some(4) };
    let no_core = Rlimit { current: Some(0), maximum: Some(0) };
    let limit =
        move || Ok(setrlimit(Resource::Cpu, budget).and(setrlimit(Resource::Core, no_core))?);
    // SAFETY: only system calls run between fork and exec.
    unsafe { command.pre_exec(limit) };
    let run = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let outcome = tokio::time::timeout(Duration::from_secs(30), run).await;
    fs::remove_file(rom)?;
    let Ok(output) = outcome else { return Ok(Some("a test guest hung under KVM".into())) };
    let output = output?;
    Ok(match output.status.code() {
        Some(FINISHED) => None,
        _ if output.status.signal() == Some(Signal::XCPU.as_raw()) => Some(TOO_SLOW.into()),
        _ => {
            Some(format!("a test guest failed: {}", String::from_utf8_lossy(&output.stderr).trim()))
        }
    })
}

#[cfg(test)]
mod system_tests {
    use super::*;

    #[tokio::test]
    async fn the_probe_passes_an_accelerator_that_works() {
        let qemu = Program::find("qemu-system-x86_64".as_ref()).await.unwrap();
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(probe(&qemu, Accel::Tcg, dir.path()).await.unwrap(), None);
    }
}
