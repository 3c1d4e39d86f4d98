//! mount() and umount() of the kernel's own file systems, which are the guest's.

use rustix::io::Errno;
use yagura_wire::session::request::Op;
use yagura_wire::tables::mounts;

use super::paths;
use crate::report::fail;
use crate::{Args, Result, check_errno, current, memory};

/// The guest mounts a file system only in its usual place. If the tool asks for another, that path
/// stands for the usual one from then on.
pub fn mount(&[_, target, kind, flags, ..]: &Args) -> Result<i64> {
    let changes_a_mount = libc::MS_REMOUNT | libc::MS_BIND | libc::MS_MOVE | libc::MS_PRIVATE;
    let file_system = memory::with_string(kind, mounts::find).ok().flatten();
    let target = paths::absolute(libc::AT_FDCWD, &memory::read_string(target)?);
    let (Some(file_system), Some(target)) =
        (file_system.filter(|_| flags & changes_a_mount == 0), target)
    else {
        let why = "a tool can mount only bpffs, cgroup2, debugfs, securityfs and tracefs, and only \
             on an absolute path. Those are mounted in the guest.";
        return Err(fail(Errno::PERM, why));
    };
    let usual = file_system.places[0];
    // bpftool mounts a bpffs wherever it is asked to pin and finds none.
    if !file_system.has_one_instance && target != usual.as_bytes() {
        let why = format!("a tool cannot mount bpffs anywhere but on {usual}. Pin objects there.");
        return Err(fail(Errno::PERM, why));
    }
    let session = current::session()?;
    session.require_current_proxy("mount file systems")?;
    let number = check_errno(session.call(Op::Mount(file_system.kind.into()))?.result)?;
    let place = file_system.places.get((number as usize).wrapping_sub(1));
    let place = place.ok_or_else(|| session.on_invalid_response())?;
    if target != place.as_bytes() {
        paths::add_alias(target, place.as_bytes());
    }
    Ok(0)
}

/// The file system stays mounted in the guest, whose own programs may have begun to use it.
pub fn unmount(args: &Args) -> Option<Result<i64>> {
    let target = paths::absolute(libc::AT_FDCWD, &memory::read_string(args[0]).ok()?)?;
    (paths::remove_alias(&target) || mounts::is_mount_point(&target)).then_some(Ok(0))
}
