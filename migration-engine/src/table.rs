//! Where each page of a split VM is, and how to check it. The file lies beside the RAM file, on the
//! same tmpfs, so it outlives the daemon and no disk ever sees the secret.
//!
//! Format 1, in little-endian words:
//!
//! ```text
//! first 4096 bytes   magic, format, pages, last epoch given out, 4 words of secret,
//!                    a page's number plus one or else zero, and the entry that it is getting
//!   from word 16     the scrub's next page, the count of bad replicas, and for each of 32 stores the
//!                    instance that is known to have all of its replicas, or else zero
//!   word 50          one if the RAM file may have huge pages
//! then for each page status | protection << 8 | unreadable << 16 | stores << 32, version, 2 words of tag
//! ```
//!
//! An entry's first word is written last, and is what commits it. That of a remote page is in use
//! all the while, so its replacement is recorded in the header first.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{Advice, MmapRaw};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};

use yagura_api::peer::Verification;

use crate::crypto::LAST_EPOCH;
use crate::{Error, IoContext, MAX_STORES, PAGE, PageMeta, Result, Secret};

const MAGIC: u64 = u64::from_le_bytes(*b"YAGURAPT");
const FORMAT: u64 = 1;
const HEADER_WORDS: usize = 512;
const ENTRY_WORDS: usize = 4;
/// How many entries a page of the file has.
const GROUP: u64 = (PAGE / 8 / ENTRY_WORDS) as u64;
const EPOCH: usize = 3;
const SECRET: usize = 4;
const PENDING: usize = 8;
const SCRUB_PAGE: usize = 16;
const BAD_COPIES: usize = 17;
const VERIFIED: usize = 18;
const HAS_HUGE_PAGES: usize = VERIFIED + MAX_STORES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It holds zeros, and takes up no room anywhere.
    Zero,
    /// Resident. A replica in a store, if there is one, may be out of date.
    Dirty,
    /// Resident, write-protected, and the same as its replica.
    Clean,
    Remote,
}

impl Status {
    pub fn is_resident(self) -> bool {
        matches!(self, Self::Dirty | Self::Clean)
    }
}

/// The file is sparse. Even reading a hole would fill it, so only pages that are known to be there are used.
pub struct Table {
    file: File,
    map: MmapRaw,
    /// A bit for each page of entries.
    present: Box<[AtomicU64]>,
}

impl Table {
    /// The most room that it takes for a VM of so many pages.
    pub fn bytes_for(pages: u64) -> u64 {
        8 * (HEADER_WORDS as u64 + ENTRY_WORDS as u64 * pages)
    }

    /// Creates a table in which every page is zero, and the epochs up to `epoch` are used.
    pub fn create(path: &Path, pages: u64, secret: &Secret, epoch: u32) -> Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create_new(true).mode(0o600).open(path);
        let file = file.io_context("create the page table")?;
        let sized =
            file.write_all_at(&[0; PAGE], 0).and_then(|()| file.set_len(Self::bytes_for(pages)));
        sized.io_context("create the page table")?;
        let table = Self::map(file)?;
        let secret = secret.0.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let header = [MAGIC, FORMAT, pages, epoch.into()].into_iter().chain(secret);
        table.words().iter().zip(header).for_each(|(word, value)| word.store(value, Release));
        Ok(table)
    }

    pub fn open(path: &Path, pages: u64) -> Result<Self> {
        let file =
            File::options().read(true).write(true).open(path).io_context("open the page table")?;
        let table = Self::map(file)?;
        let header: Vec<_> = table.words().iter().take(3).map(|word| word.load(Relaxed)).collect();
        match header[..] {
            [MAGIC, FORMAT, len]
                if len == pages && table.map.len() as u64 == Self::bytes_for(pages) =>
            {
                table.finish_replacing();
                Ok(table)
            }
            [MAGIC, FORMAT, _] => Err(Error::Table(
                "its size does not match the RAM file. \
                 Restore the file if it was replaced. Otherwise run `yagura vm stop VM --force`, \
                 and start the VM from its disks"
                    .into(),
            )),
            [MAGIC, format, _] => Err(Error::Table(format!(
                "the file has format {format}, but only format {FORMAT} is supported. Run the \
                 release of Yagura that wrote it"
            ))),
            _ => Err(Error::Table(
                "the file is not a Yagura page table. Restore the file if \
                 it was replaced. Otherwise run `yagura vm stop VM --force`, and start the VM \
                 from its disks"
                    .into(),
            )),
        }
    }

    /// Wipes the secret, which would otherwise lie in freed memory, and removes the file.
    pub fn destroy(path: &Path) {
        if let Ok(file) = File::options().write(true).open(path) {
            let _ = file.write_all_at(&[0; 32], 8 * SECRET as u64).and(std::fs::remove_file(path));
        }
    }

    fn map(file: File) -> Result<Self> {
        let map = MmapRaw::map_raw(&file).io_context("map the page table")?;
        map.advise(Advice::DontDump).io_context("map the page table")?;
        let present = (0..map.len().div_ceil(64 * PAGE)).map(|_| AtomicU64::new(0)).collect();
        let (table, mut end) = (Self { file, map, present }, PAGE as u64);
        loop {
            let start = match seek(&table.file, SeekFrom::Data(end)) {
                Err(rustix::io::Errno::NXIO) => return Ok(table),
                start => start.io_context("read the page table")?,
            };
            end = seek(&table.file, SeekFrom::Hole(start)).io_context("read the page table")?;
            (start / PAGE as u64 - 1..end.div_ceil(PAGE as u64) - 1)
                .for_each(|group| table.mark_present(group));
        }
    }

    fn mark_present(&self, group: u64) {
        self.present[group as usize / 64].fetch_or(1 << (group % 64), Release);
    }

    #[inline]
    fn has_entry(&self, page: u64) -> bool {
        self.present[(page / GROUP / 64) as usize].load(Acquire) >> (page / GROUP % 64) & 1 == 1
    }

    /// Must come before a page leaves [`Status::Zero`], or a tmpfs that is full would kill us with SIGBUS.
    pub(crate) fn make_room(&self, page: u64) -> Result<()> {
        if !self.has_entry(page) {
            let at = (1 + page / GROUP) * PAGE as u64;
            fallocate(&self.file, FallocateFlags::KEEP_SIZE, at, PAGE as u64)
                .io_context("extend the page table")?;
            self.mark_present(page / GROUP);
        }
        Ok(())
    }

    /// Every page that may ever have been anything but zero, in order.
    pub(crate) fn used(&self) -> impl Iterator<Item = u64> {
        self.used_from(0)
    }

    pub(crate) fn used_from(&self, page: u64) -> impl Iterator<Item = u64> {
        let groups = (page - page % GROUP..self.pages()).step_by(GROUP as usize);
        let groups = groups.filter(|&first| self.has_entry(first));
        groups.flat_map(move |first| first.max(page)..self.pages().min(first + GROUP))
    }

    /// The instance of the store at this index that is known to have all of its replicas, or else
    /// zero.
    pub(crate) fn verified_instance(&self, store_index: usize) -> &AtomicU64 {
        &self.words()[VERIFIED..][..MAX_STORES][store_index]
    }

    pub(crate) fn scrub_page(&self) -> &AtomicU64 {
        &self.words()[SCRUB_PAGE]
    }

    pub(crate) fn bad_copies(&self) -> &AtomicU64 {
        &self.words()[BAD_COPIES]
    }

    pub(crate) fn has_huge_pages(&self) -> bool {
        self.words()[HAS_HUGE_PAGES].load(Relaxed) != 0
    }

    pub(crate) fn set_has_huge_pages(&self) {
        self.words()[HAS_HUGE_PAGES].store(1, Relaxed);
    }

    pub fn verification(&self) -> Verification {
        Verification {
            instances: (0..MAX_STORES)
                .map(|store_index| self.verified_instance(store_index).load(Relaxed))
                .collect(),
            scrub_page: self.scrub_page().load(Relaxed),
            bad_copies: self.bad_copies().load(Relaxed),
        }
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self`, and is only ever used as atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }

    fn entry(&self, page: u64) -> &[AtomicU64; ENTRY_WORDS] {
        &self.words()[HEADER_WORDS..].as_chunks().0[page as usize]
    }

    pub(crate) fn pages(&self) -> u64 {
        ((self.words().len() - HEADER_WORDS) / ENTRY_WORDS) as u64
    }

    pub fn secret(&self) -> Secret {
        let byte = |at: usize| self.words()[SECRET + at / 8].load(Relaxed).to_le_bytes()[at % 8];
        Secret(std::array::from_fn(byte))
    }

    pub fn last_epoch(&self) -> u32 {
        self.words()[EPOCH].load(Relaxed) as u32
    }

    /// Allocates an unused epoch, provided that other hosts have used none above `after`.
    pub fn new_epoch(&self, after: u32) -> Result<u32> {
        self.words()[EPOCH].fetch_max(after.into(), Relaxed);
        let epoch = u32::try_from(self.words()[EPOCH].fetch_add(1, Relaxed) + 1).ok();
        let used_up = || {
            Error::Table("its encryption epochs are used up. Run `yagura unsplit` on the VM".into())
        };
        epoch.filter(|&epoch| epoch <= LAST_EPOCH).ok_or_else(used_up)
    }

    #[inline]
    pub(crate) fn status(&self, page: u64) -> Status {
        if !self.has_entry(page) {
            return Status::Zero;
        }
        [Status::Zero, Status::Dirty, Status::Clean, Status::Remote]
            [self.entry(page)[0].load(Acquire) as usize & 3]
    }

    /// The metadata of the page's stored version, current or not.
    pub(crate) fn meta(&self, page: u64) -> Option<PageMeta> {
        if !self.has_entry(page) {
            return None;
        }
        let [head, version, tag_low, tag_high] =
            self.entry(page).each_ref().map(|word| word.load(Acquire));
        let (protection, stores) = (i32::from((head >> 8) as u8), (head >> 32) as u32);
        (stores != 0).then_some(PageMeta {
            number: page,
            version,
            tag_low,
            tag_high,
            protection,
            stores,
            is_unreadable: head >> 16 & 1 == 1,
        })
    }

    pub(crate) fn has_version(&self, meta: &PageMeta) -> bool {
        self.meta(meta.number).is_some_and(|now| now.version == meta.version)
    }

    /// Changes only which replicas of the page's version are left.
    pub(crate) fn set_replicas(&self, meta: &PageMeta) {
        self.entry(meta.number)[0].store(head(self.status(meta.number), meta), Release);
    }

    /// Changes the status alone.
    pub(crate) fn mark(&self, page: u64, status: Status) {
        let head = &self.entry(page)[0];
        head.store(head.load(Relaxed) & !3 | status as u64, Release);
    }

    /// Changes only a version's tag. Only the tag of an unprotected replica, which nothing checks,
    /// may differ.
    pub(crate) fn set_tag(&self, meta: &PageMeta) {
        let [_, version, tag_low, tag_high] = self.entry(meta.number);
        if version.load(Relaxed) == meta.version {
            tag_low.store(meta.tag_low, Relaxed);
            tag_high.store(meta.tag_high, Relaxed);
        }
    }

    /// Returns the metadata that it replaces.
    pub(crate) fn set(
        &self,
        page: u64,
        status: Status,
        meta: Option<PageMeta>,
    ) -> Option<PageMeta> {
        let old = self.meta(page);
        if status != Status::Zero || self.has_entry(page) {
            write(self.entry(page), status, meta);
        }
        old
    }

    /// Gives a remote page other replicas. Only one thread may do so at a time.
    pub(crate) fn replace(&self, meta: PageMeta) {
        write(self.pending(), Status::Remote, Some(meta));
        self.words()[PENDING].store(meta.number + 1, Release);
        self.finish_replacing();
    }

    fn pending(&self) -> &[AtomicU64; ENTRY_WORDS] {
        &self.words()[PENDING + 1..].as_chunks().0[0]
    }

    fn finish_replacing(&self) {
        let page = self.words()[PENDING].load(Acquire).checked_sub(1);
        if let Some(page) = page.filter(|&page| page < self.pages()) {
            self.entry(page)
                .iter()
                .zip(self.pending())
                .for_each(|(to, from)| to.store(from.load(Relaxed), Release));
            self.words()[PENDING].store(0, Release);
        }
    }
}

fn head(status: Status, meta: &PageMeta) -> u64 {
    let &PageMeta { protection, is_unreadable, stores, .. } = meta;
    u64::from(stores) << 32
        | u64::from(is_unreadable) << 16
        | u64::from(protection as u8) << 8
        | status as u64
}

fn write([first, rest @ ..]: &[AtomicU64; ENTRY_WORDS], status: Status, meta: Option<PageMeta>) {
    if let Some(PageMeta { version, tag_low, tag_high, .. }) = meta {
        rest.iter()
            .zip([version, tag_low, tag_high])
            .for_each(|(word, value)| word.store(value, Relaxed));
    }
    first.store(head(status, &meta.unwrap_or_default()), Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds the file from the format's description, independently of the code that writes it.
    fn stored(format: u64, pages: u64) -> Result<Table> {
        let mut words = vec![0u64; 512 + 2 * 4];
        words[..8].copy_from_slice(&[MAGIC, format, 2, 6, 1, 0, 0, 2 << 56]);
        // A crash has left its entry half replaced.
        words[8..13].copy_from_slice(&[2, 5 << 32 | 1 << 8 | 3, 6 << 40, 11, 12]);
        words[516..].copy_from_slice(&[5 << 32 | 1 << 8 | 3, 6 << 40, 98, 99]);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
            .unwrap();
        Table::open(file.path(), pages)
    }

    #[test]
    fn a_table_of_format_1_opens() {
        let table = stored(1, 2).unwrap();
        let meta = PageMeta {
            number: 1,
            version: 6 << 40,
            tag_low: 11,
            tag_high: 12,
            protection: 1,
            stores: 5,
            is_unreadable: false,
        };
        assert_eq!((table.status(0), table.meta(0)), (Status::Zero, None));
        assert_eq!((table.status(1), table.meta(1)), (Status::Remote, Some(meta)));
        assert_eq!((table.secret().0[0], table.secret().0[31]), (1, 2));
        assert_eq!([0, 3, 20].map(|after| table.new_epoch(after).unwrap()), [7, 8, 21]);
    }

    #[test]
    fn a_table_of_another_format_or_size_is_refused_with_the_cause() {
        assert!(stored(2, 2).err().unwrap().to_string().contains("has format 2"));
        assert!(stored(1, 3).err().unwrap().to_string().contains("does not match"));
    }
}
