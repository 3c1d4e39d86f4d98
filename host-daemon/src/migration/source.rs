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
use yagura_guest_ram::{PAGE, Uffd};
use yagura_introspect::GuestOs;
use yagura_migration::protocol::phase::SourcePhase;
use yagura_migration::protocol::{receive_reply, send_request};
use yagura_migration::send::{self, Machine, Sender};
use yagura_migration::{PageKeys, Progress, ReadTracker, Tracker};
use yagura_qemu::{DeviceStream, Saved};

use super::plan::{self, Plan, Storage};
use super::recovery::Finalizer;
use super::{MigrateOptions, disks, retry_with_backoff};
use crate::error::{About, Context, Error};
use crate::jobs::millis;
use crate::record::PendingMigration;
use crate::registry::Registry;
use crate::sched::Signals;
use crate::vm::Vm;
use crate::{block_on, introspection, lock, watch};

/// The destination may first have to find out whether its KVM works.
const OFFER_TIMEOUT: Duration =
    super::domain::START_TIMEOUT.saturating_add(Duration::from_secs(60));
/// The phase in which nothing has changed yet.
const CHECKING: &str = "checking";

struct Source<'a> {
    vm: &'a Arc<Vm>,
    options: &'a MigrateOptions,
    progress: &'a Arc<Progress>,
    finalizer: Mutex<Finalizer>,
    runtime: Handle,
}

/// Resources that are slow to free, and are therefore dropped after the job has ended.
pub type DeferredDrop = (Arc<Vm>, Option<Sender>);

pub fn migrate(
    registry: &Arc<Registry>,
    vm: Arc<Vm>,
    options: &MigrateOptions,
    progress: &Arc<Progress>,
) -> Result<DeferredDrop, Error> {
    let started = Instant::now();
    progress.phase(CHECKING);
    vm.require_readable()?;
    let _suspension = block_on(Signals::suspend(&vm))?;
    let plan = Plan::new(&vm, options, progress)?;
    let finalizer = Finalizer {
        registry: registry.clone(),
        id: plan.offer.id.clone(),
        entry: plan.entry.clone(),
    };
    let source = Source {
        vm: &vm,
        options,
        progress,
        finalizer: finalizer.into(),
        runtime: Handle::current(),
    };
    let mut control = source.connect()?;

    let shares = plan.split.as_ref().map(|split| split.shares.clone()).unwrap_or_default();
    let outcome = source.reach_commit(plan, &mut control);
    let mut finalizer = source.finalizer.into_inner().unwrap_or_else(|lock| lock.into_inner());
    let (sender, stopped_at) = match outcome {
        Ok(Some(committed)) => committed,
        aborted => {
            let phase = progress.report().phase;
            progress.phase("rolling back");
            progress.disconnect();
            if let Err(error) = finalizer.finish(None, &mut || {}) {
                progress.warn(format!(
                    "the rollback is not complete yet, and the daemon keeps retrying it: {error}"
                ));
                finalizer.finish_later();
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
        sender.clean_up_stores(&shares);
    };
    let mut control = Some(control);
    let end = retry_with_backoff("finish an outgoing migration", || {
        match finalizer.finish(control.take(), &mut running) {
            Err(error) if finalizer.entry.phase == SourcePhase::Committed => {
                progress.phase(format!(
                    "committed; the VM stays paused until {} answers",
                    options.host
                ));
                Err(error)
            }
            end => Ok(end),
        }
    });
    if !matches!(end, Ok(SourcePhase::Gone | SourcePhase::Aborted)) {
        finalizer.finish_later();
    }
    let failed =
        |why: &str| Err(Error::CannotMigrate(vm.name().into(), format!("{} {why}", options.host)));
    match end? {
        SourcePhase::Gone => Ok((vm, Some(sender))),
        SourcePhase::Aborted => failed(
            "could not resume the VM, so it stays on this host. See the daemon's log \
             on the destination",
        ),
        _ => failed(
            "does not know whether its copy of the VM ever ran, so the copy on this \
             host stays paused. See `yagura vm resolve`",
        ),
    }
}

impl Source<'_> {
    fn peer_error(&self, error: yagura_migration::Error) -> Error {
        match error {
            yagura_migration::Error::Refused(why) => {
                Error::PeerRefused { host: self.options.host.clone(), why }
            }
            error => Error::Migration(self.vm.name().into(), error),
        }
    }

    fn connect(&self) -> Result<Channel, Error> {
        let channel = Channel::connect(&self.options.to, &self.vm.config.identity()?, Role::Host);
        let channel = channel.map_err(|error| Error::Peer(self.options.host.clone(), error))?;
        self.progress.disconnect_on_cancel(&channel).about(self.vm.name()).map(|()| channel)
    }

    /// Returns the sender and when the guest stopped, unless this is a dry run.
    fn reach_commit(
        &self,
        plan: Plan,
        control: &mut Channel,
    ) -> Result<Option<(Sender, Option<SystemTime>)>, Error> {
        let (&Self { vm, options, progress, .. }, name) = (self, self.vm.name());
        let (id, space, epoch) =
            (plan.offer.id.clone(), plan.offer.space.clone(), plan.offer.epoch);
        let disks = plan.offer.disks.clone();
        send_request(control, Request::Offer(plan.offer.into()), &[])
            .map_err(|error| self.peer_error(error))?;
        let shared_vm = vm.clone();
        let os = self.runtime.spawn(async move { shared_vm.introspector.os(&shared_vm).await });
        // Start tracking while the destination starts its QEMU, unless the link must be swapped
        // first: a vhost-user back end's writes cannot be tracked.
        let early = (!plan.swaps_link && !options.dry_run).then(|| self.track()).transpose()?;
        let os = block_on(os)?.inspect_err(|error| {
            progress.warn(format!(
                "cannot inspect the guest, so free pages are sent too and no rule exempts \
                 a page from encryption: {error}"
            ));
        });
        let drain = vm.drain()?;
        let early =
            early.map(|tracker| self.watch_reads().map(|reads| (tracker, reads))).transpose()?;
        let accepted = self.await_acceptance(control, &disks)?;
        if options.dry_run {
            self.track().map(drop)?;
            let (used, free) = plan::estimate(vm)?;
            let main =
                plan.split.map_or(used, |split| used.min(split.budget.eviction_threshold() * PAGE));
            progress.update(|job| {
                (job.main_bytes, job.store_bytes, job.free_bytes) = (main, used - main, free)
            });
            return Ok(None);
        }

        self.send_baseline(control)?;
        lock(&self.finalizer).save()?;
        vm.change_record(|record| record.migration = Some(PendingMigration::Out(id.clone())))?;
        plan.split.iter().try_for_each(|split| split.reserve()).about(name)?;
        if plan.swaps_link {
            progress.phase("moving the proxy's link from vsock to virtio-serial");
            vm.swap_link()?;
        }
        let (tracker, mut reads) = match early {
            Some(watching) => watching,
            None => (self.track()?, self.watch_reads()?),
        };
        if options.keep_bytes.is_some() && !options.observe.is_zero() {
            progress.phase("watching which pages the guest uses");
            reads.as_mut().map(ReadTracker::wait);
            progress.sleep(options.observe).about(name)?;
        }
        let join = |_| {
            let mut stream = self.connect()?;
            send_request(&mut stream, Request::Join(id.clone()), &[])
                .map(|()| stream)
                .map_err(|error| self.peer_error(error))
        };
        let classifier = vm.new_classifier(plan.protect);
        classifier.set_guest(
            os.as_ref().ok().and_then(|os| os.clone().page_owners().ok()),
            vm.announced(),
        );
        let kernel_hint = os.as_ref().ok().map(|os| os.hint());
        let new_instances = plan.split.as_ref().map(Storage::new_instances);
        let mut sender = Sender::new(send::Parts {
            ram: vm.ram.clone(),
            file: vm.ram.shared().about(vm.name())?.clone(),
            os: os.ok(),
            tracker,
            reads,
            drain,
            balloon: plan.balloon,
            classifier: classifier,
            encryptor: PageKeys::new(&plan.secret, &space).encryptor(epoch),
            split: plan.split.map(|split| (split.stores, split.budget)),
            streams: (0..options.streams).map(join).collect::<Result<_, _>>()?,
            bandwidth: options.bandwidth,
            progress: progress.clone(),
        });

        sender.copy(self, options.downtime).map_err(|error| self.peer_error(error))?;

        progress.phase("switching over");
        let last_stop = vm.qmp.last_stop();
        let mut resume = self.journal_stop()?;
        let (stopped_at, cookie) = match (plan.xml, accepted) {
            (None, _) => (self.switch_over(&mut sender, control)?, Vec::new()),
            (Some(xml), Reply::Cookie(cookie)) => {
                let outcome = self.switch_over_domain(&mut sender, control, &xml, cookie);
                // Another program has suspended the domain since the last check.
                if resume && block_on(vm.qmp.stop_before_migration()) > last_stop {
                    let mut finalizer = lock(&self.finalizer);
                    (resume, finalizer.entry.resume) = (false, false);
                    finalizer.save()?;
                }
                outcome?
            }
            _ => {
                return Err(self.peer_error(yagura_migration::Error::Protocol(
                    "the destination accepted a domain without a libvirt cookie",
                )));
            }
        };
        let pager = vm.paging.pager().filter(|_| options.keep_bytes.is_some());
        let epoch = pager.as_ref().map_or(0, |pager| pager.table().last_epoch());
        let verification = new_instances.map(|new| {
            let mut known =
                pager.map_or_else(Verification::default, |pager| pager.table().verification());
            known.instances.resize(yagura_migration::MAX_STORES, 0);
            new.into_iter().for_each(|(place, instance)| known.instances[place] = instance);
            known
        });
        let holds = serde_json::to_string(&vm.holds.export()).ok();
        let load = Load { resume, epoch, cookie, kernel_hint, verification, holds };
        send_request(control, Request::Load(load), &[]).map_err(|error| self.peer_error(error))?;
        let timeout = vm.config.switchover_timeout.get().0;
        self.answer_within(control, timeout, "the destination to load the state of the devices")?;
        let stopped_at = stopped_at.filter(|_| resume);
        progress.commit().about(name)?;
        lock(&self.finalizer).enter(SourcePhase::Committed)?;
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
        receive_reply(control).map_err(|error| self.peer_error(error))
    }

    /// Returns the destination's answer to the offer, after the digests that it asks for.
    fn await_acceptance(&self, control: &mut Channel, disks: &[Disk]) -> Result<Reply, Error> {
        const AWAITED: &str = "the destination to check the VM and start its QEMU";
        let wanted = match self.answer_within(control, OFFER_TIMEOUT, AWAITED)? {
            Reply::Compare(Compare { disks }) => disks,
            accepted => return Ok(accepted),
        };
        self.progress.phase("comparing read-only images");
        let wanted: Vec<_> = wanted.iter().filter_map(|&place| disks.get(place as usize)).collect();
        let check = || self.progress.check().about(self.vm.name());
        let digests = Digests { sha256: disks::digests(self.vm.name(), &wanted, check)? };
        self.progress.phase(CHECKING);
        send_request(control, Request::Digests(digests), &[])
            .map_err(|error| self.peer_error(error))?;
        self.answer_within(control, OFFER_TIMEOUT + disks::digest_timeout(&wanted), AWAITED)
    }

    /// Sends the watch's baseline, so that the destination does not take a modified kernel as its
    /// baseline.
    fn send_baseline(&self, control: &mut Channel) -> Result<(), Error> {
        let path = watch::baseline(&self.vm.dir);
        let Ok(file) = File::open(&path) else { return Ok(()) };
        loop {
            let mut piece = Vec::new();
            if (&file).take(512 << 10).read_to_end(&mut piece).at(&path)? == 0 {
                return Ok(());
            }
            send_request(control, Request::Baseline(piece), &[])
                .map_err(|error| self.peer_error(error))?;
        }
    }

    fn track(&self) -> Result<Tracker, Error> {
        let (vm, name) = (self.vm, self.vm.name());
        if let Some(pager) = vm.paging.pager() {
            return Tracker::paged(pager).about(name);
        }
        let mapping = vm.mapping()?;
        // A userfaultfd that an earlier daemon left in QEMU would still have the memory registered.
        mapping.close_userfaultfds().about(name)?;
        let fd = mapping.new_private_userfaultfd().about(name)?;
        let pagemap = mapping.pagemap().map_err(yagura_qemu::Error::from).about(name)?;
        Tracker::new(
            vm.ram.shared().about(name)?.clone(),
            Uffd::new(fd, mapping.base, vm.ram.size() / PAGE),
            pagemap,
            self.options.sync_tracking,
        )
        .about(name)
    }

    /// Starts tracking which pages the guest reads. This keeps QEMU's main loop busy for a while.
    fn watch_reads(&self) -> Result<Option<ReadTracker>, Error> {
        let mapping = self.vm.mapping()?;
        let (pagemap, base) =
            (mapping.pagemap().ok().filter(|_| self.options.keep_bytes.is_some()), mapping.base);
        Ok(pagemap.map(|pagemap| {
            ReadTracker::start(pagemap, base, move || mapping.drop_page_table_entries().is_ok())
        }))
    }

    /// Journals that the VM may be paused from now on. Returns whether it was running, and so must
    /// be resumed.
    fn journal_stop(&self) -> Result<bool, Error> {
        let mut finalizer = lock(&self.finalizer);
        if finalizer.entry.phase == SourcePhase::Copying {
            self.progress.check().about(self.vm.name())?;
            finalizer.entry.resume = plan::is_running(self.vm)?;
            finalizer.entry.awaited = true;
            finalizer.enter(SourcePhase::Stopped)?;
            self.vm.paging.pager().inspect(|pager| pager.suspend_eviction(true));
        }
        Ok(finalizer.entry.resume)
    }

    /// Relays QEMU's migration stream: to its end, or with `until_saved` until all devices are
    /// saved.
    fn relay(
        &self,
        devices: &mut DeviceStream,
        control: &mut Channel,
        must_buffer: &AtomicBool,
        until_saved: bool,
    ) -> Result<(), Error> {
        let (start, timeout) = (Instant::now(), self.vm.config.switchover_timeout.get().0);
        loop {
            let piece = devices.next_piece_within(start, timeout);
            let (data, saved) = piece.about(self.vm.name())?;
            if data.is_empty() {
                return Ok(());
            }
            // ROMs and video memory come first, while the guest still runs, and can be loaded at
            // once.
            let piece = DeviceState { data, held: must_buffer.load(Ordering::SeqCst) };
            send_request(control, Request::DeviceState(piece), &[])
                .map_err(|error| self.peer_error(error))?;
            if until_saved && saved == Saved::All {
                return Ok(());
            }
        }
    }

    /// The switchover of a domain. libvirt pauses it and saves its devices without waiting for the
    /// daemon, so the destination buffers the whole stream. Also returns the cookie for the
    /// destination's libvirt.
    fn switch_over_domain(
        &self,
        sender: &mut Sender,
        control: &mut Channel,
        xml: &str,
        cookie: Vec<u8>,
    ) -> Result<(Option<SystemTime>, Vec<u8>), Error> {
        let (vm, name, must_buffer) = (self.vm, self.vm.name(), AtomicBool::new(true));
        // The stream is relayed in two steps.
        let time = vm.config.switchover_timeout.get().0.saturating_mul(2);
        let (mut devices, data, performance) =
            block_on(vm.qmp.start_libvirt_migration(&vm.process, xml, cookie, time)).about(name)?;
        let mut relay = || {
            send_request(
                control,
                Request::DeviceState(DeviceState { data: data.clone(), held: true }),
                &[],
            )
            .map_err(|error| self.peer_error(error))?;
            self.relay(&mut devices, control, &must_buffer, true)?;
            sender.finish(sender.confirm()).map_err(|error| self.peer_error(error))?;
            self.relay(&mut devices, control, &must_buffer, false)
        };
        let relayed = relay();
        // If the stream failed, libvirt would end its job and could allow a snapshot before QEMU is
        // rolled back.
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

    /// Returns once the destination has all pages and device state. The result is the time at which
    /// the guest stopped.
    fn switch_over(
        &self,
        sender: &mut Sender,
        control: &mut Channel,
    ) -> Result<Option<SystemTime>, Error> {
        let (qmp, name) = (&self.vm.qmp, self.vm.name());
        let (mut devices, must_buffer) =
            (block_on(qmp.start_outgoing()).about(name)?, AtomicBool::new(false));
        let all_saved = Notify::new();
        let stop = async {
            let stopped_at = qmp.wait_until_stopped().await?;
            must_buffer.store(true, Ordering::SeqCst);
            tokio::select! {
                answer = qmp.save_devices() => answer.map(|()| stopped_at),
                () = all_saved.notified() => Ok(stopped_at),
            }
        };
        let shared = &*sender;
        let (stopped_at, unconfirmed) = thread::scope(|scope| {
            // If stopping fails, the relay must not keep waiting.
            let cancel = || _ = self.runtime.block_on(qmp.run("migrate_cancel"));
            let stopper = scope.spawn(move || {
                let stopped_at = self.runtime.block_on(stop).inspect_err(|_| cancel())?;
                Ok((stopped_at, shared.confirm()))
            });
            self.relay(&mut devices, control, &must_buffer, true)
                .inspect_err(|_| devices.abandon())?;
            all_saved.notify_one();
            let stopped: Result<_, yagura_qemu::Error> =
                stopper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            stopped.about(name)
        })?;
        sender.finish(unconfirmed).map_err(|error| self.peer_error(error))?;
        self.relay(&mut devices, control, &must_buffer, false)?;
        block_on(qmp.wait_until_migrated()).about(name).map(|()| stopped_at)
    }
}

fn machine_error(error: impl ToString) -> yagura_migration::Error {
    yagura_migration::Error::Machine(error.to_string())
}

impl Machine for Source<'_> {
    fn pause_vcpus(&self, time: Duration) -> yagura_migration::Result<()> {
        let mut threads = self.vm.hardware.vcpus().to_vec();
        threads.dedup();
        yagura_qemu::trace::pause_threads(&threads, time).map_err(machine_error)
    }

    fn quiesce(&self) -> yagura_migration::Result<()> {
        block_on(self.vm.sessions.close_for_migration(self.vm)).map_err(machine_error)
    }

    fn runs(&self, os: &dyn GuestOs) -> bool {
        block_on(introspection::runs_on_a_vcpu(self.vm, os, 1)).unwrap_or(false)
    }

    fn stop(&self) -> yagura_migration::Result<()> {
        // A `virsh suspend` could not be told apart from a pause by the daemon, so a domain keeps
        // running until libvirt stops it.
        if self.vm.qmp.domain().is_some() {
            return Ok(());
        }
        self.journal_stop().map_err(machine_error)?;
        block_on(self.vm.qmp.run("stop")).map(drop).map_err(machine_error)
    }
}
