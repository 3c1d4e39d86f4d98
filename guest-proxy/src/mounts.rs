//! Mounts the kernel's own file systems for a tool, where the guest has not.

use std::ffi::CStr;

use rustix::io::Errno;
use rustix::mount::MountFlags;
use yagura_wire::session::Response;
use yagura_wire::tables::mounts;

use crate::execute::{answer, refuse};
use crate::options::Options;

/// The result is the number of the place where the file system is mounted, from 1.
pub fn mount(kind: &str, options: &Options) -> Response {
    let Some(file_system) = mounts::find(kind.as_bytes()) else { return answer(Err(Errno::NODEV)) };
    let is_mounted = |place: &&str| {
        rustix::fs::statfs(*place).is_ok_and(|found| found.f_type == file_system.magic)
    };
    if let Some(index) = file_system.places.iter().position(is_mounted) {
        return answer(Ok(index as i64 + 1));
    }
    let place = file_system.places[0];
    if !options.allows(place.as_bytes(), false) {
        let why = format!("the guest proxy does not allow {place}; see its --allow option");
        return refuse(Errno::ACCESS, why);
    }
    // A mount must not cover anything that the guest uses.
    if std::fs::read_dir(place).is_ok_and(|mut entries| entries.next().is_some()) {
        return refuse(Errno::BUSY, format!("cannot mount {kind} on {place}, which is not empty"));
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // As with systemd's own mount, so that only root can reach what tools pin.
    let data: Option<&CStr> = (kind == "bpf").then_some(c"mode=700");
    answer(rustix::mount::mount(kind, place, kind, flags, data).map(|()| 1))
}
