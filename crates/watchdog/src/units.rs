//! The guarded parts of the kernel image and of each module: their bytes, and the patch sites among
//! them.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use yagura_checks::input::Site;
use yagura_checks::patches::{self, JUMP, PROBE_BUCKETS, SHORT_JUMP, SHORT_NOP, TRAP};
use yagura_introspect::Query;
use yagura_walk::{Kernel, Memory, PAGE};

use crate::error::{Error, Result};
use crate::profile::{ModuleLayout, Profile};

/// The limit for all units together, since the daemon keeps a copy of each.
pub const MAX_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: u64 = 1 << 18;
const MAX_NAME_LEN: usize = 128;

type Guest<'a> = Kernel<'a, Query<'a>>;

#[derive(Clone, Deserialize, Serialize)]
pub struct CodeUnit {
    /// These three are empty and zero for the kernel.
    pub name: String,
    pub module: u64,
    pub load: u64,
    /// The first is code.
    pub spans: Vec<Range<u64>>,
    /// Each a [`Site`].
    pub sites: Vec<[u64; 5]>,
    /// The module's symbols. Empty for the kernel.
    pub symbols: Vec<(String, u64)>,
}

impl CodeUnit {
    pub fn len(&self) -> u64 {
        self.spans.iter().fold(0, |sum, span| sum.saturating_add(span.end.wrapping_sub(span.start)))
    }

    /// Roughly how much memory the unit takes up in the daemon.
    pub fn memory_size(&self) -> u64 {
        self.len().saturating_add(
            (size_of_val(&self.sites[..]) + self.symbols.len() * MAX_NAME_LEN) as u64,
        )
    }

    pub fn of_image(kernel: &Guest, profile: &Profile) -> Result<Self> {
        let (symbols, [start, end]) = (&profile.symbols, profile.plan.patches.text);
        let idt = symbols.require("idt_table")?;
        let spans = vec![start..end, profile.rodata.clone(), idt..idt.wrapping_add(PAGE)];
        let mut unit = Self {
            name: String::new(),
            module: 0,
            load: 0,
            spans,
            sites: Vec::new(),
            symbols: Vec::new(),
        };
        let table = |[start, stop]: [&str; 2], size: u64| {
            let (start, stop) = symbols.find(start).zip(symbols.find(stop)).unwrap_or_default();
            (start, stop.saturating_sub(start) / size)
        };
        unit.add_jumps(kernel, table(["__start___jump_table", "__stop___jump_table"], 16))?;
        unit.add_calls(
            kernel,
            table(["__start_static_call_sites", "__stop_static_call_sites"], 8),
        )?;
        unit.add_trampolines(symbols.iter());
        for address in
            ["ftrace_call", "ftrace_regs_call", "ftrace_graph_call"].map(|name| symbols.find(name))
        {
            address.into_iter().for_each(|address| unit.add(address, 5, Site::TRACER, 0, 0));
        }
        if symbols.find("__SCK__bpf_dispatcher_xdp_call").is_none() {
            let dispatcher = symbols.find("bpf_dispatcher_xdp_func");
            dispatcher.into_iter().for_each(|address| unit.add(address, 5, Site::DISPATCHER, 0, 0));
        }
        Ok(unit)
    }

    pub fn of_module(
        kernel: &Guest,
        profile: &Profile,
        o: &ModuleLayout,
        module: u64,
        load: u64,
    ) -> Result<Self> {
        let counted = |[start, count]: [u64; 2]| {
            Ok::<_, Error>((kernel.u64(module, start)?, u64::from(kernel.u32(module, count)?)))
        };
        let range = |place| counted(place).map(|(start, len)| start..start.saturating_add(len));
        let (text, mut rodata) = (range(o.text)?, range(o.rodata)?);
        if o.is_contiguous {
            rodata.start = text.end.min(rodata.end);
        }
        let string = |address, buffer: &mut [u8]| {
            Ok::<_, Error>(String::from_utf8_lossy(kernel.string(address, buffer)?).into_owned())
        };
        let (table, strings) = (counted(o.symbols)?, kernel.u64(module, o.strings)?);
        let symbol = |entry| {
            kernel.memory.tick()?;
            let name = strings.wrapping_add(kernel.u32(entry, 0)?.into());
            Ok((string(name, &mut [0; MAX_NAME_LEN])?, kernel.u64(entry, 8)?))
        };
        let symbols: Vec<_> = entries(table, 24)?.map(symbol).collect::<Result<_>>()?;
        let name = string(module.wrapping_add(profile.plan.modules.name), &mut [0; 56])?;
        let mut unit = Self {
            name,
            module,
            load,
            spans: vec![text, rodata],
            sites: Vec::new(),
            symbols: Vec::new(),
        };
        o.jumps.into_iter().try_for_each(|place| unit.add_jumps(kernel, counted(place)?))?;
        o.calls.into_iter().try_for_each(|place| unit.add_calls(kernel, counted(place)?))?;
        unit.add_trampolines(symbols.iter().map(|(name, address)| (name.as_bytes(), *address)));
        Ok(Self { symbols, ..unit })
    }

    /// Used to leave out sites in init code, which has been freed.
    fn is_code(&self, address: u64) -> bool {
        self.spans[0].contains(&address)
    }

    fn add(&mut self, address: u64, len: u64, kind: u64, key: u64, target: u64) {
        if self.is_code(address) {
            self.sites.push(bytemuck::cast(Site { address, len, kind, key, target }));
        }
    }

    fn add_jumps(&mut self, kernel: &Guest, table: (u64, u64)) -> Result<()> {
        for entry in entries(table, 16)? {
            let address = relative(kernel, entry)?;
            if self.is_code(address) {
                let start = patches::instruction(kernel, address, 2)?;
                let len = if start == SHORT_NOP || start & 0xff == SHORT_JUMP { 2 } else { 5 };
                let key = entry.wrapping_add(8).wrapping_add(kernel.u64(entry, 8)?);
                self.add(
                    address,
                    len,
                    Site::JUMP_LABEL,
                    key,
                    relative(kernel, entry.wrapping_add(4))?,
                );
            }
        }
        Ok(())
    }

    fn add_calls(&mut self, kernel: &Guest, table: (u64, u64)) -> Result<()> {
        for entry in entries(table, 8)? {
            let (address, key) =
                (relative(kernel, entry)?, relative(kernel, entry.wrapping_add(4))?);
            if !self.is_code(address) {
                continue;
            }
            // The key's lowest bit marks a tail call.
            match (key & 1, patches::instruction(kernel, address, 2)? & 0xf0ff) {
                (1, 0x800f) => self.add(address + 2, 4, Site::STATIC_BRANCH, key & !3, 0),
                (1, _) => self.add(address, 5, Site::STATIC_JUMP, key & !3, 0),
                _ => self.add(address, 5, Site::STATIC_CALL, key & !3, 0),
            }
        }
        Ok(())
    }

    /// Each static call has a trampoline, which is tied to its key only by its name.
    fn add_trampolines<'a>(&mut self, symbols: impl Iterator<Item = (&'a [u8], u64)>) {
        let named: HashMap<_, _> = symbols.filter(|(name, _)| name.starts_with(b"__SC")).collect();
        for (name, &address) in &named {
            let key = name
                .strip_prefix(b"__SCT__")
                .and_then(|rest| named.get(&[b"__SCK__", rest].concat()[..]));
            key.into_iter().for_each(|&key| self.add(address, 5, Site::STATIC_JUMP, key, 0));
        }
    }

    /// Its spans' bytes, as they will be once every kprobe is gone.
    pub fn read(&self, kernel: &Guest, profile: &Profile, bytes: &mut [u8]) -> Result<()> {
        let mut rest = &mut *bytes;
        for span in &self.spans {
            let (part, after) = rest.split_at_mut((span.end - span.start) as usize);
            kernel.read(span.start, part)?;
            rest = after;
        }
        let (o, code) = (&profile.plan.patches, &self.spans[0]);
        let mut undo = |probe| {
            kernel.memory.tick()?;
            let address = kernel.u64(probe, o.probe_address)?;
            if !self.is_code(address) || code.end - address < 5 {
                return Ok(false);
            }
            let (at, now) =
                ((address - code.start) as usize, patches::instruction(kernel, address, 5)?);
            let detour = patches::detour(kernel, o, probe)?;
            let is_jump = now & 0xff == JUMP && detour == Some(patches::destination(address, now));
            if is_jump {
                kernel.read(probe.wrapping_add(o.probe_displaced), &mut bytes[at + 1..at + 5])?;
            }
            if is_jump || now & 0xff == TRAP {
                kernel.read(probe.wrapping_add(o.probe_opcode), &mut bytes[at..=at])?;
            }
            Ok(false)
        };
        for bucket in (0..PROBE_BUCKETS).filter(|_| o.kprobes != 0) {
            patches::search(kernel, (o.kprobes.wrapping_add(8 * bucket), 0, 0), &mut undo)?;
        }
        Ok(())
    }
}

fn entries((start, count): (u64, u64), size: u64) -> Result<impl Iterator<Item = u64>> {
    let all = (0..count).map(move |index| start.wrapping_add(index * size));
    if count <= MAX_ENTRIES {
        Ok(all)
    } else {
        Err(Error::TooLarge("entries in one of its tables"))
    }
}

/// Resolves a 32-bit offset that is relative to its own address. Some tables are not aligned.
fn relative(kernel: &Guest, place: u64) -> Result<u64> {
    kernel.memory.tick()?;
    Ok(place.wrapping_add_signed((patches::instruction(kernel, place, 4)? as i32).into()))
}
