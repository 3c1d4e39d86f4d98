//! mmap() of rings and arrays. A read-only mapping uses the guest's own pages where possible; any
//! other gets a copy.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::ProtFlags;
use yagura_guest_ram::{Extent, Window};
use yagura_wire::PAGE;
use yagura_wire::mirror::SharedMemory;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Frames, Kind, Map, Object, Shape};
use yagura_wire::tables::bpf::map_type;

use super::{files, waits, with_description};
use crate::copies::{Content, Scope};
use crate::current::{self, is_vfork_child};
use crate::owners::is_guest;
use crate::path_routing::{self, Stage};
use crate::report::fail;
use crate::session::{Connection, Session, UNREACHABLE};
use crate::table::{Mapping, Table};
use crate::{Args, Result, check_errno, host_syscall, memory};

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
        return table.has_guest_pages(range).then(|| Err(fail(Errno::ACCESS, refusal)));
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
    if let Ok(mut connection) = session.lock_connection() {
        release(&session, &mut connection, removed);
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
    while !session.is_lost() && Instant::now() < deadline {
        let Some(mut connection) = session.try_lock_connection() else {
            std::thread::sleep(Duration::from_micros(100));
            continue;
        };
        if connection.copies.has_writes(Scope::All) {
            let _ = session.call_with_sync(&mut connection, None);
        }
        return;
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

/// Lets the guest free mappings that the host has unmapped.
fn release(session: &Session, connection: &mut Connection, removed: Vec<Mapping>) {
    for mapping in removed {
        unmap(session, connection, mapping.id);
    }
}

fn unmap(session: &Session, connection: &mut Connection, id: u64) {
    // Send the tool's last writes first. The pages must not be read after they are freed.
    if connection.copies.has_writes(Scope::All) {
        let _ = session.call_with_sync(connection, None);
    }
    drop_copy(session, connection, id);
    let _ = session.call(connection, Op::Unmap(id));
}

fn drop_copy(session: &Session, connection: &mut Connection, id: u64) {
    connection.copies.remove(id);
    session.update_copy_flags(connection);
    if let Some(window) = session.table().shim_windows.remove(&id) {
        // SAFETY: only the copy pointed there.
        let _ = unsafe { rustix::mm::munmap(window.start as *mut _, window.len) };
    }
    session.lease.unpin(id);
}

/// How much of a mapping of this map is in use, if it is an array.
pub fn array_bytes(map: &Object) -> Option<usize> {
    let value_bytes = (map.value_size as usize).next_multiple_of(8);
    (map.subtype == map_type::ARRAY).then(|| value_bytes.saturating_mul(map.max_entries as usize))
}

/// One mmap() call.
struct MmapRequest {
    map: Map,
    object: Object,
    fixed: Option<usize>,
    len: usize,
}

fn map(args: &Args) -> Result<i64> {
    let (session, fd, flags) = (current::session()?, args[4] as i32, args[3] as i32);
    let object = with_description(&session, fd, |description| description.object)?;
    let shape = match (object.kind(), object.subtype, args[5] as usize) {
        (Kind::Perf, _, 0) => Shape::PerfRing,
        (Kind::Perf, ..) | (Kind::Map, map_type::ARENA, _) => {
            return Err(fail(
                Errno::OPNOTSUPP,
                "cannot map a BPF arena or a perf AUX area from the guest: neither is supported. \
                 Run this tool in the guest.",
            ));
        }
        (Kind::Map, map_type::RINGBUF, PAGE) => Shape::Ring,
        (Kind::Map, map_type::USER_RINGBUF, PAGE) => Shape::UserRing,
        (Kind::Map, ..) => Shape::Plain,
        (Kind::File, ..) => return files::map(args),
        _ => return Err(Errno::NODEV),
    };
    if matches!(shape, Shape::Ring | Shape::PerfRing) {
        path_routing::advance_stage(Stage::ReadingEvents);
    }
    let fixed = (flags & libc::MAP_FIXED != 0).then_some(args[0] as usize);
    let len = pages(fixed.unwrap_or(0) as u64, args[1])?.len;

    let mut connection = session.lock_connection()?;
    let (id, share) = {
        let mut table = session.table();
        let is_written = args[2] as i32 & libc::PROT_WRITE != 0;
        let can_share = !is_written || session.facts.can_add && shape != Shape::UserRing;
        (table.next_id(), table.ram.is_some() && can_share)
    };
    let (offset, prot, flags) = (args[5], args[2] as u32, flags as u32);
    let (shape, fall_back) = (shape.into(), false);
    let map = Map { id, fd, offset, len: len as u64, prot, flags, shape, share, fall_back };
    let request = MmapRequest { map, object, fixed, len };
    let response = session.call(&mut connection, Op::Map(map))?;
    check_errno(response.result)?;

    let mut replaced = Vec::new();
    let placed = match response
        .frames
        .filter(|_| share)
        .map(|frames| request.share(&session, &mut connection, frames, &mut replaced))
    {
        Some(Ok(start)) => Ok(start),
        Some(Err(_)) => {
            drop_copy(&session, &mut connection, id);
            let again = Op::Map(Map { share: false, fall_back: true, ..map });
            check_errno(session.call(&mut connection, again)?.result)
                .and_then(|_| request.copy(&session, &mut connection, &mut replaced))
        }
        None => request.copy(&session, &mut connection, &mut replaced),
    };
    release(&session, &mut connection, replaced);
    let start = placed.inspect_err(|_| unmap(&session, &mut connection, id))?;

    // Without wake-ups, a burst would fill a ring before the event thread next refreshes its copy.
    let wants_watch = !connection.copies.is_empty() || session.table().tool_waits;
    drop(connection);
    if wants_watch {
        waits::watch(&session, Some(fd))?;
    }
    Ok(start as i64)
}

impl MmapRequest {
    fn writable(&self) -> bool {
        self.map.prot as i32 & libc::PROT_WRITE != 0
    }

    /// The size of the memory behind the mapping, counting a ring's data once.
    fn distinct_len(&self) -> usize {
        match self.map.shape() {
            Shape::Ring | Shape::UserRing => PAGE + self.object.max_entries as usize,
            _ => self.len,
        }
    }

    /// The extents in the order in which they are mapped: a ring's data is mapped twice in a row.
    fn unrolled(&self, mut extents: Vec<Extent>) -> Vec<Extent> {
        if let (Shape::Ring | Shape::UserRing, Some(&first)) = (self.map.shape(), extents.first()) {
            let (count, page) = (extents.len(), PAGE as u64);
            if first.len > page {
                extents.push(Extent { offset: first.offset + page, len: first.len - page });
            }
            extents.extend_from_within(1..count);
        }
        extents
    }

    fn share(
        &self,
        session: &Session,
        connection: &mut Connection,
        frames: Frames,
        removed: &mut Vec<Mapping>,
    ) -> Result<usize> {
        let pages = frames.runs().map(|(_, count)| count).sum::<u64>();
        let whole = pages == (self.distinct_len() / PAGE) as u64 && !frames.count.contains(&0);
        if !whole || frames.count.len() > MAX_VMAS {
            return Err(Errno::INVAL);
        }
        let extents = self.unrolled(session.pin(self.map.id, frames, false)?);
        let mut table = session.table();
        let vma_count = extents.len();
        if vma_count + table.mappings.iter().map(|mapping| mapping.vma_count).sum::<usize>()
            > MAX_VMAS
        {
            return Err(Errno::NOMEM);
        }
        let ram = table.ram.take().ok_or(UNREACHABLE)?;
        let placed = match self.writable() {
            true => self.share_writable(&mut table, connection, ram.as_fd(), extents, removed),
            false => self.place(&mut table, (ram.as_fd(), false), extents, vma_count, removed),
        };
        table.ram = Some(ram);
        session.update_copy_flags(connection);
        session.wake_event_thread();
        placed
    }

    /// Gives the tool a copy of the part that it may write.
    fn share_writable(
        &self,
        table: &mut Table,
        connection: &mut Connection,
        ram: BorrowedFd,
        extents: Vec<Extent>,
        removed: &mut Vec<Mapping>,
    ) -> Result<usize> {
        let (content, len) = match (self.map.shape(), array_bytes(&self.object)) {
            (Shape::PerfRing, _) => {
                (Content::PerfControl { ring_bytes: (self.len - PAGE).max(PAGE) as u64 }, PAGE)
            }
            (_, Some(bytes)) => {
                (Content::Array { bytes: bytes.saturating_sub(self.map.offset as usize) }, self.len)
            }
            _ => (Content::Position, self.len),
        };
        // SAFETY: no fixed address.
        let pages =
            unsafe { Window::map(ram, extents.iter().copied(), None, len, ProtFlags::READ)? };
        table.shim_windows.insert(self.map.id, pages);
        let start = NonNull::new(pages.start as *mut u8).ok_or(Errno::NOMEM)?;
        // SAFETY: it stays mapped until the copy is removed, and is only read.
        let file = connection.copies.add_shared(
            self.map.id,
            unsafe { SharedMemory::new(start, len) },
            content,
        )?;
        let whole = vec![Extent { offset: 0, len: len as u64 }];
        if self.map.shape() != Shape::PerfRing {
            return self.place(table, (file.as_fd(), true), whole, 0, removed);
        }
        let (vma_count, prot) = (extents.len() + 1, ProtFlags::READ | ProtFlags::WRITE);
        let start = self.place(table, (ram, false), extents, vma_count, removed)?;
        // SAFETY: it replaces the first page of the mapping that was just made.
        if let Err(errno) = unsafe { Window::map(file.as_fd(), whole, Some(start), PAGE, prot) } {
            table.remove_range(Window { start, len: self.len });
            // SAFETY: the tool has not been given the address.
            let _ = unsafe { rustix::mm::munmap(start as *mut _, self.len) };
            return Err(errno);
        }
        Ok(start)
    }

    fn copy(
        &self,
        session: &Session,
        connection: &mut Connection,
        removed: &mut Vec<Mapping>,
    ) -> Result<usize> {
        let len = self.distinct_len();
        let file =
            connection.copies.add_relayed(self.map.id, self.map.shape(), len, self.writable())?;
        // The initial contents must arrive before the tool reads them. A busy guest always has
        // more, so stop after enough calls to have transferred everything once.
        for _ in 0..=len >> 12 {
            if !session.call_with_sync(connection, None)?.more {
                break;
            }
        }
        connection.copies.mark_filled(self.map.id);
        session.update_copy_flags(connection);
        session.wake_event_thread();
        let extents = self.unrolled(vec![Extent { offset: 0, len: len as u64 }]);
        self.place(&mut session.table(), (file.as_fd(), self.writable()), extents, 0, removed)
    }

    /// Maps the extents for the tool, and records that.
    fn place(
        &self,
        table: &mut Table,
        (file, writable): (BorrowedFd, bool),
        extents: Vec<Extent>,
        vma_count: usize,
        removed: &mut Vec<Mapping>,
    ) -> Result<usize> {
        if let Some(start) = self.fixed {
            removed.extend(table.remove_range(Window { start, len: self.len }));
        }
        // Readable at least, since we look at a ring's positions; never executable.
        let prot = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: a fixed address is the tool's own choice.
        let window = unsafe { Window::map(file, extents, self.fixed, self.len, prot)? };
        let Map { id, fd, len, prot, flags, offset, .. } = self.map;
        let again = [
            window.start as u64,
            len,
            prot.into(),
            u64::from(flags) | libc::MAP_FIXED as u64,
            0,
            offset,
        ];
        // The kernel does not let a child inherit a perf buffer either.
        let token = table.token(fd).filter(|_| self.map.shape() != Shape::PerfRing);
        table.mappings.push(Mapping {
            id,
            pieces: vec![window],
            vma_count,
            origin: token.map(|token| (token, again)),
        });
        if let Some(description) = table.get(self.map.fd) {
            match self.map.shape() {
                Shape::PerfRing => description.set_perf_ring(window.start),
                _ if !description.is_ring_buffer() => {}
                Shape::Ring => description.produced = Some(window.start),
                Shape::Plain if self.map.offset == 0 => description.consumed = Some(window.start),
                Shape::Plain | Shape::UserRing => {}
            }
        }
        Ok(window.start)
    }
}
