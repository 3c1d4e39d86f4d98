//! One VM's memory, by the guest's addresses.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use vm_memory::GuestAddress;

use crate::file::{file_error, open};
use crate::{Access, Backing, Error, Extent, Layout, Pin, PrivateRam, Region, SharedRam, grant};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// Makes a sparse RAM file that only its owner can open.
pub fn create_file(path: &Path, len: u64) -> Result<(), Error> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|file| file.set_len(len)).map_err(file_error(path))
}

/// How much of a RAM file has been touched, and so takes up room.
pub fn allocated_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

/// The room left for RAM files in a folder.
pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let stats = rustix::fs::statvfs(dir)?;
    // A tmpfs without a size limit reports no blocks at all.
    Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_bavail.saturating_mul(stats.f_frsize) })
}

/// Whether any mapping grant for a RAM file is still open or mapped in any process.
pub fn has_open_grant(path: &Path) -> Result<bool, Error> {
    open(path).and_then(|file| grant::is_open(&file, None)).map_err(file_error(path))
}

/// The path of the pager's table, which exists beside a RAM file while some of its pages may be remote.
pub fn split_marker(path: &Path) -> PathBuf {
    path.with_added_extension("split")
}

/// A guest's memory.
pub struct GuestRam {
    backing: Backing,
    layout: Layout,
    /// This memory plus what is currently hot-plugged, if anything is.
    extended: RwLock<Option<Arc<GuestRam>>>,
}

/// Memory outside the RAM file, such as a DIMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hotplugged {
    pub start: GuestAddress,
    pub len: u64,
    /// Its address in QEMU's process.
    pub host_address: u64,
}

impl GuestRam {
    pub fn new(backing: Backing, regions: Vec<Region>) -> Result<Self, Error> {
        Ok(Self { layout: Layout::new(regions, backing.size())?, backing, extended: None.into() })
    }

    /// Memory of which no address can be read, written or pinned.
    pub fn opaque(backing: Backing) -> Self {
        Self { backing, layout: Layout::default(), extended: None.into() }
    }

    pub fn open(path: &Path, regions: Vec<Region>) -> Result<Self, Error> {
        Self::new(Backing::Shared(SharedRam::open(path)?), regions)
    }

    /// Opens a RAM file, or a copy of one, for reading only.
    pub fn inspect(path: &Path, regions: Vec<Region>) -> Result<Self, Error> {
        // An adopted VM's path is a chain of symlinks, which for a memfd ends in no real path.
        let target = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        let names = std::iter::successors(Some(path.to_owned()), target);
        if names.take(MAX_SYMLINKS).any(|name| split_marker(&name).exists()) {
            return Err(Error::Split(path.into()));
        }
        Self::new(Backing::Shared(SharedRam::new(path, File::open(path))?), regions)
    }

    /// Replaces the hot-plugged memory, which lies in process `pid`. Reads and writes see the change at once.
    pub fn set_hotplugged(&self, pid: u32, all: &[Hotplugged]) -> Result<(), Error> {
        let (mut regions, mut pieces, mut offset) = (self.regions().to_vec(), vec![], self.size());
        let is_new = |one: &&Hotplugged| self.layout.extent(one.start, 1).is_err();
        for &Hotplugged { start, len, host_address } in all.iter().filter(is_new) {
            regions.push(Region { start, extent: Extent { offset, len } });
            pieces.push((Extent { offset, len }, host_address));
            offset += len;
        }
        let extend = || {
            Self::new(
                Backing::Private(PrivateRam::new(Some(self.backing.clone()), pid, pieces)?),
                regions,
            )
        };
        let extended = (offset > self.size()).then(extend).transpose();
        // Also after a failure, since what was there before may be unplugged.
        let mut slot = self.extended.write().unwrap_or_else(PoisonError::into_inner);
        *slot = None;
        extended.map(|extended| *slot = extended.map(Arc::new))
    }

    fn extended(&self) -> Option<Arc<Self>> {
        self.extended.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The memory as it is now, with the hot-plugged part among its regions and in its backing. It is another
    /// `Arc` after each change.
    pub fn with_hotplugged(self: &Arc<Self>) -> Arc<Self> {
        self.extended().unwrap_or_else(|| self.clone())
    }

    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// The RAM file, for migration, paging and mapping grants. Fails for private memory, and for the
    /// result of [`Self::with_hotplugged`] if anything is hot-plugged.
    pub fn shared(&self) -> Result<&Arc<SharedRam>, Error> {
        self.backing.shared()
    }

    /// See [`Backing::is_paged`].
    pub fn is_paged(&self) -> bool {
        self.backing.is_paged()
    }

    /// After a sweep over much of the memory, keeps its pages from counting as this process's.
    pub fn end_sweep(&self) {
        self.backing.end_sweep();
    }

    /// The length of the file.
    pub fn size(&self) -> u64 {
        self.backing.size()
    }

    /// The regions in the RAM file, without hot-plugged memory. See [`Self::with_hotplugged`].
    pub fn regions(&self) -> &[Region] {
        self.layout.regions()
    }

    /// Where a range of the guest's addresses lies in the file.
    pub fn extent(&self, address: GuestAddress, len: u64) -> Result<Extent, Error> {
        self.layout.extent(address, len)
    }

    /// The guest's address for an offset in the file.
    pub fn address_of(&self, offset: u64) -> Option<GuestAddress> {
        let region =
            self.regions().iter().find(|r| (r.extent.offset..r.extent.end()).contains(&offset))?;
        Some(GuestAddress(region.start.0 + offset - region.extent.offset))
    }

    /// The first page of the file, from the one at `offset` on, that may hold anything but zeros.
    pub fn next_touched(&self, offset: u64) -> Option<u64> {
        self.backing.next_touched(offset)
    }

    /// Copies guest memory out. Memory that the guest never touched reads as zeros, and stays
    /// unallocated.
    #[inline(always)]
    pub fn read(&self, address: GuestAddress, buffer: &mut [u8]) -> Result<(), Error> {
        self.read_any(address, buffer, true)
    }

    /// The same, but a remote page is an error, and stays where it is.
    #[inline(always)]
    pub fn read_resident(&self, address: GuestAddress, buffer: &mut [u8]) -> Result<(), Error> {
        self.read_any(address, buffer, false)
    }

    #[inline(always)]
    fn read_any(&self, address: GuestAddress, buffer: &mut [u8], fetch: bool) -> Result<(), Error> {
        match self.layout.extent(address, buffer.len() as u64) {
            Ok(extent) => self.backing.read(extent.offset, buffer, fetch),
            Err(_) => self.read_hotplugged(address, buffer),
        }
    }

    #[cold]
    #[inline(never)]
    fn read_hotplugged(&self, address: GuestAddress, buffer: &mut [u8]) -> Result<(), Error> {
        let not_ram = Error::NotRam { address: address.0, len: buffer.len() as u64 };
        self.extended().ok_or(not_ram)?.read(address, buffer)
    }

    /// The same as [`Self::read`], but slower, and it leaves nothing mapped unless the VM is split.
    pub fn read_unmapped(&self, address: GuestAddress, buffer: &mut [u8]) -> Result<(), Error> {
        match (self.layout.extent(address, buffer.len() as u64), &self.backing) {
            (Ok(extent), Backing::Shared(file)) if !file.is_paged() => {
                file.load(extent.offset, buffer)
            }
            _ => self.read(address, buffer),
        }
    }

    /// Copies into guest memory, and logs the write.
    pub fn write(&self, address: GuestAddress, bytes: &[u8]) -> Result<(), Error> {
        let extent = match self.layout.extent(address, bytes.len() as u64) {
            Ok(extent) => extent,
            Err(not_ram) => return self.extended().ok_or(not_ram)?.write(address, bytes),
        };
        let _pin = self.backing.pin([extent].into(), Access::Write)?;
        self.backing.write(extent.offset, bytes)
    }

    /// Pins runs of page frames, each a first frame and a count, that the guest named.
    pub fn pin(
        &self,
        runs: impl IntoIterator<Item = (u64, u64)>,
        access: Access,
    ) -> Result<Pin, Error> {
        let extents = runs.into_iter().map(|(first, count)| self.layout.frames(first, count));
        self.backing.pin(extents.collect::<Result<_, _>>()?, access)
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.backing.pins().pinned_bytes()
    }

    /// How many pins have ever been made, including those since dropped.
    pub fn pins_made(&self) -> u64 {
        self.backing.pins().count()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use rustix::mm::ProtFlags;

    use super::*;
    use crate::{PAGE, Pager, Presence, Window};

    const LEN: u64 = 256 * PAGE;

    fn ram() -> (tempfile::TempDir, GuestRam) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ram");
        create_file(&path, LEN).unwrap();
        let all = Region { start: GuestAddress(0), extent: Extent { offset: 0, len: LEN } };
        (dir, GuestRam::open(&path, vec![all]).unwrap())
    }

    fn page(number: u64) -> Extent {
        Extent { offset: number * PAGE, len: PAGE }
    }

    #[test]
    fn writes_and_writable_pins_are_logged() {
        let (_dir, ram) = ram();
        ram.write(GuestAddress(PAGE - 1), b"ab").unwrap();
        let _read_only = ram.pin([(9, 1)], Access::Read).unwrap();
        let writable = ram.pin([(70, 1)], Access::Write).unwrap();
        assert_eq!(ram.backing().take_host_writes(), [0, 1, 70]);
        assert_eq!(ram.shared().unwrap().pinned(), [page(9), page(70)]);
        drop(writable);
        assert_eq!(ram.shared().unwrap().pinned(), [page(9)]);
        assert_eq!(ram.backing().take_host_writes(), [70]);
        assert!(ram.backing().take_host_writes().is_empty());
    }

    #[test]
    fn hotplugged_memory_is_followed_as_it_comes_and_goes() {
        let ((_dir, ram), dimm) = (ram(), memmap2::MmapMut::map_anon(PAGE as usize).unwrap());
        let (ram, start, mut word) = (Arc::new(ram), GuestAddress(1 << 32), [0; 4]);
        let dimm = Hotplugged { start, len: PAGE, host_address: dimm.as_ptr() as u64 };
        ram.set_hotplugged(std::process::id(), &[dimm]).unwrap();
        ram.write(start, b"dimm").and(ram.write(GuestAddress(LEN - 4), b"boot")).unwrap();
        ram.read(start, &mut word).unwrap();
        assert_eq!(&word, b"dimm");

        // A monitor sees both in one file.
        let (whole, mut seam) = (ram.with_hotplugged(), [0; 8]);
        assert_eq!(whole.extent(start, PAGE).unwrap().offset, LEN);
        whole
            .backing()
            .fill_hole(LEN / PAGE - 1)
            .and(whole.backing().fill_hole(LEN / PAGE))
            .unwrap();
        ram.write(start, b"DIMM").and_then(|()| whole.backing().refresh()).unwrap();
        whole.backing().open_read_only().unwrap().read_exact_at(&mut seam, LEN - 4).unwrap();
        assert_eq!(&seam, b"bootDIMM");

        ram.set_hotplugged(std::process::id(), &[]).unwrap();
        assert!(matches!(ram.read(start, &mut word), Err(Error::NotRam { .. })));
        assert!(Arc::ptr_eq(&ram.with_hotplugged(), &ram));
    }

    #[test]
    fn ending_a_sweep_unmaps_the_ram_file_even_with_hotplugged_memory() {
        let ((_dir, ram), dimm) = (ram(), memmap2::MmapMut::map_anon(PAGE as usize).unwrap());
        let (ram, start) = (Arc::new(ram), GuestAddress(1 << 32));
        let dimm = Hotplugged { start, len: PAGE, host_address: dimm.as_ptr() as u64 };
        ram.set_hotplugged(std::process::id(), &[dimm]).unwrap();
        let resident_kib = || {
            let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            let path = ram.shared().unwrap().path().to_str().unwrap();
            let sizes = smaps.split(path).skip(1).map(|mapping| {
                let rss = mapping.split_once("Rss:").unwrap().1;
                rss.split_whitespace().next().unwrap().parse::<u64>().unwrap()
            });
            sizes.sum::<u64>()
        };

        let whole = ram.with_hotplugged();
        ram.write(GuestAddress(0), b"boot").and(whole.read(GuestAddress(0), &mut [0; 4])).unwrap();
        assert!(resident_kib() > 0);
        whole.end_sweep();
        assert_eq!(resident_kib(), 0);
    }

    #[test]
    fn private_memory_is_read_and_written_but_has_no_ram_file() {
        let mut memory = memmap2::MmapMut::map_anon(PAGE as usize).unwrap();
        memory[..4].copy_from_slice(b"qemu");
        let private = PrivateRam::open(std::process::id(), vec![(page(0), memory.as_ptr() as u64)]);
        let all = Region { start: GuestAddress(0), extent: page(0) };
        let ram = GuestRam::new(Backing::Private(private.unwrap()), vec![all]).unwrap();
        let mut word = [0; 8];
        ram.write(GuestAddress(4), b"host").unwrap();
        ram.read_unmapped(GuestAddress(0), &mut word).unwrap();
        assert_eq!(&word, b"qemuhost");
        assert_eq!((ram.next_touched(0), ram.next_touched(PAGE)), (Some(0), None));
        assert!(matches!(ram.shared(), Err(Error::NotShared)));
    }

    #[test]
    fn a_link_to_a_memfd_is_read_unless_its_vm_is_split() {
        let (dir, ram) = ram();
        let memfd =
            File::from(rustix::fs::memfd_create("ram", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        memfd.set_len(LEN).unwrap();
        let (link, number) = (dir.path().join("link"), std::os::fd::AsRawFd::as_raw_fd(&memfd));
        std::os::unix::fs::symlink(format!("/proc/self/fd/{number}"), &link).unwrap();
        assert_eq!(GuestRam::inspect(&link, ram.regions().into()).unwrap().size(), LEN);
        File::create(split_marker(&link)).unwrap();
        assert!(matches!(GuestRam::inspect(&link, ram.regions().into()), Err(Error::Split(_))));
    }

    #[test]
    fn a_guest_cannot_pin_without_bound() {
        let (_dir, ram) = ram();
        assert!(matches!(ram.pin([(0, 256); 5], Access::Read), Err(Error::TooManyPins { .. })));
        assert!(matches!(ram.pin([(0, 1), (256, 1)], Access::Read), Err(Error::NotRam { .. })));
        assert_eq!(ram.pinned_bytes(), 0);
    }

    #[test]
    fn a_page_that_cannot_be_fetched_is_an_error_and_never_zeros() {
        struct Down;
        impl Pager for Down {
            fn presence(&self, _: u64) -> Presence {
                Presence::Remote
            }
            fn pin_limit(&self) -> u64 {
                LEN
            }
            fn fetch(&self, _: Extent, _: Access) -> Result<(), Error> {
                Err(Error::Unavailable("the store is down".into()))
            }
        }
        let (_dir, ram) = ram();
        ram.read(GuestAddress(0), &mut [0; 8]).unwrap();
        let pager: Arc<dyn Pager> = Arc::new(Down);
        ram.shared().unwrap().set_pager(Some(Arc::downgrade(&pager)));
        File::create(split_marker(ram.shared().unwrap().path())).unwrap();
        assert!(matches!(
            GuestRam::inspect(ram.shared().unwrap().path(), ram.regions().into()),
            Err(Error::Split(_))
        ));
        assert!(matches!(ram.read(GuestAddress(0), &mut [0; 8]), Err(Error::Unavailable(_))));
        assert!(matches!(ram.read_resident(GuestAddress(0), &mut [0; 8]), Err(Error::Remote)));
        assert!(matches!(ram.write(GuestAddress(0), &[0; 8]), Err(Error::Unavailable(_))));
        drop(pager);
        assert!(matches!(ram.read(GuestAddress(0), &mut [0; 8]), Err(Error::Unavailable(_))));
        assert_eq!(ram.pinned_bytes(), 0);
    }

    #[test]
    fn a_grant_stays_open_until_its_window_is_detached() {
        let (_dir, ram) = ram();
        ram.write(GuestAddress(5 * PAGE), b"five").unwrap();
        let file = ram.shared().unwrap();
        let grant = file.grant_mapping(7).unwrap();
        let (prot, len) = (ProtFlags::READ | ProtFlags::WRITE, 2 * PAGE as usize);
        // SAFETY: no fixed address.
        let window = unsafe { Window::map(grant.as_fd(), [page(9), page(5)], None, len, prot) };
        let window = window.unwrap();
        drop(grant);
        assert!(file.has_open_grant(Some(7)).unwrap() && file.has_open_grant(None).unwrap());
        assert!(!file.has_open_grant(Some(8)).unwrap());

        let second = (window.start + PAGE as usize) as *mut [u8; 4];
        // SAFETY: the window is mapped and writable, before and after.
        unsafe {
            window.detach();
            assert_eq!(&second.replace(*b"mine"), b"five");
        }
        assert!(!file.has_open_grant(None).unwrap());
        let mut guest_sees = [0; 4];
        ram.read(GuestAddress(5 * PAGE), &mut guest_sees).unwrap();
        assert_eq!(&guest_sees, b"five");
    }
}
