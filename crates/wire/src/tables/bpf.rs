//! The bpf() commands: which fields of `union bpf_attr`, and of the structures behind it, are
//! pointers. Offsets are those of the kernel's `uapi/linux/bpf.h`.
//!
//! Each layout says how much of its structure it knows. Anything set beyond that might be a
//! pointer, so such a call is refused rather than half-forwarded.

use self::Len::*;
use super::u32_at;
use crate::session::Flow::{self, Counted, In, InOut, Out, Text};
use crate::session::{Kind, Object};

pub const MAP_CREATE: u32 = 0;
pub const MAP_LOOKUP_ELEM: u32 = 1;
pub const MAP_UPDATE_ELEM: u32 = 2;
pub const MAP_DELETE_ELEM: u32 = 3;
pub const MAP_GET_NEXT_KEY: u32 = 4;
pub const OBJ_PIN: u32 = 6;
pub const OBJ_GET: u32 = 7;
pub const PROG_TEST_RUN: u32 = 10;
pub const PROG_GET_FD_BY_ID: u32 = 13;
pub const OBJ_GET_INFO_BY_FD: u32 = 15;
pub const TASK_FD_QUERY: u32 = 20;
pub const MAP_LOOKUP_AND_DELETE_ELEM: u32 = 21;
pub const MAP_LOOKUP_BATCH: u32 = 24;
pub const MAP_DELETE_BATCH: u32 = 27;
pub const LINK_CREATE: u32 = 28;

/// Map types that the shim treats specially.
pub mod map_type {
    pub const ARRAY: u32 = 2;
    pub const STACK_TRACE: u32 = 7;
    pub const RINGBUF: u32 = 27;
    pub const BLOOM_FILTER: u32 = 30;
    pub const USER_RINGBUF: u32 = 31;
    pub const ARENA: u32 = 33;
    /// Hash, array, LRU hash and cgroup storage with a value for each CPU.
    pub const PER_CPU: [u32; 4] = [5, 6, 10, 21];
    /// Hashes, whose batch token is a bucket number rather than a key.
    pub const HASHES: [u32; 5] = [1, 5, 9, 10, 13];
}

/// How long the memory behind a pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Len {
    /// The `u32` at this offset, times a size.
    Count(usize, u64),
    /// The product of the `u32`s at these offsets.
    Product(usize, usize),
    /// Up to a NUL.
    String,
    /// As many pointers to strings as the `u32` at this offset says.
    Strings(usize),
    Key,
    Value,
    BatchKeys,
    BatchValues,
    BatchToken,
    /// As many descriptors as the program's instructions refer to.
    FdArray,
    /// An info structure, laid out as [`info`] says.
    Info,
}

#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    pub at: usize,
    pub len: Len,
    pub flow: Flow,
}

/// The pointers of a structure, and how many of its leading bytes this layout describes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub known: usize,
    pub pointers: &'static [Pointer],
}

#[derive(Debug)]
pub struct Command {
    pub name: &'static str,
    pub layout: Layout,
    /// The offset of the map whose key and value sizes apply, and of the element's flags.
    pub map: Option<(usize, usize)>,
    pub returns_fd: bool,
}

const fn ptr(at: usize, len: Len, flow: Flow) -> Pointer {
    Pointer { at, len, flow }
}

const fn layout(known: usize, pointers: &'static [Pointer]) -> Layout {
    Layout { known, pointers }
}

const fn plain(name: &'static str, known: usize, pointers: &'static [Pointer]) -> Command {
    Command { name, layout: layout(known, pointers), map: None, returns_fd: false }
}

const fn opens(name: &'static str, known: usize, pointers: &'static [Pointer]) -> Command {
    Command { returns_fd: true, ..plain(name, known, pointers) }
}

const fn element(name: &'static str, pointers: &'static [Pointer]) -> Command {
    Command { map: Some((0, 24)), ..plain(name, 32, pointers) }
}

const fn batch(name: &'static str, pointers: &'static [Pointer]) -> Command {
    Command { map: Some((36, 40)), ..plain(name, 56, pointers) }
}

const LOOKUP: &[Pointer] = &[ptr(8, Key, In), ptr(16, Value, Out)];
const LOOKUP_BATCH: &[Pointer] = &[
    ptr(0, BatchToken, In),
    ptr(8, BatchToken, InOut),
    ptr(16, BatchKeys, InOut),
    ptr(24, BatchValues, InOut),
];
const PROG_LOAD: &[Pointer] = &[
    ptr(8, Count(4, 8), In),         // insns
    ptr(16, String, In),             // license
    ptr(32, Count(28, 1), Text),     // log_buf
    ptr(80, Product(76, 88), In),    // func_info
    ptr(96, Product(92, 104), In),   // line_info
    ptr(120, FdArray, In),           // fd_array
    ptr(128, Product(116, 136), In), // core_relos
    ptr(152, Count(160, 1), In),     // signature
];
const TEST_RUN: &[Pointer] = &[
    ptr(16, Count(8, 1), In),     // data_in
    ptr(24, Count(12, 1), InOut), // data_out
    ptr(48, Count(40, 1), InOut), // ctx_in, which a syscall program writes to
    ptr(56, Count(44, 1), InOut), // ctx_out
];
const PROG_QUERY: &[Pointer] = &[
    ptr(16, Count(24, 4), InOut),
    ptr(32, Count(24, 4), InOut),
    ptr(40, Count(24, 4), InOut),
    ptr(48, Count(24, 4), InOut),
];

/// Indexed by command number.
pub const COMMANDS: &[Command] = &[
    opens("MAP_CREATE", 92, &[ptr(80, Count(88, 1), In)]),
    element("MAP_LOOKUP_ELEM", LOOKUP),
    element("MAP_UPDATE_ELEM", &[ptr(8, Key, In), ptr(16, Value, In)]),
    element("MAP_DELETE_ELEM", &[ptr(8, Key, In)]),
    element("MAP_GET_NEXT_KEY", &[ptr(8, Key, In), ptr(16, Key, Out)]),
    opens("PROG_LOAD", 168, PROG_LOAD),
    plain("OBJ_PIN", 20, &[ptr(0, String, In)]),
    opens("OBJ_GET", 20, &[ptr(0, String, In)]),
    plain("PROG_ATTACH", 32, &[]),
    plain("PROG_DETACH", 32, &[]),
    plain("PROG_TEST_RUN", 76, TEST_RUN),
    plain("PROG_GET_NEXT_ID", 16, &[]),
    plain("MAP_GET_NEXT_ID", 16, &[]),
    opens("PROG_GET_FD_BY_ID", 16, &[]),
    opens("MAP_GET_FD_BY_ID", 16, &[]),
    plain("OBJ_GET_INFO_BY_FD", 16, &[ptr(8, Info, InOut)]),
    plain("PROG_QUERY", 64, PROG_QUERY),
    opens("RAW_TRACEPOINT_OPEN", 24, &[ptr(0, String, In)]),
    opens("BTF_LOAD", 40, &[ptr(0, Count(16, 1), In), ptr(8, Count(20, 1), Text)]),
    opens("BTF_GET_FD_BY_ID", 16, &[]),
    plain("TASK_FD_QUERY", 48, &[ptr(16, Count(12, 1), InOut)]),
    element("MAP_LOOKUP_AND_DELETE_ELEM", LOOKUP),
    plain("MAP_FREEZE", 4, &[]),
    plain("BTF_GET_NEXT_ID", 16, &[]),
    batch("MAP_LOOKUP_BATCH", LOOKUP_BATCH),
    batch("MAP_LOOKUP_AND_DELETE_BATCH", LOOKUP_BATCH),
    batch("MAP_UPDATE_BATCH", &[ptr(16, BatchKeys, In), ptr(24, BatchValues, In)]),
    batch("MAP_DELETE_BATCH", &[ptr(16, BatchKeys, In)]),
    opens("LINK_CREATE", 64, &[]),
    plain("LINK_UPDATE", 16, &[]),
    opens("LINK_GET_FD_BY_ID", 16, &[]),
    plain("LINK_GET_NEXT_ID", 16, &[]),
    opens("ENABLE_STATS", 4, &[]),
    opens("ITER_CREATE", 8, &[]),
    plain("LINK_DETACH", 4, &[]),
    plain("PROG_BIND_MAP", 12, &[]),
    opens("TOKEN_CREATE", 8, &[]),
    plain("PROG_STREAM_READ_BY_FD", 20, &[ptr(0, Count(8, 1), Counted)]),
    plain("PROG_ASSOC_STRUCT_OPS", 12, &[]),
];

/// Whether a command may travel as a [`crate::element::Element`].
pub fn is_element(command: u32) -> bool {
    matches!(command, MAP_LOOKUP_ELEM..=MAP_GET_NEXT_KEY | MAP_LOOKUP_AND_DELETE_ELEM)
}

/// Where a command's attributes have the descriptor of the map, program or link that it acts on.
pub fn object_descriptor(command: u32) -> Option<usize> {
    let command = COMMANDS.get(command as usize)?;
    command.map.map(|(fd, _)| fd).or(match command.name {
        "OBJ_PIN" | "RAW_TRACEPOINT_OPEN" => Some(8),
        "PROG_ATTACH" => Some(4),
        "PROG_TEST_RUN" | "OBJ_GET_INFO_BY_FD" | "MAP_FREEZE" | "LINK_CREATE" | "LINK_UPDATE"
        | "ITER_CREATE" | "LINK_DETACH" | "PROG_BIND_MAP" => Some(0),
        _ => None,
    })
}

/// Whether LINK_CREATE's attributes name a file and offsets in it.
pub fn is_uprobe_link(attr: &[u8]) -> bool {
    matches!(u32_at(attr, 8), 48 | 57)
}

/// The layout of LINK_CREATE's attributes, which depends on the attach type.
pub fn link_create(attr: &[u8]) -> Layout {
    const ITER: &[Pointer] = &[ptr(16, Count(24, 1), In)];
    const KPROBES: &[Pointer] =
        &[ptr(24, Strings(20), In), ptr(32, Count(20, 8), In), ptr(40, Count(20, 8), In)];
    const UPROBES: &[Pointer] = &[
        ptr(16, String, In),
        ptr(24, Count(48, 8), In),
        ptr(32, Count(48, 8), In),
        ptr(40, Count(48, 8), In),
    ];
    const TRACING: &[Pointer] = &[ptr(16, Count(32, 4), In), ptr(24, Count(32, 8), In)];
    match u32_at(attr, 8) {
        28 => layout(28, ITER),
        42 | 56 => layout(48, KPROBES),
        _ if is_uprobe_link(attr) => layout(64, UPROBES),
        59..=61 => layout(36, TRACING),
        ..=58 => layout(32, &[]),
        _ => layout(16, &[]),
    }
}

/// The layout of an object's info structure.
pub fn info(object: &Object) -> Layout {
    const PROG: &[Pointer] = &[
        ptr(24, Count(16, 1), InOut),       // jited_prog_insns
        ptr(32, Count(20, 1), InOut),       // xlated_prog_insns
        ptr(56, Count(52, 4), InOut),       // map_ids
        ptr(112, Count(104, 8), InOut),     // jited_ksyms
        ptr(120, Count(108, 4), InOut),     // jited_func_lens
        ptr(136, Product(132, 144), InOut), // func_info
        ptr(152, Product(148, 172), InOut), // line_info
        ptr(160, Product(168, 176), InOut), // jited_line_info
        ptr(184, Count(180, 8), InOut),     // prog_tags
    ];
    const MAP: &[Pointer] = &[ptr(88, Count(96, 1), InOut)];
    const BTF: &[Pointer] = &[ptr(0, Count(8, 1), InOut), ptr(16, Count(24, 1), InOut)];
    const NAMED: &[Pointer] = &[ptr(16, Count(24, 1), InOut)];
    const PERF: &[Pointer] = &[ptr(24, Count(32, 1), InOut)];
    const KPROBES: &[Pointer] = &[ptr(16, Count(24, 8), InOut), ptr(40, Count(24, 8), InOut)];
    const UPROBES: &[Pointer] = &[
        ptr(16, Count(48, 1), InOut),
        ptr(24, Count(52, 8), InOut),
        ptr(32, Count(52, 8), InOut),
        ptr(40, Count(52, 8), InOut),
    ];
    const TRACING: &[Pointer] =
        &[ptr(32, Count(20, 4), InOut), ptr(40, Count(20, 8), InOut), ptr(48, Count(20, 8), InOut)];
    match (object.kind(), object.subtype) {
        (Kind::Prog, _) => layout(232, PROG),
        (Kind::Map, _) => layout(104, MAP),
        (Kind::Btf, _) => layout(32, BTF),
        (Kind::Link, 1 | 4) => layout(64, NAMED), // raw tracepoint, iterator
        (Kind::Link, 7) => layout(64, PERF),
        (Kind::Link, 8) => layout(64, KPROBES),
        (Kind::Link, 12) => layout(64, UPROBES),
        (Kind::Link, 15) => layout(64, TRACING),
        (Kind::Link, 16..) => layout(16, &[]),
        _ => layout(usize::MAX, &[]),
    }
}

/// Whether `info` is of a link to a counting perf event, which has a number where the other perf
/// links have a pointer.
pub fn is_counter_link(object: &Object, info: &[u8]) -> bool {
    (object.kind(), object.subtype, u32_at(info, 16)) == (Kind::Link, 7, 6)
}

/// A map as the start of MAP_CREATE's attributes describes it.
pub fn created_map(attr: &[u8]) -> Object {
    map_object(attr, [0, 4, 8, 12])
}

/// A map as the start of `struct bpf_map_info` describes it.
pub fn described_map(info: &[u8]) -> Object {
    map_object(info, [0, 8, 12, 16])
}

fn map_object(bytes: &[u8], offsets: [usize; 4]) -> Object {
    let [subtype, key_size, value_size, max_entries] = offsets.map(|at| u32_at(bytes, at));
    let kind = Kind::Map.into();
    Object { kind, subtype, key_size, value_size, max_entries, can_read_ahead: false }
}

/// How many bytes the kernel copies for one value of `map`.
pub fn value_len(map: &Object, flags: u64, possible_cpus: u32) -> u64 {
    const ONE_VALUE: u64 = 8 | 16; // BPF_F_CPU, BPF_F_ALL_CPUS
    let size = u64::from(map.value_size);
    if map_type::PER_CPU.contains(&map.subtype) && flags & ONE_VALUE == 0 {
        size.next_multiple_of(8) * u64::from(possible_cpus)
    } else {
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_constants_match_the_table() {
        for (number, name) in [
            (MAP_GET_NEXT_KEY, "MAP_GET_NEXT_KEY"),
            (OBJ_GET, "OBJ_GET"),
            (OBJ_GET_INFO_BY_FD, "OBJ_GET_INFO_BY_FD"),
            (MAP_LOOKUP_AND_DELETE_ELEM, "MAP_LOOKUP_AND_DELETE_ELEM"),
            (PROG_TEST_RUN, "PROG_TEST_RUN"),
            (MAP_LOOKUP_BATCH, "MAP_LOOKUP_BATCH"),
            (MAP_DELETE_BATCH, "MAP_DELETE_BATCH"),
            (LINK_CREATE, "LINK_CREATE"),
        ] {
            assert_eq!(COMMANDS[number as usize].name, name);
        }
    }

    #[test]
    fn every_pointer_is_aligned_and_within_its_layout() {
        let links = (0..64u8).map(|kind| link_create(&[0, 0, 0, 0, 0, 0, 0, 0, kind, 0, 0, 0]));
        let infos = (0..7 * 20)
            .map(|i| info(&Object { kind: i / 20, subtype: i as u32 % 20, ..Object::default() }));
        for layout in COMMANDS.iter().map(|command| command.layout).chain(links).chain(infos) {
            for pointer in layout.pointers {
                assert!(pointer.at % 8 == 0 && pointer.at + 8 <= layout.known, "{layout:?}");
            }
        }
    }

    #[test]
    fn per_cpu_values_are_padded_and_multiplied() {
        let map = Object { subtype: 6, value_size: 12, ..Object::default() };
        assert_eq!(value_len(&map, 0, 3), 48);
        assert_eq!(value_len(&Object { subtype: 2, ..map }, 0, 3), 12);
    }
}
