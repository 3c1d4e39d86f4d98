//! VMs that another program has started and still owns: libvirt, or whatever started a QEMU with a
//! QMP socket.
//!
//! Their RAM file is a symlink to QEMU's own descriptor. If their RAM is not shared, QEMU's process
//! memory is read instead. Their resets cannot be deferred, since libvirt would take that for a
//! power-off. Their consoles are left alone.

pub mod domains;
pub mod follow;
mod request;

pub use request::{adopt, find, forget, handle_request, name_of, undo};
