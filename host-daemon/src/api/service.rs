//! The control API, as thin calls into the registry and the features.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{block_in_place, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use yagura_api::control_server::Control;
use yagura_api::*;
use yagura_vmm::spec::VmSpec;

use super::{console, migrate};
use crate::api::access::Caller;
use crate::api::daemon::Daemon;
use crate::features::doctor::{self, RunningDaemon};
use crate::features::migration::{self, evacuation, keep, stores};
use crate::features::scheduling::Applied;
use crate::features::tools::clocks;
use crate::features::{inspect, watch};
use crate::host::error::Error;
use crate::host::grants::Level;
use crate::host::users::Role;
use crate::vm::{adopt, instance};

pub struct Service(pub Arc<Daemon>);

type Reply<T> = Result<Response<T>, Status>;

/// Runs `work` to its end even if the client goes away.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Status> {
    Ok(tokio::spawn(work).await.map_err(Error::from)??)
}

/// Splits a request into its caller and its message. It is the only way to get the message, so no
/// request runs without a known caller.
fn caller_and_message<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((
        extensions.remove().ok_or_else(|| Status::unauthenticated("cannot identify the caller"))?,
        message,
    ))
}

impl Service {
    fn can_see(&self, caller: &Caller, vm: &str) -> bool {
        caller.may(&self.0.config, Level::ReadOnly, vm)
    }

    fn vm_to_read(&self, caller: &Caller, vm: &str) -> Result<Arc<instance::Vm>, Error> {
        caller.authorize_read(&self.0.config, vm).and_then(|()| self.0.registry.live(vm))
    }

    fn vm_to_change(
        &self,
        caller: &Caller,
        vm: &str,
        what: &str,
    ) -> Result<Arc<instance::Vm>, Error> {
        caller.authorize_change(&self.0.config, vm, what).and_then(|()| self.0.registry.live(vm))
    }

    async fn policy(&self, caller: &Caller, all: bool) -> Reply<SchedStatus> {
        let mut status = self.0.scheduler.status(&self.0.registry.all_live(), all).await?;
        status.processes.retain(|process| self.can_see(caller, &process.vm));
        status
            .problems
            .retain(|problem| self.can_see(caller, problem.split(':').next().unwrap_or_default()));
        status.failure.take_if(|_| !caller.is_operator);
        Ok(status.into())
    }
}

#[tonic::async_trait]
impl Control for Service {
    async fn start_vm(&self, request: Request<StartVmRequest>) -> Reply<Vm> {
        let (caller, StartVmRequest { path, contents }) = caller_and_message(request)?;
        caller.authorize_operator(None, &format!("vm start {path}"))?;
        if !Path::new(&path).is_absolute() {
            return Err(Status::invalid_argument("the VM file's path must be absolute"));
        }
        let spec = VmSpec::parse(path.as_ref(), &contents).map_err(Error::File)?;
        let daemon = self.0.clone();
        let start = async move {
            let Daemon { registry, migrations, .. } = &*daemon;
            let admit = || migrations.admissions.admit(registry, &spec.name, spec.memory_bytes());
            let _admission = block_in_place(admit)?;
            registry.clone().start(spec, None).await
        };
        Ok(detached(start).await?.report().into())
    }

    async fn list_vms(&self, request: Request<ListVmsRequest>) -> Reply<ListVmsResponse> {
        let ((caller, _), mut vms) = (caller_and_message(request)?, self.0.registry.list());
        vms.retain(|vm| self.can_see(&caller, &vm.name));
        Ok(ListVmsResponse { vms }.into())
    }

    async fn show_vm(&self, request: Request<ShowVmRequest>) -> Reply<Vm> {
        let (caller, ShowVmRequest { name }) = caller_and_message(request)?;
        caller.authorize_read(&self.0.config, &name)?;
        Ok(self.0.registry.show(&name)?.into())
    }

    async fn list_tools(&self, request: Request<ListToolsRequest>) -> Reply<ListToolsResponse> {
        let ((caller, _), mut tools) =
            (caller_and_message(request)?, self.0.tools.report(&self.0.registry));
        tools.retain(|tool| self.can_see(&caller, &tool.vm));
        Ok(ListToolsResponse { tools }.into())
    }

    async fn stop_vm(&self, request: Request<StopVmRequest>) -> Reply<StopVmResponse> {
        let (caller, StopVmRequest { name, grace_ms }) = caller_and_message(request)?;
        caller.authorize_change(&self.0.config, &name, "vm stop")?;
        let stop = self.0.registry.clone().stop(name, Duration::from_millis(grace_ms.into()));
        Ok(StopVmResponse { forced: detached(stop).await? }.into())
    }

    async fn adopt_vm(&self, request: Request<AdoptVmRequest>) -> Reply<AdoptVmResponse> {
        let (caller, request) = caller_and_message(request)?;
        caller.authorize_operator(request.name.as_deref(), "vm adopt")?;
        let adoptions = detached(adopt::handle_request(self.0.registry.clone(), request)).await?;
        Ok(AdoptVmResponse { adoptions }.into())
    }

    async fn forget_vm(&self, request: Request<ForgetVmRequest>) -> Reply<ForgetVmResponse> {
        let (caller, ForgetVmRequest { name }) = caller_and_message(request)?;
        caller.authorize_operator(Some(&name), "vm forget")?;
        let warnings = detached(adopt::forget(self.0.registry.clone(), name)).await?;
        Ok(ForgetVmResponse { warnings }.into())
    }

    async fn doctor(&self, request: Request<DoctorRequest>) -> Reply<DoctorResponse> {
        let (caller, DoctorRequest { name }) = caller_and_message(request)?;
        caller.require_operator("doctor")?;
        let daemon = RunningDaemon {
            registry: &self.0.registry,
            yagura: self.0.yagura,
            is_watched: |vm| vm.subscriber::<watch::Watch>().report().state == "watching",
        };
        let checks = doctor::examine(&self.0.config, Some(daemon), name.as_deref()).await?;
        Ok(DoctorResponse { checks }.into())
    }

    async fn await_proxy(&self, request: Request<AwaitProxyRequest>) -> Reply<Proxy> {
        let (caller, AwaitProxyRequest { name, timeout_ms, clocks, for_tool }) =
            caller_and_message(request)?;
        // Only a refusal is audited here. An allowed tool is audited when it attaches.
        if for_tool && !caller.may(&self.0.config, Level::Full, &name) {
            caller.authorize_change(
                &self.0.config,
                &name,
                &format!("run {}", caller.command_line()),
            )?;
        }
        let time_limit = match timeout_ms {
            0 => self.0.config.proxy_timeout.get().0,
            ms => Duration::from_millis(ms.into()),
        };
        let vm = self.vm_to_read(&caller, &name)?;
        let link = vm.wait_for_proxy(time_limit).await?;
        let clocks = match clocks {
            true => tokio::time::timeout(time_limit, clocks::compare(link)).await.ok().flatten(),
            false => None,
        };
        let tool_user_id = Some(self.0.config.user_id(&name, Role::Tool)?);
        Ok(Proxy { clocks, tool_user_id, ..vm.report().proxy.unwrap_or_default() }.into())
    }

    async fn list_processes(
        &self,
        request: Request<ListProcessesRequest>,
    ) -> Reply<ListProcessesResponse> {
        let list = |name: String| {
            let daemon = self.0.clone();
            tokio::spawn(async move {
                let vm = daemon.registry.live(&name)?;
                let mut processes = vm
                    .introspector
                    .query(move |os, deadline| inspect::processes(&name, os, deadline))
                    .await?;
                daemon.scheduler.mark_held(&vm, &mut processes).await.map(|()| processes)
            })
        };
        let (caller, ListProcessesRequest { name: only }) = caller_and_message(request)?;
        only.iter().try_for_each(|name| caller.authorize_read(&self.0.config, name))?;
        let mut response = ListProcessesResponse::default();
        let is_here = |vm: &Vm| {
            vm.qemu_pid.is_some() && vm.state != "arriving" && self.can_see(&caller, &vm.name)
        };
        let all = || self.0.registry.list().into_iter().filter(is_here).map(|vm| list(vm.name));
        // All at once, so that one slow guest costs one deadline.
        let lists: Vec<_> = only.clone().map_or_else(|| all().collect(), |name| vec![list(name)]);
        for listed in lists {
            match listed.await.map_err(Error::from)? {
                Ok(processes) => response.processes.extend(processes),
                Err(error) if only.is_some() => return Err(error.into()),
                Err(error) => response.problems.push(error.to_string()),
            }
        }
        Ok(response.into())
    }

    async fn show_memory(&self, request: Request<ShowMemoryRequest>) -> Reply<Memory> {
        let (caller, ShowMemoryRequest { name }) = caller_and_message(request)?;
        let vm = self.vm_to_read(&caller, &name)?;
        Ok(vm.introspector.query(inspect::memory).await?.into())
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<Log> {
        let (caller, ReadLogRequest { name }) = caller_and_message(request)?;
        let vm = self.vm_to_read(&caller, &name)?;
        Ok(vm.introspector.query(inspect::log).await?.into())
    }

    async fn resolve(&self, request: Request<ResolveRequest>) -> Reply<ResolveResponse> {
        let ((caller, ResolveRequest { name, keep }), migrations) =
            (caller_and_message(request)?, self.0.migrations.clone());
        caller.authorize_operator(
            Some(&name),
            if keep { "vm resolve --keep" } else { "vm resolve --discard" },
        )?;
        spawn_blocking(move || migrations.resolve(&name, keep)).await.map_err(Error::from)??;
        Ok(ResolveResponse {}.into())
    }

    async fn list_stores(&self, request: Request<ListStoresRequest>) -> Reply<ListStoresResponse> {
        caller_and_message(request)?.0.require_operator("store list")?;
        let registry = self.0.registry.clone();
        let stores = spawn_blocking(move || stores::list(&registry)).await.map_err(Error::from)?;
        Ok(ListStoresResponse { stores }.into())
    }

    async fn add_store(&self, request: Request<AddStoreRequest>) -> Reply<Job> {
        let ((caller, AddStoreRequest { name, store, replicas }), registry) =
            (caller_and_message(request)?, self.0.registry.clone());
        caller.authorize_operator(
            Some(&name),
            &format!("store add {}", registry.config.store_name(&store)),
        )?;
        let (vm, address) = (registry.live(&name)?, registry.config.store_address(&store)?);
        let job = Job {
            kind: "add-store".into(),
            vm: name,
            to: Some(registry.config.store_name(&address)),
            ..Job::default()
        };
        Ok(self
            .0
            .registry
            .jobs
            .start(job, move |progress| stores::add(&registry, &vm, &address, replicas, progress))?
            .into())
    }

    async fn drain_store(&self, request: Request<DrainStoreRequest>) -> Reply<ListJobsResponse> {
        let (caller, DrainStoreRequest { store, replicas }) = caller_and_message(request)?;
        caller.authorize_operator(
            None,
            &format!("store drain {}", self.0.config.store_name(&store)),
        )?;
        Ok(ListJobsResponse { jobs: stores::drain_all(&self.0.registry, &store, replicas)? }.into())
    }

    async fn start_watch(&self, request: Request<StartWatchRequest>) -> Reply<Watch> {
        let (caller, request) = caller_and_message(request)?;
        let what = format!(
            "watch start --on-anomaly {}",
            request.on_anomaly.as_deref().unwrap_or("report")
        );
        let is_unrestricted = request.isolation() != "thread" && request.budget_percent.is_none();
        if !is_unrestricted {
            caller.restrict_to_operator(
                &request.name,
                &what,
                "with --isolation thread or --budget",
            )?;
        }
        let vm = self.vm_to_change(&caller, &request.name, &what)?;
        Ok(detached(watch::Watch::start(vm, request, caller.uid)).await?.into())
    }

    async fn show_watch(&self, request: Request<WatchRequest>) -> Reply<Watch> {
        let (caller, WatchRequest { name }) = caller_and_message(request)?;
        let vm = self.vm_to_read(&caller, &name)?;
        Ok(vm.subscriber::<watch::Watch>().report().into())
    }

    async fn stop_watch(&self, request: Request<WatchRequest>) -> Reply<Watch> {
        let (caller, WatchRequest { name }) = caller_and_message(request)?;
        let vm = self.vm_to_change(&caller, &name, "watch stop")?;
        Ok(detached(async move { vm.subscriber::<watch::Watch>().stop().await }).await?.into())
    }

    async fn drill_watch(&self, request: Request<DrillWatchRequest>) -> Reply<Watch> {
        let (caller, DrillWatchRequest { name, drill }) = caller_and_message(request)?;
        caller.authorize_operator(Some(&name), &format!("watch drill {drill}"))?;
        let vm = self.0.registry.live(&name)?;
        Ok(vm.subscriber::<watch::Watch>().drill(&drill)?.into())
    }

    async fn migrate(&self, request: Request<MigrateRequest>) -> Reply<Job> {
        let (caller, request) = caller_and_message(request)?;
        Ok(detached(migrate::start(self.0.clone(), caller, request)).await?.into())
    }

    async fn plan_evacuation(&self, request: Request<PlanEvacuationRequest>) -> Reply<Evacuation> {
        let (caller, request) = caller_and_message(request)?;
        let dry_run = if request.dry_run { " --dry-run" } else { "" };
        caller.authorize_operator(
            None,
            &format!("evacuate --to {}{dry_run}", request.to.join(" ")),
        )?;
        Ok(evacuation::plan(&self.0.registry, request).await?.into())
    }

    async fn list_running_vms(
        &self,
        request: Request<ListRunningVmsRequest>,
    ) -> Reply<ListRunningVmsResponse> {
        caller_and_message(request)?.0.require_operator("evacuate")?;
        Ok(evacuation::remaining(&self.0.registry).await.into())
    }

    async fn set_keep(&self, request: Request<SetKeepRequest>) -> Reply<Job> {
        let (caller, SetKeepRequest { name, keep }) = caller_and_message(request)?;
        let keep = keep.ok_or_else(|| Status::invalid_argument("the request has no new limit"))?;
        let what = match keep {
            set_keep_request::Keep::KeepBytes(bytes) => format!("keep {bytes}"),
            set_keep_request::Keep::KeepPercent(percent) => format!("keep {percent}%"),
        };
        Ok(keep::start(&self.0.migrations, self.vm_to_change(&caller, &name, &what)?, keep)?.into())
    }

    async fn unsplit(&self, request: Request<UnsplitRequest>) -> Reply<Job> {
        let (caller, UnsplitRequest { name }) = caller_and_message(request)?;
        let (vm, host) = (self.vm_to_change(&caller, &name, "unsplit")?, self.0.migrations.clone());
        let job = Job { kind: "unsplit".into(), vm: vm.name().into(), ..Job::default() };
        Ok(self
            .0
            .registry
            .jobs
            .start(job, move |progress| migration::unsplit(&host, &vm, progress))?
            .into())
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let ((caller, _), mut jobs) = (caller_and_message(request)?, self.0.registry.jobs.list());
        jobs.retain(|job| self.can_see(&caller, &job.vm));
        Ok(ListJobsResponse { jobs }.into())
    }

    async fn await_job(&self, request: Request<AwaitJobRequest>) -> Reply<Job> {
        let (caller, AwaitJobRequest { id, timeout_ms }) = caller_and_message(request)?;
        if !self.can_see(&caller, &self.0.registry.jobs.vm_of(id)?) {
            return Err(Error::UnknownJob(id).into());
        }
        Ok(self.0.registry.jobs.wait(id, Duration::from_millis(timeout_ms.into())).await?.into())
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<Job> {
        let (caller, CancelJobRequest { id }) = caller_and_message(request)?;
        let vm = Some(self.0.registry.jobs.vm_of(id)?).filter(|vm| self.can_see(&caller, vm));
        caller.authorize_change(
            &self.0.config,
            &vm.ok_or(Error::UnknownJob(id))?,
            &format!("job cancel {id}"),
        )?;
        Ok(self.0.registry.jobs.cancel(id)?.into())
    }

    async fn apply_policy(&self, request: Request<ApplyPolicyRequest>) -> Reply<SchedStatus> {
        let (caller, ApplyPolicyRequest { path, contents, dry_run }) = caller_and_message(request)?;
        caller.authorize_operator(None, &format!("sched apply {path}"))?;
        let contents = yagura_config::text(&path, &contents).map_err(Error::File)?.into();
        self.0.scheduler.apply(Applied { path: path.into(), contents, dry_run }).await?;
        self.policy(&caller, false).await
    }

    async fn show_policy(&self, request: Request<SchedStatusRequest>) -> Reply<SchedStatus> {
        let (caller, SchedStatusRequest { all }) = caller_and_message(request)?;
        self.policy(&caller, all).await
    }

    async fn clear_policy(&self, request: Request<ClearPolicyRequest>) -> Reply<SchedStatus> {
        let (caller, _) = caller_and_message(request)?;
        caller.authorize_operator(None, "sched clear")?;
        self.0.scheduler.clear(self.0.registry.all_live()).await?;
        self.policy(&caller, false).await
    }

    async fn hold(&self, request: Request<HoldRequest>) -> Reply<HoldResponse> {
        let ((caller, HoldRequest { name, process, release }), scheduler) =
            (caller_and_message(request)?, self.0.scheduler.clone());
        let what = format!("{} {process}", if release { "release" } else { "hold" });
        let (vm, held) = (self.vm_to_change(&caller, &name, &what)?, !release);
        let changed =
            detached(async move { scheduler.set_manual_hold(&vm, &process, held).await }).await?;
        let processes = changed.into_iter().map(|one| Scheduled {
            vm: name.clone(),
            pid: one.id.pid,
            name: one.name,
            cpu_ns: 0,
            held,
            by_hand: held,
        });
        Ok(HoldResponse { processes: processes.collect() }.into())
    }

    type ConsoleStream = ReceiverStream<Result<ConsoleOutput, Status>>;

    async fn console(
        &self,
        request: Request<Streaming<ConsoleInput>>,
    ) -> Reply<Self::ConsoleStream> {
        let (caller, input) = caller_and_message(request)?;
        Ok(ReceiverStream::new(console::serve(self.0.registry.clone(), caller, input).await?)
            .into())
    }
}
