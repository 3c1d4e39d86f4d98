//! The source's side of a migration, from the request to the commit point.

use std::fs::File;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tokio::runtime::Handle;
use tokio::sync::Notify;
use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{Compare, DeviceState, Digests, Disk, Load, Verification};
use yagura_guest_ram::PAGE;
use yagura_introspect::GuestOs;
use yagura_migration::send::{self, Machine, Sender, answer, tell};
use yagura_migration::switchover::Departure;
use yagura_migration::{Keys, Progress, Reads, Tracker, Uffd};
use yagura_qemu::{DeviceStream, Saved};

use super::plan::{self, Plan, Storage};
use super::settle::Settlement;
use super::{Order, disks, persevere};
use crate::error::{About, Context, Error};
use crate::jobs::millis;
use crate::record::Moving;
use crate::registry::Registry;
use crate::sched::Signals;
use crate::vm::Vm;
use crate::{block_on, lock, sight, watch};

/// The destination may first have to find out whether its KVM works.
const OFFER_PATIENCE: Duration =
    super::domain::START_TIMEOUT.saturating_add(Duration::from_secs(60));
/// The phase in which nothing has changed yet.
const CHECKING: &str = "checking";

struct Source<'a> {
    vm: &'a Arc<Vm>,
    order: &'a Order,
    progress: &'a Arc<Progress>,
    settlement: Mutex<Settlement>,
    runtime: Handle,
}

/// What takes long to free, and need not hold up the job's end.
pub type Remains = (Arc<Vm>, Option<Sender>);

pub fn migrate(
    registry: &Arc<Registry>,
    vm: Arc<Vm>,
    order: &Order,
    progress: &Arc<Progress>,
) -> Result<Remains, Error> {
    let started = Instant::now();
    progress.phase(CHECKING);
    vm.require_readable()?;
    let _suspension = block_on(Signals::suspend(&vm))?;
    let plan = Plan::new(&vm, order, progress)?;
    let settlement = Settlement {
        registry: registry.clone(),
        id: plan.offer.id.clone(),
        note: plan.note.clone(),
    };
    let source = Source {
        vm: &vm,
        order,
        progress,
        settlement: settlement.into(),
        runtime: Handle::current(),
    };
    let mut control = source.connect()?;

    let shares = plan.split.as_ref().map(|split| split.shares.clone()).unwrap_or_default();
    let outcome = source.reach_commit(plan, &mut control);
    let mut settlement = source.settlement.into_inner().unwrap_or_else(|lock| lock.into_inner());
    let (sender, stopped_at) = match outcome {
        Ok(Some(committed)) => committed,
        aborted => {
            let phase = progress.report().phase;
            progress.phase("rolling back");
            progress.hang_up();
            if let Err(error) = settlement.deliver(None, &mut || {}) {
                progress
                    .warn(format!("the daemon goes on undoing it, and cannot finish yet. {error}"));
                settlement.finish_later();
            }
            let rolled_back = |cause: Error| match &*phase {
                CHECKING => cause,
                _ => Error::RolledBack { cause: cause.into(), phase },
            };
            return aborted.map(|_| (vm, None)).map_err(rolled_back);
        }
    };

    let mut running = || {
        progress.update(|job| {
            job.total_ms = millis(started.elapsed());
            job.downtime_ms = stopped_at.and_then(|at| at.elapsed().ok()).map_or(0.0, millis);
        });
        sender.tidy(&shares);
    };
    let mut control = Some(control);
    let end = persevere("settle a migration", || {
        match settlement.deliver(control.take(), &mut running) {
            Err(error) if settlement.note.phase == Departure::Committed => {
                progress
                    .phase(format!("committed; the VM stands still until {} answers", order.host));
                Err(error)
            }
            end => Ok(end),
        }
    });
    if !matches!(end, Ok(Departure::Gone | Departure::Aborted)) {
        settlement.finish_later();
    }
    let failed = |why: &str| Err(Error::Unfit(vm.name().into(), format!("{} {why}", order.host)));
    match end? {
        Departure::Gone => Ok((vm, Some(sender))),
        Departure::Aborted => {
            failed("could not run its copy, and its log says why, so the VM goes on here")
        }
        _ => failed("cannot tell whether its copy ever ran, so this one stays stopped"),
    }
}

impl Source<'_> {
    fn far(&self, error: yagura_migration::Error) -> Error {
        match error {
            yagura_migration::Error::Refused(why) => {
                Error::Declined { host: self.order.host.clone(), why }
            }
            error => Error::Migration(self.vm.name().into(), error),
        }
    }

    fn connect(&self) -> Result<Channel, Error> {
        let channel = Channel::connect(&self.order.to, &self.vm.config.identity()?, Role::Host);
        let channel = channel.map_err(|error| Error::Peer(self.order.host.clone(), error))?;
        self.progress.cut_on_cancel(&channel).about(self.vm.name()).map(|()| channel)
    }

    /// Returns the sender and when the guest stopped, unless this is a dry run.
    fn reach_commit(
        &self,
        plan: Plan,
        control: &mut Channel,
    ) -> Result<Option<(Sender, Option<SystemTime>)>, Error> {
        let (&Self { vm, order, progress, .. }, name) = (self, self.vm.name());
        let (id, space, epoch) =
            (plan.offer.id.clone(), plan.offer.space.clone(), plan.offer.epoch);
        let disks = plan.offer.disks.clone();
        tell(control, Request::Offer(plan.offer.into()), &[]).map_err(|error| self.far(error))?;
        let seen = vm.clone();
        let os = self.runtime.spawn(async move { seen.sight.os(&seen).await });
        // While the destination starts its QEMU. A vhost-user back end's writes could not be tracked.
        let early = (!plan.swaps_link && !order.dry_run).then(|| self.track()).transpose()?;
        let os = block_on(os)?.inspect_err(|error| {
            progress
                .warn(format!("no page can be left out as free, or exempted by a rule. {error}"));
        });
        let drain = vm.drain()?;
        let early =
            early.map(|tracker| self.watch_reads().map(|reads| (tracker, reads))).transpose()?;
        let accepted = self.await_acceptance(control, &disks)?;
        if order.dry_run {
            self.track().map(drop)?;
            let (used, free) = plan::estimate(vm)?;
            let main = plan.split.map_or(used, |split| used.min(split.budget.steady() * PAGE));
            progress.update(|job| {
                (job.main_bytes, job.store_bytes, job.free_bytes) = (main, used - main, free)
            });
            return Ok(None);
        }

        self.send_baseline(control)?;
        lock(&self.settlement).save()?;
        vm.change_record(|record| record.moving = Some(Moving::Out(id.clone())))?;
        plan.split.iter().try_for_each(|split| split.reserve()).about(name)?;
        if plan.swaps_link {
            progress.phase("moving the proxy's link from vsock to virtio-serial");
            vm.swap_link()?;
        }
        let (tracker, mut reads) = match early {
            Some(watching) => watching,
            None => (self.track()?, self.watch_reads()?),
        };
        if order.keep_bytes.is_some() && !order.observe.is_zero() {
            progress.phase("watching which pages the guest uses");
            reads.as_mut().map(Reads::wait);
            progress.sleep(order.observe).about(name)?;
        }
        let join = |_| {
            let mut stream = self.connect()?;
            tell(&mut stream, Request::Join(id.clone()), &[])
                .map(|()| stream)
                .map_err(|error| self.far(error))
        };
        let judge = vm.judge(plan.protect);
        judge.tell(os.as_ref().ok().cloned(), vm.announced());
        let kernel_hint = os.as_ref().ok().map(|os| os.hint());
        let new_instances = plan.split.as_ref().map(Storage::new_instances);
        let mut sender = Sender::new(send::Parts {
            ram: vm.ram.clone(),
            os: os.ok(),
            tracker,
            reads,
            drain,
            balloon: plan.balloon,
            judge,
            writer: Keys::new(&plan.secret, &space).writer(epoch),
            split: plan.split.map(|split| (split.stores, split.budget)),
            streams: (0..order.streams).map(join).collect::<Result<_, _>>()?,
            bandwidth: order.bandwidth,
            progress: progress.clone(),
        });

        sender.copy(self, order.downtime).map_err(|error| self.far(error))?;

        progress.phase("switching over");
        let last_stop = vm.qmp.last_stop();
        let mut resume = self.note_stop()?;
        let (stopped_at, cookie) = match (plan.xml, accepted) {
            (None, _) => (self.switch_over(&mut sender, control)?, Vec::new()),
            (Some(xml), Reply::Cookie(cookie)) => {
                let outcome = self.hand_over(&mut sender, control, &xml, cookie);
                // Someone has suspended it since we looked.
                if resume && block_on(vm.qmp.stop_before_migration()) > last_stop {
                    let mut settlement = lock(&self.settlement);
                    (resume, settlement.note.resume) = (false, false);
                    settlement.save()?;
                }
                outcome?
            }
            _ => {
                return Err(self
                    .far(yagura_migration::Error::Protocol("a domain is accepted with a cookie")));
            }
        };
        let pager = vm.paging.pager().filter(|_| order.keep_bytes.is_some());
        let epoch = pager.as_ref().map_or(0, |pager| pager.table().last_epoch());
        let verification = new_instances.map(|new| {
            let mut known =
                pager.map_or_else(Verification::default, |pager| pager.table().verification());
            known.instances.resize(yagura_migration::MOST_STORES, 0);
            new.into_iter().for_each(|(place, instance)| known.instances[place] = instance);
            known
        });
        let holds = serde_json::to_string(&vm.holds.export()).ok();
        let load = Load { resume, epoch, cookie, kernel_hint, verification, holds };
        tell(control, Request::Load(load), &[]).map_err(|error| self.far(error))?;
        let timeout = vm.config.switchover_timeout.get().0;
        self.answer_within(control, timeout, "the destination to load the state of the devices")?;
        let stopped_at = stopped_at.filter(|_| resume);
        progress.commit().about(name)?;
        lock(&self.settlement).enter(Departure::Committed)?;
        Ok(Some((sender, stopped_at)))
    }

    fn answer_within(
        &self,
        control: &mut Channel,
        timeout: Duration,
        awaited: &'static str,
    ) -> Result<Reply, Error> {
        if !control.has_message_within(timeout) {
            return Err(Error::Timeout { vm: self.vm.name().into(), timeout, awaited });
        }
        answer(control).map_err(|error| self.far(error))
    }

    /// Returns the destination's answer to the offer, after the digests that it asks for.
    fn await_acceptance(&self, control: &mut Channel, disks: &[Disk]) -> Result<Reply, Error> {
        const AWAITED: &str = "the destination to check the VM and start its QEMU";
        let wanted = match self.answer_within(control, OFFER_PATIENCE, AWAITED)? {
            Reply::Compare(Compare { disks }) => disks,
            accepted => return Ok(accepted),
        };
        self.progress.phase("comparing read-only images");
        let wanted: Vec<_> = wanted.iter().filter_map(|&place| disks.get(place as usize)).collect();
        let check = || self.progress.check().about(self.vm.name());
        let digests = Digests { sha256: disks::digests(self.vm.name(), &wanted, check)? };
        self.progress.phase(CHECKING);
        tell(control, Request::Digests(digests), &[]).map_err(|error| self.far(error))?;
        self.answer_within(control, OFFER_PATIENCE + disks::digest_time(&wanted), AWAITED)
    }

    /// So that the other host's watch does not take a changed kernel for the true one.
    fn send_baseline(&self, control: &mut Channel) -> Result<(), Error> {
        let path = watch::baseline(&self.vm.dir);
        let Ok(file) = File::open(&path) else { return Ok(()) };
        loop {
            let mut piece = Vec::new();
            if (&file).take(512 << 10).read_to_end(&mut piece).at(&path)? == 0 {
                return Ok(());
            }
            tell(control, Request::Baseline(piece), &[]).map_err(|error| self.far(error))?;
        }
    }

    fn track(&self) -> Result<Tracker, Error> {
        let (vm, name) = (self.vm, self.vm.name());
        if let Some(pager) = vm.paging.pager() {
            return Tracker::paged(pager).about(name);
        }
        let mapping = vm.mapping()?;
        // One that an earlier daemon left in QEMU would still have the memory registered.
        mapping.close_userfaultfds().about(name)?;
        let fd = mapping.new_private_userfaultfd().about(name)?;
        let pagemap = mapping.pagemap().map_err(yagura_qemu::Error::from).about(name)?;
        Tracker::new(
            vm.ram.file().clone(),
            Uffd::new(fd, mapping.base, vm.ram.size() / PAGE),
            pagemap,
            self.order.sync_tracking,
        )
        .about(name)
    }

    /// It keeps QEMU's main loop busy for a while.
    fn watch_reads(&self) -> Result<Option<Reads>, Error> {
        let mapping = self.vm.mapping()?;
        let (pagemap, base) =
            (mapping.pagemap().ok().filter(|_| self.order.keep_bytes.is_some()), mapping.base);
        Ok(pagemap.map(|pagemap| Reads::start(pagemap, base, move || mapping.forget_use().is_ok())))
    }

    /// Writes down that the VM may stand still from here on, and whether that is our doing.
    fn note_stop(&self) -> Result<bool, Error> {
        let mut settlement = lock(&self.settlement);
        if settlement.note.phase == Departure::Copying {
            self.progress.check().about(self.vm.name())?;
            settlement.note.resume = plan::is_running(self.vm)?;
            settlement.note.awaited = true;
            settlement.enter(Departure::Stopped)?;
            self.vm.paging.pager().inspect(|pager| pager.hold(true));
        }
        Ok(settlement.note.resume)
    }

    /// Passes on QEMU's stream, to its end or only until all devices are saved.
    fn relay(
        &self,
        devices: &mut DeviceStream,
        control: &mut Channel,
        held: &AtomicBool,
        until_saved: bool,
    ) -> Result<(), Error> {
        let (start, timeout) = (Instant::now(), self.vm.config.switchover_timeout.get().0);
        loop {
            let piece = devices.next_piece_within(start, timeout);
            let (data, saved) = piece.about(self.vm.name())?;
            if data.is_empty() {
                return Ok(());
            }
            // ROMs and video memory come first, while the guest still runs, and can be loaded at once.
            let piece = DeviceState { data, held: held.load(Ordering::SeqCst) };
            tell(control, Request::DeviceState(piece), &[]).map_err(|error| self.far(error))?;
            if until_saved && saved == Saved::All {
                return Ok(());
            }
        }
    }

    /// The switch-over of a domain. libvirt stops it and saves its devices unasked, so all of the stream is held.
    /// Also returns the cookie for the other libvirt.
    fn hand_over(
        &self,
        sender: &mut Sender,
        control: &mut Channel,
        xml: &str,
        cookie: Vec<u8>,
    ) -> Result<(Option<SystemTime>, Vec<u8>), Error> {
        let (vm, name, held) = (self.vm, self.vm.name(), AtomicBool::new(true));
        // The stream is relayed in two steps.
        let time = vm.config.switchover_timeout.get().0.saturating_mul(2);
        let (mut devices, data, performance) =
            block_on(vm.qmp.hand_over(&vm.process, xml, cookie, time)).about(name)?;
        let mut relay = || {
            tell(
                control,
                Request::DeviceState(DeviceState { data: data.clone(), held: true }),
                &[],
            )
            .map_err(|error| self.far(error))?;
            self.relay(&mut devices, control, &held, true)?;
            sender.finish(sender.confirm()).map_err(|error| self.far(error))?;
            self.relay(&mut devices, control, &held, false)
        };
        let relayed = relay();
        // If the stream failed, libvirt would end its job, and let a snapshot in before QEMU is put back.
        if relayed.as_ref().is_err_and(|error| !matches!(error, Error::Qemu(..))) {
            devices.discard(time / 2);
        }
        drop(devices);
        match (relayed, block_on(performance)?.about(name)) {
            (Ok(()), Ok(cookie)) => Ok((vm.qmp.last_stop(), cookie)),
            (Err(timeout @ Error::Qemu(_, yagura_qemu::Error::Timeout(..))), _) => Err(timeout),
            // If the stream has failed, libvirt knows why.
            (Err(Error::Qemu(..)) | Ok(()), Err(error)) | (Err(error), _) => Err(error),
        }
    }

    /// Returns when the destination has all pages and devices, with when the guest stopped.
    fn switch_over(
        &self,
        sender: &mut Sender,
        control: &mut Channel,
    ) -> Result<Option<SystemTime>, Error> {
        let (qmp, name) = (&self.vm.qmp, self.vm.name());
        let (mut devices, held) =
            (block_on(qmp.start_outgoing()).about(name)?, AtomicBool::new(false));
        let all_saved = Notify::new();
        let stop = async {
            let stopped_at = qmp.stopped().await?;
            held.store(true, Ordering::SeqCst);
            tokio::select! {
                answer = qmp.save_devices() => answer.map(|()| stopped_at),
                () = all_saved.notified() => Ok(stopped_at),
            }
        };
        let shared = &*sender;
        let (stopped_at, unconfirmed) = thread::scope(|scope| {
            // Its failure must end the relay's wait.
            let give_up = || _ = self.runtime.block_on(qmp.run("migrate_cancel"));
            let stopper = scope.spawn(move || {
                let stopped_at = self.runtime.block_on(stop).inspect_err(|_| give_up())?;
                Ok((stopped_at, shared.confirm()))
            });
            self.relay(&mut devices, control, &held, true).inspect_err(|_| devices.abandon())?;
            all_saved.notify_one();
            let stopped: Result<_, yagura_qemu::Error> =
                stopper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            stopped.about(name)
        })?;
        sender.finish(unconfirmed).map_err(|error| self.far(error))?;
        self.relay(&mut devices, control, &held, false)?;
        block_on(qmp.migrated()).about(name).map(|()| stopped_at)
    }
}

fn in_our_words(error: impl ToString) -> yagura_migration::Error {
    yagura_migration::Error::Machine(error.to_string())
}

impl Machine for Source<'_> {
    fn hold(&self, time: Duration) -> yagura_migration::Result<()> {
        let mut threads = self.vm.hardware.vcpus().to_vec();
        threads.dedup();
        yagura_qemu::trace::hold(&threads, time).map_err(in_our_words)
    }

    fn quiesce(&self) -> yagura_migration::Result<()> {
        block_on(self.vm.loans.withdraw(self.vm)).map_err(in_our_words)
    }

    fn runs(&self, os: &dyn GuestOs) -> bool {
        block_on(sight::has_a_cpu(self.vm, os, 1)).unwrap_or(false)
    }

    fn stop(&self) -> yagura_migration::Result<()> {
        // A `virsh suspend` could not be told from our pause, so a domain runs on until libvirt stops it.
        if self.vm.qmp.domain().is_some() {
            return Ok(());
        }
        self.note_stop().map_err(in_our_words)?;
        block_on(self.vm.qmp.run("stop")).map(drop).map_err(in_our_words)
    }
}
