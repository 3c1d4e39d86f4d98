//! The checks that a host makes before it starts, receives or sends a VM.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use yagura_config::Size;
use yagura_vmm::spec::VmSpec;

use crate::host::error::{Context, Error};

/// The RAM file is sparse, and a guest dies if it touches a page for which there is no space.
/// `reserved` is the space in the RAM folder that other VMs may still fill.
pub fn check_space(dir: &Path, spec: &VmSpec, needed: u64, reserved: u64) -> Result<(), Error> {
    let free = yagura_guest_ram::free_bytes(dir).at(dir)?.saturating_sub(reserved);
    if spec.overcommit || needed <= free {
        return Ok(());
    }
    Err(Error::NoSpace {
        vm: spec.name.clone(),
        dir: folder_of(dir).into(),
        needed: Size(needed),
        free: Size(free),
    })
}

pub fn check_socket_path(socket: &Path) -> Result<(), Error> {
    const LONGEST: usize = 107;
    if socket.as_os_str().len() > LONGEST { Err(Error::LongSocket(socket.into())) } else { Ok(()) }
}

/// The real folder of a RAM file, or of a symlink to one, for use in messages.
pub fn folder_of(place: &Path) -> String {
    let real = match place.canonicalize() {
        Err(_) if place.exists() => return "the memfd that holds the VM's RAM".into(),
        real => real.unwrap_or(place.into()),
    };
    real.parent().filter(|_| !real.is_dir()).unwrap_or(&real).display().to_string()
}

/// The mount options of the tmpfs that has a file or folder. `None` for any other file system.
pub fn tmpfs_options(place: &Path) -> Result<Option<Vec<String>>, Error> {
    const TMPFS: i64 = 0x0102_1994;
    if rustix::fs::statfs(place).at(place)?.f_type != TMPFS {
        return Ok(None);
    }
    let device = place.metadata().at(place)?.dev();
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mountinfo = Path::new("/proc/self/mountinfo");
    let mounts = fs::read(mountinfo).at(mountinfo)?;
    Ok(Some(mount_options(&String::from_utf8_lossy(&mounts), &device)))
}

/// Why userfaultfd cannot track, or with `paging` cannot page, a RAM file, or one in a folder.
pub fn ram_dir_obstacle(dir: &Path, paging: bool) -> Result<Option<String>, Error> {
    let Some(options) = tmpfs_options(dir)? else {
        return Ok(Some(format!("{} is not a tmpfs", folder_of(dir))));
    };
    let forced = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    let forced = forced.unwrap_or_default();
    let forced = forced.split(['[', ']']).nth(1).unwrap_or("never");
    // For a memfd, that setting applies instead of the mount option.
    let counts =
        forced == "force" || dir.canonicalize().is_err() && !["never", "deny"].contains(&forced);
    let huge = options.into_iter().find(|it| it.starts_with("huge=") && it != "huge=never");
    let huge = huge.or(counts.then(|| format!("shmem_enabled={forced}")));
    // The kernel would make huge pages there without the pager's knowledge, and fill holes to do so.
    Ok(huge
        .filter(|_| paging)
        .map(|huge| format!("{} has huge pages ({huge}), which cannot be paged", folder_of(dir))))
}

fn mount_options(mountinfo: &str, device: &str) -> Vec<String> {
    let mount = mountinfo.lines().find(|line| line.split(' ').nth(2) == Some(device));
    let mut options: Vec<String> = Vec::new();
    for part in mount.and_then(|line| line.rsplit(' ').next()).iter().flat_map(|it| it.split(',')) {
        match options.last_mut() {
            // A list of NUMA nodes has commas of its own.
            Some(last) if part.starts_with(|c: char| c.is_ascii_digit()) => {
                *last += &format!(",{part}")
            }
            _ => options.push(part.into()),
        }
    }
    options
}

/// The instruction sets of this host's CPU that a guest may have come to rely on.
pub fn cpu_flags() -> Vec<String> {
    const FAMILIES: &[&str] = &[
        "abm",
        "adx",
        "aes",
        "amx",
        "avx",
        "bmi",
        "clflushopt",
        "clwb",
        "cx16",
        "erms",
        "f16c",
        "fma",
        "fsgsbase",
        "gfni",
        "invpcid",
        "la57",
        "movbe",
        "movdir",
        "pcid",
        "pclmul",
        "pdpe1gb",
        "pku",
        "popcnt",
        "rdpid",
        "rdrand",
        "rdseed",
        "rdtscp",
        "rtm",
        "serialize",
        "sha",
        "smap",
        "smep",
        "sse",
        "ssse",
        "svm",
        "vaes",
        "vmx",
        "vpclmul",
        "xsave",
    ];
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let flags = info.lines().find(|line| line.starts_with("flags")).unwrap_or_default().split(' ');
    flags
        .filter(|flag| FAMILIES.iter().any(|family| flag.starts_with(family)))
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folder_that_cannot_be_examined_is_not_taken_for_another_file_system() {
        assert_eq!(tmpfs_options("/proc".as_ref()).unwrap(), None);
        let error = tmpfs_options("/proc/missing".as_ref()).unwrap_err();
        assert!(error.to_string().starts_with("/proc/missing: No such file"), "{error}");
    }

    #[test]
    fn options_are_those_of_the_right_mount() {
        let mounts = "30 1 0:25 / /dev/shm rw - tmpfs tmpfs rw,size=4k\n31 1 0:26 / /ram rw shared:2 - tmpfs none rw,mpol=bind:0,2,huge=within_size\n";
        assert_eq!(mount_options(mounts, "0:25"), ["rw", "size=4k"]);
        assert_eq!(mount_options(mounts, "0:26"), ["rw", "mpol=bind:0,2", "huge=within_size"]);
    }
}
