//! mmap() of rings and arrays. What the tool only reads is the guest's own pages where possible, and
//! the rest is a copy.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use yagura_guest_ram::{Extent, Window};
use yagura_wire::PAGE;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Kind, Map, Object, Shape};
use yagura_wire::tables::bpf::map_type;

use super::{files, waits, with_description};
use crate::copies::{Copies, MappingCopy, Scope, Source};
use crate::current::{self, is_vfork_child};
use crate::host_copy::{HostCopy, View, memory_of};
use crate::owners::is_guest;
use crate::path_routing::{self, Stage};
use crate::report::fail;
use crate::session::Session;
use crate::table::{Mapping, Table};
use crate::{Args, Result, arena, host_syscall, memory};

/// How many VMAs guest pages may take up, of the 65,530 that a process gets by default.
const MAX_VMAS: usize = 48_000;

pub fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    let flags = args[3] as i32;
    let only_adds = number == libc::SYS_mmap && flags & libc::MAP_FIXED == 0;
    if !only_adds {
        memory::forget_probes();
    }
    if number == libc::SYS_mmap && flags & libc::MAP_ANONYMOUS == 0 && is_guest(args[4] as i32) {
        return Some(map(args));
    }
    if only_adds || number == libc::SYS_mprotect && args[2] as i32 & libc::PROT_WRITE == 0 {
        return None;
    }
    let (session, range) = (current::existing_session()?, pages(args[0], args[1]).ok()?);
    let mut table = session.table();
    if !table.overlaps(range) {
        return None;
    }
    if number == libc::SYS_mprotect {
        let refusal = "cannot make a mapping of guest memory writable with mprotect(). Map it \
             writable from the start.";
        return table.has_read_only_pages(range).then(|| Err(fail(Errno::ACCESS, refusal)));
    }
    if number == libc::SYS_mremap {
        return Some(Err(fail(
            Errno::INVAL,
            "cannot move or resize a mapping of guest memory with mremap(). Unmap it and map it \
             again.",
        )));
    }
    // SAFETY: the tool's own call. The table stays locked until it has forgotten the range.
    let outcome = unsafe { host_syscall(number, *args) };
    let removed = if outcome.is_ok() { table.remove_range(range) } else { Vec::new() };
    drop(table);
    if let Ok(mut copies) = session.lock_copies() {
        removed.iter().for_each(|mapping| unmap(&session, &mut copies, mapping.id));
    }
    Some(outcome)
}

/// Sends the tool's pending writes to the guest. Needed before exit or fork, since a pinned map
/// outlives the process, and a child reads its mappings from the guest again.
pub fn flush() {
    let has_copies =
        |session: &Arc<Session>| session.has_copies.load(Ordering::Relaxed) && !is_vfork_child();
    let Some(session) = current::existing_session().filter(has_copies) else { return };
    // Another thread's slow call must not delay this for long.
    let deadline = Instant::now() + Duration::from_secs(2);
    while Instant::now() < deadline {
        match session.try_lock_copies() {
            Ok(Some(mut copies)) => {
                return session.send_writes(&mut copies, Scope::All).map_or((), drop);
            }
            Ok(None) => std::thread::sleep(Duration::from_micros(100)),
            Err(_) => return,
        }
    }
}

/// Whether a range is known to map guest memory. Never blocks.
pub fn is_known_guest_range(start: u64, len: u64) -> bool {
    pages(start, len)
        .is_ok_and(|range| current::try_with_table(|table| table.overlaps(range)) == Some(true))
}

fn pages(start: u64, len: u64) -> Result<Window> {
    let (start, len) = (start as usize, (len as usize).checked_next_multiple_of(PAGE));
    match len.filter(|len| start.checked_add(*len).is_some()) {
        None => Err(Errno::NOMEM),
        Some(len) if len == 0 || !start.is_multiple_of(PAGE) => Err(Errno::INVAL),
        Some(len) => Ok(Window { start, len }),
    }
}

/// Lets the guest free a mapping that the host has unmapped, with any pages of an arena within it.
fn unmap(session: &Session, copies: &mut Copies, id: u64) {
    // Send the tool's last writes first. The pages must not be read after they are freed.
    let _ = session.send_writes(copies, Scope::All);
    let parts = copies.all.values().filter(|copy| copy.map.arena == id).map(|copy| copy.map.id);
    for id in parts.chain([id]).collect::<Vec<_>>() {
        copies.all.remove(&id);
        // SAFETY: only the copy pointed there.
        unsafe { session.table().unmap_shim_window(id) };
        session.attachment().lease.unpin(id);
        let _ = session.call(Op::Unmap(id));
    }
    session.update_copy_flags(copies);
}

fn shape_of(object: &Object, offset: usize) -> Result<Shape> {
    Ok(match (object.kind(), object.subtype, offset) {
        (Kind::Perf, _, 0) => Shape::PerfRing,
        (Kind::Perf, ..) => {
            let why = "cannot map a perf AUX area from the guest. Run this tool in the guest.";
            return Err(fail(Errno::OPNOTSUPP, why));
        }
        (Kind::Map, map_type::RINGBUF, PAGE) => Shape::Ring,
        (Kind::Map, map_type::USER_RINGBUF, PAGE) => Shape::UserRing,
        (Kind::Map, ..) => Shape::Plain,
        _ => return Err(Errno::NODEV),
    })
}

fn map(args: &Args) -> Result<i64> {
    let (session, fd, flags) = (current::session()?, args[4] as i32, args[3] as i32);
    let object = with_description(&session, fd, |description| description.object)?;
    if object.kind() == Kind::File {
        return files::map(args);
    }
    let shape = shape_of(&object, args[5] as usize)?;
    if matches!(shape, Shape::Ring | Shape::PerfRing) {
        path_routing::advance_stage(Stage::ReadingEvents);
    }
    let is_fixed = flags & libc::MAP_FIXED != 0;
    let len = pages(if is_fixed { args[0] } else { 0 }, args[1])?.len;

    let mut copies = session.lock_copies()?;
    let (id, tool, replaced) = {
        let mut table = session.table();
        let placement = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
        let flags =
            MapFlags::from_bits_retain(placement as u32) | MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a fixed address is the tool's own choice.
        let start =
            unsafe { mm::mmap_anonymous(args[0] as *mut _, len, ProtFlags::empty(), flags)? };
        let tool = Window { start: start as usize, len };
        (table.next_id(), tool, table.remove_range(tool))
    };
    replaced.iter().for_each(|mapping| unmap(&session, &mut copies, mapping.id));
    let (offset, prot, flags, shape) = (args[5], args[2] as u32, flags as u32, shape.into());
    let map = Map { id, fd, offset, len: len as u64, prot, flags, shape, ..Map::default() };
    let filled = match object.subtype {
        map_type::ARENA if object.kind() == Kind::Map => arena::map(&session, map, tool),
        _ => fill(&session, &mut copies, map, object, tool),
    };
    if let Err(errno) = filled {
        session.table().remove_range(tool);
        // SAFETY: the tool has not been given the address.
        let _ = unsafe { mm::munmap(tool.start as *mut _, len) };
        unmap(&session, &mut copies, id);
        return Err(errno);
    }

    // Without wake-ups, a burst would fill a ring before the event thread next refreshes its copy.
    let wants_watch = copies.any_needs_updates() || session.table().tool_waits;
    drop(copies);
    if wants_watch {
        waits::watch(&session, Some(fd))?;
    }
    Ok(tool.start as i64)
}

/// Makes the reserved range `tool` show the guest's memory.
fn fill(
    session: &Session,
    copies: &mut Copies,
    map: Map,
    object: Object,
    tool: Window,
) -> Result<()> {
    let distinct_len = match map.shape() {
        Shape::Ring | Shape::UserRing => PAGE + object.max_entries as usize,
        Shape::Plain | Shape::PerfRing => tool.len,
    };
    let copy = MappingCopy::new(map, object, HostCopy::new(distinct_len)?);
    let view = copy.host.view(tool, map.shape(), copy.is_writable());
    // SAFETY: the range is reserved for this mapping, and the copy is kept below.
    unsafe { view.show()? };
    copies.all.insert(map.id, copy);
    session.table().add_mapping(&map, tool, Some(view));

    let attachment = session.attachment();
    session.find_source(copies, map.id, &attachment, |copy, extents| {
        let mut table = session.table();
        map_guest_pages(&mut table, attachment.generation, copy, view, extents).inspect_err(|_| {
            // SAFETY: as above, and no source points into the window.
            unsafe {
                table.unmap_shim_window(map.id);
                let _ = view.show();
            }
        })
    })
}

/// Maps the pages that the tool may write to for the shim, and the others for the tool.
fn map_guest_pages(
    table: &mut Table,
    generation: u64,
    copy: &MappingCopy,
    view: View,
    mut extents: Vec<Extent>,
) -> Result<Source> {
    let (id, is_perf) = (copy.map.id, view.shape == Shape::PerfRing);
    let mut source = Source::Direct;
    if view.writable {
        let (ram, len) = (table.ram_file(generation)?, if is_perf { PAGE } else { view.tool.len });
        // SAFETY: no fixed address.
        let pages =
            unsafe { Window::map(ram, extents.iter().copied(), None, len, ProtFlags::READ)? };
        table.shim_windows.insert(id, pages);
        // SAFETY: it stays mapped until the copy has another source or is removed, and is only read.
        source = Source::Mapped(unsafe { memory_of(pages) });
        if !is_perf {
            return Ok(source);
        }
    }
    // A ring's data is mapped twice in a row.
    if let (Shape::Ring | Shape::UserRing, Some(&first)) = (view.shape, extents.first()) {
        let (count, page) = (extents.len(), PAGE as u64);
        if first.len > page {
            extents.push(Extent { offset: first.offset + page, len: first.len - page });
        }
        extents.extend_from_within(1..count);
    }
    let vma_count = extents.len() + 1;
    if vma_count + table.mappings.iter().map(|mapping| mapping.vma_count).sum::<usize>() > MAX_VMAS
    {
        return Err(Errno::NOMEM);
    }
    let Window { start, len } = view.tool;
    // SAFETY: the range is reserved for this mapping.
    unsafe {
        Window::map(table.ram_file(generation)?, extents, Some(start), len, ProtFlags::READ)?;
        view.writable.then(|| view.show_first_page()).transpose()?;
    }
    let is_ours = |mapping: &&mut Mapping| mapping.id == id;
    table.mappings.iter_mut().filter(is_ours).for_each(|mapping| mapping.vma_count = vma_count);
    Ok(source)
}
