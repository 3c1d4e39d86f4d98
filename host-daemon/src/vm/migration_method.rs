//! How a VM's memory would be read in a migration, and what would keep it from migrating.

use std::path::Path;

use yagura_vmm::{Accel, DeviceInventory};

use crate::host::error::Error;
use crate::host::preflight;
use crate::vm::record::Record;

pub struct Method {
    /// Whether the pages come from the hypervisor's own stream. Otherwise the daemon tracks and reads
    /// the RAM file itself, which is faster, and is the only way for a VM that is split or that Yagura
    /// has started.
    pub is_streamed: bool,
    /// Whether that stream can lack writes. Before 9.0, QEMU's emulator goes on writing through the
    /// entries in its TLB after it has cleared their pages' dirty bits.
    pub misses_writes: bool,
    pub migration_obstacle: Option<String>,
    /// What else would keep it from being split.
    pub split_obstacle: Option<String>,
}

impl Method {
    /// `ram_file` is only read if the VM's RAM is one shared file.
    pub fn of(
        record: &Record,
        ram_file: &Path,
        inventory: &DeviceInventory,
        has_dimms: bool,
    ) -> Result<Self, Error> {
        let is_domain = record.adopted.is_some();
        let dimms = has_dimms.then(|| "it has a DIMM, whose memory cannot be paged".to_owned());
        let unpageable = inventory.tracking_blocker.clone().or(dimms);
        let untrackable = match record.unshared() {
            Some(why) => Some(why.to_string()),
            None => unpageable.clone().or(preflight::ram_dir_obstacle(ram_file, false)?),
        };
        let untrackable = untrackable.or((!inventory.can_leave_out_ram).then(|| {
            "it has a second shared memory back end, whose contents would not be migrated".into()
        }));
        let is_streamed = untrackable.is_some() && is_domain && record.split.is_none();
        let untrackable = untrackable.filter(|_| !is_streamed).map(|why| match is_domain {
            true => format!("{why}. Run `yagura unsplit` first"),
            false => why,
        });
        let misses_writes = is_streamed && record.accel == Accel::Tcg && inventory.version < (9, 0);
        let unchecked = (misses_writes && has_dimms).then(|| {
            "it has a DIMM, and QEMU's emulator before 9.0 can lose writes to that in a migration".into()
        });
        // A split removes that setting from a domain.
        let resident = inventory.residency_setting.filter(|_| !is_domain);
        Ok(Self {
            is_streamed,
            misses_writes,
            migration_obstacle: inventory.migration_blocker.clone().or(untrackable).or(unchecked),
            split_obstacle: unpageable
                .or(resident.map(|setting| format!("{setting} keeps all of its memory resident"))),
        })
    }
}
