//! Sends a VM's disks and memory, for the protocol's source side.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_api::peer::{
    Definition, DeviceState, Digests, Disk, ImageData, JoinDisk, Load, Offer, Verification,
};
use yagura_guest_ram::PAGE;
use yagura_introspect::GuestOs;
use yagura_migration::protocol::{
    self, CHECKING, Copies, OutgoingMigration, Result, Transfer, receive_reply, send_request,
};
use yagura_migration::send::{EssentialPages, Machine, Route, Sender, StreamSender, Tracking};
use yagura_migration::{Drain, MAX_STORES, PageKeys, Progress, ReadTracker, Tracker, has_gmac};
use yagura_vmm::LibvirtMigration;

use super::disks::{self, OutgoingDisks};
use super::host::Migrations;
use super::migrating_vm::LocalVm;
use super::options::MigrateOptions;
use super::plan::{self, Plan, Storage};
use super::streamed::StreamedDomain;
use super::switchover::Switchover;
use super::tracking::{PreCopied, machine_error, track_use, track_writes};
use crate::host::error::{About, Context, Error};
use crate::host::sync::block_on;
use crate::vm::drain;
use crate::vm::instance::Vm;
use crate::vm::jobs::millis;
use crate::vm::pause_journal::Reason;

/// Resources that are slow to free, and are therefore dropped after the job has ended.
pub type DeferredDrop = (Arc<Vm>, Option<Memory>);

/// It blocks.
pub fn migrate(
    host: &Migrations,
    vm: Arc<Vm>,
    options: &MigrateOptions,
    progress: &Arc<Progress>,
) -> Result<DeferredDrop, Error> {
    let started = Instant::now();
    progress.phase(CHECKING);
    vm.require_readable()?;
    let _attempt = block_on(vm.announce_migration())?;
    let mut other_images = Vec::new();
    loop {
        let (plan, offer, entry) = Plan::new(&vm, options, &*host.watch, &other_images, progress)?;
        let migration = OutgoingMigration {
            offer,
            entry,
            destination: &options.host,
            dry_run: options.dry_run,
            load_timeout: vm.config.switchover_timeout.get().0,
            progress,
        };
        let mut source = Source {
            host,
            vm: &vm,
            options,
            offer: &migration.offer,
            progress,
            started,
            plan,
            disks: None,
            prepared: None,
            copied: None,
        };
        let control = source.connect()?;
        source.check_replicas_are_readable(control.version())?;
        match protocol::migrate(host, &LocalVm(vm.clone()), control, &migration, &mut source) {
            Ok(()) => return Ok((vm.clone(), source.copied.map(|copied| copied.memory))),
            Err(error) => other_images.push(source.plan.dispensable_image(&error).ok_or(error)?),
        }
        progress.phase(CHECKING);
    }
}

struct Source<'a> {
    host: &'a Migrations,
    vm: &'a Arc<Vm>,
    options: &'a MigrateOptions,
    offer: &'a Offer,
    progress: &'a Arc<Progress>,
    started: Instant,
    plan: Plan,
    disks: Option<OutgoingDisks>,
    prepared: Option<Prepared>,
    copied: Option<Copied>,
}

/// What is set up while the destination starts its hypervisor.
struct Prepared {
    os: Option<Arc<dyn GuestOs>>,
    drain: Box<dyn Drain>,
    tracker: Option<Tracker>,
    reads: Option<ReadTracker>,
    essential: EssentialPages,
}

pub enum Memory {
    /// It has been copied, but for the last dirty pages.
    Tracked(Sender),
    /// It is still to be copied. With how often the VM had been reset.
    Streamed(StreamSender, u64),
}

/// What pre-copy leaves for the switchover.
struct Copied {
    memory: Memory,
    kernel_hint: Option<u64>,
    definition: Option<Definition>,
    /// How many pages each store must reserve.
    shares: Vec<u64>,
    new_instances: Option<Vec<(usize, u64)>>,
    /// The guest's last stop before the protocol checked whether it runs.
    earlier_stop: Option<SystemTime>,
    /// When the downtime began, unless the guest was paused anyway.
    stopped_at: Option<SystemTime>,
}

impl Source<'_> {
    fn error(&self, error: yagura_migration::Error) -> protocol::Error {
        protocol::Error::sending(self.vm.name(), &self.options.host, error)
    }

    fn connect(&self) -> Result<Channel, Error> {
        let channel = Channel::connect(&self.options.to, &self.vm.config.identity()?, Role::Host);
        let channel = channel.map_err(|error| Error::Peer(self.options.host.clone(), error))?;
        self.progress.disconnect_on_cancel(&channel).about(self.vm.name()).map(|()| channel)
    }

    /// The destination must be able to verify the pages that stay in their stores.
    fn check_replicas_are_readable(&self, protocol_version: u32) -> Result<(), Error> {
        let pager = self.vm.pager().filter(|_| self.options.keep_bytes.is_some());
        if has_gmac(protocol_version) || !pager.is_some_and(|pager| pager.may_store_gmac()) {
            return Ok(());
        }
        let why = "the destination's release cannot verify the stored pages that --protect \
            selective has left unencrypted. Upgrade Yagura there, or migrate without --keep";
        Err(Error::CannotMigrate(self.vm.name().into(), why.into()))
    }

    fn open_page_stream(&self) -> Result<Channel> {
        let (mut stream, join) = (self.connect()?, Request::Join(self.offer.id.clone()));
        send_request(&mut stream, join, &[]).map(|()| stream).map_err(|error| self.error(error))
    }

    fn open_disk_stream(&self, disk: u32) -> Result<Channel> {
        let (mut stream, id) = (self.connect()?, self.offer.id.clone());
        let joined = send_request(&mut stream, Request::JoinDisk(JoinDisk { id, disk }), &[]);
        let answered = joined.and_then(|()| receive_reply(&mut stream));
        answered.map(|_| stream).map_err(|error| self.error(error))
    }

    /// Reserves room in the stores, and mirrors the disks that the destination lacks.
    fn copy_disks(&mut self) -> Result<()> {
        self.plan.split.iter().try_for_each(Storage::reserve).about(self.vm.name())?;
        let Some(mut disks) = self.disks.take() else { return Ok(()) };
        disks.mirror(self.vm, |disk| self.open_disk_stream(disk))?;
        self.disks = Some(disks);
        Ok(())
    }

    /// Starts tracking if that has not begun, and opens the streams.
    fn new_sender(
        &mut self,
        Prepared { os, drain, tracker, mut reads, essential }: Prepared,
    ) -> Result<Memory> {
        let Self { vm, options, offer, progress, .. } = *self;
        let name = vm.name();
        if self.plan.swaps_link {
            progress.phase("moving the proxy's link from vsock to virtio-serial");
            vm.swap_link()?;
        }
        let tracker = match tracker {
            None if !self.plan.is_streamed => {
                reads = track_use(self.vm, self.options)?;
                Some(track_writes(self.vm, self.options)?)
            }
            tracker => tracker,
        };
        if options.keep_bytes.is_some() && !options.observe.is_zero() {
            progress.phase("watching which pages the guest uses");
            progress.sleep(options.observe).about(name)?;
        }
        let classifier = vm.paging.new_classifier(self.plan.protect.clone());
        classifier.set_guest(os.clone().and_then(|os| os.page_owners().ok()), vm.announced());
        let streams: Vec<_> =
            (0..options.streams).map(|_| self.open_page_stream()).collect::<Result<_>>()?;
        let encryptor = PageKeys::new(&self.plan.secret, &offer.space).encryptor(offer.epoch);
        let mut route = Route {
            ram: vm.ram.clone(),
            os,
            classifier,
            encryptor: encryptor.for_protocol(streams[0].version()),
            split: self.plan.split.take().map(|split| (split.stores, split.budget)),
            streams,
            bandwidth: options.bandwidth,
            progress: progress.clone(),
        };
        if let Some(tracker) = tracker {
            let tracking =
                Tracking { tracker, reads, drain, balloon: self.plan.balloon, essential };
            return Ok(Memory::Tracked(Sender::new(route, tracking)));
        }
        // The hypervisor may stop the guest at any time from here on, and does not see the host's writes.
        let (machine, resets) = (PreCopied(vm), vm.resets());
        machine.quiesce().about(name)?;
        route.os.take_if(|os| !machine.runs(&**os));
        Ok(Memory::Streamed(
            StreamSender::new(route, reads, options.downtime, self.plan.misses_writes)
                .about(name)?,
            resets,
        ))
    }
}

impl Transfer for Source<'_> {
    fn prepare(&mut self) -> Result<()> {
        let vm = self.vm.clone();
        let os = tokio::spawn(async move { vm.introspector.os().await });
        // A vhost-user back end's writes cannot be tracked, so such a link must be swapped first.
        let can_track = !self.plan.swaps_link && !self.options.dry_run && !self.plan.is_streamed;
        let reads = if self.plan.swaps_link { None } else { track_use(self.vm, self.options)? };
        let tracker = can_track.then(|| track_writes(self.vm, self.options)).transpose()?;
        let os = block_on(os).map_err(Error::from)?.inspect_err(|error| {
            self.progress.warn(format!(
                "cannot inspect the guest, so free pages are sent too and no rule exempts a page \
                 from encryption: {error}"
            ));
        });
        let drain = drain::for_vm(&self.vm.machine)?;
        let (os, is_tracked_split) = (os.ok(), self.plan.split.is_some() && !self.plan.is_streamed);
        let essential =
            EssentialPages::find(self.vm.ram.clone(), os.clone().filter(|_| is_tracked_split));
        self.prepared = Some(Prepared { os, drain, tracker, reads, essential });
        Ok(())
    }

    fn digests(&mut self, wanted: &[u32]) -> Result<(Digests, Duration)> {
        let (name, offered) = (self.vm.name(), &self.offer.disks);
        let wanted: Vec<&Disk> = wanted.iter().filter_map(|&at| offered.get(at as usize)).collect();
        let sha256 = disks::digests(name, &wanted, || self.progress.check().about(name))?;
        Ok((Digests { sha256 }, disks::digest_timeout(&wanted)))
    }

    fn plan_copies(&mut self, missing: &[u32]) -> Result<Copies> {
        let offered = [&self.offer.disks[..], &self.offer.nvram].concat();
        let (all, progress) = ((&self.plan.disks[..], &offered[..]), self.progress.clone());
        let disks = OutgoingDisks::new(missing, all, self.options.bandwidth, progress);
        let copies = disks.plan(&self.offer.id, self.options.delete_old_disks)?;
        let memory = self.vm.process.resident_bytes().min(self.vm.ram.size());
        self.progress.update(|job| job.bytes_left = disks.bytes() + memory);
        self.disks = Some(disks);
        Ok(copies)
    }

    fn send_images(&mut self, send: &mut dyn FnMut(ImageData) -> Result<()>) -> Result<()> {
        self.disks.iter().try_for_each(|disks| disks.send_images(self.vm.name(), send))
    }

    fn estimate(&mut self) -> Result<()> {
        if !self.plan.is_streamed {
            track_writes(self.vm, self.options)?;
        }
        let disk_bytes = self.disks.as_ref().map_or(0, OutgoingDisks::bytes);
        let (used, free) = plan::estimate(self.vm)?;
        let budget = self.plan.split.as_ref().map(|it| it.budget.eviction_threshold() * PAGE);
        let main = budget.map_or(used, |budget| used.min(budget));
        self.progress.update(|job| {
            (job.main_bytes, job.store_bytes, job.free_bytes) = (main, used - main, free);
            (job.disk_bytes, job.bytes_sent, job.bytes_left) = (disk_bytes, 0, 0);
        });
        Ok(())
    }

    fn send_baseline(&mut self, send: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let Some(path) = self.host.watch.file(self.vm) else { return Ok(()) };
        let Ok(file) = File::open(&path) else { return Ok(()) };
        loop {
            let mut piece = Vec::new();
            if (&file).take(512 << 10).read_to_end(&mut piece).at(&path)? == 0 {
                return Ok(());
            }
            send(piece)?;
        }
    }

    fn pre_copy(&mut self, before_pause: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let (vm, prepared) = (self.vm, self.prepared.take().expect("`prepare` comes first"));
        let kernel_hint = prepared.os.as_ref().map(|os| os.hint());
        let shares = self.plan.split.as_ref().map(|it| it.shares.clone()).unwrap_or_default();
        let new_instances = self.plan.split.as_ref().map(Storage::new_instances);
        self.copy_disks()?;
        let mut memory = self.new_sender(prepared)?;
        let mut pause = || {
            // A `virsh suspend` could not be told apart from a pause by the daemon, so a domain
            // keeps running until libvirt stops it.
            if vm.vmm.domain().is_some() {
                return Ok(());
            }
            before_pause().map_err(machine_error)?;
            block_on(vm.pauses.pause_until_resumed()).map_err(machine_error)
        };
        if let Memory::Tracked(sender) = &mut memory {
            let copied = sender.copy(&PreCopied(vm), self.options.downtime, &mut pause);
            copied.map_err(|error| self.error(error))?;
        }
        let definition = self.plan.domain.as_ref().map(|it| block_on(it.new_definition(vm)));
        let definition = definition.transpose()?.flatten();
        let (earlier_stop, stopped_at) = (vm.vmm.last_stop(), None);
        self.copied = Some(Copied {
            memory,
            kernel_hint,
            definition,
            shares,
            new_instances,
            earlier_stop,
            stopped_at,
        });
        Ok(())
    }

    fn switch_over(
        &mut self,
        accepted: Reply,
        send: &mut dyn FnMut(DeviceState) -> Result<()>,
    ) -> Result<Load> {
        let (vm, copied) = (self.vm, self.copied.as_mut().expect("`pre_copy` comes first"));
        let destination = &self.options.host;
        vm.sessions.expect_departure();
        self.host.registry.departures.record(vm.name(), &self.options.to);
        let domain = self.plan.domain.as_ref().map(|domain| match accepted {
            Reply::Cookie(cookie) => Ok(LibvirtMigration {
                xml: &domain.xml,
                cookie,
                blocks: &domain.blocks,
                is_stream_open: domain.is_loaded_by_stream,
            }),
            _ => Err(yagura_migration::Error::Protocol(
                "the destination accepted a domain without a libvirt cookie",
            )),
        });
        let (stopped_at, cookie) = match (&mut copied.memory, domain.transpose().about(vm.name())?)
        {
            (Memory::Tracked(sender), None) => {
                (Switchover { vm, destination, send }.of_own_vm(sender)?, Vec::new())
            }
            (Memory::Tracked(sender), Some(domain)) => Switchover { vm, destination, send }
                .of_domain(sender, domain, copied.earlier_stop)?,
            (Memory::Streamed(sender, resets), domain) => {
                let streamed = StreamedDomain::new(vm, send, *resets);
                let domain = domain.expect("only a domain is streamed");
                let cookie = streamed.send((sender, &PreCopied(vm)), domain, destination)?;
                (vm.vmm.last_stop(), cookie)
            }
        };
        self.disks.iter_mut().try_for_each(|disks| disks.finish(vm))?;
        copied.stopped_at = stopped_at.filter(|_| vm.pauses.journal.contains(Reason::Migration));

        let pager = vm.pager().filter(|_| self.options.keep_bytes.is_some());
        let verification = copied.new_instances.as_ref().map(|new| {
            let known = pager.as_ref().map(|pager| pager.table().verification());
            let mut known: Verification = known.unwrap_or_default();
            known.instances.resize(MAX_STORES, 0);
            new.iter().for_each(|&(place, instance)| known.instances[place] = instance);
            known
        });
        Ok(Load {
            epoch: pager.map_or(0, |pager| pager.table().last_epoch()),
            cookie,
            kernel_hint: copied.kernel_hint,
            definition: copied.definition.take(),
            verification,
            holds: self.host.holds.export(vm)?,
            ..Load::default()
        })
    }

    fn on_running(&mut self) {
        self.host.registry.departures.record(self.vm.name(), &self.options.to);
        self.vm.sessions.depart();
        let Some(Copied { memory, shares, stopped_at, .. }) = &self.copied else { return };
        self.progress.update(|job| {
            job.total_ms = millis(self.started.elapsed());
            job.downtime_ms = stopped_at.and_then(|at| at.elapsed().ok()).map_or(0.0, millis);
        });
        if let Memory::Tracked(sender) = memory {
            sender.clean_up_stores(shares);
        }
    }

    fn abort(&mut self) {
        self.host.registry.departures.forget(self.vm.name());
        (self.prepared, self.copied, self.plan.split, self.disks) = (None, None, None, None);
    }
}
