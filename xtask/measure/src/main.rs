//! Measurements for `cargo xtask bench`. Each result is printed as a line with a name and a value.
//! Times are in seconds.

mod faults;
mod introspect;
mod isolation;
mod page_in;
mod store;

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use yagura_guest_ram::{Extent, GuestAddress, GuestRam, Region};

#[derive(Parser)]
enum Task {
    /// Time listing the processes in guest RAM files, as `yagura ps` does
    Walk {
        /// Guest RAM files
        rams: Vec<PathBuf>,
    },
    /// Time finding free pages, classifying the other pages under each protection policy, and
    /// encrypting a page
    Classify {
        /// Guest RAM file
        ram: PathBuf,
        /// Protection policy files
        policies: Vec<PathBuf>,
    },
    /// Create a RAM file as `yagura vm start` does, print its path, and wait
    RamFile {
        /// Size of the file in MiB
        mib: u64,
    },
    /// Time the watch monitor at each isolation level
    Isolation {
        /// Path of the yagura binary
        yagura: PathBuf,
        /// Guest RAM file
        ram: PathBuf,
    },
    /// Time a page-in, a bare userfaultfd fault, and a bare TCP round trip that fetches a page
    PageIn {
        /// ADDRESS:PORT of a page store
        store: String,
        /// Certificate file, from `yagura enrol`
        identity: PathBuf,
    },
    /// Run the server for the TCP round trip that page-in measures
    Echo,
    /// Time faults on pages that are missing from a QEMU's RAM file
    Faults {
        /// PID of the QEMU process
        qemu: i32,
        /// Guest RAM file
        ram: PathBuf,
    },
    /// Run a page store that encrypts pages with its own key
    Store {
        /// Certificate file, from `yagura enrol`
        identity: PathBuf,
        /// Directory for the stored pages
        dir: PathBuf,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Walk { rams } => introspect::walk(&rams),
        Task::Classify { ram, policies } => introspect::classify(&ram, &policies),
        Task::RamFile { mib } => hold_ram_file(mib),
        Task::Isolation { yagura, ram } => isolation::run(&yagura, &ram),
        Task::PageIn { store, identity } => page_in::run(&store, &identity),
        Task::Echo => page_in::echo(),
        Task::Faults { qemu, ram } => faults::run(qemu, &ram),
        Task::Store { identity, dir } => store::serve(&identity, &dir),
    }
}

fn hold_ram_file(mib: u64) -> Result<()> {
    let file = yagura_guest_ram::create_huge_file(mib << 20, [])?;
    println!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    loop {
        std::thread::park();
    }
}

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(600)
}

/// Opens the RAM file of a guest with QEMU's `pc` memory layout.
fn inspect(path: &Path) -> Result<GuestRam> {
    const GIB: u64 = 1 << 30;
    let len = path.metadata()?.len();
    let region =
        |start, offset, len| Region { start: GuestAddress(start), extent: Extent { offset, len } };
    let regions = match len < 7 * GIB / 2 {
        true => vec![region(0, 0, len)],
        false => vec![region(0, 0, 3 * GIB), region(4 * GIB, 3 * GIB, len - 3 * GIB)],
    };
    Ok(GuestRam::inspect(path, regions)?)
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}
