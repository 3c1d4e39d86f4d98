//! Finding the running kernel, and not one that ran before.
//!
//! RAM survives a reboot, so an earlier kernel can still be intact in it, including its VMCOREINFO.
//! The running one is identified by its real-mode trampoline: every boot puts that in the same few
//! pages below 1 MiB, with a page table that leads to its own image.

use std::iter::successors;
use std::sync::Arc;
use std::time::Instant;

use yagura_guest_ram::GuestRam;
use yagura_walk::space::{FRAME, IMAGE_BASE};
use yagura_walk::{AddressMap, Fault, Kernel, Memory, PAGE, PageTables};

use super::btf::Btf;
use super::error::MetadataError;
use super::kallsyms::Symbols;
use super::mailbox::Signaller;
use super::vmcoreinfo::{self, Vmcoreinfo};
use super::{Description, Linux, offsets};
use crate::query::Query;
use crate::{Error, GuestOs, Result};

const MAX_BTF_BYTES: u64 = 64 << 20;

/// The memory contents that stay unchanged for as long as a boot is the running one.
pub struct BootSignature {
    /// Where VMCOREINFO was found, what it said, and the kernel's own pointer to it.
    page: u64,
    contents: Vec<u8>,
    pointer: u64,
    /// The physical address of the trampoline's page table.
    trampoline: u64,
}

impl BootSignature {
    pub fn is_current(&self, kernel: &Kernel<Query>) -> bool {
        let check = || -> yagura_walk::Result<bool> {
            let mut contents = vec![0; self.contents.len()];
            kernel.memory.read(self.page, &mut contents)?;
            let top_entry =
                |table: u64| Ok(kernel.memory.word(table.wrapping_add(511 * 8))? & FRAME);
            Ok(contents == self.contents
                && kernel.physical(kernel.u64(self.pointer, 0)?)? == self.page
                && top_entry(self.trampoline)? == top_entry(kernel.map.tables.root)?)
        };
        check() == Ok(true)
    }

    /// Reads the description again on each call, since it is too large to cache for every VM.
    pub fn describe(&self, kernel: &Kernel<Query>) -> Result<Description> {
        let symbols = Symbols::load(kernel, &Vmcoreinfo::parse(&self.contents))?;
        Ok(Description { map: kernel.map, btf: read_btf(kernel, &symbols)?, symbols })
    }
}

fn read_btf(kernel: &Kernel<Query>, symbols: &Symbols) -> Result<Vec<u8>> {
    let (start, end) =
        symbols.find("__start_BTF").zip(symbols.find("__stop_BTF")).ok_or(MetadataError::NoBtf)?;
    let len = end.checked_sub(start).filter(|&len| len <= MAX_BTF_BYTES);
    let mut btf = vec![0; len.ok_or(MetadataError::BadBtf("its size is out of range"))? as usize];
    kernel.memory.read(kernel.physical(start)?, &mut btf)?;
    Ok(btf)
}

/// Whether the page tables at `cr3` map the kernel's text to the physical address that the kernel
/// expects.
pub fn maps_text(kernel: &Kernel<Query>, cr3: u64, text: u64) -> bool {
    // Under page table isolation, user mode runs on a second table, one page after the kernel's.
    [cr3 & FRAME, cr3 & FRAME & !PAGE].into_iter().any(|root| {
        PageTables { root, ..kernel.map.tables }.translate(kernel.memory, text)
            == kernel.physical(text)
    })
}

/// `layouts` are the ways in which one RAM file might be laid out. `hint` is the file offset to try first.
pub fn discover(
    layouts: &[Arc<GuestRam>],
    hint: Option<u64>,
    deadline: Instant,
) -> Result<Arc<dyn GuestOs>> {
    let file = &layouts[0];
    let (fetching, resident) = (Query::new(file, deadline), Query::resident(file, deadline));
    // Each remote page that is fetched evicts one of the guest's, so those come last.
    let passes = [&resident].into_iter().chain(file.is_paged().then_some(&fetching));
    let search = passes.flat_map(|memory| search_order(layouts).map(move |page| (memory, page)));

    let mut last_error = Error::NoKernel;
    for (memory, offset) in hint.map(|offset| (&fetching, offset)).into_iter().chain(search) {
        memory.tick()?;
        let start = file.address_of(offset).and_then(|page| memory.word(page.0).ok());
        if start != Some(u64::from_le_bytes(*vmcoreinfo::START)) {
            continue;
        }
        // Memory that was plugged in later makes a kernel's RAM end beyond any layout.
        let strict = layouts.iter().map(|ram| (ram, true));
        for (ram, must_fit) in strict.chain(layouts.iter().map(|ram| (ram, false))) {
            match attach(ram, offset, must_fit, deadline) {
                Ok(linux) => {
                    ram.end_sweep();
                    return Ok(Arc::new(linux));
                }
                Err(error @ Error::Fault(Fault::Deadline)) => return Err(error),
                Err(Error::NoKernel) => {}
                Err(error) => last_error = error,
            }
        }
    }
    Err(last_error)
}

/// The file offsets of all touched pages. VMCOREINFO is allocated early, near one end of a zone, so
/// the search starts from every possible zone boundary.
fn search_order(layouts: &[Arc<GuestRam>]) -> impl Iterator<Item = u64> {
    const WINDOW: u64 = 16 << 20;
    let file = &layouts[0];
    let extents = layouts.iter().flat_map(|ram| ram.regions()).map(|region| region.extent);
    let edges: Vec<u64> = extents.flat_map(|extent| [extent.offset, extent.end()]).collect();
    let mut windows: Vec<u64> = (0..file.size()).step_by(WINDOW as usize).collect();
    windows.sort_by_cached_key(|window| {
        edges.iter().map(|edge| edge.abs_diff(window + WINDOW / 2)).min()
    });
    windows.into_iter().flat_map(move |window| {
        file.end_sweep();
        let next = move |from| file.next_touched(from).filter(|&offset| offset < window + WINDOW);
        successors(next(window), move |offset| next(offset + PAGE))
    })
}

/// Accepts the VMCOREINFO at a file offset only if it is consistent with the kernel that it
/// describes.
fn attach(ram: &Arc<GuestRam>, offset: u64, must_fit: bool, deadline: Instant) -> Result<Linux> {
    let (memory, page) =
        (&Query::new(ram, deadline), ram.address_of(offset).ok_or(Error::NoKernel)?.0);
    let mut contents = vec![0; PAGE as usize];
    memory.read(page, &mut contents)?;
    let info = Vmcoreinfo::parse(&contents);
    let (map, text) = info.address_map().zip(info.symbol("_stext")).ok_or(Error::NoKernel)?;
    let mut kernel = Kernel { memory, map };
    if !maps_text(&kernel, map.tables.root, text) {
        return Err(Error::NoKernel);
    }

    let symbols = Symbols::load(&kernel, &info)?;
    // Either is a constant in a kernel that does not randomise it.
    let base = |name, fixed| symbols.find(name).map_or(Ok(fixed), |symbol| kernel.u64(symbol, 0));
    let direct_base = base("page_offset_base", 0xffff_8880_0000_0000)?;
    let vmemmap = base("vmemmap_base", 0xffff_ea00_0000_0000)?;
    symbols.find("__start_BTF").ok_or(MetadataError::NoBtf)?;
    let max_pfn = symbols.require("max_pfn")?;
    let direct_len = kernel.u64(max_pfn, 0)?.saturating_mul(PAGE);
    if must_fit
        && ram.regions().iter().all(|region| region.start.0 + region.extent.len < direct_len)
    {
        return Err(Error::NoKernel);
    }
    kernel.map = AddressMap { direct_base, direct_len, ..map };

    let btf = read_btf(&kernel, &symbols)?;
    let btf = Btf::parse(&btf)?;

    let header = kernel.u64(symbols.require("real_mode_header")?, 0)?;
    let trampoline = kernel.u32(header, btf.offset("real_mode_header.trampoline_pgd")?);
    // A panicking kernel appends to the page.
    contents.truncate(contents.iter().position(|&byte| byte == 0).unwrap_or(contents.len()));
    let pointer = symbols.require("vmcoreinfo_data")?;
    let signature =
        BootSignature { page, contents, pointer, trampoline: trampoline.unwrap_or(0).into() };
    if !signature.is_current(&kernel) {
        return Err(Error::NoKernel);
    }
    // A static key from 5.11 on, and a flag before. Either starts with a byte that is zero when off.
    let mut poisoning = ["_page_poisoning_enabled", "want_page_poisoning"]
        .into_iter()
        .filter_map(|name| symbols.find(name));
    let poisons_free_pages = poisoning.any(|flag| {
        let mut byte = [1];
        kernel.read(flag, &mut byte).is_err() || byte != [0]
    });
    let boot = [signature.trampoline + 511 * 8, kernel.physical(pointer & !7)?];
    Ok(Linux {
        signaller: Signaller::new(&kernel, &btf, &symbols, boot),
        poisons_free_pages,
        ram: ram.clone(),
        release: info
            .text("OSRELEASE")
            .unwrap_or_default()
            .chars()
            .filter(char::is_ascii_graphic)
            .take(64)
            .collect(),
        map: kernel.map,
        signature,
        hint: offset,
        max_pfn,
        // The image's text, and the area of modules and compiled eBPF up to the fixed mappings.
        code: [text..symbols.require("_etext")?, IMAGE_BASE + map.image_len..0xffff_ffff_ff00_0000],
        tasks: offsets::tasks(&kernel, &btf, &symbols),
        pages: offsets::pages(&btf, &info, vmemmap),
        log: offsets::log(&btf, &symbols),
    })
}
