//! The guarded bytes as they were first seen, laid out as the monitor's input.
//!
//! It is stored as a line of JSON, and then the bytes of each unit's spans.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use rustix::fs::{SealFlags, fcntl_add_seals};
use serde::{Deserialize, Serialize};
use yagura_checks::input::{Plan, Site, Span};
use yagura_checks::{CheckInput, is_mutex_held, modules, patches};
use yagura_config::atomic::{AtomicFile, Durability};
use yagura_guest_ram::GuestRam;
use yagura_introspect::Query;

use crate::error::{Context, Error, Result};
use crate::monitor::shared_file;
use crate::profile::{Profile, deadline};
use crate::units::{CodeUnit, MAX_BYTES};

/// The baseline's file name in the VM's folder.
pub const FILE: &str = "baseline";
const FORMAT: u32 = 1;
const MAX_MODULES: usize = 1024;

#[derive(Clone, Deserialize, Serialize)]
struct Header {
    format: u32,
    boot: Vec<u64>,
    /// The digest of the modules that were listed.
    modules: u64,
    /// The kernel's oops count before the watch started.
    oopses: u64,
    units: Vec<CodeUnit>,
}

pub struct Baseline {
    header: Header,
    file: File,
    map: Mmap,
}

impl Baseline {
    /// Copies from the guest whatever `old` lacks. The guest should be paused.
    pub fn take(profile: &Profile, ram: &GuestRam, old: Option<&Self>) -> Result<Self> {
        let (memory, plan) = (Query::new(ram, deadline()), &profile.plan);
        let kernel = profile.kernel(&memory);
        if patches::is_patching(&kernel, &plan.patches)?
            || is_mutex_held(&kernel, plan.modules.lock)?
        {
            return Err(Error::Busy("the kernel is patching its own code"));
        }
        // A module that was unlinked from the list is kept for as long as it is loaded.
        let is_loaded = |unit: &&CodeUnit| {
            unit.module == 0
                || modules::load_id(&kernel, &plan.modules, unit.module) == Some(unit.load)
        };
        let mut units: Vec<_> = match old {
            Some(old) => old.units().iter().filter(is_loaded).cloned().collect(),
            None => vec![CodeUnit::of_image(&kernel, profile)?],
        };
        let (kept, mut listed) = (old.map_or(0, |_| units.len()), Vec::new());
        let modules = modules::walk_live(&kernel, &plan.modules, |module, load| {
            listed.extend((listed.len() <= MAX_MODULES).then_some((module, load)))
        })?;
        if listed.len().max(units.len()) > MAX_MODULES {
            return Err(Error::TooLarge("modules"));
        }
        for (module, load) in listed {
            if let Some(layout) = &profile.modules
                && !units.iter().any(|unit| (unit.module, unit.load) == (module, load))
            {
                units.push(CodeUnit::of_module(&kernel, profile, layout, module, load)?);
                check_size(&units)?;
            }
        }
        let oopses = old.map_or(kernel.u32(plan.liveness.die_counter, 0)?.into(), Self::oopses);
        // A broken list is for the checks to report.
        let header = Header {
            format: FORMAT,
            boot: profile.boot.clone(),
            modules: modules.unwrap_or(0),
            oopses,
            units,
        };
        let baseline = Self::assemble(plan, header, |index, unit, bytes| {
            match old.filter(|_| index < kept).and_then(|old| old.bytes_of(unit.module)) {
                Some(before) => bytes.copy_from_slice(before),
                None => unit.read(&kernel, profile, bytes)?,
            }
            Ok(())
        });
        ram.end_sweep();
        baseline
    }

    /// Returns `None` if no baseline is stored for this boot.
    pub(crate) fn load(folder: &Path, plan: &Plan, boot: &[u64]) -> Result<Option<Self>> {
        let mut file = match File::open(folder.join(FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            file => BufReader::new(file.context("open the baseline file")?),
        };
        let (mut line, bad) =
            (Vec::new(), |why: &dyn ToString| Error::BadBaseline(why.to_string()));
        file.read_until(b'\n', &mut line).context("read the baseline file")?;
        let header: Header = serde_json::from_slice(&line).map_err(|error| bad(&error))?;
        if header.format != FORMAT {
            return Err(bad(&format!(
                "the file has format {}, but this daemon reads format {FORMAT}",
                header.format
            )));
        }
        let fill =
            |_, _: &CodeUnit, bytes: &mut [u8]| file.read_exact(bytes).map_err(|error| bad(&error));
        (header.boot == boot).then(|| Self::assemble(plan, header, fill)).transpose()
    }

    /// The same bytes, with another plan.
    pub(crate) fn with_plan(&self, plan: &Plan) -> Result<Self> {
        let mut rest = self.check_input().bytes;
        Self::assemble(plan, self.header.clone(), |_, _, bytes| {
            rest.read_exact(bytes).context("copy the baseline")
        })
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let fill = |file: &mut File| {
            file.write_all(&serde_json::to_vec(&self.header)?)?;
            file.write_all(b"\n")?;
            file.write_all(self.check_input().bytes)
        };
        AtomicFile::new(&folder.join(FILE), Durability::Process)
            .write(fill)
            .context("write the baseline file")
    }

    fn assemble(
        plan: &Plan,
        header: Header,
        mut fill: impl FnMut(usize, &CodeUnit, &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        check_size(&header.units)?;
        let (mut spans, mut sites, mut at) = (Vec::new(), Vec::<Site>::new(), 0);
        for &CodeUnit { module, load, spans: ref ranges, sites: ref listed, .. } in &header.units {
            for (index, range) in ranges.iter().enumerate() {
                let (address, len) = (range.start, range.end - range.start);
                spans.push(Span { address, len, at, is_code: (index == 0).into(), module, load });
                at += len;
            }
            sites.extend(bytemuck::cast_slice(listed));
        }
        sites.sort_unstable_by_key(|site| site.address);
        let plan = Plan { spans: spans.len() as u64, sites: sites.len() as u64, ..*plan };
        let tables =
            [bytemuck::bytes_of(&plan), bytemuck::cast_slice(&spans), bytemuck::cast_slice(&sites)]
                .concat();

        let file = shared_file("yagura-brief", plan.bytes_at() as u64 + at)?;
        // SAFETY: the file is not shared yet.
        let mut map = unsafe { MmapMut::map_mut(&file) }.context("map the baseline")?;
        map[..tables.len()].copy_from_slice(&tables);
        let mut rest = &mut map[plan.bytes_at()..];
        for (index, unit) in header.units.iter().enumerate() {
            let (bytes, after) = rest.split_at_mut(unit.len() as usize);
            fill(index, unit, bytes)?;
            rest = after;
        }
        drop(map);
        // `SealFlags::WRITE` would fail while a child between fork and exec still has the mapping.
        fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).context("make the baseline read-only")?;
        // SAFETY: the memfd is sealed against writes and resizing.
        let map = unsafe { Mmap::map(&file) }.context("map the baseline")?;
        Ok(Self { header, file, map })
    }

    fn bytes_of(&self, module: u64) -> Option<&[u8]> {
        let index = self.units().iter().position(|unit| unit.module == module)?;
        let at: u64 = self.units()[..index].iter().map(CodeUnit::len).sum();
        Some(&self.check_input().bytes[at as usize..][..self.units()[index].len() as usize])
    }

    pub fn check_input(&self) -> CheckInput<'_> {
        CheckInput::new(&self.map)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn units(&self) -> &[CodeUnit] {
        &self.header.units
    }

    pub(crate) fn oopses(&self) -> u64 {
        self.header.oopses
    }

    pub(crate) fn modules(&self) -> u64 {
        self.header.modules
    }
}

fn check_size(units: &[CodeUnit]) -> Result<()> {
    let memory_size = units.iter().fold(0u64, |sum, unit| sum.saturating_add(unit.memory_size()));
    if memory_size <= MAX_BYTES { Ok(()) } else { Err(Error::TooLarge("code and read-only data")) }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_baseline_of_format_1_opens_for_its_own_boot_only() {
        let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1"));
        let baseline = Baseline::load(folder, &Plan::zeroed(), &[1, 2, 3, 4]).unwrap().unwrap();
        let input = baseline.check_input();
        assert_eq!(input.original(8193), Some(&b"ata"[..]));
        assert_eq!(
            (baseline.bytes_of(77), input.sites[0].kind),
            (Some(&b"module"[..]), Site::STATIC_CALL)
        );
        assert!(Baseline::load(folder, &Plan::zeroed(), &[1, 2, 3, 5]).unwrap().is_none());
    }
}
