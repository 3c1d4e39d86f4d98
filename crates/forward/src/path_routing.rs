//! Decides whether a path refers to the host or to the guest.
//!
//! A tool must see the guest when it asks about the system that it observes, and the host for its
//! own files. The tool's installation is always the host's. Beyond that, no fixed list can tell the two
//! apart, since an event can name any file. So a path that is on no list is routed by the process's [`Stage`]: whatever it uses before it reads events
//! belongs to the host.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use yagura_wire::tables::paths::{self, covers};

use crate::settings::{Side, settings};
use crate::{installation, pids};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// An ordinary process, such as the shell that starts the tool.
    NotATool,
    /// The process has loaded an eBPF library, or has made a call that only a tool would.
    Tool,
    /// The process has mapped a ring.
    ReadingEvents,
}

static STAGE: AtomicU8 = AtomicU8::new(Stage::NotATool as u8);

pub fn advance_stage(stage: Stage) {
    if STAGE.load(Relaxed) < stage as u8 {
        STAGE.fetch_max(stage as u8, Relaxed);
    }
}

pub fn stage() -> Stage {
    [Stage::NotATool, Stage::Tool, Stage::ReadingEvents][usize::from(STAGE.load(Relaxed))]
}

/// Files that libc and language runtimes may load at any time.
const RUNTIME_PATHS: &[&[u8]] = &[
    b"/dev/null",
    b"/dev/random",
    b"/dev/urandom",
    b"/etc/hosts",
    b"/etc/localtime",
    b"/etc/nsswitch.conf",
    b"/etc/resolv.conf",
    b"/etc/ssl",
    b"/proc/sys/vm",
    b"/sys/kernel/mm",
    b"/usr/include",
    b"/usr/lib/clang",
    b"/usr/lib/gcc",
    b"/usr/lib/llvm*",
    b"/usr/lib/locale",
    b"/usr/lib/python*",
    b"/usr/lib/ssl",
    b"/usr/lib/x86_64-linux-gnu/gconv",
    b"/usr/local/lib/python*",
    b"/usr/share/ca-certificates",
    b"/usr/share/locale",
    b"/usr/share/terminfo",
    b"/usr/share/zoneinfo",
];
/// The entries of /proc/self that describe the system rather than the process.
const SYSTEM_ENTRIES: &[&[u8]] =
    &[b"mountinfo", b"mounts", b"net", b"ns/cgroup", b"ns/mnt", b"ns/net", b"ns/pid"];

/// Hashes of the host paths that the process has used. Once the table is full, no more are added.
static HOST_PATH_HASHES: [AtomicU64; 1 << 13] = [const { AtomicU64::new(0) }; _];

fn hash(path: &[u8]) -> u64 {
    use std::hash::BuildHasher;
    // Random, so that a guest cannot craft a name that collides with a host path.
    static KEY: std::sync::OnceLock<foldhash::fast::RandomState> = std::sync::OnceLock::new();
    KEY.get_or_init(Default::default).hash_one(path) | 1 << 63
}

fn slots(hash: u64) -> impl Iterator<Item = &'static AtomicU64> {
    (0..16).map(move |step| {
        &HOST_PATH_HASHES[(hash as usize).wrapping_add(step) % HOST_PATH_HASHES.len()]
    })
}

/// Whether a path was permanently routed to the host before. Most calls need only this check.
pub fn is_known_host_path(path: &[u8]) -> bool {
    let hash = hash(path);
    slots(hash)
        .map(|slot| slot.load(Relaxed))
        .take_while(|&seen| seen != 0)
        .any(|seen| seen == hash)
}

pub fn remember_host_path(path: &[u8]) {
    let hash = hash(path);
    let _ = slots(hash).any(|slot| {
        slot.compare_exchange(0, hash, Relaxed, Relaxed).is_ok() || slot.load(Relaxed) == hash
    });
}

/// Whether a path is a possible uprobe target, or is used to find one.
fn is_binary(path: &[u8]) -> bool {
    let within = path.strip_prefix(b"/usr/local").or(path.strip_prefix(b"/usr")).unwrap_or(path);
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let is_library = name.ends_with(b".so") || name.windows(4).any(|part| part == b".so.");
    [&b"/bin"[..], b"/sbin", b"/libexec", b"/lib/debug"].iter().any(|dir| covers(dir, within))
        || within.starts_with(b"/lib") && is_library
        || [&b"/lib"[..], b"/lib64", b"/lib/x86_64-linux-gnu"].contains(&within)
        || path == b"/etc/ld.so.cache"
}

pub struct Decision {
    pub side: Side,
    pub reason: &'static str,
    /// Whether the path stays with the host from now on, whatever the stage.
    pub is_permanent: bool,
}

pub const MAYBE_FROM_EVENT: Decision = Decision {
    side: Side::Guest,
    reason: "the path may come from a guest event",
    is_permanent: false,
};

/// Whether an entry under /proc/PID goes through a link that can lead to any file.
fn may_link_to_any_file(entry: &[u8]) -> bool {
    let parts: Vec<_> = entry.split(|&byte| byte == b'/').collect();
    parts.iter().any(|&part| part == b"root" || part == b"cwd")
        || parts.iter().rev().skip(2).any(|&part| part == b"fd")
}

/// If the path is an entry of one of the tool's own processes or threads that describes the system,
/// returns the worker's entry.
pub fn own_system_entry(path: &[u8]) -> Option<Vec<u8>> {
    let (process, rest) = paths::process_entry(path)?;
    let is_thread = process == "thread-self" || rest.starts_with(b"task/");
    let worker: &[u8] = if is_thread { b"/proc/thread-self/" } else { b"/proc/self/" };
    let in_task =
        rest.strip_prefix(b"task/").and_then(|rest| rest.splitn(2, |&it| it == b'/').nth(1));
    let rest = in_task.unwrap_or(rest);
    let is_overridden = settings().overrides.iter().any(|(entry, _)| covers(entry, path));
    (SYSTEM_ENTRIES.iter().any(|entry| covers(entry, rest))
        && !is_overridden
        && process.parse().map_or(true, pids::is_tool_process))
    .then(|| [worker, rest].concat())
}

pub fn is_hidden_service_path(path: &[u8]) -> bool {
    installation::is_service_path(path) && locate(path, true, || true).side == Side::Hidden
}

/// For an eBPF object file, a name that stands for all those in its directory.
fn sibling_objects(path: &[u8]) -> Option<Vec<u8>> {
    let dir = &path[..path.iter().rposition(|&byte| byte == b'/')?];
    path.ends_with(b".o").then(|| [dir, b"/\0.o"].concat())
}

/// `path` is absolute and normalised. `exists` says whether the host has it.
pub fn locate(path: &[u8], writes: bool, exists: impl FnOnce() -> bool) -> Decision {
    let (siblings, overrides) = (sibling_objects(path), &settings().overrides);
    let is_own = installation::own_paths().iter().any(|entry| covers(entry, path))
        || siblings.as_deref().is_some_and(is_known_host_path);
    let decision = decide(path, writes, stage(), overrides, is_own, exists);
    if decision.is_permanent && !writes {
        siblings.as_deref().map(remember_host_path);
    }
    decision
}

fn decide(
    path: &[u8],
    writes: bool,
    stage: Stage,
    overrides: &[(Vec<u8>, Side)],
    is_own: bool,
    exists: impl FnOnce() -> bool,
) -> Decision {
    let decision = |side, reason| Decision { side, reason, is_permanent: false };
    let host_permanently = |reason| Decision { side: Side::Host, reason, is_permanent: true };
    if let Some(&(_, side)) = overrides.iter().find(|(entry, _)| covers(entry, path)) {
        return decision(side, "--guest-path, --host-path or --hide covers it");
    }
    if let Some((process, rest)) = paths::process_entry(path) {
        return match process.parse().map_or(true, pids::is_tool_process) {
            true if stage == Stage::ReadingEvents && may_link_to_any_file(rest) => MAYBE_FROM_EVENT,
            true => decision(Side::Host, "it is the tool's own process"),
            false => decision(Side::Guest, "it is a guest process"),
        };
    }
    match stage {
        _ if paths::is_special(path) => decision(Side::Guest, "it describes the system"),
        _ if is_own => host_permanently("it is part of the tool's installation"),
        Stage::ReadingEvents if !writes && installation::is_service_path(path) => MAYBE_FROM_EVENT,
        _ if installation::is_service_path(path) => {
            decision(Side::Hidden, "a tool must not change the host's services")
        }
        _ if RUNTIME_PATHS.iter().any(|entry| covers(entry, path)) => {
            host_permanently("it is a runtime file that any program may load")
        }
        Stage::Tool | Stage::ReadingEvents if covers(b"/proc", path) || covers(b"/sys", path) => {
            decision(Side::Guest, "it describes the system")
        }
        _ if writes => host_permanently("the tool writes to it"),
        // These move to the guest if the process turns out to be a tool, so the decision is not
        // permanent.
        Stage::NotATool
            if is_binary(path) || path.starts_with(b"/proc/") || path.starts_with(b"/sys/") =>
        {
            decision(Side::Host, "this process is not an eBPF tool")
        }
        Stage::NotATool => host_permanently("this process is not an eBPF tool"),
        Stage::Tool if is_binary(path) && installation::leads_to_own_directory(path) => {
            decision(Side::Host, "it leads to the tool's installation")
        }
        _ if is_binary(path) => decision(Side::Guest, "it is a program or a library"),
        Stage::ReadingEvents => MAYBE_FROM_EVENT,
        Stage::Tool if exists() => host_permanently("the tool has not started to read events"),
        Stage::Tool => decision(Side::Guest, "it does not exist on the host"),
    }
}

#[cfg(test)]
mod tests {
    use Side::{Guest as G, Hidden as X, Host as H};

    use super::*;

    #[test]
    fn own_entries_that_describe_the_system_are_the_workers() {
        let entry = |path: String| own_system_entry(path.as_bytes());
        let pid = std::process::id();
        for (process, worker) in
            [("self".into(), "self"), (format!("{pid}/task/{pid}"), "thread-self")]
        {
            let expected = format!("/proc/{worker}/ns/net").into_bytes();
            assert_eq!(entry(format!("/proc/{process}/ns/net")), Some(expected));
            assert_eq!(entry(format!("/proc/{process}/maps")), None);
        }
    }

    #[test]
    fn path_routing_depends_on_the_stage() {
        let overrides = [(b"/srv/mine".to_vec(), H), (b"/srv".to_vec(), G)];
        for (path, writes, sides) in [
            ("/etc/tool.conf", false, [H, H, G]),
            ("/etc/shadow", false, [H, H, G]),
            ("/usr/share/planted", false, [H, H, G]),
            ("/var/log/tool", true, [H, H, H]),
            ("/opt/missing", false, [H, G, G]),
            ("/usr/bin/bash", false, [H, G, G]),
            ("/lib/x86_64-linux-gnu/libc.so.6", false, [H, G, G]),
            ("/usr/lib/python3/x.so", false, [H, H, H]),
            ("/etc/passwd", false, [G, G, G]),
            ("/proc/self/maps", false, [H, H, H]),
            ("/opt/own/missing.o", false, [H, H, H]),
            ("/etc/systemd/system/a.service", false, [X, X, G]),
            ("/etc/rc3.d/S99a", true, [X, X, X]),
            ("/proc/self/root/etc/shadow", false, [H, H, G]),
            ("/proc/self/fd/3/shadow", false, [H, H, G]),
            ("/dev/shm/other.ram", false, [H, H, G]),
            ("/proc/1/exe", false, [G, G, G]),
            ("/srv/a", true, [G, G, G]),
            ("/srv/mine/a", false, [H, H, H]),
        ] {
            let exists = || !path.contains("missing");
            let is_own = path.starts_with("/opt/own");
            let side =
                |stage| decide(path.as_bytes(), writes, stage, &overrides, is_own, exists).side;
            assert_eq!(
                [Stage::NotATool, Stage::Tool, Stage::ReadingEvents].map(side),
                sides,
                "{path}"
            );
        }
    }
}
