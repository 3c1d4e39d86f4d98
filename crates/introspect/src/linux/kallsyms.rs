//! The kernel's own symbol table.

use std::ops::Range;

use yagura_walk::{Kernel, Memory, PAGE};

use super::error::MetadataError;
use super::vmcoreinfo::Vmcoreinfo;
use crate::{Error, Result};

const MAX_SYMBOLS: u32 = 2_000_000;
const MAX_NAME_BYTES: usize = 128 << 20;
const MAX_IMAGE_BYTES: u64 = 256 << 20;

/// The addresses of the kallsyms tables.
struct Tables {
    count: u64,
    names: u64,
    tokens: u64,
    token_index: u64,
    offsets: u64,
    /// The address of the word that contains the base, in kernels that have one.
    base: Option<u64>,
}

pub struct Symbols {
    names: Vec<u8>,
    entries: Vec<(Range<u32>, u64)>,
}

impl Symbols {
    pub(crate) fn load<M: Memory>(kernel: &Kernel<M>, info: &Vmcoreinfo) -> Result<Self> {
        let text = info.symbol("_stext").ok_or(Error::NoKernel)?;
        let listed = || {
            let table = |name| info.symbol(&format!("kallsyms_{name}"));
            Some(Tables {
                count: table("num_syms")?,
                names: table("names")?,
                tokens: table("token_table")?,
                token_index: table("token_index")?,
                offsets: table("offsets")?,
                base: table("relative_base"),
            })
        };
        let tables = match listed() {
            Some(tables) => tables,
            None => search(kernel, text..info.symbol("init_top_pgt").ok_or(Error::NoKernel)?)?,
        };
        let count = kernel.u32(tables.count, 0)?;
        if count > MAX_SYMBOLS {
            return Err(MetadataError::BadKallsyms("it claims millions of symbols").into());
        }
        let mut symbols = Self::read_names(kernel, &tables, count)?;
        symbols.read_addresses(kernel, &tables, text)?;
        Ok(symbols)
    }

    pub fn find(&self, name: &str) -> Option<u64> {
        self.position(name).map(|index| self.entries[index].1)
    }

    pub fn require(&self, name: &str) -> Result<u64> {
        self.find(name).ok_or_else(|| Error::Missing(format!("symbol {name}")))
    }

    /// Every name, with its address.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.entries.iter().map(|(range, address)| {
            (
                self.names.get(range.start as usize + 1..range.end as usize).unwrap_or_default(),
                *address,
            )
        })
    }

    fn position(&self, name: &str) -> Option<usize> {
        // Each starts with a letter for its type.
        let is_match = |(range, _): &(Range<u32>, u64)| {
            range.len() == name.len() + 1
                && self.names[range.start as usize + 1..].starts_with(name.as_bytes())
        };
        self.entries.iter().position(is_match)
    }

    /// Each name is a length and then that many tokens, which stand for strings.
    fn read_names<M: Memory>(kernel: &Kernel<M>, tables: &Tables, count: u32) -> Result<Self> {
        let mut tokens = Vec::new();
        for token in 0..256 {
            let (mut start, mut text) = ([0; 2], [0; 128]);
            kernel.read(tables.token_index.wrapping_add(2 * token), &mut start)?;
            let start = tables.tokens.wrapping_add(u16::from_le_bytes(start).into());
            tokens.push(kernel.string(start, &mut text)?.to_vec());
        }

        let (mut page, mut address) = ([0; PAGE as usize], tables.names);
        let mut loaded = None;
        let mut next = || -> Result<usize> {
            if loaded.replace(address / PAGE) != Some(address / PAGE) {
                kernel.memory.tick()?;
                kernel.read(address / PAGE * PAGE, &mut page)?;
            }
            let byte = page[(address % PAGE) as usize];
            address = address.wrapping_add(1);
            Ok(byte.into())
        };
        let (mut names, mut entries) = (Vec::new(), Vec::with_capacity(count as usize));
        for _ in 0..count {
            let (start, mut len) = (names.len() as u32, next()?);
            if len >= 0x80 {
                len = len & 0x7f | next()? << 7;
            }
            for _ in 0..len {
                names.extend_from_slice(&tokens[next()?]);
            }
            if names.len() > MAX_NAME_BYTES {
                return Err(
                    MetadataError::BadKallsyms("its symbol names exceed the size limit").into()
                );
            }
            entries.push((start..names.len() as u32, 0));
        }
        Ok(Self { names, entries })
    }

    /// Kernels encode the offsets in one of three ways. The right one gives `_stext` its known
    /// address.
    fn read_addresses<M: Memory>(
        &mut self,
        kernel: &Kernel<M>,
        tables: &Tables,
        text: u64,
    ) -> Result<()> {
        let mut offsets = vec![[0; 4]; self.entries.len()];
        kernel.read(tables.offsets, offsets.as_flattened_mut())?;
        let base = tables.base.map_or(Ok(0), |base| kernel.u64(base, 0))?;
        let signed = |index: usize| i64::from(i32::from_le_bytes(offsets[index]));
        let encodings: [&dyn Fn(usize) -> u64; 3] = [
            // Negative from the base, or else absolute, for per-CPU symbols.
            &|index| match signed(index) {
                offset @ 0.. => offset as u64,
                offset => base.wrapping_add(!offset as u64),
            },
            &|index| base.wrapping_add((signed(index) as u32).into()),
            &|index| {
                tables.offsets.wrapping_add(4 * index as u64).wrapping_add_signed(signed(index))
            },
        ];
        let stext = self.position("_stext").ok_or(MetadataError::BadKallsyms("it lacks _stext"))?;
        let encoding = encodings.into_iter().find(|encoding| encoding(stext) == text);
        let encoding =
            encoding.ok_or(MetadataError::BadKallsyms("no encoding gives _stext its address"))?;
        self.entries.iter_mut().enumerate().for_each(|(index, entry)| entry.1 = encoding(index));
        Ok(())
    }
}

/// Finds the tables in a kernel from before 6.0, which does not say where they are. They lie in the
/// order offsets, base, count, names, markers, tokens, token index, each aligned to 8.
fn search<M: Memory>(kernel: &Kernel<M>, image: Range<u64>) -> Result<Tables> {
    // Each digit is its own token.
    const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
    let mut bytes = vec![0; image.end.saturating_sub(image.start).min(MAX_IMAGE_BYTES) as usize];
    kernel.memory.read(kernel.physical(image.start)?, &mut bytes)?;
    let word = |at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let address = |at: usize| image.start + at as u64;

    let around = |digits: usize| {
        let last_nul = memchr::memchr_iter(0, &bytes[digits..]).nth(255 - usize::from(b'0'))?;
        let index = (digits + last_nul + 1).next_multiple_of(8);
        let starts = word(index + 2 * usize::from(b'0'))?;
        let (zero, one) = (starts as u16, (starts >> 16) as u16);
        let tokens = digits.checked_sub(zero.into()).filter(|_| one.wrapping_sub(zero) == 2)?;
        // The base is the start of the text, and the count follows it.
        let is_base = |&at: &usize| {
            word(at) == Some(image.start)
                && word(at + 8).is_some_and(|n| (1000..1 << 21).contains(&n))
        };
        let base =
            (tokens.saturating_sub(16 << 20) / 8..tokens / 8).rev().map(|n| 8 * n).find(is_base)?;
        let offsets = base.checked_sub((4 * word(base + 8)? as usize).next_multiple_of(8))?;
        let [count, names, tokens, token_index, offsets] =
            [base + 8, base + 16, tokens, index, offsets].map(address);
        Some(Tables { count, names, tokens, token_index, offsets, base: Some(address(base)) })
    };
    let found = memchr::memmem::find_iter(&bytes, DIGITS).take(64).find_map(around);
    found.ok_or_else(|| {
        MetadataError::BadKallsyms("its tables were not found in the kernel image").into()
    })
}
