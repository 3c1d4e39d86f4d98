//! One connection. Calls overlap, and may be given up at any point.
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

use crate::xdr::{In, Out};
use crate::{Error, Result, Uri};

/// A program, and a number in it.
pub type Number = (u32, u32);

/// With its name, for messages, and its timeout.
#[derive(Clone, Copy)]
pub struct Procedure(pub Number, pub &'static str, Duration);

impl Procedure {
    /// For a call whose work may itself take so long.
    pub fn taking(self, time: Duration) -> Self {
        Self(self.0, self.1, self.2.saturating_add(time))
    }
}

pub const fn remote(number: u32, name: &'static str) -> Procedure {
    Procedure((0x2000_8086, number), name, PATIENCE)
}

pub const fn qemu(number: u32, name: &'static str) -> Procedure {
    Procedure((0x2000_8087, number), name, PATIENCE)
}

const OPEN: Procedure = remote(1, "Open");
const AUTH_LIST: Procedure = remote(66, "AuthList");
const AUTH_POLKIT: Procedure = remote(70, "AuthPolkit");

const CALL: u32 = 0;
const MESSAGE: u32 = 2;
const STREAM: u32 = 3;
const OK: u32 = 0;
const CONTINUE: u32 = 2;

const MOST_BYTES: usize = 32 << 20;
const MOST_STREAM_BYTES: usize = 256 * 1000;
/// A call waits for up to 30 s for its domain, and then for QEMU.
const PATIENCE: Duration = Duration::from_secs(90);

/// `None` once the connection has ended.
type Waiting = Mutex<Option<HashMap<u32, oneshot::Sender<Result<In>>>>>;
pub type Messages = mpsc::UnboundedReceiver<(Number, In)>;

/// Dropping it hangs up.
pub struct Connection {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    waiting: Arc<Waiting>,
    serial: AtomicU32,
    /// The daemon's.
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
        let theirs = waiting.clone();
        tokio::spawn(async move {
            let write = async {
                while let Some(packet) = packets.recv().await
                    && writer.write_all(&packet).await.is_ok()
                {}
            };
            tokio::select! {
                () = write => {}
                _ = sort(reader, &theirs, inbox) => {}
            }
            theirs.lock().unwrap_or_else(PoisonError::into_inner).take();
        });
        // With socket activation, the peer's credentials would be systemd's.
        let uid = std::os::unix::fs::MetadataExt::uid(&path.metadata().map_err(unreachable)?);
        let connection = Self { outbox, waiting, serial: AtomicU32::new(1), uid };

        let mut ways = connection.call(AUTH_LIST, Out::default()).await?;
        match if ways.word()? == 0 { 0 } else { ways.word()? } {
            0 => {}
            2 => _ = connection.call(AUTH_POLKIT, Out::default()).await?,
            _ => return Err(Error::Password),
        }
        connection.call(OPEN, Out::default().word(1).bytes(uri.name()).word(0)).await?;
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
    async fn answer(&self, serial: u32, procedure: Procedure, ask: impl FnOnce()) -> Result<In> {
        let (answer, answered) = oneshot::channel();
        let waiting = || self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting().as_mut().ok_or(Error::Closed)?.insert(serial, answer);
        ask();
        let answer = tokio::time::timeout(procedure.2, answered).await;
        answer.map_err(|_| Error::Timeout(procedure.1, procedure.2))?.map_err(|_| Error::Closed)?
    }

    pub async fn call(&self, procedure: Procedure, arguments: Out) -> Result<In> {
        self.call_as(self.next_serial(), procedure, arguments).await
    }

    /// For a call that opens a stream, which goes by its serial.
    pub async fn call_as(&self, serial: u32, procedure: Procedure, arguments: Out) -> Result<In> {
        self.answer(serial, procedure, || self.send(procedure, [CALL, serial, OK], &arguments.0))
            .await
    }

    /// Writes all that there is to a stream, and ends it.
    pub async fn pour(&self, serial: u32, procedure: Procedure, bytes: &[u8]) -> Result<()> {
        let pour = || {
            for piece in bytes.chunks(MOST_STREAM_BYTES) {
                self.send(procedure, [STREAM, serial, CONTINUE], piece);
            }
            self.send(procedure, [STREAM, serial, OK], &[]);
        };
        self.answer(serial, procedure, pour).await.map(drop)
    }
}

async fn sort(
    reader: OwnedReadHalf,
    waiting: &Waiting,
    messages: mpsc::UnboundedSender<(Number, In)>,
) -> Option<()> {
    let mut reader = BufReader::new(reader);
    loop {
        let len = (reader.read_u32().await.ok()? as usize)
            .checked_sub(4)
            .filter(|&len| len <= MOST_BYTES)?;
        let mut packet = vec![0; len];
        reader.read_exact(&mut packet).await.ok()?;
        let mut body = In::new(packet);
        let mut word = || body.word().ok();
        let [program, _, number, kind, serial, status] =
            [word()?, word()?, word()?, word()?, word()?, word()?];
        if kind == MESSAGE {
            let _ = messages.send(((program, number), body));
        } else if status != CONTINUE {
            let caller =
                waiting.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.remove(&serial);
            caller.map(|caller| caller.send(if status == OK { Ok(body) } else { refusal(body) }));
        }
    }
}

fn refusal(mut body: In) -> Result<In> {
    let (code, _) = (body.word()?, body.word()?);
    Err(Error::Refused { code, message: printable(&body.optional_text()?) })
}
