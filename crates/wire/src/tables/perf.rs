//! perf_event_open() and the ioctls of its descriptors.

/// `sizeof(struct perf_event_attr)` when its `size` field is zero.
pub const ATTR_SIZE_VER0: usize = 64;
/// Offsets in `struct perf_event_attr`.
pub const ATTR_SIZE: usize = 4;
pub const ATTR_CONFIG: usize = 8;
pub const ATTR_CONFIG1: usize = 56;
pub const ATTR_CONFIG2: usize = 64;
/// Event types from here on belong to dynamic PMUs, such as kprobe and uprobe.
pub const FIRST_DYNAMIC_TYPE: u32 = 6;
pub const FLAG_PID_CGROUP: u64 = 4;
pub const FLAG_FD_CLOEXEC: u64 = 8;

/// What an ioctl's argument is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A number or a descriptor.
    Value,
    ReadsU64,
    WritesU64,
    Text,
    /// `struct perf_event_query_bpf`: a count, then room for that many ids.
    Query,
    Attr,
}

const IOCTLS: &[(u32, Argument)] = &[
    (0x0000_2400, Argument::Value),     // ENABLE
    (0x0000_2401, Argument::Value),     // DISABLE
    (0x0000_2402, Argument::Value),     // REFRESH
    (0x0000_2403, Argument::Value),     // RESET
    (0x4008_2404, Argument::ReadsU64),  // PERIOD
    (0x0000_2405, Argument::Value),     // SET_OUTPUT
    (0x4008_2406, Argument::Text),      // SET_FILTER
    (0x8008_2407, Argument::WritesU64), // ID
    (0x4004_2408, Argument::Value),     // SET_BPF
    (0x4004_2409, Argument::Value),     // PAUSE_OUTPUT
    (0xc008_240a, Argument::Query),     // QUERY_BPF
    (0x4008_240b, Argument::Attr),      // MODIFY_ATTRIBUTES
];

/// The argument of a perf ioctl, or `None` for any other request.
pub fn ioctl(request: u32) -> Option<Argument> {
    IOCTLS.iter().find(|(known, _)| *known == request).map(|(_, argument)| *argument)
}
