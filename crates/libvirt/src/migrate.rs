//! The five phases of libvirt's migration, driven as virsh would, but with each end talking to its own host.
//!
//! ```text
//! source   Begin                    Perform                    Confirm
//! other          Prepare (tunnel)            stream, Finish
//! ```
//!
//! The domain arrives paused. Until Finish, libvirt destroys it if our connection closes.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::rpc::{Connection, Procedure, remote};
use crate::xdr::Out;
use crate::{Domain, Error, Hypervisor, Listed, Result, Uri};

const BEGIN: Procedure = remote(302, "MigrateBegin");
const PREPARE_TUNNEL: Procedure = remote(304, "MigratePrepareTunnel");
const PERFORM: Procedure = remote(305, "MigratePerform");
const FINISH: Procedure = remote(306, "MigrateFinish");
const CONFIRM: Procedure = remote(307, "MigrateConfirm");

const TUNNELLED: u32 = 4;
/// Has Begin start the job, which otherwise Perform does.
const CHANGE_PROTECTION: u32 = 256;
/// Live, paused and "unsafe". The last turns off libvirt's guess, from the kind of file system, at whether
/// disks are shared. The caller must know better.
const FLAGS: u32 = 1 | 32 | 512;

/// All that the other host needs to make a domain ready.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Passport {
    pub name: String,
    pub xml: String,
    cookie: Vec<u8>,
    /// Unless it is transient.
    pub definition: Option<String>,
    #[serde(default)]
    pub autostart: bool,
}

impl Domain {
    /// Changes nothing. A migration that fails puts the domain back as it was at the last such call.
    pub async fn begin(&self) -> Result<Passport> {
        let (definition, autostart) = (self.definition().await?, self.has_autostart().await?);
        let mut answer = self.hypervisor.call(BEGIN, self.it().parameters(&[]).word(FLAGS)).await?;
        let (cookie, xml) = (answer.bytes()?, answer.text()?);
        Ok(Passport { name: self.listed.name.clone(), xml, cookie, definition, autostart })
    }

    /// Whom a socket must belong to for libvirt to reach it.
    pub async fn daemon_uid(&self) -> Result<u32> {
        Ok(self.hypervisor.connection().await?.uid)
    }

    /// Has QEMU write its stream to a socket. Afterwards the domain stands still. Cookies go in and out.
    /// `time` is how long our reading of the stream may take.
    pub async fn perform(&self, socket: &Path, cookie: &[u8], time: Duration) -> Result<Vec<u8>> {
        let uri = format!("unix://{}", socket.display());
        let arguments =
            self.it().word(0).parameters(&[("migrate_uri", &uri)]).bytes(cookie).word(FLAGS);
        // Beforehand, since libvirt goes on with it even if nobody waits for the answer.
        self.is_leaving.store(true, SeqCst);
        let answer = self.hypervisor.call(PERFORM.taking(time), arguments).await;
        self.is_leaving.fetch_and(!matches!(answer, Err(Error::Refused { .. })), SeqCst);
        answer?.bytes()
    }

    /// Does nothing unless the job that waits is ours. It may have gone with our connection.
    async fn confirm(&self, is_cancelled: bool) {
        if self.is_leaving.swap(false, SeqCst) {
            let arguments =
                self.it().parameters(&[]).bytes([]).word(FLAGS).word(is_cancelled.into());
            let _ = self.hypervisor.call(CONFIRM, arguments).await;
        }
    }

    pub async fn stay(&self) {
        self.confirm(true).await;
    }

    /// Stops it as the source of a migration that has succeeded. It may be repeated.
    ///
    /// After a plain destroy, libvirt gives shared disks back to their owner, and so takes them from the copy
    /// that runs on the other host. So without a job of ours to confirm, an empty one is begun.
    pub async fn stop_as_migrated(&self) -> Result<()> {
        self.confirm(false).await;
        let begin = self.it().parameters(&[]).word(FLAGS | CHANGE_PROTECTION);
        match self.hypervisor.call(BEGIN, begin).await {
            Ok(_) => self.is_leaving.store(true, SeqCst),
            // It has stopped, or is still arriving, in which case a destroy is safe.
            Err(Error::Refused { .. }) => {}
            Err(error) => return Err(error),
        }
        self.confirm(false).await;
        self.destroy().await
    }
}

/// A domain whose QEMU waits for its stream.
pub struct Arrival {
    connection: Connection,
    serial: u32,
    pub listed: Listed,
    /// For [`Domain::perform`].
    pub cookie: Vec<u8>,
}

impl Arrival {
    pub async fn prepare(uri: &Uri, passport: &Passport) -> Result<Self> {
        let (connection, _) = Connection::open(uri).await?;
        let arguments = Out::default().parameters(&[("destination_xml", &passport.xml)]);
        let (arguments, serial) =
            (arguments.bytes(&passport.cookie).word(FLAGS | TUNNELLED), connection.next_serial());
        let cookie = connection.call_as(serial, PREPARE_TUNNEL, arguments).await?.bytes()?;
        let listed = Hypervisor::new(uri.clone()).find(&passport.name).await?;
        Ok(Self { connection, serial, listed, cookie })
    }

    /// Returns once QEMU has loaded the stream, which may take `time`. `cookie` is from [`Domain::perform`].
    pub async fn finish(self, stream: &[u8], cookie: &[u8], time: Duration) -> Result<()> {
        let poured = self.connection.pour(self.serial, PREPARE_TUNNEL, stream).await;
        let arguments = Out::default().parameters(&[("destination_name", &self.listed.name)]);
        let arguments =
            arguments.bytes(cookie).word(FLAGS | TUNNELLED).word(poured.is_err().into());
        // Its complaint has QEMU's words.
        self.connection.call(FINISH.taking(time), arguments).await.and(poured)
    }
}
