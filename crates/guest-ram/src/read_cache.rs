//! Makes many small reads of another process's memory cost one system call for each page.

use std::cell::RefCell;
use std::io;

use crate::PAGE;

const SLOTS: usize = 64;

/// Pages by their keys, each in the one slot that its key selects.
type Slots = Vec<(Option<u64>, [u8; PAGE as usize])>;

thread_local!(static CACHE: RefCell<Option<Slots>> = const { RefCell::new(None) });

/// Runs `work`, in which this thread's small reads of private RAM may return what a page held at any
/// time since `work` began. It must read only one VM's memory.
pub fn with_read_cache<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Slots>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CACHE.set(self.0.take());
        }
    }
    let _restore = Restore(CACHE.replace(Some(Vec::new())));
    work()
}

/// `read_at` reads the process's memory at an address.
pub(crate) fn read(
    address: u64,
    buffer: &mut [u8],
    read_at: impl FnOnce(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let (page, within) = (address / PAGE, (address % PAGE) as usize);
    CACHE.with_borrow_mut(|slots| {
        let Some(slots) = slots.as_mut().filter(|_| within + buffer.len() <= PAGE as usize) else {
            return read_at(buffer, address);
        };
        slots.resize(SLOTS, (None, [0; PAGE as usize]));
        let (key, contents) = &mut slots[page as usize % SLOTS];
        if *key != Some(page) {
            *key = None;
            read_at(contents, page * PAGE)?;
            *key = Some(page);
        }
        buffer.copy_from_slice(&contents[within..][..buffer.len()]);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_page_is_read_once_within_a_scope_and_anew_after_it() {
        let read_byte = |address, now: u8| {
            let mut byte = [0];
            read(address, &mut byte, |buffer, _| io::repeat(now).read_exact(buffer)).unwrap();
            byte[0]
        };
        let same_slot = SLOTS as u64 * PAGE;
        let seen = with_read_cache(|| [read_byte(0, 1), read_byte(9, 2), read_byte(same_slot, 3)]);
        assert_eq!((seen, read_byte(same_slot, 4)), ([1, 1, 3], 4));
    }
}
