//! Changes this process's copy of the vDSO, for runtimes that read it without libc, such as Go's.

use std::fs::File;
use std::os::unix::fs::FileExt;

use goblin::elf::Elf;
use goblin::elf64::sym::SIZEOF_SYM;

pub struct Vdso {
    memory: File,
    start: u64,
    image: Vec<u8>,
}

impl Vdso {
    pub fn open() -> Option<Self> {
        // SAFETY: it takes no pointer.
        let start = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) };
        let memory = crate::own_memory()?;
        let mut header = [0; goblin::elf64::header::SIZEOF_EHDR];
        memory.read_exact_at(&mut header, start).ok()?;
        // The section headers come last.
        let header = Elf::parse_header(&header).ok()?;
        let len = header.e_shoff + u64::from(header.e_shnum) * u64::from(header.e_shentsize);
        let mut image = vec![0; len as usize];
        memory.read_exact_at(&mut image, start).ok().map(|()| Self { memory, start, image })
    }

    /// Sets the kernel's version, where cilium/ebpf looks for it.
    pub fn set_version(&self, release: &str) -> Option<()> {
        const NOTE: &[u8] = b"\x06\0\0\0\x04\0\0\0\0\0\0\0Linux\0\0\0";
        let mut numbers =
            release.split(['.', '-', '+']).map(|number| number.parse().unwrap_or(0u32).min(255));
        let version = numbers.next()? << 16 | numbers.next()? << 8 | numbers.next().unwrap_or(0);
        let at = memchr::memmem::find(&self.image, NOTE)? + NOTE.len();
        self.memory.write_all_at(&version.to_le_bytes(), self.start + at as u64).ok()
    }

    /// Makes later lookups of each name find the function at that address. `keep_original` is first
    /// given each name and the address that it had.
    pub fn redirect(
        &self,
        functions: &[(&str, usize)],
        keep_original: impl Fn(&str, usize),
    ) -> Option<()> {
        const VALUE_OFFSET: usize = 8;
        /// `jmp [rip]`, which the address follows.
        const JUMP: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
        const JUMP_LEN: usize = JUMP.len() + 8;
        let elf = Elf::parse(&self.image).ok()?;
        let table = self.start + elf.dynamic.as_ref()?.info.symtab as u64;
        // Some parsers insist that a symbol lies within the vDSO, so each points to a jump there.
        // The jumps replace a table that only the kernel read, when it booted.
        let unused = elf.section_headers.iter().find(|section| {
            elf.shdr_strtab.get_at(section.sh_name) == Some(".altinstructions")
                && section.sh_size as usize >= functions.len() * JUMP_LEN
        })?;
        let mut places = (unused.sh_addr..).step_by(JUMP_LEN);
        for (index, symbol) in elf.dynsyms.iter().enumerate() {
            let name = elf.dynstrtab.get_at(symbol.st_name)?;
            if let Some(&(_, address)) = functions.iter().find(|function| function.0 == name) {
                keep_original(name, (self.start + symbol.st_value) as usize);
                let (place, jump) = (places.next()?, [&JUMP[..], &address.to_le_bytes()].concat());
                self.memory.write_all_at(&jump, self.start + place).ok()?;
                let value = table + (index * SIZEOF_SYM + VALUE_OFFSET) as u64;
                self.memory.write_all_at(&place.to_le_bytes(), value).ok()?;
            }
        }
        Some(())
    }
}
