//! How much room a host has for more VMs, or for a VM to grow.

use std::fs;
use std::path::Path;

use yagura_api::peer::Capacity;
use yagura_config::Size;

use super::running::{self, Running, RunningVm};
use crate::host::config::Config;
use crate::host::error::{Context, Error};
use crate::host::preflight;
use crate::host::sync::block_on;
use crate::vm::adopt::name_of;
use crate::vm::record::Record;
use crate::vm::registry::Registry;

/// The host keeps this share of its memory for itself and for QEMU's overhead, but at least
/// [`MIN_RESERVE`].
const RESERVE_PERCENT: u64 = 5;
const MIN_RESERVE: u64 = 256 << 20;

/// It blocks.
pub fn of_this_host(registry: &Registry) -> Result<Capacity, Error> {
    let Running { vms, shut_off, problem } = block_on(running::list(registry));
    problem.map_or(Ok(()), Err)?;
    let (config, ram_dir) = (&registry.config, &registry.config.ram_dir);
    let ram_dir_bytes = yagura_guest_ram::free_bytes(ram_dir).at(ram_dir)?;
    Ok(Capacity {
        memory_bytes: free_memory(config, &vms)?,
        huge_page_bytes: free_huge_pages(),
        vms: vms.into_iter().map(|vm| vm.name).collect(),
        instance: instance(config),
        ram_dir_bytes: ram_dir_bytes.saturating_sub(registry.reserved()),
        shut_off: shut_off.iter().map(|domain| (name_of(domain), domain.uuid_text())).collect(),
    })
}

/// Tells this daemon from every other.
pub fn instance(config: &Config) -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot_id.trim(), config.state_dir.display())
}

/// False for a memfd, and for a tmpfs that is mounted with `size=0`.
pub fn has_size_limit(file: &Path) -> Result<bool, Error> {
    Ok(rustix::fs::statvfs(file).at(file)?.f_blocks != 0)
}

/// Refuses to let a VM's RAM file grow by `more` bytes if its file system lacks the space.
pub fn check_space(registry: &Registry, record: &Record, more: u64) -> Result<(), Error> {
    let reserved = if record.adopted.is_some() { 0 } else { registry.reserved() };
    preflight::check_space(&record.ram_file, &record.spec, more, reserved)
}

/// Refuses to let a VM grow by `more` bytes if the host lacks the memory. It blocks.
pub fn check_memory(registry: &Registry, record: &Record, more: u64) -> Result<(), Error> {
    // A VM must be able to grow while libvirt is down.
    let free = free_memory(&registry.config, &block_on(running::list(registry)).vms)?;
    if record.spec.overcommit || more <= free {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{}: the VM needs {} more memory, but this host has room for only {}. Migrate or stop \
         another VM, or raise `max_vm_memory` if the daemon's config sets it",
        record.spec.name,
        Size(more),
        Size(free)
    )))
}

fn free_memory(config: &Config, vms: &[RunningVm]) -> Result<u64, Error> {
    let path = Path::new("/proc/meminfo");
    let room = room(&fs::read_to_string(path).at(path)?, *config.max_vm_memory.get(), vms);
    room.ok_or(std::io::ErrorKind::InvalidData).at(path)
}

/// `None` if `meminfo` lacks a field.
fn room(meminfo: &str, max_vm_memory: Option<Size>, vms: &[RunningVm]) -> Option<u64> {
    let bytes = |key| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(key))?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    let reserve = MIN_RESERVE.max(bytes("MemTotal:")? / 100 * RESERVE_PERCENT);
    // Huge pages come from a pool of their own.
    let vms = vms.iter().filter(|vm| !vm.has_huge_pages);
    let unfilled: u64 =
        vms.clone().map(|vm| vm.limit_bytes.saturating_sub(vm.resident_bytes)).sum();
    let given: u64 = vms.map(|vm| vm.limit_bytes).sum();
    let allowed = max_vm_memory.map_or(u64::MAX, |max| max.0.saturating_sub(given));
    Some(bytes("MemAvailable:")?.saturating_sub(unfilled + reserve).min(allowed))
}

/// In bytes, over the pools of all page sizes.
fn free_huge_pages() -> u64 {
    let of_pool = |pool: fs::DirEntry| {
        let count = |file| fs::read_to_string(pool.path().join(file)).ok()?.trim().parse().ok();
        let (free, reserved): (u64, u64) = (count("free_hugepages")?, count("resv_hugepages")?);
        let name = pool.file_name().into_string().ok()?;
        let kib: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some(free.saturating_sub(reserved) * kib * 1024)
    };
    fs::read_dir("/sys/kernel/mm/hugepages")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(of_pool)
        .sum()
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    const GIB: u64 = 1 << 30;
    /// 100 GiB, of which 60 are available.
    const MEMINFO: &str = "MemTotal: 104857600 kB\nMemFree: 1 kB\nMemAvailable: 62914560 kB\n";

    fn vm(limit: u64, resident: u64, has_huge_pages: bool) -> RunningVm {
        RunningVm {
            name: "web".into(),
            memory_bytes: 64 * GIB,
            limit_bytes: limit * GIB,
            resident_bytes: resident * GIB,
            has_huge_pages,
            unadopted: None,
        }
    }

    #[test]
    fn room_excludes_the_reserve_and_what_vms_may_still_fill() {
        let vms = [vm(16, 6, false), vm(8, 9, false), vm(32, 0, true)];
        assert_eq!(room(MEMINFO, None, &[]), Some(55 * GIB));
        assert_eq!(room(MEMINFO, None, &vms), Some(45 * GIB));
        assert_eq!(room(MEMINFO, None, &[vm(64, 0, false)]), Some(0));
    }

    #[test]
    fn max_vm_memory_only_ever_lowers_the_room() {
        let within = |max| room(MEMINFO, Some(Size(max * GIB)), &[vm(16, 6, false)]);
        assert_eq!([8, 20, 500].map(within), [0, 4 * GIB, 45 * GIB].map(Some));
    }

    #[test]
    fn a_memfd_has_no_size_limit() {
        let memfd = rustix::fs::memfd_create("ram", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        assert!(!has_size_limit(format!("/proc/self/fd/{}", memfd.as_raw_fd()).as_ref()).unwrap());
        assert!(has_size_limit(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap());
    }
}
