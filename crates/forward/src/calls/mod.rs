//! The handlers for each family of system calls.
//!
//! A `route` function returns `None` to leave the call to the host.
//!
//! Each module imports only from the lines below its own, and from the helpers in this file:
//!
//! 1. `bpf`, `perf`, `tickets`
//! 2. `mapping`, `mounts`, `sockets`
//! 3. `files`
//! 4. `cached_files`, `paths`, `signals`
//! 5. `guest_files`
//! 6. `calibration`, `descriptors`, `namespaces`, `privilege`, `process_list`, `read_ahead`, `waits`

pub mod bpf;
pub mod cached_files;
pub mod calibration;
pub mod descriptors;
pub mod files;
pub mod guest_files;
pub mod mapping;
pub mod mounts;
pub mod namespaces;
pub mod paths;
pub mod perf;
pub mod privilege;
pub mod process_list;
pub mod read_ahead;
pub mod signals;
pub mod sockets;
pub mod tickets;
pub mod waits;

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use yagura_wire::FD_LIMIT;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Object, Response};
use yagura_wire::tables::bpf::is_element;

use crate::marshal::Marshal;
use crate::report::fail;
use crate::session::Session;
use crate::table::Description;
use crate::{Result, check_errno};

/// Runs a call in the guest and validates the response, without writing it to the tool's memory.
fn send(session: &Session, marshal: &Marshal) -> Result<Response> {
    let op = Op::Syscall(marshal.call.clone());
    let response = match marshal.call.number.into() {
        // It is quick, so it can share its round trip with the copies.
        libc::SYS_bpf if is_element(marshal.call.args[0] as u32) => {
            session.exchange_copies(&mut *session.lock_copies()?, Some(op))?
        }
        libc::SYS_bpf | libc::SYS_ioctl => session.call_with_sync(op)?,
        _ => session.call(op)?,
    };
    if marshal.is_valid_response(response.result, &response.patches) {
        Ok(response)
    } else {
        Err(session.on_invalid_response())
    }
}

/// Runs a call in the guest, and copies its output to the tool.
fn forward(session: &Session, marshal: &Marshal) -> Result<i64> {
    let response = send(session, marshal)?;
    marshal.write_back(&response.patches)?;
    check_errno(response.result)
}

/// Like [`forward`], for a call that returns a descriptor, which `describe` records.
fn forward_open(
    session: &Session,
    mut marshal: Marshal,
    close_on_exec: bool,
    describe: impl FnOnce(Object) -> Description,
) -> Result<i64> {
    let placeholder = placeholder(close_on_exec)?;
    let fd = within_limit(placeholder.as_raw_fd())?;
    marshal.call.install = Some(fd);
    let response = send(session, &marshal)?;
    let written = marshal.write_back(&response.patches);
    check_errno(response.result)?;
    if let Err(errno) = written {
        session.call(Op::Close(fd))?;
        return Err(errno);
    }
    let description = describe(response.object.unwrap_or_default());
    session.table().insert(placeholder.into_raw_fd(), description);
    Ok(fd.into())
}

/// Creates the placeholder for a guest descriptor, with the lowest free number.
fn placeholder(close_on_exec: bool) -> Result<OwnedFd> {
    let mut flags = EventfdFlags::NONBLOCK;
    flags.set(EventfdFlags::CLOEXEC, close_on_exec);
    eventfd(0, flags)
}

fn within_limit(fd: i32) -> Result<i32> {
    if fd < FD_LIMIT {
        return Ok(fd);
    }
    let why = format!(
        "cannot create a guest file descriptor: its number must be below {FD_LIMIT}. Close some \
         descriptors."
    );
    Err(fail(Errno::MFILE, why))
}

/// The error for a guest descriptor that this process's session does not know.
fn unknown_descriptor() -> Errno {
    fail(
        Errno::BADF,
        "cannot use a guest file descriptor that this process failed to inherit from its parent. \
         Restart the tool.",
    )
}

/// Calls `f` on the description that a guest descriptor refers to.
fn with_description<T>(
    session: &Session,
    fd: i32,
    f: impl FnOnce(&mut Description) -> T,
) -> Result<T> {
    session.table().get(fd).map(f).ok_or_else(unknown_descriptor)
}
