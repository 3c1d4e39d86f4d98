//! How much room a split VM needs in each of its stores.

use yagura_config::Size;
use yagura_guest_ram::PAGE;
use yagura_migration::pager::Budget;

/// Extra space for replicas that are about to be deleted.
const SLACK_PAGES: u64 = 4096;

#[derive(Debug, thiserror::Error)]
#[error("the stores must hold up to {needed}, but only have room for {room}")]
pub struct NoRoom {
    needed: Size,
    room: Size,
}

/// How many pages may be remote, if the guest uses `used_bytes` of its memory.
pub fn remote_pages(used_bytes: u64, keep_bytes: u64) -> u64 {
    (used_bytes / PAGE).saturating_sub(Budget::new(keep_bytes).eviction_threshold()) + SLACK_PAGES
}

/// Divides `replicas` replicas of `pages` pages among stores, in proportion to each one's `room`.
pub fn shares(pages: u64, replicas: usize, room: &[u64]) -> Result<Vec<u64>, NoRoom> {
    // No store needs more than one replica of each page.
    let room = room.iter().map(|&room| room.min(pages));
    let (needed, total) = (pages * replicas as u64, room.clone().sum::<u64>());
    if total < needed {
        return Err(NoRoom { needed: Size(needed * PAGE), room: Size(total * PAGE) });
    }
    let share = |room| (u128::from(needed) * u128::from(room)).div_ceil(total.max(1).into()) as u64;
    Ok(room.map(share).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_store_is_counted_for_two_replicas_of_a_page() {
        assert_eq!(shares(100, 2, &[u64::MAX, 50, 50, 0]).unwrap(), [100, 50, 50, 0]);
        assert_eq!(shares(100, 1, &[500, 500]).unwrap(), [50, 50]);
        assert!(shares(100, 2, &[u64::MAX, 99]).is_err());
    }
}
