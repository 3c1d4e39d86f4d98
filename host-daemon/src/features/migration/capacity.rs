//! How much room a host has for more VMs, or for a VM to grow.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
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
/// The parent of each page store's default `--dir`.
const STORES_DIR: &str = "/dev/shm";

/// It blocks.
pub fn of_this_host(registry: &Registry) -> Result<Capacity, Error> {
    let Running { vms, shut_off, problem } = block_on(running::list(registry));
    problem.map_or(Ok(()), Err)?;
    let (config, ram_dir) = (&registry.config, &registry.config.ram_dir);
    let ram_dir_bytes = yagura_guest_ram::free_bytes(ram_dir).at(ram_dir)?;
    let device = |dir: &Path| dir.metadata().ok().map(|it| it.dev());
    let stores_share_ram_dir = device(ram_dir) == device(STORES_DIR.as_ref());
    let unfilled = unfilled_in_stores(config);
    let reserved =
        registry.reserved().saturating_add(if stores_share_ram_dir { unfilled } else { 0 });
    let real_memory_bytes = real_memory(&vms, unfilled)?;
    Ok(Capacity {
        memory_bytes: real_memory_bytes.min(allowed(*config.max_vm_memory.get(), &vms)),
        real_memory_bytes,
        stores_share_ram_dir,
        huge_page_bytes: free_huge_pages(2 << 10),
        gib_page_bytes: free_huge_pages(1 << 20),
        vms: vms.into_iter().map(|vm| vm.name).collect(),
        instance: instance(config),
        ram_dir_bytes: ram_dir_bytes.saturating_sub(reserved),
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
    let (config, vms) = (&registry.config, block_on(running::list(registry)).vms);
    let free = real_memory(&vms, unfilled_in_stores(config))?;
    if record.spec.overcommit || more <= free {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{}: the VM needs {} more memory, but this host has room for only {}. Migrate or stop \
         another VM",
        record.spec.name,
        Size(more),
        Size(free)
    )))
}

fn real_memory(vms: &[RunningVm], unfilled_in_stores: u64) -> Result<u64, Error> {
    let path = Path::new("/proc/meminfo");
    let room = room(&fs::read_to_string(path).at(path)?, vms, unfilled_in_stores);
    room.ok_or(std::io::ErrorKind::InvalidData).at(path)
}

pub fn meminfo_bytes(meminfo: &str, key: &str) -> Option<u64> {
    let value = meminfo.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// `None` if `meminfo` lacks a field.
fn room(meminfo: &str, vms: &[RunningVm], unfilled_in_stores: u64) -> Option<u64> {
    let bytes = |key| meminfo_bytes(meminfo, key);
    let reserve = MIN_RESERVE.max(bytes("MemTotal:")? / 100 * RESERVE_PERCENT);
    // Huge pages come from a pool of their own.
    let vms = vms.iter().filter(|vm| vm.huge_pages.is_none());
    let unfilled: u64 = vms.map(|vm| vm.limit_bytes.saturating_sub(vm.resident_bytes)).sum();
    let free = bytes("MemAvailable:")?.saturating_sub(unfilled + reserve);
    Some(free.saturating_sub(unfilled_in_stores))
}

/// What `max_vm_memory` leaves for further VMs.
pub fn allowed(max_vm_memory: Option<Size>, vms: &[RunningVm]) -> u64 {
    let given: u64 = vms.iter().filter(|vm| vm.huge_pages.is_none()).map(|vm| vm.limit_bytes).sum();
    max_vm_memory.map_or(u64::MAX, |max| max.0.saturating_sub(given))
}

/// What this machine's page stores have reserved but not filled, which `MemAvailable` includes.
fn unfilled_in_stores(config: &Config) -> u64 {
    // In a lab, every store counts as a machine of its own.
    if config.lab { 0 } else { unfilled_under(STORES_DIR.as_ref()) }
}

/// Stores do not report this, and keep their reservations while they are down, so it is read from
/// their page files.
fn unfilled_under(parent: &Path) -> u64 {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let unfilled = |entry: fs::DirEntry| {
        // Any user can create files here, such as a FIFO or a link to a device.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        entry.file_type().ok().filter(fs::FileType::is_file)?;
        let file = fs::File::from(rustix::fs::open(entry.path(), flags, Mode::empty()).ok()?);
        yagura_page_store::unfilled_bytes(&file)
    };
    let is_store =
        |it: &fs::DirEntry| it.file_name().to_string_lossy().starts_with("yagura-store-");
    let files = entries(parent).filter(is_store).flat_map(|store| entries(&store.path()));
    files.filter_map(unfilled).fold(0, u64::saturating_add)
}

/// In bytes, of the pool for pages of this size.
fn free_huge_pages(kib: u64) -> u64 {
    let count = |file| {
        let text = fs::read_to_string(format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/{file}"));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0u64)
    };
    count("free_hugepages").saturating_sub(count("resv_hugepages")) * kib * 1024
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
            huge_pages: has_huge_pages.then_some(yagura_libvirt::HugePageSize::TwoMib),
            unadopted: None,
        }
    }

    #[test]
    fn room_excludes_the_reserve_and_what_vms_may_still_fill() {
        let vms = [vm(16, 6, false), vm(8, 9, false), vm(32, 0, true)];
        assert_eq!(room(MEMINFO, &[], 0), Some(55 * GIB));
        assert_eq!(room(MEMINFO, &[], 5 * GIB), Some(50 * GIB));
        assert_eq!(room(MEMINFO, &vms, 0), Some(45 * GIB));
        assert_eq!(room(MEMINFO, &[vm(64, 0, false)], 0), Some(0));
    }

    #[test]
    fn max_vm_memory_counts_the_limits_of_vms_without_huge_pages() {
        let within = |max| allowed(Some(Size(max * GIB)), &[vm(16, 6, false), vm(32, 0, true)]);
        assert_eq!([8, 20].map(within), [0, 4 * GIB]);
    }

    #[test]
    fn what_a_store_has_reserved_but_not_filled_is_found() {
        use yagura_page_store::{Folder, Key, PAGE, Store};
        let parent = tempfile::tempdir().unwrap();
        let store = Folder::open(&parent.path().join("yagura-store-7472"), GIB).unwrap();
        let unfilled_mib = || (unfilled_under(parent.path()) as f64 / f64::from(1 << 20)).round();
        store.reserve("web", (64 << 20) / PAGE as u64).unwrap();
        assert_eq!(unfilled_mib(), 64.0);
        let keys: Vec<_> = (0..1024).map(|page| Key { page, version: 1 }).collect();
        store.put("web", &keys, &vec![1; keys.len() * PAGE]).unwrap();
        assert_eq!(unfilled_mib(), 60.0);
    }

    #[test]
    fn a_memfd_has_no_size_limit() {
        let memfd = rustix::fs::memfd_create("ram", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        assert!(!has_size_limit(format!("/proc/self/fd/{}", memfd.as_raw_fd()).as_ref()).unwrap());
        assert!(has_size_limit(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap());
    }
}
