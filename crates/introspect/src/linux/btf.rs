//! Just enough of BTF to find fields and constants.
//!
//! The parsers on crates.io build every one of a kernel's 100,000 types, which takes longer than all
//! the rest of discovery. This one only notes where each type starts.

use super::error::MetadataError;
use crate::{Error, Result};

const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
/// Typedef, volatile, const, restrict and type tag.
const WRAPPERS: [u32; 5] = [8, 9, 10, 11, 18];
/// How many types one lookup may visit, which bounds the work if they form cycles.
const BUDGET: u32 = 100_000;

pub struct Btf<'a> {
    words: &'a [[u8; 4]],
    strings: &'a [u8],
    /// Where in `words` each type starts; the first has id 1.
    starts: Vec<u32>,
    /// The ids of the named structures, and of all enumerations.
    structs: Vec<u32>,
    enums: Vec<u32>,
}

/// One type: its name, its kind and member count, its size or inner type, and its members.
#[derive(Clone, Copy)]
struct Type<'a>(&'a [[u8; 4]]);

impl Type<'_> {
    fn word(&self, index: usize) -> u32 {
        self.0.get(index).map_or(0, |word| u32::from_le_bytes(*word))
    }

    fn kind(&self) -> u32 {
        self.word(1) >> 24 & 0x1f
    }

    fn members(&self) -> usize {
        (self.word(1) & 0xffff) as usize
    }
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let header = Type(bytes.as_chunks().0);
        if header.word(0) & 0xff_ffff != 0x01_eb9f {
            return Err(MetadataError::BadBtf("it does not start with the magic number").into());
        }
        let section = |at: usize| {
            let start = header.word(1) as usize + header.word(at) as usize;
            bytes
                .get(start..start + header.word(at + 1) as usize)
                .ok_or(MetadataError::BadBtf("it is truncated"))
        };
        let (words, strings) = (section(2)?.as_chunks().0, section(4)?);
        let (mut starts, mut structs, mut enums, mut at) = (Vec::new(), Vec::new(), Vec::new(), 0);
        while at < words.len() {
            let found = Type(&words[at..]);
            starts.push(at as u32);
            match found.kind() {
                STRUCT if found.word(0) != 0 => structs.push(starts.len() as u32),
                ENUM => enums.push(starts.len() as u32),
                _ => {}
            }
            at += 3 + match found.kind() {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                ARRAY => 3,
                ENUM | 13 => 2 * found.members(),
                STRUCT | UNION | 15 | 19 => 3 * found.members(),
                _ => return Err(MetadataError::BadBtf("it has a type of an unknown kind").into()),
            };
        }
        if at > words.len() {
            return Err(MetadataError::BadBtf("its last type is truncated").into());
        }
        Ok(Self { words, strings, starts, structs, enums })
    }

    fn get(&self, id: u32) -> Option<Type<'a>> {
        Some(Type(&self.words[*self.starts.get(id.checked_sub(1)? as usize)? as usize..]))
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest =
            self.strings.get(offset as usize..).and_then(|rest| rest.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn unwrap(&self, id: u32) -> Option<Type<'a>> {
        let layers = std::iter::successors(self.get(id), |outer| self.get(outer.word(2)));
        layers.take(32).find(|layer| !WRAPPERS.contains(&layer.kind()))
    }

    fn find_struct(&self, name: &str) -> Option<Type<'a>> {
        self.structs
            .iter()
            .filter_map(|&id| self.get(id))
            .find(|found| self.is_named(found.word(0), name))
    }

    /// A member's offset in bits and its type, looking into anonymous members too.
    fn member(&self, of: Type<'a>, name: &str, depth: u32, budget: &mut u32) -> Option<(u64, u32)> {
        if !matches!(of.kind(), STRUCT | UNION) || depth > 16 {
            return None;
        }
        // With this flag, an offset's top byte is a bit field's width.
        let offset_mask = if of.word(1) >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        (0..of.members()).find_map(|index| {
            *budget = budget.checked_sub(1)?;
            let [label, id, offset] = [3, 4, 5].map(|word| of.word(word + 3 * index));
            let (inner, id) = match label {
                0 => self.member(self.unwrap(id)?, name, depth + 1, budget)?,
                _ => self.is_named(label, name).then_some((0, id))?,
            };
            Some((u64::from(offset & offset_mask) + inner, id))
        })
    }

    /// The offset in bits of a field, given as `struct.member.member`.
    pub fn bit(&self, path: &str) -> Option<u64> {
        let (name, members) = path.split_once('.')?;
        let (mut of, mut total, mut budget) = (self.find_struct(name), 0, BUDGET);
        for name in members.split('.') {
            // A path goes into an array's first element.
            let outer = of
                .and_then(|of| if of.kind() == ARRAY { self.unwrap(of.word(3)) } else { Some(of) });
            let (offset, id) = self.member(outer?, name, 0, &mut budget)?;
            (of, total) = (self.unwrap(id), total + offset);
        }
        Some(total)
    }

    pub fn has(&self, path: &str) -> bool {
        self.bit(path).is_some()
    }

    /// The offset of the first field in the space-separated `paths` that this kernel has.
    pub fn offset(&self, paths: &str) -> Result<u64> {
        let bit = paths.split(' ').find_map(|path| self.bit(path));
        Ok(bit.ok_or_else(|| Error::Missing(format!("field {}", paths.replace(' ', " or "))))? / 8)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        Ok(self
            .find_struct(name)
            .ok_or_else(|| Error::Missing(format!("struct {name}")))?
            .word(2)
            .into())
    }

    pub fn constant(&self, name: &str) -> Result<u64> {
        let value = self.enums.iter().filter_map(|&id| self.get(id)).find_map(|found| {
            let index = (0..found.members())
                .find(|index| self.is_named(found.word(3 + 2 * index), name))?;
            Some(found.word(4 + 2 * index).into())
        });
        value.ok_or_else(|| Error::Missing(format!("constant {name}")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The names `a`, `b` and `c` are at 1, 3 and 5.
    fn blob(types: &[u32]) -> Vec<u8> {
        let len = 4 * types.len() as u32;
        let words = [&[0x01_eb9f, 24, 0, len, len, 7], types].concat();
        words.iter().flat_map(|word| word.to_le_bytes()).chain(*b"\0a\0b\0c\0").collect()
    }

    #[test]
    fn fields_are_found_through_anonymous_members_and_typedefs() {
        let (a, union, typedef) = (
            [1, STRUCT << 24 | 1, 32, 0, 3, 64],
            [0, UNION << 24 | 1, 8, 3, 0, 32],
            [5, 8 << 24, 2],
        );
        let bytes = blob(&[&a[..], &union, &typedef].concat());
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!((btf.offset("a.c a.b").unwrap(), btf.size("a").unwrap()), (12, 32));
        assert_eq!(
            btf.offset("a.c").unwrap_err().to_string(),
            "the guest kernel has no field a.c. It must be Linux 5.10 or later with \
             CONFIG_KALLSYMS_ALL. If it is, report a bug"
        );
        assert_eq!(
            Btf::parse(&bytes[..40]).err().unwrap().to_string(),
            "the guest kernel's BTF is damaged: it is truncated. Try again, and reboot the guest \
             if this persists"
        );
    }

    #[test]
    fn lookup_ends_in_a_struct_that_contains_itself_many_times() {
        let bytes = blob(&[&[1, STRUCT << 24 | 50, 8][..], &[0, 1, 0].repeat(50)].concat());
        assert!(!Btf::parse(&bytes).unwrap().has("a.b"));
    }

    proptest! {
            #[test]
            fn arbitrary_types_give_an_answer_or_an_error(
                types in prop::collection::vec((0..7u32, 0..21u32, 0..3u32, 0..9u32), 0..12),
            ) {
                let words: Vec<_> = types.iter().flat_map(|&(name, kind, n, to)| [name, kind << 24 | n, to]).collect();
                let bytes = blob(&words);
                match Btf::parse(&bytes) {
                    Ok(btf) => prop_assert!(btf.offset("a.b.c").is_ok() == btf.has("a.b.c")),
    Err(error) => {
    let Error::Metadata(cause) = &error else { panic!("{error}") };
    prop_assert!(matches!(cause.downcast_ref(), Some(MetadataError::BadBtf(_))));
    }
                }
            }
        }
}
