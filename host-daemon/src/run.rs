//! The daemon's main function.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use yagura_api::control_server::ControlServer;
use yagura_wire::endpoints::{CONTROL_SOCKET, STATE_LOCK, TOOL_SOCKET};

use crate::api::daemon::Daemon;
use crate::api::{metrics, peer_listener, service, sockets, tool_socket};
use crate::features::tools::standing;
use crate::host::commands::Commands;
use crate::host::config::Config;
use crate::host::error::Error;
use crate::host::state_lock::{MAX_KEEPER_TIME, lock_file};
use crate::host::systemd;
use crate::keeper;
use crate::vm::{adopt, shutdown};

/// Runs until SIGTERM or SIGINT, and reloads its config on SIGHUP. VMs keep running afterwards,
/// unless the host is shutting down. The process must then exit.
///
/// `keeper` is a command that calls [`crate::run_keeper`] with the one argument that is added to it.
pub async fn run(
    config: Config,
    keeper: std::process::Command,
    commands: Commands,
) -> Result<(), Error> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Serve)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Serve)?;
    let mut hangup = signal(SignalKind::hangup()).map_err(Error::Serve)?;
    let operators = config.group_id()?;
    config.make_dirs()?;
    let _run_lock = lock_file(&config.run_dir.join("run.lock"), Duration::ZERO).await?;
    let state_lock = lock_file(&config.state_dir.join(STATE_LOCK), 2 * MAX_KEEPER_TIME).await?;
    // Keep both until the process exits: a job's thread can still commit a migration after this
    // function has returned.
    std::mem::forget((state_lock, keeper::start(keeper, &config.state_dir).map_err(Error::Serve)?));
    // Each attached tool needs four file descriptors.
    raise_file_limit();
    yagura_migration::return_large_buffers();

    let config = Arc::new(config);
    let peer_listener = config
        .listen
        .as_ref()
        .map(|address| peer_listener::PeerListener::open(&config, address))
        .transpose()?;
    let daemon = Arc::new(Daemon::recover(config.clone(), &commands).await?);
    let registry = &daemon.registry;
    peer_listener.map(|listener| listener.serve(daemon.clone())).transpose()?;
    tokio::spawn(adopt::follow::follow(registry.clone()));
    let (tools, tool_file) = sockets::listen(&config, TOOL_SOCKET)?;
    let (control, control_file) = sockets::listen(&config, CONTROL_SOCKET)?;
    config.metrics.clone().map(|address| tokio::spawn(metrics::serve(address, daemon.clone())));
    tracing::info!(run_dir = %config.run_dir.display(), "ready");
    systemd::ready();
    // The probe shows that tasks are still scheduled and that the registry is not deadlocked. No
    // guest or store can block it.
    let (runtime, probed) = (Handle::current(), registry.clone());
    systemd::feed_watchdog(move || {
        let registry = probed.clone();
        let _ = runtime.block_on(runtime.spawn(async move { registry.records() }));
    });

    let service = ControlServer::new(service::Service(daemon.clone()));
    let incoming = UnixListenerStream::new(control)
        .map(|socket| sockets::AuthenticatedStream::new(socket?, operators));
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(&config, [&tool_file, &control_file]);
        }
    };
    tokio::select! {
        served = tonic::transport::Server::builder().serve_with_incoming(service, incoming) => {
            served.map_err(|error| Error::Serve(std::io::Error::other(error)))?;
        }
        () = tool_socket::serve(tools, daemon.clone(), operators) => {}
        never = standing::run(registry, &daemon.tools, daemon.yagura) => match never {},
        () = reloads => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    systemd::stopping();
    daemon.tools.save();
    match systemd::is_shutting_down().await {
        true => shutdown::stop_guests(registry).await,
        false => tracing::info!("stopping; VMs keep running"),
    }
    registry.detach_all().await;
    Ok(())
}

fn reload(config: &Config, sockets: [&sockets::SocketFile; 2]) {
    let fixed = match config.reload() {
        Ok(fixed) => fixed,
        Err(error) => {
            return tracing::error!(%error, "cannot reload; keeping the config unchanged. Correct the config, and reload again");
        }
    };
    if let Err(error) = sockets.into_iter().try_for_each(|socket| socket.apply_grants(config)) {
        tracing::error!(%error, "cannot apply the new grants to the sockets. Correct the cause, and reload again");
    }
    if !fixed.is_empty() {
        tracing::warn!(
            keys = fixed.join(", "),
            "some changed keys only take effect after a restart of the daemon"
        );
    }
    tracing::info!("reloaded the config");
}

/// Raises the soft limit on open files to the hard limit.
pub fn raise_file_limit() {
    let max = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max });
}
