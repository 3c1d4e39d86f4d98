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
/// Has Begin start libvirt's job, which keeps saves, snapshots and hot-plugs waiting until Confirm.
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
    /// Changes nothing.
    pub async fn begin(&self) -> Result<Passport> {
        let (definition, autostart) = (self.definition().await?, self.has_autostart().await?);
        let mut answer = self.hypervisor.call(BEGIN, self.it().parameters(&[]).word(FLAGS)).await?;
        let (cookie, xml) = (answer.bytes()?, answer.text()?);
        Ok(Passport { name: self.listed.name.clone(), xml, cookie, definition, autostart })
    }

    /// Starts the job that [`Self::stay`] or [`Self::stop_as_migrated`] ends, and returns the domain's XML.
    /// A migration that fails puts the domain back as it is now.
    pub async fn begin_job(&self) -> Result<String> {
        let arguments = self.it().parameters(&[]).word(FLAGS | CHANGE_PROTECTION);
        // Beforehand, since libvirt goes on with it even if nobody waits for the answer.
        self.is_leaving.store(true, SeqCst);
        let answer = self.hypervisor.call(BEGIN, arguments).await;
        self.is_leaving.fetch_and(!matches!(answer, Err(Error::Refused { .. })), SeqCst);
        let mut answer = answer?;
        answer.bytes().and(answer.text())
    }

    /// Whom a socket must belong to for libvirt to reach it.
    pub async fn daemon_uid(&self) -> Result<u32> {
        Ok(self.hypervisor.connection().await?.uid)
    }

    /// Has QEMU write its stream to a socket. Afterwards the domain stands still. Cookies go in and out.
    /// `time` is how long our reading of the stream may take.
    pub async fn perform(&self, socket: &Path, cookie: &[u8], time: Duration) -> Result<Vec<u8>> {
        let uri = format!("unix://{}", socket.display());
        let arguments = self.it().word(0).parameters(&[("migrate_uri", &uri)]).bytes(cookie);
        let arguments = arguments.word(FLAGS | CHANGE_PROTECTION);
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
        match self.begin_job().await {
            // If refused, it has stopped, or is still arriving, in which case a destroy is safe.
            Ok(_) | Err(Error::Refused { .. }) => {}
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
    /// Has libvirt start the QEMU. One that is ready only after `timeout` is destroyed then.
    pub async fn prepare(uri: &Uri, passport: &Passport, timeout: Duration) -> Result<Self> {
        let (connection, _) = Connection::open(uri).await?;
        let arguments = Out::default().parameters(&[("destination_xml", &passport.xml)]);
        let (arguments, serial) =
            (arguments.bytes(&passport.cookie).word(FLAGS | TUNNELLED), connection.next_serial());
        // If we hung up before the answer, libvirt would keep that QEMU for good.
        let call = tokio::spawn(async move {
            let answer =
                connection.call_as(serial, PREPARE_TUNNEL.taking(Duration::MAX), arguments);
            (answer.await, connection)
        });
        let ended = tokio::time::timeout(timeout, call).await;
        let ended = ended.map_err(|_| Error::Timeout(PREPARE_TUNNEL.1, timeout))?;
        let (answer, connection) = ended.map_err(|_| Error::Closed)?;
        let cookie = answer?.bytes()?;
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

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{UnixListener, UnixStream};

    use super::*;

    /// Reads a call, and returns an answer to it that is all zeros.
    async fn next_call(client: &mut UnixStream) -> Vec<u8> {
        let mut packet = vec![0; client.read_u32().await.unwrap() as usize - 4];
        client.read_exact(&mut packet).await.unwrap();
        [&32u32.to_be_bytes(), &packet[..12], &1u32.to_be_bytes(), &packet[16..20], &[0; 8]]
            .concat()
    }

    #[tokio::test]
    async fn after_a_timeout_we_hang_up_only_once_libvirt_has_started_the_qemu() {
        let dir = tempfile::tempdir().unwrap();
        let uri = format!("qemu:///system?socket={}/libvirt", dir.path().display());
        let uri = Uri::try_from(uri).unwrap();
        let listener = UnixListener::bind(uri.socket()).unwrap();
        let libvirt = async {
            let mut client = listener.accept().await.unwrap().0;
            for _auth_list_and_open in 0..2 {
                let answer = next_call(&mut client).await;
                client.write_all(&answer).await.unwrap();
            }
            (next_call(&mut client).await, client)
        };
        let passport = serde_json::from_str(r#"{"name":"db","xml":"","cookie":[]}"#).unwrap();
        let moment = Duration::from_millis(100);
        let (arrival, (late_answer, mut client)) =
            tokio::join!(Arrival::prepare(&uri, &passport, moment), libvirt);

        assert!(matches!(arrival, Err(Error::Timeout("MigratePrepareTunnel", _))));
        assert!(tokio::time::timeout(moment, client.read_u8()).await.is_err(), "we hung up early");
        client.write_all(&late_answer).await.unwrap();
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    }
}
