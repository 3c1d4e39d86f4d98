//! Doubly linked lists: finds where one is broken, and how to repair it.

use yagura_walk::{Kernel, Memory, Result};

use crate::report::Finding;

const NEXT: u64 = 0;
const PREVIOUS: u64 = 8;

/// Visits the nodes as far as each points back, which rules out any cycle that avoids the head.
/// Returns the node whose successor does not.
fn follow<M: Memory>(
    kernel: &Kernel<M>,
    head: u64,
    [forward, back]: [u64; 2],
    mut visit: impl FnMut(u64),
) -> Result<Option<u64>> {
    let mut node = head;
    loop {
        kernel.memory.tick()?;
        let links_back = |next| next & 7 == 0 && kernel.u64(next, back) == Ok(node);
        match kernel.u64(node, forward).ok().filter(|&next| links_back(next)) {
            None => return Ok(Some(node)),
            Some(next) if next == head => return Ok(None),
            Some(next) => node = next,
        }
        visit(node);
    }
}

/// Visits the list's nodes. Returns the last before a break, if there is one.
pub fn walk<M: Memory>(
    kernel: &Kernel<M>,
    head: u64,
    visit: impl FnMut(u64),
) -> Result<Option<u64>> {
    follow(kernel, head, [NEXT, PREVIOUS], visit)
}

/// Adds the fix for a break after `last`, if a single pointer is wrong.
pub fn add_link_fix<M: Memory>(
    kernel: &Kernel<M>,
    head: u64,
    last: u64,
    finding: Finding,
) -> Finding {
    match follow(kernel, head, [PREVIOUS, NEXT], |_| {}) {
        Ok(Some(first)) if kernel.u64(first, PREVIOUS) == Ok(last) => finding.write(last, 8, first),
        Ok(Some(first)) if kernel.u64(last, NEXT) == Ok(first) => {
            finding.write(first.wrapping_add(PREVIOUS), 8, last)
        }
        _ => finding,
    }
}

/// Adds the fix that relinks a node: at its old position if its own pointers still show that, or
/// else at the end.
pub fn insert<M: Memory>(
    kernel: &Kernel<M>,
    head: u64,
    node: u64,
    finding: Finding,
) -> Result<Finding> {
    let (old, mut before) = (kernel.u64(node, PREVIOUS)?, kernel.u64(head, PREVIOUS)?);
    walk(kernel, head, |listed| before = if listed == old { old } else { before })?;
    let after = kernel.u64(before, NEXT)?;
    Ok((finding.write(node, 8, after).write(node.wrapping_add(PREVIOUS), 8, before))
        .write(before, 8, node)
        .write(after.wrapping_add(PREVIOUS), 8, node))
}

/// Whether both of a node's neighbours point to it.
pub fn is_linked<M: Memory>(kernel: &Kernel<M>, node: u64) -> bool {
    [[NEXT, PREVIOUS], [PREVIOUS, NEXT]].into_iter().all(|[forward, back]| {
        kernel
            .u64(node, forward)
            .is_ok_and(|other| other != node && kernel.u64(other, back) == Ok(node))
    })
}

#[cfg(test)]
mod tests {
    use yagura_walk::{AddressMap, Fault, PageTables};

    use super::*;
    use crate::report::Cause;

    struct Words(Vec<u64>);

    impl Memory for Words {
        fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
            let word = self.0.get(address as usize / 8).ok_or(Fault::NotRam(address))?;
            buffer.copy_from_slice(&word.to_le_bytes());
            Ok(())
        }

        fn tick(&self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn any_single_wrong_pointer_is_found_and_repaired() {
        let tables = PageTables { root: 1 << 20, levels: 4 };
        let map = AddressMap { tables, phys_base: 0, image_len: 0, direct_base: 0, direct_len: 96 };
        let whole = vec![0, 0, 32, 80, 48, 16, 64, 32, 80, 48, 16, 64];
        for index in 2..whole.len() {
            for wrong in
                [0, 16, 32, 48, 64, 80, 33, 1 << 60].into_iter().filter(|&w| w != whole[index])
            {
                let mut memory = Words(whole.clone());
                memory.0[index] = wrong;
                let kernel = Kernel { memory: &memory, map };
                let last = walk(&kernel, 16, |_| {}).unwrap().expect("it is broken");
                let finding = add_link_fix(&kernel, 16, last, Finding::new(Cause::TaskLink, last));
                let fix: Vec<_> =
                    finding.fix().iter().map(|write| (write.address, write.value)).collect();
                assert_eq!(fix, [(8 * index as u64, whole[index])], "{index} = {wrong}");
            }
        }
    }
}
