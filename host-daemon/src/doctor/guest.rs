//! What works on one VM: ours, adopted, or a domain that could be.

use std::path::Path;
use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::Check;
use yagura_guest_ram::{GuestRam, RamFile};
use yagura_introspect::Query;
use yagura_qemu::accel::Accel;
use yagura_qemu::args::VmDir;
use yagura_qemu::spec::{HoldBy, LinkKind, is_valid_name};
use yagura_qemu::survey::Unshared;
use yagura_qemu::{Process, Qmp};

use super::host::{Host, ram_place};
use super::{Lack, Verdict, check, trials};
use crate::adopt::{self, Owner};
use crate::error::{About, Context, Error};
use crate::record::Record;
use crate::registry::Registry;
use crate::sight::Hint;
use crate::vm::Vm;
use crate::vm::heartbeat::NO_ANSWER;
use crate::{Config, sight};

pub const WRITE_TRACKING: &str = "write-tracking";

const SHARED_XML: &str =
    "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>";
const SHARING_COSTS: &str =
    "The VM must be started anew. Shared RAM loses KSM and, by default, transparent huge pages";
const BACKING_DIR: &str = "memory_backing_dir in libvirt's qemu.conf";

struct Patient<'a> {
    record: &'a Record,
    process: &'a Arc<Process>,
    qmp: &'a Qmp,
    ram: Result<Arc<GuestRam>, Lack>,
    /// `None` if no daemon has it.
    managed: Option<(&'a Registry, &'a Vm)>,
}

pub async fn examine(
    config: &Config,
    daemon: Option<&Registry>,
    name: &str,
    host: &Host,
) -> Result<Vec<Check>, Error> {
    if let Some(vm) = daemon.and_then(|registry| registry.live(name).ok()) {
        let ram = vm.follow_memory().await.map(|()| vm.ram.clone()).map_err(unreadable);
        let (record, managed) = (&vm.record(), daemon.zip(Some(&*vm)));
        return Patient { record, process: &vm.process, qmp: &vm.qmp, ram, managed }
            .examine(host, None)
            .await;
    }
    let dir = VmDir(config.vms_dir().join(name));
    let known = Record::load(&dir).ok().filter(|_| is_valid_name(name));
    let (record, process, adoption) = match known
        .as_ref()
        .map(|record| (record, record.process(&dir)))
    {
        Some((record, Ok(Some(process)))) if daemon.is_none() => (record.clone(), process, None),
        Some((record, process)) if record.adopted.is_none() || matches!(process, Ok(Some(_))) => {
            let state = if matches!(process, Ok(Some(_))) {
                "arriving, or not taken over yet"
            } else {
                "stopped"
            };
            return Err(Error::NotRunning { vm: name.into(), state: state.into() });
        }
        _ => {
            let domain = adopt::find(&config.libvirt, name).await?;
            let (ours, owner) =
                (adopt::name_of(&domain), Owner::Libvirt { uri: config.libvirt.clone(), domain });
            match adopt::examine::examine(config, &ours, owner).await {
                Ok((record, process)) => (
                    record,
                    process,
                    Some(Lack::new("it is not adopted", format!("Run `yagura vm adopt {ours}`"))),
                ),
                Err(Error::Ram(_, error)) => {
                    let denied = Lack::new(
                        error,
                        "Run the daemon as root, and let no security module confine it",
                    );
                    return Ok(vec![check(
                        name,
                        "adopt",
                        Verdict::No(host.ptrace.clone().unwrap_or(denied)),
                    )]);
                }
                Err(error) => return Err(error),
            }
        }
    };
    if record.split.is_some() {
        let stalls =
            Lack::new("it is split, and stalls on every remote page", "Start `yagura daemon`");
        return Ok(vec![check(name, "paging", Verdict::No(stalls))]);
    }
    let (qmp, _events) = record.monitor(&dir).await.about(name)?;
    let open = async {
        let Some(adopted) = &record.adopted else {
            return GuestRam::inspect(&record.ram_file, qmp.ram_regions().await.about(name)?)
                .about(name);
        };
        let file = match adopted.memory.unshared {
            None => RamFile::open(&process.shared_file(adopted.memory.bytes).at("/proc".as_ref())?),
            Some(_) => RamFile::of_process(process.pid(), adopted.memory.pieces()),
        };
        file.and_then(|file| GuestRam::new(file, adopted.memory.regions())).about(name)
    };
    let follow = async {
        let (ram, hotplugged) = (open.await?, qmp.hotplugged_memory().await.about(name)?);
        ram.set_hotplugged(process.pid(), &hotplugged).about(name).map(|()| Arc::new(ram))
    };
    let ram = follow.await.map_err(unreadable);
    Patient { record: &record, process: &process.into(), qmp: &qmp, ram, managed: None }
        .examine(host, adoption)
        .await
}

fn unreadable(error: Error) -> Lack {
    Lack::new(error, "Run the daemon as root")
}

/// Lists its processes, and returns whether its kernel is locked down so far that eBPF may not read it.
fn look_inside(ram: &Arc<GuestRam>, hint: Option<Hint>) -> Result<bool, yagura_introspect::Error> {
    let deadline = sight::deadline();
    let os = yagura_introspect::discover(ram, hint.map(|hint| hint.offset), deadline)?;
    let description = os.processes(deadline).and_then(|_| os.describe(deadline))?;
    let kernel = yagura_walk::Kernel { memory: &Query::new(ram, deadline), map: description.map };
    let level = description
        .symbols
        .find("kernel_locked_down")
        .map_or(Ok(0), |level| kernel.u32(level, 0))?;
    let integrity =
        yagura_introspect::Btf::parse(&description.btf)?.constant("LOCKDOWN_INTEGRITY_MAX");
    Ok(integrity.is_ok_and(|integrity| u64::from(level) > integrity))
}

impl Patient<'_> {
    fn unshared(&self) -> Option<Lack> {
        let adopted = self.record.adopted.as_ref()?;
        let share = match adopted.owner {
            Owner::Libvirt { .. } => format!("With `virsh edit`, give it {SHARED_XML}; and point {BACKING_DIR} at a tmpfs"),
            Owner::Qmp(_) => {
                "Start it with -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram".into()
            }
        };
        let lack = adopted.memory.unshared.map(|why| match why {
            Unshared::Private => Lack::new(why, share),
            Unshared::HugePages => Lack::new(why, format!("Take away its huge pages. {share}")),
            Unshared::SeveralBackEnds => {
                Lack::new(why, format!("Leave it one NUMA node and no DIMM. {share}"))
            }
        });
        lack.map(|lack| lack.costing(SHARING_COSTS))
    }

    fn unanswered(&self, why: &str) -> Lack {
        let name = &self.record.spec.name;
        Lack::new(why, format!("See `yagura dmesg {name}`, and the daemon's log"))
    }

    /// The verdicts on running a tool, and on its mapping guest memory.
    async fn try_tool(&self, no_bpf: Option<Lack>, no_mapping: Option<Lack>) -> [Verdict; 2] {
        let has_mapped = match (no_bpf, self.managed) {
            (Some(lack), _) => Err(lack),
            (None, Some((registry, vm))) => {
                trials::tool(registry, vm).await.map_err(|why| self.unanswered(&why))
            }
            (None, None) => return [Verdict::Untried, Verdict::untried(no_mapping)],
        };
        // One whose ring lay in hot-plugged memory has copied, and the next may not have to.
        let mapping =
            if matches!(has_mapped, Ok(true)) { Verdict::tried } else { Verdict::untried };
        [Verdict::tried(has_mapped.clone().err()), mapping(no_mapping.or(has_mapped.err()))]
    }

    /// The verdicts on what a security module may keep from a migrating QEMU.
    async fn try_migration(&self, ram_file: &Path, obstacle: Option<Lack>) -> [Verdict; 2] {
        // In a switch-over, QEMU makes no system call for us. And should we die in the trial, the next
        // daemon could not tell a split VM's own userfaultfd from the new one.
        if obstacle.is_some() || self.record.moving.is_some() || self.record.split.is_some() {
            return [(); 2].map(|()| Verdict::untried(obstacle.clone()));
        }
        let socket = match self.qmp.domain() {
            Some(domain) => {
                let failure = yagura_qemu::try_migration_socket(domain, self.process).await.err();
                Verdict::tried(failure.map(|error| Lack::new(error, trials::SECURITY_RULES)))
            }
            None => Verdict::Untried,
        };
        [block_in_place(|| trials::write_tracking(self.process, ram_file)), socket]
    }

    async fn no_proxy(&self) -> Result<Option<Lack>, Error> {
        let name = &self.record.spec.name;
        let by_hand = "Copy the file that `yagura proxy-path` names into the guest, and run it as root with --vsock --serial";
        let makeup = match self.qmp.domain() {
            Some(domain) => Some(domain.makeup().await.about(name)?),
            None => None,
        };
        let is_unlinked = self.record.spec.link.kind == LinkKind::None;
        let (remedy, cost) = match (makeup, self.record.adopted.is_some()) {
            (Some(makeup), _) if makeup.has_agent => {
                (format!("Run `yagura vm adopt {name} --proxy`"), None)
            }
            (Some(makeup), _) if is_unlinked && !makeup.has_serial_bus => (
                format!(
                    "With `virsh edit`, add {} to its devices; and give it the user data that `yagura cloud-init` prints",
                    yagura_libvirt::LINK_XML
                ),
                Some("The VM must be started anew"),
            ),
            (_, true) if is_unlinked => {
                (format!("Run `yagura vm adopt {name} --link`. {by_hand}"), None)
            }
            (_, false) if is_unlinked => {
                ("Set [link] in its VM file".into(), Some("The VM must be started anew"))
            }
            _ => (by_hand.into(), None),
        };
        let why = match self.managed.and_then(|(_, vm)| vm.report().proxy) {
            _ if is_unlinked => "it has no link to a proxy".into(),
            Some(proxy) if proxy.connected => return Ok(None),
            Some(proxy) if proxy.problem() == NO_ANSWER => {
                return Ok(Some(self.unanswered(NO_ANSWER)));
            }
            Some(proxy) => proxy.problem().to_owned(),
            None => {
                return Ok(Some(Lack::new(
                    "only the daemon can ask for its proxy",
                    "Start `yagura daemon`, and have it adopt the VM",
                )));
            }
        };
        Ok(Some(Lack { cost, ..Lack::new(why, remedy) }))
    }

    async fn examine(self, host: &Host, adoption: Option<Lack>) -> Result<Vec<Check>, Error> {
        let Self { record, process, qmp, .. } = self;
        let name = &record.spec.name;
        let opaque = record.spec.is_opaque().then(|| {
            Lack::new(
                "its memory is opaque",
                "Use `yagura bpf` and `yagura trace`, through its proxy",
            )
        });
        let hint = self.managed.and_then(|(_, vm)| Hint::load(&vm.dir));
        let inside = opaque.clone().map_or(self.ram.clone(), Err).and_then(|ram| {
            block_in_place(|| look_inside(&ram, hint)).map_err(|error| {
                Lack::new(error, "Let it finish booting, into Linux 5.10 or later with CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL")
            })
        });
        let blind = inside.clone().err();
        let lockdown = inside.unwrap_or(false).then(|| {
            Lack::new(
                "its kernel is locked down for confidentiality, which forbids tracing",
                "Boot it with lockdown=integrity",
            )
            .costing("The guest must reboot, and its root can then read its kernel's memory")
        });
        let (no_proxy, unshared) = (self.no_proxy().await?, self.unshared());
        let no_bpf = lockdown.or(no_proxy.clone());
        let no_holds = if record.spec.hold == HoldBy::Memory { None } else { no_proxy };
        let emulated = (record.adopted.is_some() && record.accel == Accel::Tcg).then(|| {
            Lack::new(
                "an emulator that someone else has started cannot be told of repaired code",
                "Run it under KVM",
            )
        });

        let makeup = qmp.makeup(&record.spec.qemu_args).await.about(name)?;
        let ownerless = record.adopted.as_ref().filter(|_| qmp.domain().is_none()).map(|_| {
            Lack::new(
                "nobody could start its QEMU on the other host",
                "Run it under libvirt, or from a VM file",
            )
        });
        let file = match &record.adopted {
            Some(adopted) => process.shared_file(adopted.memory.bytes).unwrap_or_default(),
            None => record.ram_file.clone(),
        };
        let setting =
            if record.adopted.is_some() { BACKING_DIR } else { "`ram_dir` in the daemon's config" };
        let to_grow =
            record.split.as_ref().map_or(record.spec.memory_bytes(), |split| split.keep_bytes);
        let to_grow = to_grow.saturating_sub(yagura_guest_ram::allocated_bytes(&file));
        let unnamed = crate::preflight::nameless(&file, makeup.version).map(|why| {
            Lack::new(why, format!("With `virsh edit`, give it {SHARED_XML}"))
                .costing("The VM must be started anew")
        });
        let in_the_way = |why| {
            Lack::new(why, "Take that out of the VM").costing("The VM may have to be started anew")
        };
        let has_dimm =
            record.adopted.is_some() && !qmp.hotplugged_memory().await.about(name)?.is_empty();
        let untrackable = (unshared.clone())
            .or_else(|| ram_place(&file, 0, false, setting))
            .or(host.ptrace.clone().or(host.tracking.clone()));
        let [tracking, socket] = self.try_migration(&file, untrackable).await;
        let immobile = (opaque.clone().or(ownerless).or(unshared.clone()))
            .or(has_dimm.then(|| in_the_way(Unshared::SeveralBackEnds.to_string())))
            .or_else(|| ram_place(&file, to_grow, false, setting))
            .or(unnamed)
            .or(makeup.obstacle.map(in_the_way))
            .or(tracking.lack().or(socket.lack()).or(host.certificate.clone()));
        let whole = immobile.clone().or(makeup.split_obstacle.map(in_the_way));
        let [bpf, mapped] = self.try_tool(no_bpf, opaque.clone().or(unshared.clone())).await;
        let is_watched =
            self.managed.is_some_and(|(_, vm)| vm.watch.report(vm).state == "watching");
        let watch = if is_watched { Verdict::tried } else { Verdict::untried };

        let adoption = record.adopted.as_ref().map(|_| ("adopt", Verdict::tried(adoption)));
        let socket = qmp.domain().map(|_| ("migration-socket", socket));
        let all = [
            ("ps", Verdict::tried(blind.clone())),
            ("watch", watch(blind.clone())),
            ("repair", Verdict::untried(blind.clone().or(unshared).or(emulated))),
            ("bpf", bpf),
            ("bpf-mapped", mapped),
            ("sched", Verdict::untried(no_holds.or(blind.filter(|_| opaque.is_none())))),
            ("migrate", Verdict::untried(immobile)),
            ("split", Verdict::untried(whole)),
            (WRITE_TRACKING, tracking),
        ];
        let all = adoption.into_iter().chain(all).chain(socket);
        Ok(all.map(|(feature, verdict)| check(name, feature, verdict)).collect())
    }
}
