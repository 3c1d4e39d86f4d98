//! The guarded bytes as they were first seen, in the form of the monitor's brief.
//!
//! It is stored as a line of JSON, and then the bytes of each unit's spans.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use rustix::fs::{SealFlags, fcntl_add_seals};
use serde::{Deserialize, Serialize};
use yagura_checks::brief::{Plan, Site, Span};
use yagura_checks::{Brief, is_held, modules, patches};
use yagura_guest_ram::GuestRam;
use yagura_introspect::Query;

use crate::monitor::shared_file;
use crate::profile::deadline;
use crate::units::{MOST_BYTES, Unit};
use crate::{Doing, Error, Profile, Result};

/// Its name in the VM's folder.
pub const FILE: &str = "baseline";
const FORMAT: u32 = 1;
const MOST_MODULES: usize = 1024;

#[derive(Clone, Deserialize, Serialize)]
struct Header {
    format: u32,
    boot: Vec<u64>,
    /// The digest of the modules that were listed.
    modules: u64,
    /// How many there had been before the watch.
    oopses: u64,
    units: Vec<Unit>,
}

pub struct Baseline {
    header: Header,
    file: File,
    map: Mmap,
}

impl Baseline {
    /// Takes from the guest whatever `old` lacks. The guest should be paused.
    pub fn take(profile: &Profile, ram: &GuestRam, old: Option<&Self>) -> Result<Self> {
        let (memory, plan) = (Query::new(ram, deadline()), &profile.plan);
        let kernel = profile.kernel(&memory);
        if patches::is_patching(&kernel, &plan.patches)? || is_held(&kernel, plan.modules.lock)? {
            return Err(Error::NotNow("changing its own code"));
        }
        // Also a module that has left the list, as long as it is loaded.
        let is_there = |unit: &&Unit| {
            unit.module == 0
                || modules::identify(&kernel, &plan.modules, unit.module) == Some(unit.load)
        };
        let mut units: Vec<_> = match old {
            Some(old) => old.units().iter().filter(is_there).cloned().collect(),
            None => vec![Unit::of_image(&kernel, profile)?],
        };
        let (kept, mut listed) = (old.map_or(0, |_| units.len()), Vec::new());
        let modules = modules::census(&kernel, &plan.modules, |module, load| {
            listed.extend((listed.len() <= MOST_MODULES).then_some((module, load)))
        })?;
        if listed.len().max(units.len()) > MOST_MODULES {
            return Err(Error::TooMuch("modules"));
        }
        for (module, load) in listed {
            if let Some(layout) = &profile.modules
                && !units.iter().any(|unit| (unit.module, unit.load) == (module, load))
            {
                units.push(Unit::of_module(&kernel, profile, layout, module, load)?);
                weigh(&units)?;
            }
        }
        let oopses = old.map_or(kernel.u32(plan.vitals.die_counter, 0)?.into(), Self::oopses);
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
        ram.file().end_sweep();
        baseline
    }

    /// `None` if there is none for this boot.
    pub(crate) fn load(folder: &Path, plan: &Plan, boot: &[u64]) -> Result<Option<Self>> {
        let mut file = match File::open(folder.join(FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            file => BufReader::new(file.doing("open its baseline")?),
        };
        let (mut line, bad) =
            (Vec::new(), |why: &dyn ToString| Error::BadBaseline(why.to_string()));
        file.read_until(b'\n', &mut line).doing("read its baseline")?;
        let header: Header = serde_json::from_slice(&line).map_err(|error| bad(&error))?;
        if header.format != FORMAT {
            return Err(bad(&format!("its format is {}, not {FORMAT}", header.format)));
        }
        let fill =
            |_, _: &Unit, bytes: &mut [u8]| file.read_exact(bytes).map_err(|error| bad(&error));
        (header.boot == boot).then(|| Self::assemble(plan, header, fill)).transpose()
    }

    /// The same bytes, in a brief with another plan.
    pub(crate) fn with_plan(&self, plan: &Plan) -> Result<Self> {
        let mut rest = self.brief().bytes;
        Self::assemble(plan, self.header.clone(), |_, _, bytes| {
            rest.read_exact(bytes).doing("copy a baseline")
        })
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let draft = folder.join(FILE).with_added_extension("new");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&self.header)?)?;
            file.write_all(b"\n")?;
            file.write_all(self.brief().bytes)?;
            fs::rename(&draft, folder.join(FILE))
        };
        write().inspect_err(|_| _ = fs::remove_file(&draft)).doing("store its baseline")
    }

    fn assemble(
        plan: &Plan,
        header: Header,
        mut fill: impl FnMut(usize, &Unit, &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        weigh(&header.units)?;
        let (mut spans, mut sites, mut at) = (Vec::new(), Vec::<Site>::new(), 0);
        for &Unit { module, load, spans: ref ranges, sites: ref listed, .. } in &header.units {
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
        // SAFETY: nobody else has the file yet.
        let mut map = unsafe { MmapMut::map_mut(&file) }.doing("map a baseline")?;
        map[..tables.len()].copy_from_slice(&tables);
        let mut rest = &mut map[plan.bytes_at()..];
        for (index, unit) in header.units.iter().enumerate() {
            let (bytes, after) = rest.split_at_mut(unit.len() as usize);
            fill(index, unit, bytes)?;
            rest = after;
        }
        drop(map);
        // The other seal for writes fails while a child that is being started has the mapping.
        fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).doing("seal a baseline")?;
        // SAFETY: it is sealed.
        let map = unsafe { Mmap::map(&file) }.doing("map a baseline")?;
        Ok(Self { header, file, map })
    }

    fn bytes_of(&self, module: u64) -> Option<&[u8]> {
        let index = self.units().iter().position(|unit| unit.module == module)?;
        let at: u64 = self.units()[..index].iter().map(Unit::len).sum();
        Some(&self.brief().bytes[at as usize..][..self.units()[index].len() as usize])
    }

    pub fn brief(&self) -> Brief<'_> {
        Brief::new(&self.map)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn units(&self) -> &[Unit] {
        &self.header.units
    }

    pub(crate) fn oopses(&self) -> u64 {
        self.header.oopses
    }

    pub(crate) fn modules(&self) -> u64 {
        self.header.modules
    }
}

fn weigh(units: &[Unit]) -> Result<()> {
    let weight = units.iter().fold(0u64, |sum, unit| sum.saturating_add(unit.weight()));
    if weight <= MOST_BYTES { Ok(()) } else { Err(Error::TooMuch("code and read-only data")) }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_baseline_of_format_1_opens_for_its_own_boot_only() {
        let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1"));
        let baseline = Baseline::load(folder, &Plan::zeroed(), &[1, 2, 3, 4]).unwrap().unwrap();
        let brief = baseline.brief();
        assert_eq!(brief.original(8193), Some(&b"ata"[..]));
        assert_eq!(
            (baseline.bytes_of(77), brief.sites[0].kind),
            (Some(&b"module"[..]), Site::STATIC_CALL)
        );
        assert!(Baseline::load(folder, &Plan::zeroed(), &[1, 2, 3, 5]).unwrap().is_none());
    }
}
