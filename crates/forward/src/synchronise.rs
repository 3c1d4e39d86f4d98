//! Keeps a session's copies up to date, and gives each copy its source.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use yagura_guest_ram::Extent;
use yagura_wire::PAGE;
use yagura_wire::frame::FrameError;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Map, Request, Response, Shape};

use crate::attachment::Attachment;
use crate::copies::{Copies, MappingCopy, Scope, Source};
use crate::lease::LeaseError;
use crate::report::print_message;
use crate::session::Session;
use crate::settings::settings;
use crate::{Result, check_errno, lock};

/// A pin's request to the daemon must stay below its limit on messages.
const MAX_RUNS: usize = 80_000;

impl Session {
    /// Locks the copies, and gives them new sources if the session has been resumed.
    #[inline]
    pub fn lock_copies(&self) -> Result<MutexGuard<'_, Copies>> {
        let mut copies = lock(&self.copies);
        self.renew_sources(&mut copies).map(|()| copies)
    }

    /// The same, unless another thread has them.
    pub fn try_lock_copies(&self) -> Result<Option<MutexGuard<'_, Copies>>> {
        let Ok(mut copies) = self.copies.try_lock() else { return Ok(None) };
        self.renew_sources(&mut copies).map(|()| Some(copies))
    }

    #[inline]
    fn renew_sources(&self, copies: &mut Copies) -> Result<()> {
        self.check()?;
        while copies.generation != self.generation() {
            let attachment = self.attachment();
            self.check()?;
            let is_stale = |(&id, copy): (&u64, &MappingCopy)| {
                copy.is_stale(attachment.generation).then_some(id)
            };
            for id in copies.all.iter().filter_map(is_stale).collect::<Vec<_>>() {
                self.find_source(copies, id, &attachment, |_, _| Err(Errno::NOSYS))?;
                // SAFETY: only the copy's old source pointed there.
                unsafe { self.table().unmap_shim_window(id) };
            }
            copies.generation = attachment.generation;
        }
        Ok(())
    }

    /// Has the worker map a copy's memory, or name its frames again, and brings the copy up to date
    /// from the best source there is. `map_pages` may map the guest's pages into this process.
    pub fn find_source(
        &self,
        copies: &mut Copies,
        id: u64,
        attachment: &Attachment,
        map_pages: impl FnOnce(&MappingCopy, Vec<Extent>) -> Result<Source>,
    ) -> Result<()> {
        let copy = copies.all.get_mut(&id).ok_or(Errno::INVAL)?;
        let takes_additions = self.facts.can_add && copy.map.shape() != Shape::UserRing;
        let share = attachment.terms.may_pin
            && (!copy.is_writable() || takes_additions)
            && copy.map.arena == 0;
        let resume_from = copy.is_filled.then(|| copy.head());
        let map = Map { share, exists: copy.is_filled, resume_from, ..copy.map };
        let response = self.call(Op::Map(map))?;
        let consumed = check_errno(response.result)? as u64;

        let has_frames = share && response.frames.is_some();
        let pinned = response.frames.filter(|frames| {
            let pages = frames.runs().map(|(_, count)| count).sum::<u64>();
            has_frames
                && pages == (copy.host.window().len / PAGE) as u64
                && !frames.count.contains(&0)
                && frames.count.len() <= MAX_RUNS
        });
        let extents = pinned.and_then(|frames| {
            let pinned = attachment.lease.pin(id, frames, false);
            if let Err(LeaseError::Denied(why)) = &pinned {
                print_message(format_args!("{}: {why}", settings().vm));
            }
            pinned.ok()
        });
        let source = match extents.map(|extents| map_pages(copy, extents)) {
            Some(Ok(source)) => source,
            Some(Err(_)) if attachment.terms.can_resume => Source::Daemon,
            _ if !has_frames => Source::Relayed,
            _ => {
                attachment.lease.unpin(id);
                check_errno(self.call(Op::Map(Map { share: false, exists: true, ..map }))?.result)?;
                Source::Relayed
            }
        };
        let (is_relayed, len) = (matches!(source, Source::Relayed), copy.host.window().len);
        copy.set_source(source, attachment.generation, consumed);
        self.update_copy_flags(copies);

        // The contents must arrive before the tool reads them, and before its writes are sent. A busy
        // guest always has more, so stop after enough calls to have transferred everything once.
        for _ in 0..=len / PAGE {
            if !is_relayed || !self.send(copies, Request { pull: true, ..Request::default() })?.more
            {
                break;
            }
        }
        self.refresh(copies, Scope::All)?;
        copies.all.entry(id).and_modify(MappingCopy::mark_filled);
        self.wake_event_thread();
        Ok(())
    }

    /// Must be called after a copy is added or removed.
    pub fn update_copy_flags(&self, copies: &Copies) {
        self.has_copies.store(copies.any_needs_updates(), Relaxed);
        self.has_relayed.store(copies.has_relayed(), Relaxed);
    }

    /// Runs an operation that may read or write mapped memory, and synchronises the copies before
    /// and after it. They are not locked meanwhile, since the operation may be slow.
    pub fn call_with_sync(&self, op: Op) -> Result<Response> {
        if !self.has_copies.load(Relaxed) {
            return self.call(op);
        }
        self.send_writes(&mut *self.lock_copies()?, Scope::All)?;
        let response = self.call(op)?;
        self.synchronise(&mut *self.lock_copies()?, Scope::All)?;
        Ok(response)
    }

    /// Sends the tool's writes, runs `op` if there is one, and fetches the guest's writes. That takes
    /// one round trip unless there is much to send.
    pub fn exchange_copies(&self, copies: &mut Copies, op: Option<Op>) -> Result<Response> {
        loop {
            let (push, more) = copies.collect_writes();
            if !more {
                let response =
                    self.send(copies, Request { op, push, pull: copies.has_relayed() })?;
                return self.refresh(copies, Scope::All).map(|_| response);
            }
            self.send(copies, Request { op: None, push, pull: false })?;
        }
    }

    /// Exchanges the copies' changes if the tool has made any within `scope`. Returns whether it has.
    #[inline]
    pub fn send_writes(&self, copies: &mut Copies, scope: Scope) -> Result<bool> {
        match copies.has_writes(scope) {
            true => self.exchange_copies(copies, None).map(|_| true),
            false => Ok(false),
        }
    }

    /// Brings copies up to date, calling the guest only if there is data to send or fetch. Returns
    /// whether anything has changed.
    pub fn synchronise(&self, copies: &mut Copies, scope: Scope) -> Result<bool> {
        if self.send_writes(copies, scope)? {
            return Ok(true);
        }
        let pull = Request { pull: true, ..Request::default() };
        let has_pulled = copies.has_relayed() && !self.send(copies, pull)?.pulled.is_empty();
        Ok(self.refresh(copies, scope)? || has_pulled)
    }

    fn send(&self, copies: &mut Copies, request: Request) -> Result<Response> {
        let response = self.round_trip(&request)?;
        if request.pull {
            copies.apply(&response.pulled).map_err(|_| self.on_invalid_response())?;
            copies.has_backlog = response.more;
            if response.more {
                self.wake_event_thread();
            }
        }
        Ok(response)
    }

    /// Reads the guest's changes from its pages, and returns whether there were any. The guest must
    /// have applied all writes that were collected.
    pub fn refresh(&self, copies: &mut Copies, scope: Scope) -> Result<bool> {
        self.check_pages()?;
        let mut has_changed = copies.refresh_mapped(scope, self.generation());
        if copies.any_through_daemon() {
            let attachment = self.attachment();
            match copies.refresh_through_daemon(scope, attachment.generation, &attachment.lease) {
                Ok(is_new) => has_changed |= is_new,
                Err(error) => self
                    .recover(attachment.generation, FrameError::Io(std::io::Error::other(error)))?,
            }
        }
        self.table().refresh();
        Ok(has_changed)
    }
}
