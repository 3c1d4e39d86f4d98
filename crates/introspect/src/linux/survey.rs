//! Finds the owners of a page. A survey does so from resident memory alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use yagura_guest_ram::GuestAddress;
use yagura_walk::pages::{self, Pages};
use yagura_walk::tasks::Tasks;
use yagura_walk::{Fault, PAGE};

use super::Linux;
use super::processes::leaders;
use crate::query::Query;
use crate::{Error, Owner, PageKind, PageKinds, PageOwners, PageUser, Result, Survey};

/// A page with more users than this is treated as uncertain.
const MAX_USERS: usize = 4096;

impl PageOwners for Linux {
    fn page_users(&self, page: GuestAddress, deadline: Instant) -> Result<Vec<PageUser>> {
        let (memory, frame) = (Query::new(&self.ram, deadline), page.0 / PAGE);
        let (tasks, mut spaces) = (self.tasks(&memory)?, BTreeMap::new());
        let mut search = || -> Result<()> {
            let pages = self.page_walker(&memory, &[])?;
            let Some(location) = pages.locate(frame)? else { return Ok(()) };
            Ok(pages.users(&location, |pages::User { mm, address, .. }| {
                let mapped = tasks.tables(mm).and_then(|tables| tables.translate(&memory, address));
                if mapped == Ok(frame * PAGE) {
                    spaces.entry(mm).or_insert(address);
                }
                Ok(())
            })?)
        };
        // A concurrent unmap can change the tree during the walk, so retry.
        search().or_else(|_| search()).or_else(|_| search())?;
        let mut users = Vec::new();
        for (pid, task) in leaders(&tasks)? {
            let address = tasks.with_memory(&task)?.and_then(|(_, mm)| spaces.get(&mm));
            users.extend(address.map(|&address| PageUser { pid, address }));
        }
        Ok(users)
    }

    fn survey(&self, deadline: Instant, work: &mut dyn FnMut(&dyn Survey)) -> Result<()> {
        work(&ResidentSurvey::new(self, &Query::resident(&self.ram, deadline))?);
        Ok(())
    }

    fn prepare_survey(&self, deadline: Instant) -> Result<()> {
        ResidentSurvey::new(self, &Query::new(&self.ram, deadline)).map(drop)
    }
}

struct ResidentSurvey<'a> {
    tasks: Tasks<'a, Query<'a>>,
    pages: Pages<'a, Query<'a>>,
    /// The frames of the kernel image's text. Those of modules come and go.
    text: Range<u64>,
    owners: Vec<Owner>,
    /// Each owner's `mm_struct`, in order.
    spaces: Vec<u64>,
}

impl<'a> ResidentSurvey<'a> {
    fn new(linux: &'a Linux, memory: &'a Query<'a>) -> Result<Self> {
        let (tasks, pages) = (linux.tasks(memory)?, linux.page_walker(memory, &[])?);
        if !linux.signature.is_current(&tasks.kernel) {
            return Err(Error::NoKernel);
        }
        let mut found = Vec::new();
        for (pid, task) in leaders(&tasks)? {
            let owner = || Owner { pid, start_ns: task.start_time, name: task.name().into() };
            found.extend(tasks.with_memory(&task)?.map(|(_, mm)| (mm, owner())));
        }
        found.sort_by_key(|(mm, _)| *mm);
        let (spaces, owners) = found.into_iter().unzip();
        let [start, end] =
            [linux.code[0].start, linux.code[0].end].map(|a| tasks.kernel.physical(a));
        Ok(Self { tasks, pages, text: start?.div_ceil(PAGE)..end? / PAGE, owners, spaces })
    }
}

impl Survey for ResidentSurvey<'_> {
    fn owners(&self) -> &[Owner] {
        &self.owners
    }

    fn page_kind(
        &self,
        page: GuestAddress,
        wanted: PageKinds,
        users: &mut Vec<(usize, u64)>,
    ) -> Option<PageKind> {
        let frame = page.0 / PAGE;
        users.clear();
        if self.text.contains(&frame) {
            return wanted.code.then_some(PageKind::KernelCode);
        }
        let location = self.pages.locate(frame).ok()??;
        let page_kind = match location.is_anonymous() {
            true if wanted.anonymous => PageKind::Anonymous,
            false if wanted.code && self.pages.is_executable(&location).ok()? => PageKind::UserCode,
            _ => return None,
        };
        // Until it is mapped, a page may still hold what its last user left in it.
        let mut mapped = false;
        let search = self.pages.users(&location, |user| {
            let first = self.spaces.partition_point(|&mm| mm < user.mm);
            let sharers = self.spaces[first..].iter().take_while(|&&mm| mm == user.mm).count();
            if sharers == 0 || user.shared || users.len() > MAX_USERS {
                return Err(Fault::Broken(user.mm));
            }
            users.extend((first..first + sharers).map(|owner| (owner, user.address)));
            let translate =
                || self.tasks.tables(user.mm)?.translate(self.tasks.kernel.memory, user.address);
            mapped = mapped || translate() == Ok(page.0);
            Ok(())
        });
        (search.is_ok() && mapped).then_some(page_kind)
    }

    fn code(&self, owner: usize) -> Option<Range<u64>> {
        let field = |offset| self.tasks.kernel.u64(self.spaces[owner], offset).ok();
        Some(field(self.tasks.offsets.start_code)?..field(self.tasks.offsets.end_code)?)
    }

    fn read(&self, owner: usize, address: u64, buffer: &mut [u8]) -> Option<()> {
        let tables = self.tasks.tables(self.spaces[owner]).ok()?;
        tables.read(self.tasks.kernel.memory, address, buffer).ok()
    }
}
