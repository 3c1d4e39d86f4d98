//! `yagura setup`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use yagura_api::setup::Token;
use yagura_config::{Size, TimeSpan};
use yagura_daemon::setup::{self, Address, Options, Outcome};
use yagura_wire::text::printable;

use crate::output::{Format, format_duration, table};
use crate::store_server::MIN_CAPACITY;

/// A page store gets 25 minutes to save its pages, and as long to load them.
const SYSTEMCTL_TIMEOUT: Duration = Duration::from_secs(50 * 60);

#[derive(clap::Args)]
pub struct Args {
    /// Join the host whose `yagura setup` printed this token. With `-`, read the token from
    /// standard input, where other users cannot see it
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// Name by which the other hosts know this one [default: the name in its certificate, or else
    /// its host name]
    #[arg(long)]
    name: Option<String>,
    /// Address at which the other hosts reach this one [default: its address on the route between
    /// the first host and the joining host, with port 7471]
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    address: Option<Address>,
    /// Most RAM that this host's page store may use [default: a quarter of the host's RAM, but at
    /// most half of the free space in /var/lib, and at least 1GiB]
    #[arg(long, value_name = "SIZE")]
    store_capacity: Option<Size>,
    /// TCP port of this host's page store [default: 7472]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    store_port: Option<u16>,
    /// Offer no page store on this host
    #[arg(long, conflicts_with_all = ["store_capacity", "store_port"])]
    no_store: bool,
    /// How long the printed token lets hosts join
    #[arg(long, value_name = "TIME", default_value = "1h", conflicts_with = "join")]
    expires: TimeSpan,
    /// Config file of a daemon that is not the system's. No service is then started [default:
    /// /etc/yagura/daemon.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args, format: Format) -> Result<()> {
    let Args { join, name, address, store_capacity, store_port, no_store, expires, config } = args;
    let is_enough = store_capacity.is_none_or(|capacity| capacity.0 >= MIN_CAPACITY.0);
    ensure!(is_enough, "--store-capacity must be at least {MIN_CAPACITY}");
    let options = Options {
        config,
        join: join.as_deref().map(read_token).transpose()?,
        name,
        address,
        no_store,
        store_capacity,
        store_port,
        token_lifetime: expires.0,
    };
    let outcome = setup::run(&options)?;
    let has_units = ["/run/systemd/system", "/usr/lib/systemd/system/yagura.service"]
        .iter()
        .all(|path| Path::new(path).exists());
    let (to_start, warnings) = match options.config.is_none() && has_units {
        true => (Vec::new(), start_services(&outcome)?),
        false => (commands_to_start(&outcome, options.config.as_deref()), Vec::new()),
    };
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let token = outcome.token.as_ref();
    let json = json!({
        "name": outcome.name,
        "ca_host": outcome.ca_host,
        "hosts": outcome.names.hosts,
        "stores": stores(&outcome).collect::<std::collections::BTreeMap<_, _>>(),
        "token": token.map(Token::to_string),
        "token_expires": token.and_then(|token| Some(token.secret.as_ref()?.expires)),
        "unreached": outcome.unreached,
        "to_start": to_start,
        "warnings": warnings,
    });
    format.report(&json, describe(&outcome, &to_start, expires.0))
}

fn read_token(argument: &str) -> Result<Token> {
    let mut text = argument.to_owned();
    if argument == "-" {
        text.clear();
        io::stdin().take(yagura_wire::file::MAX_BYTES).read_to_string(&mut text).map_err(
            |error| {
                anyhow!(
                    "cannot read the token from standard input: {error}. Pipe it to this command"
                )
            },
        )?;
    }
    Ok(text.parse()?)
}

/// Returns warnings.
fn start_services(outcome: &Outcome) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if let Some(store) = &outcome.store {
        // Not `is-active`: a store that is loading its pages has the port, but is not active yet.
        let pid = systemctl("show --property=MainPID --value", "yagura-store")?;
        match store.start_verb(pid.trim() != "0") {
            Some(verb) => {
                systemctl("enable", "yagura-store")?;
                systemctl(verb, "yagura-store")?;
            }
            None => warnings.push(format!(
                "the unit yagura-store was left alone: another process, such as a store that was \
                 started by hand, listens on {}. If that is not this host's page store, run \
                 `yagura setup` again with another --store-port",
                store.listen
            )),
        }
    }
    // A restart would roll back the migrations that are in progress.
    if !outcome.daemon_listens() {
        systemctl("restart", "yagura")?;
    }
    Ok(warnings)
}

/// Returns its output.
fn systemctl(verb: &str, unit: &str) -> Result<String> {
    let output = crate::block_on(async {
        let mut command = tokio::process::Command::new("systemctl");
        command.args(verb.split(' ')).arg(unit).stdin(Stdio::null()).kill_on_drop(true);
        anyhow::Ok(tokio::time::timeout(SYSTEMCTL_TIMEOUT, command.output()).await??)
    });
    let why = match output {
        Ok(output) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).lines().take(1).collect(),
        Err(error) => error.to_string(),
    };
    Err(anyhow!(
        "`systemctl {verb} {unit}` failed: {}. Correct the cause, which `journalctl -u {unit}` \
         shows, and run `yagura setup` again",
        why.trim_end_matches('.')
    ))
}

/// What the operator has to start or restart, where systemd cannot.
fn commands_to_start(outcome: &Outcome, config: Option<&Path>) -> Vec<String> {
    let store = outcome.store.as_ref().filter(|store| store.is_changed || !outcome.store_listens());
    let store = store.map(|store| {
        format!(
            "yagura store serve --listen {} --capacity {} --identity {}",
            store.listen,
            store.capacity,
            store.certificate.display()
        )
    });
    let config = config.map(|file| format!(" --config {}", file.display())).unwrap_or_default();
    let daemon = (!outcome.daemon_listens()).then(|| format!("yagura daemon{config}"));
    store.into_iter().chain(daemon).collect()
}

fn stores(outcome: &Outcome) -> impl Iterator<Item = (String, String)> {
    let stores = outcome.names.stores.iter();
    stores.map(|(name, address)| (name.clone(), yagura_page_store::without_secrets(address)))
}

fn describe(outcome: &Outcome, to_start: &[String], lifetime: Duration) -> String {
    let mut lines = Vec::new();
    if let Some(file) = &outcome.new_ca {
        lines.push(format!("created a CA in {}", file.display()));
    }
    if outcome.has_new_revocations {
        lines.push("installed the CA's revocation list".into());
    }
    lines.push(match &outcome.store {
        Some(store) => format!(
            "{} is set up, with the page store {} of {}",
            outcome.name,
            store.name,
            store.capacity.parse().map_or(store.capacity.clone(), |size: Size| size.to_string())
        ),
        None => format!("{} is set up, without a page store", outcome.name),
    });
    let hosts = outcome.names.hosts.clone().into_iter().map(|it| (it, "host"));
    let all = hosts.chain(stores(outcome).map(|it| (it, "page store")));
    let rows = all.map(|((name, address), kind)| [&*name, kind, &address].map(printable));
    if outcome.names.hosts.keys().any(|name| *name != outcome.name) {
        lines.push(table([["NAME", "KIND", "ADDRESS"].map(String::from)].into_iter().chain(rows)));
    }
    for host in &outcome.unreached {
        let (host, ca_host) = (printable(host), printable(&outcome.ca_host));
        lines.push(format!(
            "{host} did not answer. It learns of this host when {ca_host} reaches it"
        ));
    }
    if !to_start.is_empty() {
        lines.push(format!("Start or restart these:\n  {}", to_start.join("\n  ")));
    }
    if let Some(token) = &outcome.token {
        lines.push(format!(
            "Run this on each other host within {}. Keep it secret: it gives root access to every \
             host.\n  yagura setup --join {token}",
            format_duration(lifetime.as_secs())
        ));
    }
    lines.join("\n")
}
