//! The special files that a tool must see in the guest.

/// Lists the CPUs that per-CPU values have room for.
pub const POSSIBLE_CPUS: &str = "/sys/devices/system/cpu/possible";

/// The kernel's interfaces for eBPF, which a tool may also write to. Each entry covers itself and what
/// is below it; a final `*` matches any ending.
pub const KERNEL_PATHS: &[&str] = &[
    "/proc/sys/kernel/bpf_stats_enabled",
    "/proc/sys/kernel/kptr_restrict",
    "/proc/sys/kernel/perf_*",
    "/proc/sys/kernel/unprivileged_bpf_disabled",
    "/proc/sys/net/core/bpf_jit_*",
    "/sys/bus/event_source",
    "/sys/devices/system/cpu",
    "/sys/fs/bpf",
    "/sys/fs/cgroup",
    "/sys/kernel/btf",
    "/sys/kernel/debug",
    "/sys/kernel/tracing",
];

/// Other files that describe the system. These are only read.
const SYSTEM_INFO_PATHS: &[&str] = &[
    "/boot/config-*",
    "/etc/group",
    "/etc/hostname",
    "/etc/machine-id",
    "/etc/passwd",
    "/lib/modules",
    "/proc/cmdline",
    "/proc/config.gz",
    "/proc/diskstats",
    "/proc/kallsyms",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/modules",
    "/proc/mounts",
    "/proc/net",
    "/proc/partitions",
    "/proc/stat",
    "/proc/sys/kernel/hostname",
    "/proc/sys/kernel/osrelease",
    "/proc/sys/kernel/pid_max",
    "/proc/sys/kernel/random/boot_id",
    "/proc/uptime",
    "/proc/version*",
    "/run/utmp",
    "/sys/block",
    "/sys/class/net",
    "/sys/kernel/kheaders.tar.xz",
    "/sys/kernel/security",
    "/sys/module",
    "/usr/lib/modules",
    "/usr/src/linux-*",
    "/var/run/utmp",
];

/// Whether an entry in the form of [`KERNEL_PATHS`] covers a normalised path.
pub fn covers(entry: impl AsRef<[u8]>, path: &[u8]) -> bool {
    match entry.as_ref() {
        [start @ .., b'*'] => path.starts_with(start),
        [entry @ .., b'/'] | entry => {
            path.strip_prefix(entry).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
        }
    }
}

pub fn is_kernel_interface(path: &[u8]) -> bool {
    KERNEL_PATHS.iter().any(|entry| covers(entry, path))
}

/// Whether the path is redirected to the guest for every program.
pub fn is_special(path: &[u8]) -> bool {
    path == b"/proc"
        || is_kernel_interface(path)
        || SYSTEM_INFO_PATHS.iter().any(|entry| covers(entry, path))
}

/// Splits a path in a process's folder under /proc into the process and the rest.
pub fn process_entry(path: &[u8]) -> Option<(&str, &[u8])> {
    let mut parts = path.strip_prefix(b"/proc/")?.splitn(2, |&byte| byte == b'/');
    let process = str::from_utf8(parts.next()?).ok()?;
    let is_process = matches!(process, "self" | "thread-self") || process.parse::<i32>().is_ok();
    is_process.then(|| (process, parts.next().unwrap_or_default()))
}

/// An absolute path without `.`, `..` and repeated or final slashes.
pub fn normalise(path: &[u8]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(path.len());
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => clean.truncate(clean.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            _ => {
                clean.push(b'/');
                clean.extend(part);
            }
        }
    }
    if clean.is_empty() { b"/".into() } else { clean }
}

/// Splits `/proc/PROCESS/fd/N` or `/proc/PROCESS/fdinfo/N` into its last three parts.
pub fn descriptor_entry(path: &[u8]) -> Option<(&str, &str, i32)> {
    let (process, rest) = str::from_utf8(path.strip_prefix(b"/proc/")?).ok()?.split_once('/')?;
    let (folder, fd) = rest.split_once('/')?;
    matches!(folder, "fd" | "fdinfo").then_some((process, folder, fd.parse().ok()?))
}

/// How many CPUs a list such as `0-3,8` names. It must ascend, or parsers would disagree.
pub fn count_cpus(list: &str) -> Option<u32> {
    let counted = list.trim().split(',').try_fold((0, 0), |(total, next), range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|number| number.parse::<u16>().ok().map(u32::from));
        let (first, end) = (first?, last? + 1);
        (next <= first && first < end).then(|| (total + end - first, end))
    });
    counted.map(|(total, _)| total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_match_whole_path_components() {
        assert!(covers("/sys/fs/bpf", b"/sys/fs/bpf") && covers("/sys/fs/bpf/", b"/sys/fs/bpf/a"));
        assert!(!covers("/sys/fs/bpf", b"/sys/fs/bpfx"));
        assert!(covers("/boot/config-*", b"/boot/config-6.1"));
    }

    #[test]
    fn normalising_resolves_dots_and_slashes() {
        assert_eq!(normalise(b"//sys/./fs/bpf/../../../../etc/shadow/"), b"/etc/shadow");
        assert_eq!(normalise(b"/.."), b"/");
    }

    #[test]
    fn descriptor_entries_are_recognised() {
        assert_eq!(descriptor_entry(b"/proc/12/fdinfo/3"), Some(("12", "fdinfo", 3)));
        assert_eq!(descriptor_entry(b"/proc/self/fd/3/x"), None);
    }

    #[test]
    fn cpu_lists_are_counted_or_refused() {
        assert_eq!(count_cpus("0-3,8\n"), Some(5));
        for bad in ["", "3-1", "0-3,0-3", "0-4294967295", "x"] {
            assert_eq!(count_cpus(bad), None, "{bad}");
        }
    }
}
