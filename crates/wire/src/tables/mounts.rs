//! The kernel's own file systems, which a tool may have mounted in the guest.

pub struct KernelFileSystem {
    pub kind: &'static str,
    /// Where the guest mounts it. Nothing is mounted anywhere else.
    pub places: &'static [&'static str],
    /// What statfs() reports for it.
    pub magic: i64,
    /// Whether all of its mounts show the same files, so that one can stand in for another.
    pub has_one_instance: bool,
}

const fn shared(
    kind: &'static str,
    places: &'static [&'static str],
    magic: i64,
) -> KernelFileSystem {
    KernelFileSystem { kind, places, magic, has_one_instance: true }
}

const FILE_SYSTEMS: &[KernelFileSystem] = &[
    KernelFileSystem {
        has_one_instance: false,
        ..shared("bpf", &["/sys/fs/bpf"], libc::BPF_FS_MAGIC)
    },
    // The second place is for guests that have version 1 in the first.
    shared("cgroup2", &["/sys/fs/cgroup", "/sys/fs/cgroup/unified"], libc::CGROUP2_SUPER_MAGIC),
    shared("debugfs", &["/sys/kernel/debug"], libc::DEBUGFS_MAGIC),
    shared("securityfs", &["/sys/kernel/security"], libc::SECURITYFS_MAGIC),
    shared("tracefs", &["/sys/kernel/tracing"], libc::TRACEFS_MAGIC),
];

pub fn find(kind: &[u8]) -> Option<&'static KernelFileSystem> {
    FILE_SYSTEMS.iter().find(|file_system| file_system.kind.as_bytes() == kind)
}

pub fn is_mount_point(path: &[u8]) -> bool {
    FILE_SYSTEMS.iter().flat_map(|it| it.places).any(|place| place.as_bytes() == path)
}
