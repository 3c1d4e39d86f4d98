//! Reads ahead in a guest file that a tool reads in small, consecutive pieces.
//!
//! The worker's file offset is then beyond the tool's. Any other call that depends on the offset first
//! moves it back.

use std::sync::{Arc, Mutex};

use yagura_wire::session::Flow;

use super::{forward, send, with_description};
use crate::marshal::{Marshal, Slot};
use crate::session::Session;
use crate::table::ReadAhead;
use crate::{Args, Result, check_errno, lock, memory};

/// Each read from the guest is this many times as long as the last, up to [`MAX_WINDOW`].
const GROWTH: usize = 8;
/// Small enough that the worker reuses its buffers, instead of faulting in new pages for each read.
const MAX_WINDOW: usize = 96 << 10;
const MAX_BYTES: usize = 1 << 20;

fn state(session: &Session, fd: i32) -> Result<Option<Arc<Mutex<ReadAhead>>>> {
    with_description(session, fd, |description| description.read_ahead.clone())
}

/// Handles a read(), unless its file cannot be read ahead.
pub fn read(session: &Session, &[fd, address, len, ..]: &Args) -> Result<Option<i64>> {
    let Some(state) = state(session, fd as i32)? else { return Ok(None) };
    let (mut state, len, mut done) = (lock(&state), (len as usize).min(MAX_BYTES), 0);
    while done < len {
        if state.taken == state.buffer.len() {
            // A tool that has read to the end, as of a status file, wants fresh data next time.
            if done > 0 && state.window == 0 {
                break;
            }
            match refill(session, &mut state, fd, len - done) {
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
                Ok(()) if state.buffer.is_empty() => break,
                Ok(()) => {}
            }
        }
        let part = &state.buffer[state.taken..];
        let part = &part[..part.len().min(len - done)];
        // SAFETY: within the buffer that the tool passed.
        unsafe { memory::write(address.wrapping_add(done as u64), part)? };
        done += part.len();
        state.taken += part.len();
    }
    Ok(Some(done as i64))
}

fn refill(session: &Session, state: &mut ReadAhead, fd: u64, needed: usize) -> Result<()> {
    let len = needed.max(state.window);
    // The guest's patch is taken as it is, so the buffer needs no real address.
    let mut marshal = Marshal::new(libc::SYS_read, &[fd, 1, len as u64]);
    marshal.buffer(Slot::Argument(1), len as u64, Flow::Counted)?;
    marshal.call.fill = true;
    let mut response = send(session, &marshal)?;
    let count = check_errno(response.result)? as usize;
    state.buffer = response.patches.pop().map(|patch| patch.data).unwrap_or_default();
    state.buffer.resize(count, 0);
    state.taken = 0;
    state.window = if count == len { MAX_WINDOW.min(GROWTH * len) } else { 0 };
    Ok(())
}

/// Discards what was read ahead, and moves the worker's offset back to the tool's.
pub fn rewind(session: &Session, fd: i32) -> Result<()> {
    let Some(state) = state(session, fd)? else { return Ok(()) };
    let mut state = lock(&state);
    let unread = state.buffer.len() - state.taken;
    *state = ReadAhead::default();
    if unread > 0 {
        let args = [fd as u64, unread.wrapping_neg() as u64, libc::SEEK_CUR as u64];
        forward(session, &Marshal::new(libc::SYS_lseek, &args))?;
    }
    Ok(())
}
