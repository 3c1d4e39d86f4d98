//! The page of `KEY=value` lines that a kernel leaves for crash dumpers.

use yagura_walk::space::IMAGE_BASE;
use yagura_walk::{AddressMap, PageTables};

/// It has a page to itself, which starts with this.
pub const START: &[u8; 8] = b"OSRELEAS";

pub struct Vmcoreinfo(String);

impl Vmcoreinfo {
    pub fn parse(page: &[u8]) -> Self {
        Self(
            String::from_utf8_lossy(page.split(|&byte| byte == 0).next().unwrap_or_default())
                .into(),
        )
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(self.text(&format!("SYMBOL({name})"))?, 16).ok()
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        self.text(&format!("NUMBER({name})"))?.parse().ok()
    }

    /// The kernel's address space, without its direct map.
    pub fn address_map(&self) -> Option<AddressMap> {
        let phys_base = self.number("phys_base")? as u64;
        let root = self.symbol("init_top_pgt")?.checked_sub(IMAGE_BASE)?.wrapping_add(phys_base);
        let levels = if self.number("pgtable_l5_enabled") == Some(1) { 5 } else { 4 };
        let image_len = self.number("KERNEL_IMAGE_SIZE")?.clamp(0, 1 << 30) as u64;
        let tables = PageTables { root, levels };
        Some(AddressMap { tables, phys_base, image_len, direct_base: 0, direct_len: 0 })
    }
}
