//! The five phases of libvirt's migration, driven as virsh would, but with each end talking to its own libvirt.
//!
//! ```text
//! source       Begin                    Perform                    Confirm
//! destination        Prepare (tunnel)            stream, Finish
//! ```
//!
//! The incoming domain is paused. Until Finish, libvirt destroys it if our connection closes.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::rpc::{Connection, Procedure, remote};
use crate::xdr::Encoder;
use crate::{Domain, DomainRef, Error, Hypervisor, Result, Uri};

const BEGIN: Procedure = remote(302, "MigrateBegin");
const PREPARE_TUNNEL: Procedure = remote(304, "MigratePrepareTunnel");
const PERFORM: Procedure = remote(305, "MigratePerform");
const FINISH: Procedure = remote(306, "MigrateFinish");
const CONFIRM: Procedure = remote(307, "MigrateConfirm");

const TUNNELLED: u32 = 4;
/// Has Begin start libvirt's job, which keeps saves, snapshots and hot-plugs waiting until Confirm.
const CHANGE_PROTECTION: u32 = 256;
/// Live, paused and "unsafe". The last turns off libvirt's guess, from the kind of file system, at whether
/// disks are shared. The caller must check that itself.
const FLAGS: u32 = 1 | 32 | 512;

/// Everything that the destination needs to prepare a domain.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MigrationParams {
    pub name: String,
    pub xml: String,
    cookie: Vec<u8>,
    /// The persistent XML, or `None` if the domain is transient.
    pub definition: Option<String>,
    #[serde(default)]
    pub autostart: bool,
}

impl Domain {
    /// Runs the Begin phase without a job, so it changes nothing. The result is that of a transient domain.
    pub async fn begin(&self) -> Result<MigrationParams> {
        let mut answer =
            self.hypervisor.call(BEGIN, self.domain_args().parameters(&[]).word(FLAGS)).await?;
        let (cookie, xml) = (answer.bytes()?, answer.text()?);
        Ok(MigrationParams {
            name: self.listed.name.clone(),
            xml,
            cookie,
            definition: None,
            autostart: false,
        })
    }

    /// Starts the job that [`Self::cancel_migration`] or [`Self::stop_as_migrated`] ends, and returns the domain's XML.
    /// A migration that fails puts the domain back as it is now.
    pub async fn begin_job(&self) -> Result<String> {
        let arguments = self.domain_args().parameters(&[]).word(FLAGS | CHANGE_PROTECTION);
        // Set first, since libvirt starts the job even if this future is dropped.
        self.has_migration_job.store(true, SeqCst);
        let answer = self.hypervisor.call(BEGIN, arguments).await;
        self.has_migration_job.fetch_and(!matches!(answer, Err(Error::Refused { .. })), SeqCst);
        let mut answer = answer?;
        answer.bytes().and(answer.text())
    }

    /// Has QEMU write its stream to a socket, and leaves the domain paused. Takes and returns a cookie.
    /// `time` is how long our reading of the stream may take.
    pub async fn perform(&self, socket: &Path, cookie: &[u8], time: Duration) -> Result<Vec<u8>> {
        let uri = format!("unix://{}", socket.display());
        let arguments =
            self.domain_args().word(0).parameters(&[("migrate_uri", &uri)]).bytes(cookie);
        let arguments = arguments.word(FLAGS | CHANGE_PROTECTION);
        let answer = self.hypervisor.call(PERFORM.with_extra_timeout(time), arguments).await;
        self.has_migration_job.fetch_and(!matches!(answer, Err(Error::Refused { .. })), SeqCst);
        answer?.bytes()
    }

    /// Does nothing unless we began the pending job. The job may have ended with our connection.
    async fn confirm(&self, is_cancelled: bool) {
        if self.has_migration_job.swap(false, SeqCst) {
            let arguments =
                self.domain_args().parameters(&[]).bytes([]).word(FLAGS).word(is_cancelled.into());
            let _ = self.hypervisor.call(CONFIRM, arguments).await;
        }
    }

    pub async fn cancel_migration(&self) {
        self.confirm(true).await;
    }

    /// Stops it as the source of a migration that has succeeded. It may be repeated.
    ///
    /// After a plain destroy, libvirt gives shared disks back to their owner, and so takes them from the copy
    /// that runs on the destination. So without a job of ours to confirm, an empty one is begun.
    pub async fn stop_as_migrated(&self) -> Result<()> {
        self.confirm(false).await;
        match self.begin_job().await {
            // If refused, the domain has stopped or is still incoming, in which case a destroy is safe.
            Ok(_) | Err(Error::Refused { .. }) => {}
            Err(error) => return Err(error),
        }
        self.confirm(false).await;
        self.destroy().await
    }
}

/// A domain whose QEMU waits for its stream.
pub struct IncomingMigration {
    connection: Connection,
    serial: u32,
    pub listed: DomainRef,
    /// For [`Domain::perform`].
    pub cookie: Vec<u8>,
}

impl IncomingMigration {
    /// Has libvirt start QEMU. If QEMU becomes ready only after `timeout`, it is destroyed at that point.
    pub async fn prepare(uri: &Uri, params: &MigrationParams, timeout: Duration) -> Result<Self> {
        let (connection, _) = Connection::open(uri).await?;
        let arguments = Encoder::default().parameters(&[("destination_xml", &params.xml)]);
        let (arguments, serial) =
            (arguments.bytes(&params.cookie).word(FLAGS | TUNNELLED), connection.next_serial());
        // If we hung up before the answer, libvirt would keep that QEMU for good.
        let call = tokio::spawn(async move {
            let answer = connection.call_as(
                serial,
                PREPARE_TUNNEL.with_extra_timeout(Duration::MAX),
                arguments,
            );
            (answer.await, connection)
        });
        let ended = tokio::time::timeout(timeout, call).await;
        let ended = ended.map_err(|_| Error::Timeout(PREPARE_TUNNEL.1, timeout))?;
        let (answer, connection) = ended.map_err(|_| Error::Closed)?;
        let cookie = answer?.bytes()?;
        let listed = Hypervisor::new(uri.clone()).find(&params.name).await?;
        Ok(Self { connection, serial, listed, cookie })
    }

    /// Returns once QEMU has loaded the stream, which may take `time`. `cookie` is from [`Domain::perform`].
    /// The caller writes that stream straight into QEMU's pipe, since the tunnel would be slow.
    pub async fn finish(self, cookie: &[u8], time: Duration) -> Result<()> {
        let sent = self.connection.end_stream(self.serial, PREPARE_TUNNEL).await;
        let arguments = Encoder::default().parameters(&[("destination_name", &self.listed.name)]);
        let arguments = arguments.bytes(cookie).word(FLAGS | TUNNELLED).word(sent.is_err().into());
        // Finish's error takes precedence, since it includes QEMU's message.
        self.connection.call(FINISH.with_extra_timeout(time), arguments).await.and(sent)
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
        let params = serde_json::from_str(r#"{"name":"db","xml":"","cookie":[]}"#).unwrap();
        let moment = Duration::from_millis(100);
        let (incoming, (late_answer, mut client)) =
            tokio::join!(IncomingMigration::prepare(&uri, &params, moment), libvirt);

        assert!(matches!(incoming, Err(Error::Timeout("MigratePrepareTunnel", _))));
        assert!(tokio::time::timeout(moment, client.read_u8()).await.is_err(), "we hung up early");
        client.write_all(&late_answer).await.unwrap();
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    }
}
