//! Adds the proxy to the initramfs of a kernel that QEMU boots. It starts as init, and then runs
//! the real one.

use std::fs::File;
use std::io::{self, Write};

use cpio::NewcBuilder;
use yagura_vmm::VmDir;
use yagura_vmm::spec::{Delivery, LinkKind, VmSpec};

use crate::host::error::{Context, Error};

/// Returns the spec for QEMU to boot, with the new initramfs and kernel command line.
pub fn prepare(spec: &VmSpec, dir: &VmDir, proxy: &[u8]) -> Result<VmSpec, Error> {
    let (Some(delivery), Some(initrd)) = (spec.proxy, &spec.initrd) else {
        return Ok(spec.clone());
    };
    let (mut theirs, path) = (File::open(initrd).at(initrd)?, dir.0.join("initramfs"));
    let mut write = || {
        let mut ours = File::create(&path)?;
        // The kernel unpacks archives in turn, each from a multiple of four bytes.
        let len = io::copy(&mut theirs, &mut ours)?;
        ours.write_all(&[0; 8][..4 + (len.wrapping_neg() % 4) as usize])?;
        let mut entry =
            NewcBuilder::new("yagura-proxy").mode(0o100_700).write(ours, proxy.len() as u32);
        entry.write_all(proxy)?;
        cpio::newc::trailer(entry.finish()?)
    };
    write().at(&path)?;

    // The kernel hands settings that it does not know to init, and all after `--` as arguments.
    let append = format!(" {} ", spec.append.as_deref().unwrap_or_default());
    let (settings, arguments) = append.split_at(append.find(" -- ").unwrap_or(append.len()));
    let init = settings
        .split(' ')
        .filter_map(|word| word.strip_prefix("rdinit="))
        .next_back()
        .unwrap_or("/init");
    let listeners = if spec.link.kind == LinkKind::Serial { "serial" } else { "vsock,serial" };
    let outside = if delivery == Delivery::Outside { " yagura_outside=1" } else { "" };
    let ours = format!("rdinit=/yagura-proxy yagura_init={init} yagura_doors={listeners}{outside}");
    let append = format!("{} {ours}{arguments}", settings.trim()).trim().into();
    Ok(VmSpec { initrd: Some(path), append: Some(append), ..spec.clone() })
}
