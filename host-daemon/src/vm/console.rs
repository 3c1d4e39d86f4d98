//! A VM's serial console, shared among any number of viewers.
//!
//! It is also logged, for the next daemon and for after the VM's end. What the guest prints while
//! no daemon runs is lost: QEMU's own log file would have no bound.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::broadcast;
use yagura_vmm::VmDir;

use crate::host::error::{Context, Error};
use crate::host::sync::lock;

const HISTORY: usize = 256 << 10;

struct Output {
    history: VecDeque<u8>,
    /// Only used to subscribe. It closes when the console does.
    live: broadcast::Receiver<Vec<u8>>,
}

pub struct Console {
    output: Arc<Mutex<Output>>,
    input: tokio::sync::Mutex<OwnedWriteHalf>,
}

impl Console {
    pub async fn connect(dir: &VmDir) -> Result<Self, Error> {
        let (reader, writer) =
            UnixStream::connect(dir.console()).await.at(&dir.console())?.into_split();
        let (sender, live) = broadcast::channel(4096);
        let history = logged(dir).into();
        let log = File::options().create(true).append(true).open(dir.console_log()).at(&dir.0)?;
        let output = Arc::new(Mutex::new(Output { history, live }));
        tokio::spawn(drain(reader, output.clone(), sender, log));
        Ok(Self { output, input: writer.into() })
    }

    /// The recent output, and a receiver for all later output.
    pub fn watch(&self) -> (Vec<u8>, broadcast::Receiver<Vec<u8>>) {
        let output = lock(&self.output);
        (output.history.iter().copied().collect(), output.live.resubscribe())
    }

    pub async fn send(&self, keys: &[u8]) -> io::Result<()> {
        self.input.lock().await.write_all(keys).await
    }
}

/// The end of a VM's console log.
pub fn logged(dir: &VmDir) -> Vec<u8> {
    yagura_vmm::tail(&dir.console_log(), HISTORY)
}

async fn drain(
    mut reader: OwnedReadHalf,
    output: Arc<Mutex<Output>>,
    viewers: broadcast::Sender<Vec<u8>>,
    mut log: File,
) {
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = reader.read(&mut buffer).await {
        let _ = log.write_all(&buffer[..len]);
        let mut output = lock(&output);
        output.history.extend(&buffer[..len]);
        let excess = output.history.len().saturating_sub(HISTORY);
        output.history.drain(..excess);
        let _ = viewers.send(buffer[..len].into());
    }
}

/// Keeps a guest that never stops printing, or making QEMU print, from filling the disk.
pub async fn trim_logs(dir: &VmDir) {
    loop {
        [dir.console_log(), dir.stderr()].iter().for_each(|log| yagura_vmm::trim(log, HISTORY));
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}
