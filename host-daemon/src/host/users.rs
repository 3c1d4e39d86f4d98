//! Gives each VM's QEMU, tools and monitor a user id of their own. The ids have no accounts.
//!
//! `users/SLOT` in the state folder is a link whose target is a VM's name. It is never removed, so
//! no VM inherits the files that another's tool has left.

use std::io::ErrorKind::AlreadyExists;
use std::os::unix::fs::symlink;
use std::path::Path;

use ring::digest::{SHA256, digest};

use crate::host::error::{Context, Error};

/// Above the ranges of containers and of SSSD, and below those that systemd reserves.
const FIRST_ID: u32 = 2_100_000_000;
const SLOTS: u32 = 4_000_000;
const IDS_PER_SLOT: u32 = 10;

#[derive(Clone, Copy)]
pub enum Role {
    Qemu = 0,
    Tool = 1,
    Monitor = 2,
}

/// The user id, which is also the group id.
pub fn id(folder: &Path, vm: &str, role: Role) -> Result<u32, Error> {
    // Starting from a hash keeps the search short, and two daemons on one host apart.
    let hash = digest(&SHA256, format!("{}/{vm}", folder.display()).as_bytes());
    let start = hash.as_ref()[..4].iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
    let mut slot = start % SLOTS;
    loop {
        let link = folder.join(slot.to_string());
        match symlink(vm, &link) {
            Ok(()) => break,
            Err(error) if error.kind() != AlreadyExists => return Err(error).at(&link),
            Err(_) if link.read_link().at(&link)? == Path::new(vm) => break,
            Err(_) => slot = (slot + 1) % SLOTS,
        }
    }
    Ok(FIRST_ID + slot * IDS_PER_SLOT + role as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_stable_and_never_one_that_another_vm_has_had() {
        let dir = tempfile::tempdir().unwrap();
        let of = |vm, role| id(dir.path(), vm, role).unwrap();
        let first = of("web", Role::Qemu);
        assert_eq!([of("web", Role::Qemu), of("web", Role::Monitor)], [first, first + 2]);

        let link = dir.path().join(((first - FIRST_ID) / IDS_PER_SLOT).to_string());
        std::fs::remove_file(&link).unwrap();
        symlink("another", &link).unwrap();
        assert_eq!([of("web", Role::Qemu), of("web", Role::Qemu)], [first + IDS_PER_SLOT; 2]);
    }
}
