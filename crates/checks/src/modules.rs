//! Cross-checks the module list against the tree in which the kernel looks up module addresses.

use yagura_walk::{Fault, Kernel, Memory, Result};

use crate::input::Modules;
use crate::report::{Cause, Finding, Report};
use crate::{digest, is_mutex_held, links};

const LIVE: u32 = 0;

/// Identifies this load of a live module by the id of its sysfs directory, since a later load may
/// get the same address.
pub fn load_id<M: Memory>(kernel: &Kernel<M>, o: &Modules, module: u64) -> Option<u64> {
    let sysfs_dir = kernel.u64(module, o.sysfs_dir).ok()?;
    kernel
        .u64(sysfs_dir, o.sysfs_dir_id)
        .ok()
        .filter(|_| module != 0 && kernel.u32(module, o.state) == Ok(LIVE))
}

/// Visits the live modules with their load ids. Returns a digest of them, or the node before a
/// break.
pub fn walk_live<M: Memory>(
    kernel: &Kernel<M>,
    o: &Modules,
    mut visit: impl FnMut(u64, u64),
) -> Result<core::result::Result<u64, u64>> {
    let mut sum = 0u64;
    if o.list == 0 {
        return Ok(Ok(sum));
    }
    let broken = links::walk(kernel, o.list, |node| {
        let module = node.wrapping_sub(o.link);
        if let Some(load) = load_id(kernel, o, module) {
            sum = sum.wrapping_add(digest([module, load]));
            visit(module, load);
        }
    })?;
    Ok(broken.map_or(Ok(sum), Err))
}

pub(crate) fn check<M: Memory>(kernel: &Kernel<M>, o: &Modules, report: &mut Report) -> Result<()> {
    if is_mutex_held(kernel, o.lock)? {
        report.is_partial = 1;
        return Ok(());
    }
    let finding_for = |cause, node: u64| {
        let mut finding = Finding::new(cause, node);
        if node != o.list {
            let _ = kernel.read(node.wrapping_sub(o.link).wrapping_add(o.name), &mut finding.name);
        }
        finding
    };
    match walk_live(kernel, o, |_, _| {})? {
        Ok(sum) => report.modules = sum,
        Err(last) => {
            report.add(links::add_link_fix(
                kernel,
                o.list,
                last,
                finding_for(Cause::ModuleLink, last),
            ));
            return Ok(());
        }
    }
    if o.tree == 0 {
        return Ok(());
    }
    visit_tree(kernel, kernel.u64(o.tree, 0)?, 0, &mut |node| {
        let module = kernel.u64(node, o.node_module)?;
        let link = module.wrapping_add(o.link);
        // A module has a node for each of its parts.
        let is_known =
            |found: &Finding| found.cause() == Some(Cause::UnlistedModule) && found.address == link;
        if kernel.u32(module, o.state)? == LIVE
            && !links::is_linked(kernel, link)
            && !report.findings().iter().any(is_known)
        {
            report.add(links::insert(
                kernel,
                o.list,
                link,
                finding_for(Cause::UnlistedModule, link),
            )?);
        }
        Ok(())
    })
}

/// Visits a red-black tree.
fn visit_tree<M: Memory>(
    kernel: &Kernel<M>,
    node: u64,
    depth: u32,
    visit: &mut impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    if node == 0 {
        return Ok(());
    }
    if depth > 48 {
        return Err(Fault::Cycle(node));
    }
    kernel.memory.tick()?;
    visit(node)?;
    [8, 16]
        .into_iter()
        .try_for_each(|side| visit_tree(kernel, kernel.u64(node, side)?, depth + 1, visit))
}
