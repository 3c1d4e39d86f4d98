//! BPF arenas: sparse memory whose pointers mean the same to the tool and to its programs.
//!
//! An arena has the same address in the tool and in its worker. Reading one of its pages in the guest
//! allocates that page, so the worker cannot simply scan it. Instead the tool's range starts empty, and
//! each page becomes a copy of its own when the tool first touches it, which would have allocated it
//! in the guest too.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use linux_raw_sys::general::{
    UFFD_API, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_MISSING, uffd_msg, uffdio_api,
    uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WAKE};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MprotectFlags, UserfaultfdFlags};
use yagura_guest_ram::Window;
use yagura_wire::PAGE;
use yagura_wire::session::request::Op;
use yagura_wire::session::{Map, Object, Shape};
use yagura_wire::tables::u64_at;

use crate::copies::MappingCopy;
use crate::host_copy::HostCopy;
use crate::owners::ShimFd;
use crate::report::fail;
use crate::session::Session;
use crate::{Result, check_errno, event_thread, host_syscall};

/// Makes the reserved range `tool` an arena's mapping.
pub fn map(session: &Arc<Session>, map: Map, tool: Window) -> Result<()> {
    session.require_current_proxy("map a BPF arena")?;
    let faults = watch_faults(tool).map_err(|errno| {
        fail(
            errno,
            format!("cannot map a BPF arena, which needs userfaultfd() on the host: {errno}"),
        )
    })?;
    check_errno(session.call(Op::Map(Map { address: tool.start as u64, ..map }))?.result)?;
    session.table().add_mapping(&map, tool, None);
    let session = session.clone();
    let serve = move || while handle_fault(&session, &faults, &map, tool).is_ok() {};
    event_thread::spawn(serve).map_err(|_| Errno::NOMEM)
}

fn ioctl<T>(faults: &ShimFd, request: u32, mut argument: T) -> Result<i64> {
    let fd = std::os::fd::AsFd::as_fd(faults).as_raw_fd();
    // SAFETY: each caller passes the structure that its request takes.
    unsafe {
        host_syscall(
            libc::SYS_ioctl,
            [fd as u64, request.into(), &raw mut argument as u64, 0, 0, 0],
        )
    }
}

fn watch_faults(tool: Window) -> Result<ShimFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    // SAFETY: the range is reserved for the arena, and only its faults are handled.
    let faults = unsafe {
        mm::mprotect(tool.start as *mut _, tool.len, MprotectFlags::READ | MprotectFlags::WRITE)?;
        mm::madvise(tool.start as *mut _, tool.len, Advice::LinuxDontFork)?;
        ShimFd::new(mm::userfaultfd(flags)?)?
    };
    ioctl(&faults, UFFDIO_API, uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 })?;
    let range = uffdio_range { start: tool.start as u64, len: tool.len as u64 };
    let mode = UFFDIO_REGISTER_MODE_MISSING.into();
    ioctl(&faults, UFFDIO_REGISTER, uffdio_register { range, mode, ioctls: 0 }).map(|_| faults)
}

/// Waits for one fault. A page that the guest cannot provide gives the tool SIGSEGV, as it would there.
fn handle_fault(session: &Session, faults: &ShimFd, arena: &Map, tool: Window) -> Result<()> {
    let mut message = [0; size_of::<uffd_msg>()];
    rustix::io::read(faults, &mut message)?;
    let page = Window { start: u64_at(&message, 16) as usize / PAGE * PAGE, len: PAGE };
    let offset = page.start.wrapping_sub(tool.start) as u64;
    if copy_page(session, arena, offset, page).is_err() && session.table().overlaps(page) {
        // SAFETY: the page is the arena's.
        unsafe { mm::mprotect(page.start as *mut _, PAGE, MprotectFlags::empty())? };
    }
    ioctl(faults, UFFDIO_WAKE, uffdio_range { start: page.start as u64, len: PAGE as u64 })
        .map(drop)
}

fn copy_page(session: &Session, arena: &Map, offset: u64, page: Window) -> Result<()> {
    let mut copies = session.lock_copies()?;
    if copies.all.values().any(|copy| (copy.map.arena, copy.map.offset) == (arena.id, offset)) {
        return Ok(());
    }
    let id = session.table().next_id();
    let map = Map { id, arena: arena.id, offset, len: PAGE as u64, ..*arena };
    let copy = MappingCopy::new(map, Object::default(), HostCopy::new(PAGE)?);
    let view = copy.host.view(page, Shape::Plain, copy.is_writable());
    copies.all.insert(id, copy);
    let found =
        session.find_source(&mut copies, id, &session.attachment(), |_, _| Err(Errno::NOSYS));
    let table = session.table();
    match found {
        // SAFETY: the page is still the arena's, since the table has it.
        Ok(()) if table.mappings.iter().any(|mapping| mapping.id == arena.id) => unsafe {
            view.show()
        },
        _ => {
            copies.all.remove(&id);
            Err(Errno::FAULT)
        }
    }
}
