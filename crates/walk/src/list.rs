//! Walking a list of tasks while the guest changes it.
//!
//! The current node can be removed, freed, and reused at the end of the list, from where its link
//! would skip every node in between. So a link is trusted only if, after it was read, its node is
//! still in the list and still the same task. Otherwise the walk backtracks to a node that is.

use crate::{Fault, Kernel, Memory, Offset, Result, none_if_raced};

const BACKTRACK_DEPTH: usize = 16;
const MAX_RETRIES: u32 = 10_000;

/// The list at `head`, of structures that have their link at `link`.
#[derive(Clone, Copy)]
pub struct List {
    pub head: u64,
    pub link: Offset,
    /// The offset of a word that changes when the structure is freed and reused.
    pub stamp: Offset,
}

impl List {
    /// Visits every structure that is in the list throughout. Some may be visited more than once.
    /// What `visit` returns is passed to `keep` only if it was read from a live member.
    #[inline]
    pub fn walk<M: Memory, T>(
        &self,
        kernel: &Kernel<M>,
        mut visit: impl FnMut(u64) -> Result<T>,
        mut keep: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let stamp = |node: u64| kernel.u64(node.wrapping_sub(self.link), self.stamp);
        let is_alive = |(node, expected_stamp): (u64, u64)| -> Result<bool> {
            if node == self.head {
                return Ok(true);
            }
            // Allow two steps, in case the guest was paused halfway through removing the
            // predecessor.
            let back = kernel.u64(kernel.u64(node, 8)?, 0)?;
            Ok((back == node || kernel.u64(back, 0)? == node) && stamp(node)? == expected_stamp)
        };

        // A ring of the last few nodes, of which `known` are valid. With none, the walk is at the
        // head.
        let (mut visited, mut top, mut known) = ([(0, 0); BACKTRACK_DEPTH], 0, 0);
        let (mut retries, mut steps, mut mark) = (0, 0u64, (0, 0));
        loop {
            kernel.memory.tick()?;
            let here = if known == 0 { (self.head, 0) } else { visited[top] };
            let step = (|| {
                let next = kernel.u64(here.0, 0)?;
                if next == self.head {
                    return Ok(is_alive(here)?.then_some(None));
                }
                let member = (next, stamp(next)?);
                let seen = visit(next.wrapping_sub(self.link))?;
                let is_valid =
                    is_alive(member)? && kernel.u64(here.0, 0)? == next && is_alive(here)?;
                Ok(is_valid.then_some(Some((member, seen))))
            })();
            let fault = step.as_ref().err().copied();
            match none_if_raced(step)?.flatten() {
                Some(None) => return Ok(()),
                Some(Some((member, seen))) => {
                    // Brent's algorithm: a cycle returns to a mark that is moved at doubling
                    // intervals.
                    if member == mark {
                        return Err(Fault::Cycle(mark.0));
                    }
                    steps += 1;
                    if steps.is_power_of_two() {
                        mark = member;
                    }
                    (top, known) = ((top + 1) % BACKTRACK_DEPTH, BACKTRACK_DEPTH.min(known + 1));
                    visited[top] = member;
                    keep(seen)?;
                }
                None if retries == MAX_RETRIES => {
                    return Err(fault.unwrap_or(Fault::Broken(here.0)));
                }
                None => {
                    (retries, steps, mark) = (retries + 1, 0, (0, 0));
                    if none_if_raced(is_alive(here))? != Some(true) {
                        (top, known) = ((top + BACKTRACK_DEPTH - 1) % BACKTRACK_DEPTH, known - 1);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;
    use crate::{AddressMap, PageTables};

    /// Nodes of three words, next, previous and stamp, at 32 times their number. Node 1 is the
    /// head. `change` happens just before read number `when`.
    struct Scripted<F> {
        words: RefCell<Vec<u64>>,
        reads: Cell<usize>,
        when: usize,
        change: F,
    }

    impl<F: Fn(&mut [u64])> Memory for Scripted<F> {
        fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
            if self.reads.replace(self.reads.get() + 1) == self.when {
                (self.change)(&mut self.words.borrow_mut());
            }
            let word =
                *self.words.borrow().get(address as usize / 8).ok_or(Fault::NotRam(address))?;
            buffer.copy_from_slice(&word.to_le_bytes());
            Ok(())
        }

        fn tick(&self) -> Result<()> {
            Ok(())
        }
    }

    fn link(words: &mut [u64], from: usize, to: usize) {
        (words[4 * from], words[4 * to + 1]) = (32 * to as u64, 32 * from as u64);
    }

    fn walk(when: usize, change: impl Fn(&mut [u64])) -> Result<Vec<u64>> {
        let mut words = vec![0; 32];
        (1..=6).for_each(|node| link(&mut words, node, node % 6 + 1));
        let memory = Scripted { words: words.into(), reads: Cell::new(0), when, change };
        let tables = PageTables { root: 1 << 20, levels: 4 };
        let map =
            AddressMap { tables, phys_base: 0, image_len: 0, direct_base: 0, direct_len: 256 };
        let (kernel, mut seen) = (Kernel { memory: &memory, map }, Vec::new());
        let keep = |node| {
            seen.push(node / 32);
            Ok(())
        };
        List { head: 32, link: 0, stamp: 16 }.walk(&kernel, Ok, keep).map(|()| seen)
    }

    #[test]
    fn a_node_reused_at_the_end_does_not_make_the_walk_skip_nodes() {
        for when in 0..80 {
            let seen = walk(when, |words| {
                [(2, 4), (6, 3), (3, 1)].into_iter().for_each(|(from, to)| link(words, from, to));
                words[4 * 3 + 2] = 1;
            });
            assert!(
                [2, 4, 5, 6].iter().all(|node| seen.as_ref().unwrap().contains(node)),
                "{when}"
            );
        }
    }

    #[test]
    fn a_half_finished_removal_does_not_stop_the_walk() {
        assert_eq!(walk(0, |words| words[4 * 4 + 1] = 32 * 2), Ok(vec![2, 3, 4, 5, 6]));
    }

    #[test]
    fn cycles_and_invalid_pointers_are_reported() {
        assert!(matches!(walk(0, |words| words[4 * 5] = 32 * 3), Err(Fault::Cycle(_))));
        assert!(matches!(walk(0, |words| words[4 * 5] = 1 << 60), Err(Fault::Unmapped(_))));
    }
}
