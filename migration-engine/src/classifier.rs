//! Applies the protection rules to outgoing pages. In any doubt, a page is encrypted.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use yagura_api::peer::Protection;
use yagura_guest_ram::GuestRam;
use yagura_introspect::{Owner, PageKind, PageKinds, PageOwners, Survey};
use yagura_wire::hold::{TICK_NS, is_same_start};

use crate::policy::{ExemptRegion, ProcessSelector, Protect, Rule, Rules};
use crate::{PAGE, load_with, lock};

/// If a guest makes a survey take longer than this, its pages are encrypted and nothing waits.
const SURVEY_TIMEOUT: Duration = Duration::from_millis(100);

pub struct PageClassifier {
    protect: Protect,
    ram: Arc<GuestRam>,
    guest: Mutex<Option<Arc<GuestInfo>>>,
    surveys: AtomicU64,
}

struct GuestInfo {
    owners: Arc<dyn PageOwners>,
    /// Pids, with their start in ticks.
    announced: Vec<(u32, u64)>,
}

/// The ranges of one process that are exempt from encryption, and the protection that each gets.
type Exemptions = Vec<(Range<u64>, Protection)>;

impl PageClassifier {
    /// Exempts nothing until [`Self::set_guest`] lets it find the owners of pages.
    pub fn new(protect: Protect, ram: Arc<GuestRam>) -> Self {
        Self { protect, ram, guest: Mutex::default(), surveys: AtomicU64::new(0) }
    }

    pub fn is_selective(&self) -> bool {
        matches!(self.protect, Protect::Selective(_))
    }

    pub fn set_guest(&self, owners: Option<Arc<dyn PageOwners>>, announced: Vec<(u32, u64)>) {
        *lock(&self.guest) = owners.map(|owners| Arc::new(GuestInfo { owners, announced }));
    }

    /// How each page is to be protected, given the `contents` that were read of them all.
    pub fn protections(&self, pages: &[u64], contents: &[u8]) -> Vec<Protection> {
        let sealed = vec![Protection::Sealed; pages.len()];
        let (rules, guest) = match (&self.protect, lock(&self.guest).clone()) {
            (Protect::None, _) => return vec![Protection::Bare; pages.len()],
            (Protect::Selective(rules), Some(guest)) => (rules, guest),
            _ => return sealed,
        };
        // The kernel's records of the classified pages stay mapped, so unmap them now and then.
        if self.surveys.fetch_add(1, Ordering::Relaxed) % 128 == 127 {
            self.ram.end_sweep();
        }
        let mut protections = sealed.clone();
        let surveyed = guest.owners.survey(Instant::now() + SURVEY_TIMEOUT, &mut |survey| {
            let mut evaluator = RuleEvaluator {
                rules,
                announced: &guest.announced,
                survey,
                exemptions: BTreeMap::new(),
            };
            let wanted = PageKinds { code: rules.code, anonymous: !rules.exempt.is_empty() };
            let mut users = Vec::new();
            for (page, protection) in pages.iter().zip(&mut protections) {
                let address = self.ram.address_of(page * PAGE as u64);
                if let Some(holding) =
                    address.and_then(|address| survey.page_kind(address, wanted, &mut users))
                {
                    *protection = evaluator.protection(&holding, &users);
                }
            }
        });
        let confirmed =
            surveyed.ok().and_then(|()| self.confirm(pages, contents, &mut protections).ok());
        if confirmed.is_some() { protections } else { sealed }
    }

    /// Encrypts each page that has changed since it was read, since it may have belonged to another
    /// process then.
    fn confirm(
        &self,
        pages: &[u64],
        contents: &[u8],
        protections: &mut [Protection],
    ) -> crate::Result<()> {
        // Small enough for the CPU's first cache.
        const STEP: usize = 8;
        let mut now = [0; STEP * PAGE];
        let parts = pages.chunks(STEP).zip(contents.chunks(STEP * PAGE));
        for ((pages, contents), protections) in parts.zip(protections.chunks_mut(STEP)) {
            if protections.iter().all(|&protection| protection == Protection::Sealed) {
                continue;
            }
            load_with(|offset, part| self.ram.backing().load(offset, part), pages, &mut now)?;
            let pairs = contents.chunks_exact(PAGE).zip(now.chunks_exact(PAGE));
            for (protection, _) in protections.iter_mut().zip(pairs).filter(|(_, (a, b))| a != b) {
                *protection = Protection::Sealed;
            }
        }
        Ok(())
    }
}

struct RuleEvaluator<'a> {
    rules: &'a Rules,
    announced: &'a [(u32, u64)],
    survey: &'a dyn Survey,
    exemptions: BTreeMap<usize, Exemptions>,
}

impl RuleEvaluator<'_> {
    /// Protections are ordered from the strictest, and the strictest user decides.
    fn protection(&mut self, holding: &PageKind, users: &[(usize, u64)]) -> Protection {
        let Self { rules, survey, .. } = *self;
        let must_encrypt = |&(owner, _): &(usize, u64)| {
            rules.sealed.iter().any(|name| name.as_bytes() == survey.owners()[owner].name)
        };
        match holding {
            _ if users.iter().any(must_encrypt) => Protection::Sealed,
            PageKind::KernelCode | PageKind::UserCode if rules.code => Protection::Checked,
            PageKind::KernelCode | PageKind::UserCode => Protection::Sealed,
            PageKind::Anonymous => {
                let each = users.iter().map(|&(owner, address)| self.for_user(owner, address));
                each.min().unwrap_or(Protection::Sealed)
            }
        }
    }

    fn for_user(&mut self, owner: usize, address: u64) -> Protection {
        if !self.exemptions.contains_key(&owner) {
            let rules = self
                .rules
                .exempt
                .iter()
                .filter(|rule| self.matches(&rule.who, &self.survey.owners()[owner]));
            let exemptions = rules.filter_map(|rule| self.exemption(rule, owner)).collect();
            self.exemptions.insert(owner, exemptions);
        }
        // A page that is only partly within a range may hold anything in its other part.
        let covers = |range: &Range<u64>| {
            range.start <= address && address.saturating_add(PAGE as u64) <= range.end
        };
        let covering = self.exemptions[&owner].iter().filter(|(range, _)| covers(range));
        covering.map(|(_, protection)| *protection).max().unwrap_or(Protection::Sealed)
    }

    fn matches(&self, who: &ProcessSelector, owner: &Owner) -> bool {
        match who {
            ProcessSelector::Name(name) => name.as_bytes() == owner.name,
            ProcessSelector::Pid { pid, start_ns } => {
                (*pid, *start_ns) == (owner.pid, Some(owner.start_ns))
            }

            ProcessSelector::Announced => (self.announced.iter()).any(|&(pid, ticks)| {
                pid == owner.pid && is_same_start(ticks, owner.start_ns / TICK_NS)
            }),
        }
    }

    fn exemption(&self, rule: &Rule, owner: usize) -> Option<(Range<u64>, Protection)> {
        let (start, len) = match rule.part {
            ExemptRegion::Whole => (0, u64::MAX),
            ExemptRegion::Range { start, len } => (start, len),
            ExemptRegion::Globals { code_len, pointer, size, size_width } => {
                let code = self
                    .survey
                    .code(owner)
                    .filter(|code| code.end.wrapping_sub(code.start) == code_len)?;
                let read = |offset: u64, width: usize| {
                    let mut value = [0; 8];
                    self.survey.read(
                        owner,
                        code.start.wrapping_add(offset),
                        value.get_mut(..width)?,
                    )?;
                    Some(u64::from_le_bytes(value))
                };
                (read(pointer, 8).filter(|&pointer| pointer != 0)?, read(size, size_width)?)
            }
        };
        let protection = if rule.checks_own_data { Protection::Bare } else { Protection::Checked };
        Some((start..start.checked_add(len)?, protection))
    }
}

#[cfg(test)]
mod tests {
    use Protection::{Bare, Checked, Sealed};
    use yagura_guest_ram::GuestAddress;

    use super::*;

    struct Owners(Vec<Owner>);

    impl Survey for Owners {
        fn owners(&self) -> &[Owner] {
            &self.0
        }
        fn page_kind(
            &self,
            _: GuestAddress,
            _: PageKinds,
            _: &mut Vec<(usize, u64)>,
        ) -> Option<PageKind> {
            None
        }
        fn code(&self, _: usize) -> Option<Range<u64>> {
            None
        }
        fn read(&self, _: usize, _: u64, _: &mut [u8]) -> Option<()> {
            None
        }
    }

    #[test]
    fn the_strictest_user_of_a_page_decides() {
        let owner =
            |(pid, name): (u32, &str)| Owner { pid, start_ns: 50 * TICK_NS, name: name.into() };
        let survey =
            Owners([(0, "db"), (1, "web"), (2, "sh"), (3, "vault"), (4, "job")].map(owner).into());
        let rule = |who, part, checks_own_data| Rule { who, part, checks_own_data };
        let exempt = vec![
            rule(
                ProcessSelector::Name("db".into()),
                ExemptRegion::Range { start: 0x1800, len: 0x2000 },
                true,
            ),
            rule(ProcessSelector::Name("web".into()), ExemptRegion::Whole, false),
            rule(ProcessSelector::Pid { pid: 2, start_ns: Some(7) }, ExemptRegion::Whole, false),
            rule(ProcessSelector::Announced, ExemptRegion::Whole, false),
        ];
        let rules = Rules { code: true, exempt, sealed: vec!["vault".into()] };
        let announced = &[(2, 9), (3, 50), (4, 50)];
        let mut evaluator = RuleEvaluator {
            rules: &rules,
            announced,
            survey: &survey,
            exemptions: BTreeMap::new(),
        };
        for (users, expected) in [
            (&[(0, 0x2000)][..], Bare),
            (&[(0, 0x1000)], Sealed),
            (&[(0, 0x3000)], Sealed),
            (&[(0, 0x2000), (1, 0)], Checked),
            (&[(1, 0), (2, 0)], Sealed),
            (&[(3, 0)], Sealed),
            (&[(4, 0)], Checked),
            (&[], Sealed),
        ] {
            assert_eq!(evaluator.protection(&PageKind::Anonymous, users), expected, "{users:?}");
        }
        assert_eq!(evaluator.protection(&PageKind::UserCode, &[(0, 0x2000), (2, 0)]), Checked);
        assert_eq!(evaluator.protection(&PageKind::UserCode, &[(2, 0), (3, 0)]), Sealed);
    }
}
