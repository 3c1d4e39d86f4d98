//! `yagura enrol` and `yagura revoke`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde_json::json;
use yagura_api::identity::{self, Register, Role};
use yagura_lab::Lab;

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Name of the host or page store to issue the certificate to
    name: String,
    /// Issue a page store's certificate, which allows neither receiving VMs nor connecting to other
    /// stores [default: a host's certificate]
    #[arg(long)]
    store: bool,
    /// File to write the private key and certificate to [default: NAME.pem]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// File with the CA's key and certificate. A new CA is created if the file does not exist
    /// [default: /etc/yagura/authority.pem, or the lab's CA if $YAGURA_LAB is set]
    #[arg(long, value_name = "FILE")]
    authority: Option<PathBuf>,
}

pub fn run(Args { name, store, out, authority }: Args, format: Format) -> Result<()> {
    let (authority, out) =
        (authority.unwrap_or_else(default_ca_file), out.unwrap_or(format!("{name}.pem").into()));
    let (role, install_path) = if store {
        (Role::Store, identity::SYSTEM_STORE)
    } else {
        (Role::Host, identity::SYSTEM_HOST)
    };
    let pem = identity::enrol(&authority, &name, role)?;
    identity::save(&out, &pem).map_err(|error| {
        anyhow!("cannot write {}: {error}. Name another file with --out.", out.display())
    })?;
    let mut text = format!("wrote {}, signed by the CA in {}", out.display(), authority.display());
    if out != std::path::Path::new(install_path) {
        text += &format!(". Install it on {name} as {install_path}");
    }
    format.report(&json!({ "name": name, "path": out, "authority": authority }), text)
}

#[derive(clap::Args)]
pub struct Revoke {
    /// Name of the host or page store, as given to `yagura enrol` or shown by `yagura setup`
    name: String,
    /// Revoke all but the newest certificate issued to NAME, as after a renewal [default: revoke
    /// all]
    #[arg(long)]
    older: bool,
    /// File with the CA's key and certificate [default: /etc/yagura/authority.pem, or the lab's CA
    /// if $YAGURA_LAB is set]
    #[arg(long, value_name = "FILE")]
    authority: Option<PathBuf>,
}

pub fn revoke(Revoke { name, older, authority }: Revoke, format: Format) -> Result<()> {
    let authority = authority.unwrap_or_else(default_ca_file);
    let (list, count) = identity::revoke(&authority, &name, older)?;
    let mut text = format!(
        "certificates revoked: {count}. Run `yagura setup` on every host that has joined. Copy {} \
         to every other host and page store, into the directory of its certificate file",
        list.display()
    );
    let store = yagura_daemon::setup::store_name(&name);
    if !older && Register::read(&authority).is_ok_and(|register| register.has_valid(&store)) {
        text += &format!("\nTo lock out the page store of {name} too, run `yagura revoke {store}`");
    }
    format.report(&json!({ "name": name, "revoked": count, "path": list }), text)
}

fn default_ca_file() -> PathBuf {
    Lab::from_env().map_or(identity::SYSTEM_CA.into(), |lab| lab.ca_file())
}
