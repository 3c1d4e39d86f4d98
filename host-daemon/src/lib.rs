//! The daemon: a registry of VMs, the control API, the socket that shims attach to, and the port
//! on which VMs arrive from other hosts.
//!
//! Nothing that a VM needs lives only here. QEMU runs detached, and what is needed to find it again
//! is on disk before it starts.
#![forbid(unsafe_code)]

mod access;
mod adopt;
mod clocks;
mod config;
mod console;
mod deliver;
mod doctor;
mod drain;
mod error;
mod jobs;
mod keeper;
mod kept;
mod launch;
mod lease;
mod loans;
mod metrics;
mod moves;
mod paging;
mod port;
mod preflight;
mod record;
mod registry;
mod sched;
mod service;
mod shutdown;
pub mod sight;
mod sockets;
mod stored;
mod stores;
pub mod systemd;
mod tools;
mod users;
mod viewer;
mod vm;
mod watch;

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use yagura_api::control_server::ControlServer;
use yagura_wire::places::{CONTROL_SOCKET, TOOL_SOCKET};

pub use config::Config;
pub use doctor::doctor;
use error::Context;
pub use error::Error;
pub use keeper::keep;
use registry::Registry;
pub use sched::MeterCommand;
pub use watch::MonitorCommand;

/// The `yagura` command, of this very build.
pub type Ourselves = fn() -> Command;

/// Runs until SIGTERM or SIGINT, and reloads its config on SIGHUP. VMs keep running afterwards, unless the host is
/// shutting down. The process must then exit.
///
/// `keeper` is a command that calls [`keep`] with the one argument that is added to it.
pub async fn run(
    config: Config,
    keeper: Command,
    meter: MeterCommand,
    monitor: MonitorCommand,
    ours: Ourselves,
) -> Result<(), Error> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Serve)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Serve)?;
    let mut hangup = signal(SignalKind::hangup()).map_err(Error::Serve)?;
    let operators = config.group_id()?;
    config.make_dirs()?;
    let _run_lock = claim(&config.run_dir.join("run.lock"), Duration::ZERO).await?;
    let state_lock = claim(&config.state_dir.join(keeper::STATE_LOCK), 2 * keeper::TURN).await?;
    // Until the process ends: a job's thread can still commit a migration after this has returned.
    std::mem::forget((state_lock, keeper::start(keeper, &config.state_dir).map_err(Error::Serve)?));
    // Each attached tool takes four.
    raise_file_limit();
    yagura_migration::return_large_buffers();

    let config = Arc::new(config);
    let port =
        config.listen.as_ref().map(|address| port::Port::open(&config, address)).transpose()?;
    let registry = Registry::recover(config.clone(), meter, monitor, ours).await?;
    port.map(|port| port.serve(registry.clone())).transpose()?;
    tokio::spawn(adopt::follow::follow(registry.clone()));
    let (tools, tool_file) = sockets::listen(&config, TOOL_SOCKET)?;
    let (control, control_file) = sockets::listen(&config, CONTROL_SOCKET)?;
    config.metrics.clone().map(|address| tokio::spawn(metrics::serve(address, registry.clone())));
    tracing::info!(run_dir = %config.run_dir.display(), "ready");
    systemd::ready();
    // It shows that tasks still get their turn, and that the registry is not stuck. No guest or store has a say.
    let (runtime, probed) = (Handle::current(), registry.clone());
    systemd::feed_watchdog(move || {
        let registry = probed.clone();
        let _ = runtime.block_on(runtime.spawn(async move { registry.records() }));
    });

    let service = ControlServer::new(service::Service(registry.clone()));
    let incoming =
        UnixListenerStream::new(control).map(|socket| sockets::Known::new(socket?, operators));
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(&config, [&tool_file, &control_file]);
        }
    };
    tokio::select! {
        served = tonic::transport::Server::builder().serve_with_incoming(service, incoming) => {
            served.map_err(|error| Error::Serve(std::io::Error::other(error)))?;
        }
        () = lease::serve(tools, registry.clone(), operators) => {}
        never = tools::tend(&registry) => match never {},
        () = reloads => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    systemd::stopping();
    registry.tools.save();
    match systemd::is_shutting_down().await {
        true => shutdown::stop_guests(&registry).await,
        false => tracing::info!("stopping; VMs keep running"),
    }
    registry.leave().await;
    Ok(())
}

fn reload(config: &Config, sockets: [&sockets::SocketFile; 2]) {
    let fixed = match config.reload() {
        Ok(fixed) => fixed,
        Err(error) => return tracing::error!(%error, "keeping the config as it was"),
    };
    if let Err(error) = sockets.into_iter().try_for_each(|socket| socket.open_to_grants(config)) {
        tracing::error!(%error, "new grants do not count");
    }
    if !fixed.is_empty() {
        tracing::warn!(keys = fixed.join(", "), "some changes take a restart");
    }
    tracing::info!("reloaded the config");
}

/// Lets this process have as many descriptors as it may.
pub fn raise_file_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Keeps a second daemon away.
async fn claim(path: &Path, patience: Duration) -> Result<File, Error> {
    let (file, deadline) = (File::create(path).at(path)?, Instant::now() + patience);
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return Err(Error::AlreadyServed(path.into()));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(file)
}

/// For threads that have entered the runtime, and are not its own.
fn block_on<F: Future>(future: F) -> F::Output {
    Handle::current().block_on(future)
}

/// No invariant here spans a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
