//! One connection. Calls overlap, and may be cancelled at any point.
//!
//! ```text
//! packet = length, program, version, procedure, kind, serial, status (big-endian words), XDR
//! ```

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::{mpsc, oneshot};
use yagura_wire::text::printable;

use crate::xdr::{Decoder, Encoder};
use crate::{Error, Result, Uri};

/// A program, and a number in it.
pub type Number = (u32, u32);

/// A procedure's number, its name for messages, and its timeout.
#[derive(Clone, Copy)]
pub struct Procedure(pub Number, pub &'static str, Duration);

impl Procedure {
    /// Extends the timeout, for a call whose work may itself take `time`.
    pub fn with_extra_timeout(self, time: Duration) -> Self {
        Self(self.0, self.1, self.2.saturating_add(time))
    }
}

pub const fn remote(number: u32, name: &'static str) -> Procedure {
    Procedure((0x2000_8086, number), name, CALL_TIMEOUT)
}

pub const fn qemu(number: u32, name: &'static str) -> Procedure {
    Procedure((0x2000_8087, number), name, CALL_TIMEOUT)
}

const OPEN: Procedure = remote(1, "Open");
const AUTH_LIST: Procedure = remote(66, "AuthList");
const AUTH_POLKIT: Procedure = remote(70, "AuthPolkit");

const CALL: u32 = 0;
const MESSAGE: u32 = 2;
const STREAM: u32 = 3;
const OK: u32 = 0;
const CONTINUE: u32 = 2;

const MAX_PACKET_BYTES: usize = 32 << 20;
/// A call waits for up to 30 s for its domain, and then for QEMU.
const CALL_TIMEOUT: Duration = Duration::from_secs(90);

/// `None` once the connection has ended.
type PendingCalls = Mutex<Option<HashMap<u32, oneshot::Sender<Result<Decoder>>>>>;
pub type Messages = mpsc::UnboundedReceiver<(Number, Decoder)>;

/// Dropping it closes the connection.
pub struct Connection {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    waiting: Arc<PendingCalls>,
    serial: AtomicU32,
    /// The libvirt daemon's user.
    pub uid: u32,
}

impl Connection {
    pub async fn open(uri: &Uri) -> Result<(Self, Messages)> {
        let path = uri.socket();
        let unreachable = |error| Error::Unreachable(path.clone(), error);
        let (reader, mut writer) =
            UnixStream::connect(&path).await.map_err(unreachable)?.into_split();
        let ((outbox, mut packets), (inbox, messages)) =
            (mpsc::unbounded_channel::<Vec<u8>>(), mpsc::unbounded_channel());
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let task_waiting = waiting.clone();
        tokio::spawn(async move {
            let write = async {
                while let Some(packet) = packets.recv().await
                    && writer.write_all(&packet).await.is_ok()
                {}
            };
            tokio::select! {
                () = write => {}
                _ = read_packets(reader, &task_waiting, inbox) => {}
            }
            task_waiting.lock().unwrap_or_else(PoisonError::into_inner).take();
        });
        // With socket activation, the peer's credentials would be systemd's.
        let uid = std::os::unix::fs::MetadataExt::uid(&path.metadata().map_err(unreachable)?);
        let connection = Self { outbox, waiting, serial: AtomicU32::new(1), uid };

        let mut auth_methods = connection.call(AUTH_LIST, Encoder::default()).await?;
        match if auth_methods.word()? == 0 { 0 } else { auth_methods.word()? } {
            0 => {}
            2 => _ = connection.call(AUTH_POLKIT, Encoder::default()).await?,
            _ => return Err(Error::Password),
        }
        connection.call(OPEN, Encoder::default().word(1).bytes(uri.name()).word(0)).await?;
        Ok((connection, messages))
    }

    pub fn is_open(&self) -> bool {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner).is_some()
    }

    pub fn next_serial(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    fn send(
        &self,
        Procedure((program, number), ..): Procedure,
        [kind, serial, status]: [u32; 3],
        body: &[u8],
    ) {
        let header = [28 + body.len() as u32, program, 1, number, kind, serial, status];
        let _ = self.outbox.send([header.map(u32::to_be_bytes).as_flattened(), body].concat());
    }

    /// Waits for the answer to what `ask` sends.
    async fn answer(
        &self,
        serial: u32,
        procedure: Procedure,
        ask: impl FnOnce(),
    ) -> Result<Decoder> {
        let (answer, answered) = oneshot::channel();
        let waiting = || self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting().as_mut().ok_or(Error::Closed)?.insert(serial, answer);
        ask();
        let answer = tokio::time::timeout(procedure.2, answered).await;
        answer.map_err(|_| Error::Timeout(procedure.1, procedure.2))?.map_err(|_| Error::Closed)?
    }

    pub async fn call(&self, procedure: Procedure, arguments: Encoder) -> Result<Decoder> {
        self.call_as(self.next_serial(), procedure, arguments).await
    }

    /// For a call that opens a stream, which is identified by the call's serial.
    pub async fn call_as(
        &self,
        serial: u32,
        procedure: Procedure,
        arguments: Encoder,
    ) -> Result<Decoder> {
        self.answer(serial, procedure, || self.send(procedure, [CALL, serial, OK], &arguments.0))
            .await
    }

    pub async fn end_stream(&self, serial: u32, procedure: Procedure) -> Result<()> {
        let end = || self.send(procedure, [STREAM, serial, OK], &[]);
        self.answer(serial, procedure, end).await.map(drop)
    }
}

async fn read_packets(
    reader: OwnedReadHalf,
    waiting: &PendingCalls,
    messages: mpsc::UnboundedSender<(Number, Decoder)>,
) -> Option<()> {
    let mut reader = BufReader::new(reader);
    loop {
        let len = (reader.read_u32().await.ok()? as usize)
            .checked_sub(4)
            .filter(|&len| len <= MAX_PACKET_BYTES)?;
        let mut packet = vec![0; len];
        reader.read_exact(&mut packet).await.ok()?;
        let mut body = Decoder::new(packet);
        let mut word = || body.word().ok();
        let [program, _, number, kind, serial, status] =
            [word()?, word()?, word()?, word()?, word()?, word()?];
        if kind == MESSAGE {
            let _ = messages.send(((program, number), body));
        } else if status != CONTINUE {
            let caller =
                waiting.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.remove(&serial);
            caller.map(|caller| {
                caller.send(if status == OK { Ok(body) } else { decode_error(body) })
            });
        }
    }
}

fn decode_error(mut body: Decoder) -> Result<Decoder> {
    let (code, _) = (body.word()?, body.word()?);
    Err(Error::Refused { code, message: printable(&body.optional_text()?) })
}
