//! Finds the pages that have changed since they were sent, for a hypervisor whose dirty log misses
//! writes. That takes a pass over all memory while the guest is stopped.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use yagura_guest_ram::Backing;
use yagura_vmm::RamChunk;

use crate::bitmap::Bitmap;
use crate::{PAGE, Result, load_with};

/// How many pages are read at a time: few enough to stay in the CPU's cache.
const BATCH: usize = 64;

/// A page that has none was zero. A guest that forges a collision harms only itself.
#[derive(Default)]
pub struct Checksums(FxHashMap<u64, u64>);

fn checksum(contents: &[u8]) -> u64 {
    FxBuildHasher.hash_one(contents)
}

impl Checksums {
    pub fn record(&mut self, chunk: &RamChunk) {
        chunk.zero.iter().for_each(|page| _ = self.0.remove(page));
        let sums =
            chunk.pages.iter().map(|&(page, at)| (page, checksum(&chunk.bytes[at..at + PAGE])));
        self.0.extend(sums);
    }

    /// Those of `pages` that differ from what was last recorded.
    pub fn changed(&self, ram: &Backing, pages: &Bitmap) -> Result<Bitmap> {
        let (mut changed, mut pages) = (pages.like(), pages.pages());
        let (mut buffer, zero) = (vec![0; BATCH * PAGE], checksum(&[0; PAGE]));
        while let batch @ [_, ..] = &pages.by_ref().take(BATCH).collect::<Vec<_>>()[..] {
            load_with(|offset, part| ram.load(offset, part), batch, &mut buffer)?;
            for (page, contents) in batch.iter().zip(buffer.chunks_exact(PAGE)) {
                if checksum(contents) != *self.0.get(page).unwrap_or(&zero) {
                    changed.add(*page);
                }
            }
        }
        Ok(changed)
    }
}

#[cfg(test)]
mod tests {
    use yagura_guest_ram::{SharedRam, create_file};

    use super::*;

    #[test]
    fn a_write_after_a_page_was_sent_is_found() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ram");
        create_file(&path, 4 * PAGE as u64).unwrap();
        let (file, mut checksums) = (SharedRam::open(&path).unwrap(), Checksums::default());
        file.fill(0, &[7; 2 * PAGE]).unwrap();
        let pages = vec![(0, 0), (1, 0)];
        checksums.record(&RamChunk { bytes: vec![7; PAGE], pages, ..RamChunk::default() });
        file.fill(2 * PAGE as u64 - 1, b"ab").unwrap();
        let mut all = Bitmap::new(4);
        all.add_run(0..4);
        assert!(checksums.changed(&Backing::Shared(file), &all).unwrap().pages().eq([1, 2]));
    }
}
