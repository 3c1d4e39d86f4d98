//! Opens a RAM file without a QEMU to report its layout.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use yagura_guest_ram::{Extent, GuestAddress, GuestRam, PAGE, Region};

use crate::{Error, GuestOs, Result, linux};

const GIB: u64 = 1 << 30;

/// Finds the guest OS in a VM's RAM file, or in a copy of one.
pub fn open_file(path: &Path, deadline: Instant) -> Result<Arc<dyn GuestOs>> {
    let len = path.metadata().map_err(|error| Error::Ram(error.to_string()))?.len() / PAGE * PAGE;
    if len == 0 {
        return Err(Error::NoKernel);
    }
    // RAM either has no hole, or stops at the PCI hole of `pc` or q35 and continues at 4 GiB. The
    // first layout that reaches the kernel's own end of RAM is used.
    let breaks = [len, 3 * GIB, 2 * GIB].into_iter().enumerate();
    let layouts = breaks.filter(|&(index, low)| index == 0 || low < len).map(|(_, low)| {
        let region = |start, offset, len| Region {
            start: GuestAddress(start),
            extent: Extent { offset, len },
        };
        let regions = [region(0, 0, low), region(4 * GIB, low, len - low)];
        let regions = regions.into_iter().filter(|region| region.extent.len > 0).collect();
        GuestRam::inspect(path, regions)
            .map(Arc::new)
            .map_err(|error| Error::Ram(error.to_string()))
    });
    linux::discover(&layouts.collect::<Result<Vec<_>>>()?, None, deadline)
}
