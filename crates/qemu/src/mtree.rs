//! The true layout of guest RAM, from the monitor's `info mtree -f`.

use yagura_guest_ram::{Extent, GuestAddress, Region};

/// The ranges of the system's address space that are writable RAM of the back end `id`.
pub fn regions(text: &str, id: &str) -> Vec<Region> {
    let system = text.split("FlatView #").find(|view| view.contains(r#"AS "memory","#));
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let region = |line: &str| {
        let (range, rest) = line.trim().split_once(' ')?;
        let mut words = rest.split_once(", ram): ")?.1.split(' ');
        if words.next()? != id {
            return None;
        }
        let offset = words.next().and_then(|word| word.strip_prefix('@')).map_or(Some(0), hex)?;
        let (first, last) = range.split_once('-')?;
        let len = hex(last)?.checked_sub(hex(first)?)?.checked_add(1)?;
        Some(Region { start: GuestAddress(hex(first)?), extent: Extent { offset, len } })
    };
    system.unwrap_or_default().lines().filter_map(region).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_ram_in_the_system_address_space_is_listed() {
        let text = r#"FlatView #0
 AS "cpu-smm-0", root: memory
  0000000000000000-00000000000fffff (prio 0, ram): pc.ram
FlatView #1
 AS "memory", root: system
  0000000000000000-00000000000bffff (prio 0, ram): pc.ram KVM
  00000000000c0000-00000000000dffff (prio 0, rom): pc.ram @00000000000c0000
  00000000fd000000-00000000fdffffff (prio 1, ram): vga.vram
  0000000100000000-000000013fffffff (prio 0, ram): pc.ram @00000000c0000000 KVM
"#;
        let found: Vec<_> = regions(text, "pc.ram")
            .iter()
            .map(|r| (r.start.0, r.extent.offset, r.extent.len))
            .collect();
        assert_eq!(found, [(0, 0, 0xc0000), (4 << 30, 3 << 30, 1 << 30)]);
    }
}
