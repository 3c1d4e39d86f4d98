//! Decides where each VM of an evacuation goes. It does no I/O.
//!
//! In order of importance: as many VMs as possible leave, each split VM keeps a useful share of its
//! memory, and as many VMs as possible go whole. The room that is left then goes to the split VMs.

use std::cmp::Reverse;

use yagura_config::Size;
use yagura_guest_ram::PAGE;
use yagura_libvirt::HugePageSize;
use yagura_migration::Table;
use yagura_migration::pager::MIN_KEEP_BYTES;

use super::store_plan::{self, Existing, Growth, Ledger, Store};

const MIB: u64 = 1 << 20;
/// The share of its memory that a split VM should keep.
pub const USEFUL_PERCENT: u64 = 25;
/// The share that it keeps if some VM could not leave otherwise.
const LEAST_PERCENT: u64 = 10;
/// How often the guests are placed again to make room for the destinations' own stores.
const MAX_ROUNDS: usize = 12;

#[derive(Clone, Default)]
pub struct Guest {
    pub name: String,
    /// Set for a libvirt domain. Any other VM needs space in the destination's `ram_dir`.
    pub uuid: Option<String>,
    pub memory: u64,
    /// What it needs if it goes whole.
    pub huge_pages: Option<HugePageSize>,
    /// Set if it is split already.
    pub split: Option<Existing>,
    pub split_blocker: Option<String>,
    /// Why it cannot keep less than it does now.
    pub keep_blocker: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Room {
    pub memory: u64,
    pub huge_pages: u64,
    pub gib_pages: u64,
    pub ram_dir: u64,
}

#[derive(Clone, Default)]
pub struct Host {
    pub room: Room,
    /// The stores on its machine.
    pub stores: Vec<usize>,
    /// The memory that those share with its guests. `max_vm_memory` may allow the guests less.
    pub real_memory: u64,
    pub stores_share_ram_dir: bool,
    pub running: Vec<String>,
    /// The name and UUID of each domain that is shut off.
    pub shut_off: Vec<(String, String)>,
}

/// Hosts and stores are given by their indexes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Whole { host: usize },
    Split { host: usize, keep: u64, stores: Vec<usize> },
    Stay(String),
}

/// Returns a decision for each guest. `replicas` applies to guests that are not split yet.
pub fn plan(guests: &[Guest], hosts: &[Host], stores: &[Store], replicas: usize) -> Vec<Decision> {
    let mut guests = guests.to_vec();
    let mut by_memory: Vec<_> = hosts.iter().collect();
    by_memory.sort_by_key(|host| host.real_memory);
    let of_hosts: Vec<_> = by_memory.iter().map(|host| &host.stores[..]).collect();
    let choices = store_plan::choices(stores, &of_hosts, replicas);
    let last = choices.len() - 1;
    if let Err(why) = store_plan::check_machines(stores, &choices[last], replicas) {
        for guest in guests.iter_mut().filter(|guest| guest.split.is_none()) {
            guest.split_blocker.get_or_insert_with(|| why.clone());
        }
    }
    loop {
        let placed = place(&guests, hosts);
        let fit = |first| fit_stores(&guests, hosts, &placed, stores, &choices[first..], replicas);
        let (guest, why) = match (0..last).find_map(|it| fit(it).ok()).map_or_else(|| fit(last), Ok)
        {
            Ok(decisions) => return decisions,
            Err((guest, why)) => (&mut guests[guest], why),
        };
        match guest.split.is_some() && guest.keep_blocker.is_none() {
            true => guest.keep_blocker = Some(why),
            false => guest.split_blocker = Some(why),
        }
    }
}

/// Gives the split guests stores. If a destination lacks the memory for both its guests and its own
/// stores, it sets memory aside for those and places the guests again. They then keep less, so the
/// stores may need more again. Fails with a guest that the stores cannot take.
fn fit_stores(
    guests: &[Guest],
    hosts: &[Host],
    placed: &[Decision],
    stores: &[Store],
    choices: &[Vec<usize>],
    replicas: usize,
) -> Result<Vec<Decision>, (usize, String)> {
    let leaving =
        |all: &[Decision]| all.iter().filter(|it| !matches!(it, Decision::Stay(_))).count();
    let (mut decisions, mut reduced, mut culprit) = (placed.to_vec(), hosts.to_vec(), None);
    for _ in 0..MAX_ROUNDS {
        let growth = assign_stores(guests, &mut decisions, stores, choices, replicas)?;
        let mut fits = true;
        for (at, host) in hosts.iter().enumerate() {
            let held_for = |guest: &usize| -> u64 {
                let here = growth[*guest].iter().filter(|(store, _)| host.stores.contains(store));
                here.map(|(_, bytes)| bytes).sum()
            };
            let held: u64 = (0..guests.len()).map(|guest| held_for(&guest)).sum();
            let needs = guests.iter().zip(&decisions).filter_map(|(guest, it)| it.need(guest, at));
            let left = host
                .room_beside(held)
                .and_then(|room| needs.into_iter().try_fold(room, Room::less));
            if held > 0 && left.is_none() {
                fits = false;
                culprit = culprit.or((0..guests.len()).max_by_key(held_for));
                // With a margin, since otherwise each round would only come closer.
                let (less, room) = (host.room_beside(held + held / 32), &mut reduced[at].room);
                let Room { memory, ram_dir, .. } = less.unwrap_or_default();
                (room.memory, room.ram_dir) = (room.memory.min(memory), room.ram_dir.min(ram_dir));
            }
        }
        if fits {
            return Ok(decisions);
        }
        decisions = place(guests, &reduced);
        if leaving(&decisions) < leaving(placed) {
            break;
        }
    }
    let why = "a page store runs on a destination, which lacks the memory for the pages that the \
               store would get. Add a store on another machine, or a destination to --to";
    Err((culprit.expect("a host has overflowed"), why.into()))
}

/// Fills in the stores of each new split. Fails with the first guest for which they have no room.
fn assign_stores(
    guests: &[Guest],
    decisions: &mut [Decision],
    all: &[Store],
    choices: &[Vec<usize>],
    replicas: usize,
) -> Result<Vec<Growth>, (usize, String)> {
    let mut ledger = Ledger::new(all);
    let assign = |(at, (guest, decision)): (usize, (&Guest, &mut Decision))| {
        let Decision::Split { keep, stores, .. } = decision else { return Ok(Growth::new()) };
        let growth = match &guest.split {
            Some(old) => ledger.resplit((guest.memory, *keep), old),
            None => ledger
                .split((guest.memory, *keep), choices, replicas)
                .inspect(|growth| *stores = growth.iter().map(|(store, _)| *store).collect()),
        };
        growth.map_err(|why| (at, why))
    };
    guests.iter().zip(decisions).enumerate().map(assign).collect()
}

impl Decision {
    /// What it takes of one host's room.
    fn need(&self, guest: &Guest, of_host: usize) -> Option<Room> {
        match *self {
            Self::Whole { host } if host == of_host => Some(guest.need(None)),
            Self::Split { host, keep, .. } if host == of_host => Some(guest.need(Some(keep))),
            _ => None,
        }
    }
}

impl Guest {
    /// The least that it is given. `None` if it must go whole.
    fn least_keep(&self, percent: u64) -> Option<u64> {
        let now = self.split.as_ref().map_or(u64::MAX, |split| split.keep);
        let share =
            if self.keep_blocker.is_some() { now } else { now.min(self.memory * percent / 100) };
        let keep = share.max(MIN_KEEP_BYTES).next_multiple_of(MIB);
        (self.split_blocker.is_none() && keep < self.memory).then_some(keep)
    }

    fn need(&self, keep: Option<u64>) -> Room {
        let bytes = keep.map_or(self.memory, |keep| keep + Table::bytes_for(self.memory / PAGE));
        match self.huge_pages.filter(|_| keep.is_none()) {
            Some(HugePageSize::TwoMib) => Room { huge_pages: bytes, ..Room::default() },
            Some(HugePageSize::OneGib) => Room { gib_pages: bytes, ..Room::default() },
            None => {
                let ram_dir = if self.uuid.is_none() { bytes } else { 0 };
                Room { memory: bytes, ram_dir, ..Room::default() }
            }
        }
    }
}

impl Room {
    fn less(self, need: Self) -> Option<Self> {
        Some(Self {
            memory: self.memory.checked_sub(need.memory)?,
            huge_pages: self.huge_pages.checked_sub(need.huge_pages)?,
            gib_pages: self.gib_pages.checked_sub(need.gib_pages)?,
            ram_dir: self.ram_dir.checked_sub(need.ram_dir)?,
        })
    }
}

impl Host {
    /// Its room for guests if its stores grow by `held` bytes.
    fn room_beside(&self, held: u64) -> Option<Room> {
        let in_ram_dir = if self.stores_share_ram_dir { held } else { 0 };
        Some(Room {
            memory: self.room.memory.min(self.real_memory.checked_sub(held)?),
            ram_dir: self.room.ram_dir.checked_sub(in_ram_dir)?,
            ..self.room
        })
    }

    /// libvirt lets a domain replace its own definition, but not another domain's.
    fn has_name_of(&self, guest: &Guest) -> bool {
        let is_other = |(name, uuid): &(String, String)| {
            *name == guest.name && guest.uuid.as_ref().is_some_and(|ours| ours != uuid)
        };
        self.running.contains(&guest.name) || self.shut_off.iter().any(is_other)
    }
}

/// A guest that leaves.
#[derive(Clone, Copy)]
struct Placement {
    guest: usize,
    /// `None` if it goes whole.
    keep: Option<u64>,
    host: usize,
}

/// Leaves the stores of each split empty.
fn place(guests: &[Guest], hosts: &[Host]) -> Vec<Decision> {
    let (useful, least) =
        (admit(guests, hosts, USEFUL_PERCENT), admit(guests, hosts, LEAST_PERCENT));
    let placements = match least.len() > useful.len() {
        true => least,
        false => make_whole(guests, hosts, useful),
    };
    let placements = raise_keeps(guests, hosts, placements);
    let mut decisions: Vec<_> = guests.iter().map(|guest| stay(guest, hosts)).collect();
    for (host, Host { room, .. }) in hosts.iter().enumerate() {
        let mut here: Vec<_> = placements.iter().copied().filter(|it| it.host == host).collect();
        share_spare_room(guests, *room, &mut here);
        for Placement { guest, keep, .. } in here {
            let split = |keep| Decision::Split { host, keep, stores: Vec::new() };
            decisions[guest] = keep.map_or(Decision::Whole { host }, split);
        }
    }
    decisions
}

fn stay(guest: &Guest, hosts: &[Host]) -> Decision {
    let taken = hosts.iter().filter(|host| host.has_name_of(guest)).count();
    if taken == hosts.len() {
        return Decision::Stay(
            "every destination has a VM or a domain of this name. Rename or remove that one, or \
             add a destination to --to"
                .into(),
        );
    }
    let which = if taken == 0 { "destination" } else { "destination without a VM of this name" };
    let (memory, remedy) = (Size(guest.memory), "Add a destination to --to, or make room on one");
    if let (None, Some(why), Some(old)) = (&guest.split_blocker, &guest.keep_blocker, &guest.split)
    {
        return Decision::Stay(format!(
            "no {which} has room for the {} that it keeps, and it cannot keep less: {why}",
            Size(old.keep)
        ));
    }
    Decision::Stay(match (&guest.split_blocker, guest.least_keep(LEAST_PERCENT)) {
        (Some(why), _) => {
            format!("no {which} has room for its {memory}, and it cannot be split: {why}")
        }
        (None, Some(keep)) => {
            format!("no {which} has room for even {} of its {memory}. {remedy}", Size(keep))
        }
        (None, None) => format!("no {which} has room for its {memory}. {remedy}"),
    })
}

/// Places as many guests as possible, each with the least that it can be given.
fn admit(guests: &[Guest], hosts: &[Host], percent: u64) -> Vec<Placement> {
    let mut order: Vec<_> = (0..guests.len()).collect();
    order.sort_by_key(|&at| guests[at].least_keep(percent).unwrap_or(guests[at].memory));
    order.into_iter().fold(Vec::new(), |admitted, guest| {
        let with = |keep| {
            pack(guests, hosts, [&admitted[..], &[Placement { guest, keep, host: 0 }]].concat())
        };
        let split = || with(guests[guest].least_keep(percent));
        // In huge pages, it takes no room from the others.
        let whole = guests[guest].huge_pages.and_then(|_| with(None));
        whole.or_else(split).unwrap_or(admitted)
    })
}

/// Lets guests go whole while the others still fit: the smallest first, and last those that are
/// split already.
fn make_whole(guests: &[Guest], hosts: &[Host], mut placements: Vec<Placement>) -> Vec<Placement> {
    let mut order: Vec<_> = placements.iter().map(|it| it.guest).collect();
    order.sort_by_key(|&guest| (guests[guest].split.is_some(), guests[guest].memory));
    for guest in order {
        let mut tried = placements.clone();
        tried.iter_mut().filter(|it| it.guest == guest).for_each(|it| it.keep = None);
        placements = pack(guests, hosts, tried).unwrap_or(placements);
    }
    placements
}

/// Gives all split guests the largest share of their memory that still fits. This moves whole guests
/// out of their way.
fn raise_keeps(guests: &[Guest], hosts: &[Host], placements: Vec<Placement>) -> Vec<Placement> {
    let with_share = |percent: u64| {
        let raise = |it: &Placement| {
            let share = guests[it.guest].memory * percent / 100 / MIB * MIB;
            Placement { keep: it.keep.map(|keep| keep.max(share)), ..*it }
        };
        pack(guests, hosts, placements.iter().map(raise).collect())
    };
    (LEAST_PERCENT..100).rev().find_map(with_share).unwrap_or(placements)
}

/// Chooses each placement's host, the largest first. It spreads them over the hosts if it can, and
/// otherwise fills the tightest gap that each one fits.
fn pack(guests: &[Guest], hosts: &[Host], mut all: Vec<Placement>) -> Option<Vec<Placement>> {
    all.sort_by_cached_key(|it| {
        let guest = &guests[it.guest];
        let choices = hosts.iter().filter(|host| !host.has_name_of(guest)).count();
        (choices, Reverse(it.keep.unwrap_or(guest.memory)), it.guest)
    });
    [true, false].into_iter().find_map(|spreads| {
        let mut rooms: Vec<_> = hosts.iter().map(|host| host.room).collect();
        let place = |placement: &Placement| {
            let guest = &guests[placement.guest];
            let need = guest.need(placement.keep);
            let allowed = (0..hosts.len()).filter(|&host| !hosts[host].has_name_of(guest));
            let fits = allowed.filter_map(|host| Some((host, rooms[host].less(need)?)));
            let (host, left) = fits.min_by_key(|(_, left)| {
                let gap = match need {
                    Room { huge_pages: 1.., .. } => left.huge_pages,
                    Room { gib_pages: 1.., .. } => left.gib_pages,
                    Room { ram_dir: 1.., .. } => left.memory.min(left.ram_dir),
                    _ => left.memory,
                };
                if spreads { u64::MAX - gap } else { gap }
            })?;
            rooms[host] = left;
            Some(Placement { host, ..*placement })
        };
        all.iter().map(place).collect()
    })
}

/// Divides what is left of one host's room among its split guests, in proportion to their memory.
fn share_spare_room(guests: &[Guest], room: Room, here: &mut [Placement]) {
    let need = |it: &Placement| guests[it.guest].need(it.keep);
    let mut spare = here.iter().map(need).try_fold(room, Room::less).unwrap_or_default();
    let split = |it: &Placement| it.keep.map(|_| &guests[it.guest]);
    let mut weights: u64 = here.iter().filter_map(split).map(|guest| guest.memory).sum();
    let in_ram_dir = here.iter().filter_map(split).filter(|guest| guest.uuid.is_none());
    let mut ram_dir_weights: u64 = in_ram_dir.map(|guest| guest.memory).sum();
    for placement in here {
        let (guest, Some(least)) = (&guests[placement.guest], placement.keep) else { continue };
        let part = |all: u64, weights: u64| {
            (u128::from(all) * u128::from(guest.memory) / u128::from(weights)) as u64
        };
        let mut more = part(spare.memory, weights).min(guest.memory - least);
        if guest.uuid.is_none() {
            more = more.min(part(spare.ram_dir, ram_dir_weights));
            (spare.ram_dir, ram_dir_weights) =
                (spare.ram_dir - more, ram_dir_weights - guest.memory);
        }
        (spare.memory, weights) = (spare.memory - more, weights - guest.memory);
        let is_whole = least + more == guest.memory && guest.huge_pages.is_none();
        placement.keep = (!is_whole).then_some((least + more) / MIB * MIB);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::migration::reservation;

    const GIB: u64 = 1 << 30;

    fn guests(gib: &[u64]) -> Vec<Guest> {
        let guest =
            |(at, gib)| Guest { name: format!("vm{at}"), memory: gib * GIB, ..Guest::default() };
        gib.iter().enumerate().map(guest).collect()
    }

    fn hosts(gib: &[f64]) -> Vec<Host> {
        let room =
            |gib| Room { memory: (gib * GIB as f64) as u64, ram_dir: u64::MAX, ..Room::default() };
        gib.iter().map(|&gib| Host { room: room(gib), ..Host::default() }).collect()
    }

    fn stores(gib: &[u64]) -> Vec<Store> {
        let store = |(machine, gib)| Store {
            free_pages: gib * GIB / PAGE,
            machine,
            is_local: false,
            is_offered: true,
        };
        gib.iter().enumerate().map(store).collect()
    }

    /// Such as "whole on 0, 50% on 1, stays", with ample stores.
    fn outline(guests: &[Guest], hosts: &[Host]) -> String {
        let describe = |(decision, guest): (Decision, &Guest)| match decision {
            Decision::Whole { host } => format!("whole on {host}"),
            Decision::Split { host, keep, .. } => {
                format!("{:.0}% on {host}", keep as f64 * 100.0 / guest.memory as f64)
            }
            Decision::Stay(_) => "stays".into(),
        };
        let decisions = plan(guests, hosts, &stores(&[999, 999]), 2);
        decisions.into_iter().zip(guests).map(describe).collect::<Vec<_>>().join(", ")
    }

    #[track_caller]
    fn assert_stays(decision: &Decision, reason: &str) {
        assert!(matches!(decision, Decision::Stay(why) if why.contains(reason)), "{decision:?}");
    }

    #[test]
    fn vms_that_fit_go_whole_and_are_spread_unless_only_a_tight_fit_works() {
        assert_eq!(outline(&guests(&[4, 4]), &hosts(&[16.0, 16.0])), "whole on 0, whole on 1");
        let tight = outline(&guests(&[6, 5, 5]), &hosts(&[10.0, 6.0]));
        assert_eq!(tight, "whole on 1, whole on 0, whole on 0");
    }

    #[test]
    fn the_vm_that_fits_nowhere_gets_the_room_that_is_left() {
        let outline = outline(&guests(&[8, 4, 4]), &hosts(&[12.0]));
        assert_eq!(outline, "49% on 0, whole on 0, whole on 0");
    }

    #[test]
    fn whole_vms_leave_the_largest_host_to_a_split_vm() {
        let outline = outline(&guests(&[32, 4, 8]), &hosts(&[20.0, 8.0]));
        assert_eq!(outline, "49% on 0, whole on 0, whole on 1");
    }

    #[test]
    fn a_vm_is_split_rather_than_leave_another_too_little_to_keep() {
        let outline = outline(&guests(&[4, 4, 4]), &hosts(&[8.5]));
        assert_eq!(outline, "whole on 0, 55% on 0, 55% on 0");
    }

    #[test]
    fn vms_keep_less_than_is_useful_only_if_more_of_them_then_leave() {
        assert_eq!(outline(&guests(&[10, 10]), &hosts(&[3.0])), "14% on 0, 14% on 0");
        assert_eq!(outline(&guests(&[2, 100]), &hosts(&[3.0])), "whole on 0, stays");
        let decisions = plan(&guests(&[100]), &hosts(&[3.0]), &stores(&[999]), 1);
        assert_stays(&decisions[0], "room for even 10 GiB of its 100 GiB");
    }

    #[test]
    fn a_split_vm_stays_split_before_another_is_split_and_needs_no_new_stores() {
        let mut guests = guests(&[4, 6]);
        guests[0].split = Some(Existing { keep: GIB / 2, ..Existing::default() });
        assert_eq!(outline(&guests, &hosts(&[6.75])), "18% on 0, whole on 0");
        assert_eq!(outline(&guests, &hosts(&[10.0])), "whole on 0, whole on 0");
        assert!(matches!(plan(&guests, &hosts(&[7.0]), &[], 2)[0], Decision::Split { .. }));
    }

    #[test]
    fn a_vm_that_cannot_be_split_goes_whole_first() {
        let mut guests = guests(&[2, 8]);
        guests[1].split_blocker = Some("it has a DIMM".into());
        assert_eq!(outline(&guests, &hosts(&[9.0])), "49% on 0, whole on 0");
        assert_stays(&plan(&guests, &hosts(&[7.0]), &[], 2)[1], "split: it has a DIMM");
    }

    #[test]
    fn a_vm_avoids_a_host_that_has_its_name() {
        let (mut guests, mut hosts) = (guests(&[1]), hosts(&[9.0, 2.0]));
        hosts[0].running.push("vm0".into());
        assert_eq!(outline(&guests, &hosts), "whole on 1");
        hosts[1].shut_off.push(("vm0".into(), "its own".into()));
        guests[0].uuid = Some("its own".into());
        assert_eq!(outline(&guests, &hosts), "whole on 1");
        guests[0].uuid = Some("another".into());
        assert_stays(&plan(&guests, &hosts, &[], 2)[0], "has a VM or a domain of this name");
    }

    #[test]
    fn huge_pages_and_ram_dir_count_only_for_the_vms_that_use_them() {
        let (mut guests, mut hosts) = (guests(&[4, 4, 4]), hosts(&[7.0]));
        (guests[0].uuid, guests[1].uuid) = (Some("a".into()), Some("b".into()));
        guests[0].huge_pages = Some(HugePageSize::TwoMib);
        (hosts[0].room.huge_pages, hosts[0].room.ram_dir) = (4 * GIB, 2 * GIB);
        assert_eq!(outline(&guests, &hosts), "whole on 0, whole on 0, 49% on 0");
        guests[0].huge_pages = Some(HugePageSize::OneGib);
        assert!(!outline(&guests, &hosts).starts_with("whole on 0, whole on 0"));
        hosts[0].room.gib_pages = 4 * GIB;
        assert_eq!(outline(&guests, &hosts), "whole on 0, whole on 0, 49% on 0");
    }

    #[test]
    fn a_store_on_this_host_is_used_only_if_the_others_do_not_suffice() {
        let chosen = |gib: &[u64], replicas| {
            let mut stores = stores(gib);
            stores[0].is_local = true;
            match plan(&guests(&[8]), &hosts(&[4.0]), &stores, replicas).remove(0) {
                Decision::Split { stores, .. } => stores,
                decision => panic!("{decision:?}"),
            }
        };
        assert_eq!(chosen(&[9, 9, 9], 2), [1, 2]);
        assert_eq!(chosen(&[9, 9], 1), [1]);
        assert_eq!(chosen(&[9, 9], 2), [0, 1]);
        assert_eq!(chosen(&[9, 9, 1], 2), [0, 1, 2]);
    }

    /// Hosts of which each has the store of its own index.
    fn hosts_with_stores(gib: &[f64]) -> Vec<Host> {
        let with = |(at, host): (usize, Host)| Host {
            stores: vec![at],
            real_memory: host.room.memory,
            ..host
        };
        hosts(gib).into_iter().enumerate().map(with).collect()
    }

    #[track_caller]
    fn split_of(decision: &Decision) -> (f64, &[usize]) {
        let Decision::Split { keep, stores, .. } = decision else { panic!("{decision:?}") };
        ((*keep as f64 / GIB as f64 * 10.0).round() / 10.0, stores)
    }

    #[test]
    fn a_store_on_a_destination_counts_against_its_real_memory_only() {
        let (guests, mut hosts, stores) =
            (guests(&[2, 8]), hosts_with_stores(&[6.0]), stores(&[99, 99]));
        let decisions = plan(&guests, &hosts, &stores, 2);
        assert_eq!(decisions[0], Decision::Whole { host: 0 });
        assert_stays(&decisions[1], "a page store runs on a destination");
        // Another store is preferred, and costs the destination nothing.
        assert_eq!(split_of(&plan(&guests, &hosts, &stores, 1)[1]), (3.9, &[1][..]));
        hosts[0].real_memory = 11 * GIB;
        assert_eq!(split_of(&plan(&guests, &hosts, &stores, 2)[1]), (3.9, &[0, 1][..]));
        (hosts[0].stores_share_ram_dir, hosts[0].room.ram_dir) = (true, 7 * GIB);
        assert_stays(&plan(&guests, &hosts, &stores, 2)[1], "a page store runs on a destination");
    }

    #[test]
    fn a_vm_keeps_less_to_leave_room_for_its_destinations_store() {
        // The second replica is divided between the destination's store and a small one.
        let (mut hosts, stores) = (hosts_with_stores(&[20.0]), stores(&[8, 99, 10]));
        let keep = |hosts: &[Host]| split_of(&plan(&guests(&[32]), hosts, &stores, 2)[0]).0;
        hosts[0].real_memory = 23 * GIB;
        assert!((14.5..=15.0).contains(&keep(&hosts)), "{}", keep(&hosts));
        hosts[0].real_memory = 30 * GIB;
        assert!(keep(&hosts) > 19.5);
    }

    #[test]
    fn the_store_of_the_destination_with_the_least_memory_is_avoided_first() {
        let mut hosts = hosts_with_stores(&[4.0, 1.0, 1.0]);
        (hosts[1].real_memory, hosts[2].real_memory) = (9 * GIB, 9 * GIB);
        let decisions = plan(&guests(&[8]), &hosts, &stores(&[99, 99, 99]), 2);
        assert_eq!(split_of(&decisions[0]), (3.9, &[1, 2][..]));
    }

    #[test]
    fn a_split_vm_keeps_less_only_if_its_own_stores_have_the_room() {
        let mut guests = guests(&[2, 8]);
        let own = vec![(0, reservation::remote_pages(8 * GIB, 4 * GIB))];
        guests[1].split =
            Some(Existing { keep: 4 * GIB, stores: own, replicas: 1, gains_replicas: false });
        let decide = |room, free| plan(&guests, &hosts(&[room]), &stores(&[free, 99]), 1);
        assert_eq!(split_of(&decide(4.0, 2)[1]).0, 3.1);
        assert_stays(&decide(4.0, 0)[1], "the 4 GiB that it keeps, and it cannot keep less");
        // The other VM is split instead.
        assert_eq!(split_of(&decide(5.0, 0)[1]).0.floor(), 4.0);
    }

    #[test]
    fn without_enough_stores_the_vms_that_fit_still_leave() {
        let (guests, hosts) = (guests(&[4, 4, 4]), hosts(&[9.5]));
        let mut on_one_machine = stores(&[9, 9]);
        on_one_machine[1].machine = 0;
        for (stores, reason) in [
            (Vec::new(), "no page store is available"),
            (on_one_machine, "pass --replicas 1"),
            (stores(&[1, 1]), "only have room for 2 GiB"),
        ] {
            let (stay, whole): (Vec<_>, Vec<_>) = plan(&guests, &hosts, &stores, 2)
                .into_iter()
                .partition(|decision| *decision != Decision::Whole { host: 0 });
            assert_eq!(whole.len(), 2);
            assert_stays(&stay[0], reason);
        }
    }

    #[test]
    fn no_plan_overfills_a_host_or_keeps_less_than_the_minimum() {
        let mut seed = 1u64;
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % limit
        };
        for _ in 0..500 {
            let mut guests = guests(&vec![0; below(8) as usize]);
            for guest in &mut guests {
                guest.memory = (16 + below(2048)) * MIB;
                guest.uuid = (below(2) == 0).then(String::new);
                guest.huge_pages =
                    (guest.uuid.is_some() && below(3) == 0).then_some(HugePageSize::TwoMib);
                let split = Existing { keep: MIN_KEEP_BYTES, ..Existing::default() };
                guest.split = (below(4) == 0).then_some(split);
                guest.split_blocker = (below(5) == 0).then(String::new);
            }
            let mut hosts = hosts(&vec![0.0; 1 + below(3) as usize]);
            for host in &mut hosts {
                let [memory, huge_pages, ram_dir] = [(); 3].map(|()| below(4096) * MIB);
                host.room = Room { memory, huge_pages, gib_pages: 0, ram_dir };
                host.real_memory = memory + below(2) * GIB;
                host.stores = (0..2).filter(|_| below(3) == 0).collect();
            }
            let decisions = plan(&guests, &hosts, &stores(&[below(8), below(8)]), 2);
            for (guest, decision) in guests.iter().zip(decisions) {
                // With two replicas in two stores, each has all of a guest's remote pages.
                if let (Decision::Split { keep, .. }, None) = (&decision, &guest.split) {
                    for host in &mut hosts {
                        let held = (guest.memory - keep) * host.stores.len() as u64;
                        host.real_memory = host.real_memory.checked_sub(held).expect("it fits");
                    }
                }
                let (host, keep) = match decision {
                    Decision::Whole { host } => (host, None),
                    Decision::Split { host, keep, .. } => (host, Some(keep)),
                    Decision::Stay(_) => continue,
                };
                assert!(keep.is_none_or(|keep| (MIN_KEEP_BYTES..=guest.memory).contains(&keep)));
                assert!(keep.is_none() || guest.split_blocker.is_none());
                hosts[host].room = hosts[host].room.less(guest.need(keep)).expect("it has room");
                let left = hosts[host].real_memory.checked_sub(guest.need(keep).memory);
                hosts[host].real_memory = left.expect("it has the memory");
            }
        }
    }
}
