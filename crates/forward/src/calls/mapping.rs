//! mmap() of rings and arrays: the guest's own pages where possible, but only to read. Else a copy.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::ProtFlags;
use yagura_guest_ram::{Extent, Window};
use yagura_wire::PAGE;
use yagura_wire::mirror::Shared;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Frames, Kind, Map, Object, Shape};
use yagura_wire::tables::bpf::map_type;

use super::{files, inspect, waits};
use crate::copies::{Content, Scope};
use crate::owners::is_guest;
use crate::report::fail;
use crate::session::{Line, Session, UNREACHABLE, in_borrowed_memory};
use crate::table::{Mapping, Table};
use crate::view::{self, Stage};
use crate::{Args, Result, checked, memory, on_host};

/// How many memory areas guest pages may take up, of the 65,530 that a process gets by default.
const MOST_AREAS: usize = 48_000;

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
    let (session, range) = (Session::existing()?, pages(args[0], args[1]).ok()?);
    let mut table = session.table();
    if !table.overlaps(range) {
        return None;
    }
    if number == libc::SYS_mprotect {
        let refusal = "a mapping of guest memory cannot be made writable afterwards";
        return table.has_guest_pages(range).then(|| Err(fail(Errno::ACCESS, refusal)));
    }
    if number == libc::SYS_mremap {
        return Some(Err(fail(Errno::INVAL, "a mapping of guest memory cannot be moved")));
    }
    // SAFETY: the tool's own call. The table stays locked until it has forgotten the range.
    let outcome = unsafe { on_host(number, *args) };
    let gone = if outcome.is_ok() { table.carve(range) } else { Vec::new() };
    drop(table);
    if let Ok(mut line) = session.line() {
        release(&session, &mut line, gone);
    }
    Some(outcome)
}

/// Before the process ends or forks: a pinned map outlives it, and a child reads the guest's anew.
pub fn flush() {
    let has_copies = |session: &Arc<Session>| {
        session.has_copies.load(Ordering::Relaxed) && !in_borrowed_memory()
    };
    let Some(session) = Session::existing().filter(has_copies) else { return };
    // Another thread's slow call must not hold that up for long.
    let deadline = Instant::now() + Duration::from_secs(2);
    while !session.is_lost() && Instant::now() < deadline {
        let Some(mut line) = session.idle_line() else {
            std::thread::sleep(Duration::from_micros(100));
            continue;
        };
        if line.copies.has_writes(Scope::All) {
            let _ = session.call_in_step(&mut line, None);
        }
        return;
    }
}

/// Whether a range holds guest memory, as far as can be told without waiting.
pub fn is_known_guest_range(start: u64, len: u64) -> bool {
    pages(start, len).is_ok_and(|range| Session::peek(|table| table.overlaps(range)) == Some(true))
}

fn pages(start: u64, len: u64) -> Result<Window> {
    let (start, len) = (start as usize, (len as usize).checked_next_multiple_of(PAGE));
    match len.filter(|len| start.checked_add(*len).is_some()) {
        None => Err(Errno::NOMEM),
        Some(len) if len == 0 || !start.is_multiple_of(PAGE) => Err(Errno::INVAL),
        Some(len) => Ok(Window { start, len }),
    }
}

/// Lets the guest free mappings that are gone from the host.
fn release(session: &Session, line: &mut Line, gone: Vec<Mapping>) {
    for mapping in gone {
        unmap(session, line, mapping.id);
    }
}

fn unmap(session: &Session, line: &mut Line, id: u64) {
    // The tool's last writes go first, and the pages must not be read after they are freed.
    if line.copies.has_writes(Scope::All) {
        let _ = session.call_in_step(line, None);
    }
    drop_copy(session, line, id);
    let _ = session.call(line, Op::Unmap(id));
}

fn drop_copy(session: &Session, line: &mut Line, id: u64) {
    line.copies.remove(id);
    session.note_copies(line);
    if let Some(window) = session.table().own.remove(&id) {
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
struct Plan {
    map: Map,
    object: Object,
    fixed: Option<usize>,
    len: usize,
}

fn map(args: &Args) -> Result<i64> {
    let (session, fd, flags) = (Session::get()?, args[4] as i32, args[3] as i32);
    let object = inspect(&session, fd, |description| description.object)?;
    let shape = match (object.kind(), object.subtype, args[5] as usize) {
        (Kind::Perf, _, 0) => Shape::PerfRing,
        (Kind::Perf, ..) | (Kind::Map, map_type::ARENA, _) => {
            return Err(fail(Errno::OPNOTSUPP, "arenas and perf AUX areas cannot be mapped"));
        }
        (Kind::Map, map_type::RINGBUF, PAGE) => Shape::Ring,
        (Kind::Map, map_type::USER_RINGBUF, PAGE) => Shape::UserRing,
        (Kind::Map, ..) => Shape::Plain,
        (Kind::File, ..) => return files::map(args),
        _ => return Err(Errno::NODEV),
    };
    if matches!(shape, Shape::Ring | Shape::PerfRing) {
        view::reach(Stage::Listening);
    }
    let fixed = (flags & libc::MAP_FIXED != 0).then_some(args[0] as usize);
    let len = pages(fixed.unwrap_or(0) as u64, args[1])?.len;

    let mut line = session.line()?;
    let (id, share) = {
        let mut table = session.table();
        let is_written = args[2] as i32 & libc::PROT_WRITE != 0;
        let can_share = !is_written || session.facts.can_add && shape != Shape::UserRing;
        (table.fresh_id(), table.ram.is_some() && can_share)
    };
    let (offset, prot, flags) = (args[5], args[2] as u32, flags as u32);
    let (shape, fall_back) = (shape.into(), false);
    let map = Map { id, fd, offset, len: len as u64, prot, flags, shape, share, fall_back };
    let plan = Plan { map, object, fixed, len };
    let response = session.call(&mut line, Op::Map(map))?;
    checked(response.result)?;

    let mut replaced = Vec::new();
    let placed = match response
        .frames
        .filter(|_| share)
        .map(|frames| plan.share(&session, &mut line, frames, &mut replaced))
    {
        Some(Ok(start)) => Ok(start),
        Some(Err(_)) => {
            drop_copy(&session, &mut line, id);
            let again = Op::Map(Map { share: false, fall_back: true, ..map });
            checked(session.call(&mut line, again)?.result)
                .and_then(|_| plan.copy(&session, &mut line, &mut replaced))
        }
        None => plan.copy(&session, &mut line, &mut replaced),
    };
    release(&session, &mut line, replaced);
    let start = placed.inspect_err(|_| unmap(&session, &mut line, id))?;

    // Without wake-ups, a burst would fill a ring before the pump next looks at its copy.
    let wants_watch = !line.copies.is_empty() || session.table().waits;
    drop(line);
    if wants_watch {
        waits::watch(&session, Some(fd))?;
    }
    Ok(start as i64)
}

impl Plan {
    fn writable(&self) -> bool {
        self.map.prot as i32 & libc::PROT_WRITE != 0
    }

    /// How many different bytes there are behind the mapping.
    fn distinct_len(&self) -> usize {
        match self.map.shape() {
            Shape::Ring | Shape::UserRing => PAGE + self.object.max_entries as usize,
            _ => self.len,
        }
    }

    /// The extents in the order that they are mapped: a ring's data comes round twice.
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
        line: &mut Line,
        frames: Frames,
        gone: &mut Vec<Mapping>,
    ) -> Result<usize> {
        let pages = frames.runs().map(|(_, count)| count).sum::<u64>();
        let whole = pages == (self.distinct_len() / PAGE) as u64 && !frames.count.contains(&0);
        if !whole || frames.count.len() > MOST_AREAS {
            return Err(Errno::INVAL);
        }
        let extents = self.unrolled(session.pin(self.map.id, frames, false)?);
        let mut table = session.table();
        let areas = extents.len();
        if areas + table.mappings.iter().map(|mapping| mapping.areas).sum::<usize>() > MOST_AREAS {
            return Err(Errno::NOMEM);
        }
        let ram = table.ram.take().ok_or(UNREACHABLE)?;
        let placed = match self.writable() {
            true => self.share_writable(&mut table, line, ram.as_fd(), extents, gone),
            false => self.place(&mut table, (ram.as_fd(), false), extents, areas, gone),
        };
        table.ram = Some(ram);
        session.note_copies(line);
        session.nudge_pump();
        placed
    }

    /// Gives the tool a copy of the part that it may write.
    fn share_writable(
        &self,
        table: &mut Table,
        line: &mut Line,
        ram: BorrowedFd,
        extents: Vec<Extent>,
        gone: &mut Vec<Mapping>,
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
        table.own.insert(self.map.id, pages);
        let start = NonNull::new(pages.start as *mut u8).ok_or(Errno::NOMEM)?;
        // SAFETY: it stays mapped until the copy is removed, and is only read.
        let file =
            line.copies.add_shared(self.map.id, unsafe { Shared::new(start, len) }, content)?;
        let whole = vec![Extent { offset: 0, len: len as u64 }];
        if self.map.shape() != Shape::PerfRing {
            return self.place(table, (file.as_fd(), true), whole, 0, gone);
        }
        let (areas, prot) = (extents.len() + 1, ProtFlags::READ | ProtFlags::WRITE);
        let start = self.place(table, (ram, false), extents, areas, gone)?;
        // SAFETY: it replaces the first page of the mapping that was just made.
        if let Err(errno) = unsafe { Window::map(file.as_fd(), whole, Some(start), PAGE, prot) } {
            table.carve(Window { start, len: self.len });
            // SAFETY: the tool has not been told of it.
            let _ = unsafe { rustix::mm::munmap(start as *mut _, self.len) };
            return Err(errno);
        }
        Ok(start)
    }

    fn copy(&self, session: &Session, line: &mut Line, gone: &mut Vec<Mapping>) -> Result<usize> {
        let len = self.distinct_len();
        let file = line.copies.add_relayed(self.map.id, self.map.shape(), len, self.writable())?;
        // The first contents must be here before the tool looks. A busy guest always has more, so
        // stop once it can have sent everything.
        for _ in 0..=len >> 12 {
            if !session.call_in_step(line, None)?.more {
                break;
            }
        }
        line.copies.start(self.map.id);
        session.note_copies(line);
        session.nudge_pump();
        let extents = self.unrolled(vec![Extent { offset: 0, len: len as u64 }]);
        self.place(&mut session.table(), (file.as_fd(), self.writable()), extents, 0, gone)
    }

    /// Maps the extents for the tool, and records that.
    fn place(
        &self,
        table: &mut Table,
        (file, writable): (BorrowedFd, bool),
        extents: Vec<Extent>,
        areas: usize,
        gone: &mut Vec<Mapping>,
    ) -> Result<usize> {
        if let Some(start) = self.fixed {
            gone.extend(table.carve(Window { start, len: self.len }));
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
        // The kernel does not pass a perf buffer on either.
        let token = table.token(fd).filter(|_| self.map.shape() != Shape::PerfRing);
        table.mappings.push(Mapping {
            id,
            pieces: vec![window],
            areas,
            origin: token.map(|token| (token, again)),
        });
        if let Some(description) = table.get(self.map.fd) {
            match self.map.shape() {
                Shape::PerfRing => description.found_perf_ring(window.start),
                _ if !description.is_ring_buffer() => {}
                Shape::Ring => description.produced = Some(window.start),
                Shape::Plain if self.map.offset == 0 => description.consumed = Some(window.start),
                Shape::Plain | Shape::UserRing => {}
            }
        }
        Ok(window.start)
    }
}
