//! Checks for one VM: one started by Yagura, an adopted one, or a domain that could be adopted.

use std::path::Path;
use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::Check;
use yagura_guest_ram::{Backing, GuestRam, PrivateRam, SharedRam};
use yagura_introspect::Query;
use yagura_introspect::linux::{Btf, Linux};
use yagura_vmm::spec::{HoldBy, LinkKind, is_valid_name};
use yagura_vmm::{Accel, UnsharedReason, VmDir, Vmm, VmmProcess};

use super::host::{Host, ram_dir_problem};
use super::trials;
use super::verdict::{Problem, Verdict, check};
use crate::host::commands::SelfCommand;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::vm::adopt;
use crate::vm::heartbeat::NO_ANSWER;
use crate::vm::instance::Vm;
use crate::vm::introspector::{self, KernelHint};
use crate::vm::migration_method::Method;
use crate::vm::qemu::examine;
use crate::vm::record::{Owner, Record};
use crate::vm::registry::Registry;

pub const WRITE_TRACKING: &str = "write-tracking";

const SHARED_XML: &str =
    "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>";
const SHARING_COSTS: &str = "The VM must be shut down and started again. Shared RAM cannot use KSM or, \
    by default, transparent huge pages";
const BACKING_DIR: &str = "memory_backing_dir in libvirt's qemu.conf";

/// What `doctor` can use when it runs inside the daemon.
#[derive(Clone, Copy)]
pub struct RunningDaemon<'a> {
    pub registry: &'a Registry,
    pub yagura: SelfCommand,
    /// Whether a VM's kernel is being checked just now.
    pub is_watched: fn(&Vm) -> bool,
}

struct VmUnderTest<'a> {
    record: &'a Record,
    process: &'a Arc<dyn VmmProcess>,
    vmm: &'a dyn Vmm,
    ram: Result<Arc<GuestRam>, Problem>,
    /// `None` if no daemon manages the VM.
    managed: Option<(RunningDaemon<'a>, &'a Vm)>,
}

pub async fn examine(
    config: &Config,
    daemon: Option<RunningDaemon<'_>>,
    name: &str,
    host: &Host,
) -> Result<Vec<Check>, Error> {
    if let Some(vm) = daemon.and_then(|daemon| daemon.registry.live(name).ok()) {
        let ram = vm.follow_memory().await.map(|()| vm.ram.clone()).map_err(unreadable);
        let (record, managed) = (&vm.record(), daemon.zip(Some(&*vm)));
        return VmUnderTest { record, process: &vm.process, vmm: &*vm.vmm, ram, managed }
            .examine(host, None)
            .await;
    }
    let dir = VmDir(config.vms_dir().join(name));
    let known = Record::load(&dir).ok().filter(|_| is_valid_name(name));
    let (record, process, adoption) = match known
        .as_ref()
        .map(|record| (record, examine::find_process(record, &dir)))
    {
        Some((record, Ok(Some(process)))) if daemon.is_none() => (record.clone(), process, None),
        Some((record, process)) if record.adopted.is_none() || matches!(process, Ok(Some(_))) => {
            let state = if matches!(process, Ok(Some(_))) {
                "being migrated to this host, or the daemon has not reconnected to it yet. Try \
                 again later"
            } else {
                "stopped. Start it, and try again"
            };
            return Err(Error::NotRunning { vm: name.into(), state: state.into() });
        }
        _ => {
            let domain = adopt::find(&config.libvirt, name).await?;
            let (ours, owner) =
                (adopt::name_of(&domain), Owner::Libvirt { uri: config.libvirt.clone(), domain });
            match examine::examine(config, &ours, owner).await {
                Ok((record, process)) => (
                    record,
                    process,
                    Some(Problem::new(
                        "the domain is not adopted",
                        format!("Run `yagura vm adopt {ours}`"),
                    )),
                ),
                Err(Error::Ram(_, error)) => {
                    let denied = Problem::new(
                        error,
                        "Run the daemon as root, unconfined by AppArmor or SELinux",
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
        let stalls = Problem::new(
            "the VM is split and no daemon is running, so it stalls on every remote page",
            "Start `yagura daemon`",
        );
        return Ok(vec![check(name, "paging", Verdict::No(stalls))]);
    }
    let (vmm, _events) = process.clone().connect(record.endpoint(), &dir).await.about(name)?;
    let open = async {
        let Some(adopted) = &record.adopted else {
            return GuestRam::inspect(&record.ram_file, vmm.ram_regions().await.about(name)?)
                .about(name);
        };
        let backing = match adopted.memory.unshared {
            None => SharedRam::open(&process.shared_file(adopted.memory.bytes).about(name)?)
                .map(Backing::Shared),
            Some(_) => {
                PrivateRam::open(process.pid(), adopted.memory.pieces()).map(Backing::Private)
            }
        };
        backing.and_then(|backing| GuestRam::new(backing, adopted.memory.regions())).about(name)
    };
    let follow = async {
        let (ram, hotplugged) = (open.await?, vmm.hotplugged_memory().await.about(name)?);
        ram.set_hotplugged(process.pid(), &hotplugged).about(name).map(|()| Arc::new(ram))
    };
    let ram = follow.await.map_err(unreadable);
    VmUnderTest { record: &record, process: &process, vmm: &*vmm, ram, managed: None }
        .examine(host, adoption)
        .await
}

fn unreadable(error: Error) -> Problem {
    Problem::new(error, "Run the daemon as root")
}

/// Lists the guest's processes as a test. Returns whether kernel lockdown forbids eBPF to read
/// kernel memory.
fn try_introspection(
    ram: &Arc<GuestRam>,
    hint: Option<KernelHint>,
) -> Result<bool, yagura_introspect::Error> {
    let deadline = introspector::deadline();
    let os = yagura_introspect::discover(ram, hint.map(|hint| hint.offset), deadline)?;
    os.processes()?.list(deadline)?;
    let description = Linux::require(os, "checking for kernel lockdown")?.describe(deadline)?;
    let kernel = yagura_walk::Kernel { memory: &Query::new(ram, deadline), map: description.map };
    let level = description
        .symbols
        .find("kernel_locked_down")
        .map_or(Ok(0), |level| kernel.u32(level, 0))?;
    let integrity = Btf::parse(&description.btf)?.constant("LOCKDOWN_INTEGRITY_MAX");
    Ok(integrity.is_ok_and(|integrity| u64::from(level) > integrity))
}

impl VmUnderTest<'_> {
    fn unshared(&self) -> Option<Problem> {
        let adopted = self.record.adopted.as_ref()?;
        let share = match adopted.owner {
            Owner::Libvirt { .. } => format!(
                "Add {SHARED_XML} to the domain with `virsh edit`, and point {BACKING_DIR} at a tmpfs"
            ),
            Owner::Qmp(_) => {
                "Start QEMU with -object memory-backend-memfd,id=ram,size=SIZE,share=on \
                 -machine memory-backend=ram"
                    .into()
            }
        };
        let problem = adopted.memory.unshared.map(|why| match why {
            UnsharedReason::Private => Problem::new(why, share),
            UnsharedReason::HugePages => {
                Problem::new(why, format!("Remove huge pages from the VM's configuration. {share}"))
            }
            UnsharedReason::SeveralBackEnds => Problem::new(
                why,
                format!("Configure the VM with one NUMA node and no DIMM. {share}"),
            ),
        });
        problem.map(|problem| problem.with_cost(SHARING_COSTS))
    }

    fn unanswered(&self, why: &str) -> Problem {
        let name = &self.record.spec.name;
        Problem::new(why, format!("See `yagura dmesg {name}`, and the daemon's log"))
    }

    /// The verdicts on running a tool, and on its mapping guest memory.
    async fn try_tool(&self, no_bpf: Option<Problem>, no_mapping: Option<Problem>) -> [Verdict; 2] {
        let has_mapped = match (no_bpf, self.managed) {
            (Some(problem), _) => Err(problem),
            (None, Some((daemon, vm))) => {
                trials::tool(daemon.yagura, vm).await.map_err(|why| self.unanswered(&why))
            }
            (None, None) => return [Verdict::Untried, Verdict::untried(no_mapping)],
        };
        // A tool falls back to copying if its ring is in hot-plugged memory. The next tool may
        // still be able to map its ring.
        let mapping =
            if matches!(has_mapped, Ok(true)) { Verdict::tried } else { Verdict::untried };
        [Verdict::tried(has_mapped.clone().err()), mapping(no_mapping.or(has_mapped.err()))]
    }

    /// During a switchover, no system call can be injected into QEMU. And if the daemon died during a
    /// trial, the next one could not tell a split VM's own userfaultfd from the new one.
    fn can_try_migration(&self) -> bool {
        self.record.migration.is_none() && self.record.split.is_none()
    }

    /// A security module may deny QEMU its userfaultfd.
    fn try_tracking(&self, ram_file: &Path, obstacle: Option<Problem>) -> Verdict {
        match obstacle.is_none() && self.can_try_migration() {
            true => block_in_place(|| trials::write_tracking(self.process, ram_file)),
            false => Verdict::untried(obstacle),
        }
    }

    /// A security module may deny a domain's QEMU the migration socket.
    async fn try_migration_socket(&self, obstacle: Option<Problem>) -> Verdict {
        if self.vmm.domain().is_none() || obstacle.is_some() || !self.can_try_migration() {
            return Verdict::untried(obstacle.filter(|_| self.vmm.domain().is_some()));
        }
        let failure = self.vmm.try_migration_socket().await.err();
        Verdict::tried(failure.map(|error| Problem::new(error, trials::SECURITY_RULES)))
    }

    async fn no_proxy(&self) -> Result<Option<Problem>, Error> {
        let name = &self.record.spec.name;
        let by_hand = "Copy the file that `yagura proxy-path` names into the guest, and run it \
            as root with --vsock --serial";
        let inventory = match self.vmm.domain() {
            Some(domain) => Some(domain.config().await.about(name)?),
            None => None,
        };
        let is_unlinked = self.record.spec.link.kind == LinkKind::None;
        let owner = self.record.adopted.as_ref().map(|adopted| &adopted.owner);
        let (remedy, cost) = match (inventory, owner) {
            (Some(inventory), _) if inventory.has_agent => {
                (format!("Run `yagura vm adopt {name} --proxy`"), None)
            }
            (Some(inventory), _) if is_unlinked && !inventory.has_serial_bus => (
                format!(
                    "With `virsh edit`, add {} to the domain's devices, and give the guest the \
                     user data that `yagura cloud-init` prints",
                    yagura_libvirt::LINK_XML
                ),
                Some("The VM must be shut down and started again"),
            ),
            (_, Some(Owner::Qmp(socket))) if is_unlinked => (
                format!(
                    "Run `yagura vm adopt {name} --qmp {} --link`. {by_hand}",
                    socket.display()
                ),
                None,
            ),
            (_, Some(_)) if is_unlinked => {
                (format!("Run `yagura vm adopt {name} --link`. {by_hand}"), None)
            }
            (_, None) if is_unlinked => (
                "Set [link] in the VM file".into(),
                Some("The VM must be shut down and started again"),
            ),
            _ => (by_hand.into(), None),
        };
        let why = match self.managed.and_then(|(_, vm)| vm.report().proxy) {
            _ if is_unlinked => "the VM has no link to a proxy".into(),
            Some(proxy) if proxy.connected => return Ok(None),
            Some(proxy) if proxy.problem() == NO_ANSWER => {
                return Ok(Some(self.unanswered(NO_ANSWER)));
            }
            Some(proxy) => proxy.problem().to_owned(),
            None => {
                return Ok(Some(Problem::new(
                    "the proxy can only be checked by a daemon that manages the VM",
                    "Start `yagura daemon`, and have it adopt the VM",
                )));
            }
        };
        Ok(Some(Problem { cost, ..Problem::new(why, remedy) }))
    }

    async fn examine(self, host: &Host, adoption: Option<Problem>) -> Result<Vec<Check>, Error> {
        let Self { record, process, vmm, .. } = self;
        let name = &record.spec.name;
        let opaque = record.spec.is_opaque().then(|| {
            Problem::new(
                "the host cannot read this VM, because its memory is opaque",
                "Use `yagura bpf` and `yagura trace`, which work through the proxy",
            )
        });
        let hint = self.managed.and_then(|(_, vm)| KernelHint::load(&vm.dir));
        let introspection = opaque.clone().map_or(self.ram.clone(), Err).and_then(|ram| {
            block_in_place(|| try_introspection(&ram, hint)).map_err(|error| {
                Problem::new(
                    error,
                    "Wait until the guest has booted. It must run Linux 5.10 or later with \
                     CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL",
                )
            })
        });
        let no_introspection = introspection.clone().err();
        let lockdown = introspection.unwrap_or(false).then(|| {
            Problem::new(
                "the guest's kernel runs with lockdown=confidentiality, which forbids tracing",
                "Boot the guest with lockdown=integrity",
            )
            .with_cost("The guest must reboot, and root in the guest can then read kernel memory")
        });
        let (no_proxy, unshared) = (self.no_proxy().await?, self.unshared());
        let no_bpf = lockdown.or(no_proxy.clone());
        let no_holds = if record.spec.hold == HoldBy::Memory { None } else { no_proxy };
        let emulated = (record.adopted.is_some() && record.accel == Accel::Tcg).then(|| {
            Problem::new(
                "the VM runs under an emulator that Yagura did not start, which cannot be \
                 told to reload repaired code",
                "Run the VM under KVM",
            )
        });

        let inventory = vmm.inventory(&record.spec).await.about(name)?;
        let qmp_only = record.adopted.as_ref().filter(|_| vmm.domain().is_none()).map(|_| {
            Problem::new(
                "the VM was adopted with --qmp, so Yagura cannot start its QEMU on the destination",
                "Run the VM under libvirt, or start it with `yagura vm start`",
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
        let blocked_by = |why| {
            Problem::new(why, "Remove that device or option from the VM")
                .with_cost("The VM may have to be shut down and started again")
        };
        let has_dimm =
            record.adopted.is_some() && !vmm.hotplugged_memory().await.about(name)?.is_empty();
        let method = Method::of(record, &file, &inventory, has_dimm)?;
        // QEMU tracks the writes itself if the pages come from its stream.
        let (tracking, no_file) = match method.is_streamed {
            true => (None, None),
            false => {
                let untrackable = ram_dir_problem(&file, 0, false, setting)
                    .or(host.ptrace.clone().or(host.tracking.clone()));
                (
                    Some(self.try_tracking(&file, untrackable)),
                    ram_dir_problem(&file, to_grow, false, setting),
                )
            }
        };
        let socket = self.try_migration_socket(host.ptrace.clone()).await;
        let no_migration = (opaque.clone().or(qmp_only).or(no_file))
            .or(method.migration_obstacle.map(blocked_by))
            .or(tracking.as_ref().and_then(Verdict::problem))
            .or(socket.problem().or(host.certificate.clone()));
        let no_split = method.split_obstacle.map(blocked_by).or(no_migration.clone());
        let [bpf, mapped] = self.try_tool(no_bpf, opaque.clone().or(unshared.clone())).await;
        let is_watched = self.managed.is_some_and(|(daemon, vm)| (daemon.is_watched)(vm));
        let watch = if is_watched { Verdict::tried } else { Verdict::untried };

        let adoption = record.adopted.as_ref().map(|_| ("adopt", Verdict::tried(adoption)));
        let socket = vmm.domain().map(|_| ("migration-socket", socket));
        let all = [
            ("ps", Verdict::tried(no_introspection.clone())),
            ("watch", watch(no_introspection.clone())),
            ("repair", Verdict::untried(no_introspection.clone().or(unshared).or(emulated))),
            ("bpf", bpf),
            ("bpf-mapped", mapped),
            ("sched", Verdict::untried(no_holds.or(no_introspection.filter(|_| opaque.is_none())))),
            ("migrate", Verdict::untried(no_migration)),
            ("split", Verdict::untried(no_split)),
            (WRITE_TRACKING, tracking.unwrap_or(Verdict::Untried)),
        ];
        let all = adoption.into_iter().chain(all).chain(socket);
        Ok(all.map(|(feature, verdict)| check(name, feature, verdict)).collect())
    }
}
