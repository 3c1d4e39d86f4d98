//! Linux on x86-64: VMCOREINFO leads to kallsyms, kallsyms to BTF, and BTF to every offset.

mod btf;
mod discover;
mod error;
mod kallsyms;
mod log;
pub(crate) mod mailbox;
mod meter;
mod offsets;
mod pages;
mod processes;
mod survey;
mod vmcoreinfo;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

pub use btf::Btf;
pub(crate) use discover::discover;
pub use kallsyms::Symbols;
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_walk::pages::Pages;
use yagura_walk::tasks::{self, Tasks};
use yagura_walk::{AddressMap, Kernel, Memory};

use crate::query::Query;
use crate::{
    Error, GuestOs, Meter, PageOwners, PageUsage, ProcessControl, ProcessMemory, Processes, Result,
    SystemLog,
};

const NAME: &str = "Linux";

/// The most memory that one answer may take up, so that a guest cannot exhaust the host's.
const MAX_BYTES: usize = 32 << 20;

/// One boot of a Linux kernel.
pub struct Linux {
    ram: Arc<GuestRam>,
    release: String,
    map: AddressMap,
    signature: discover::BootSignature,
    /// VMCOREINFO's offset in the RAM file.
    hint: u64,
    /// The address of `max_pfn`, which grows when memory is hot-plugged.
    max_pfn: u64,
    /// The virtual ranges in which the kernel has code.
    code: [Range<u64>; 2],
    /// Whether the kernel poisons free pages, and complains if the pattern has changed.
    poisons_free_pages: bool,
    // Separate results, so that a field that is missing for one kind of query leaves the others
    // working.
    tasks: Result<tasks::Offsets>,
    pages: Result<yagura_walk::pages::Offsets>,
    log: Result<yagura_walk::log::Offsets>,
    signaller: Result<mailbox::Signaller>,
}

/// A Linux kernel's address map, symbols and types.
pub struct Description {
    pub map: AddressMap,
    pub symbols: Symbols,
    /// For [`Btf::parse`].
    pub btf: Vec<u8>,
}

/// Counts the memory that an answer uses.
#[derive(Default)]
struct Budget(usize);

impl Budget {
    fn charge(&mut self, bytes: usize) -> bool {
        self.0 += bytes;
        self.0 <= MAX_BYTES
    }

    fn check(&self, what: &'static str) -> Result<()> {
        if self.0 <= MAX_BYTES { Ok(()) } else { Err(Error::TooMany(what)) }
    }
}

impl Linux {
    /// Refuses any other system. The error says that `purpose` needs Linux.
    pub fn require(os: Arc<dyn GuestOs>, purpose: &'static str) -> Result<Arc<Self>> {
        let system = os.name();
        let os: Arc<dyn Any + Send + Sync> = os;
        os.downcast().map_err(|_| Error::WrongSystem { purpose, needed: NAME, system })
    }

    pub fn describe(&self, deadline: Instant) -> Result<Description> {
        self.signature.describe(&self.kernel(&Query::new(&self.ram, deadline)))
    }

    fn kernel<'a, M: Memory>(&self, memory: &'a M) -> Kernel<'a, M> {
        Kernel { memory, map: self.map }
    }

    fn tasks<'a>(&'a self, memory: &'a Query<'a>) -> Result<Tasks<'a, Query<'a>>> {
        Ok(Tasks {
            kernel: self.kernel(memory),
            offsets: self.tasks.as_ref().map_err(Clone::clone)?,
        })
    }

    fn page_walker<'a, M: Memory>(
        &'a self,
        memory: &'a M,
        code: &'a [Range<u64>],
    ) -> Result<Pages<'a, M>> {
        Ok(Pages::new(self.kernel(memory), self.pages.as_ref().map_err(Clone::clone)?, code))
    }
}

impl GuestOs for Linux {
    fn name(&self) -> &'static str {
        NAME
    }

    fn release(&self) -> &str {
        &self.release
    }

    fn hint(&self) -> u64 {
        self.hint
    }

    // Neither of these two methods loops, so they need no deadline.
    fn is_current(&self) -> bool {
        self.signature.is_current(&self.kernel(&Query::new(&self.ram, Instant::now())))
    }

    fn runs_on(&self, page_tables: GuestAddress) -> bool {
        let memory = Query::new(&self.ram, Instant::now());
        discover::maps_text(&self.kernel(&memory), page_tables.0, self.code[0].start)
    }

    fn processes(&self) -> Result<&dyn Processes> {
        Ok(self)
    }

    fn process_memory(&self) -> Result<&dyn ProcessMemory> {
        Ok(self)
    }

    fn page_usage(&self) -> Result<&dyn PageUsage> {
        Ok(self)
    }

    fn page_owners(self: Arc<Self>) -> Result<Arc<dyn PageOwners>> {
        Ok(self)
    }

    fn log(&self) -> Result<&dyn SystemLog> {
        Ok(self)
    }

    fn meter(self: Arc<Self>) -> Result<Box<dyn Meter>> {
        Ok(Box::new(meter::LinuxMeter::new(self)))
    }

    fn process_control(&self) -> Result<&dyn ProcessControl> {
        Ok(self)
    }
}
