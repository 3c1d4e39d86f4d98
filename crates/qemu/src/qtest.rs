//! Writes to a guest's physical addresses as a device would, which no monitor command does.
//!
//! QEMU's `qtest` object can. A write to the local APIC's address is a message-signalled interrupt, and a
//! write to RAM makes TCG discard the code that it has translated from there.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::UnixStream;
use tokio::time::timeout;
use yagura_vmm::VmDir;

use crate::qmp::MONITOR_TIMEOUT;

pub struct QtestClient {
    dir: VmDir,
    stream: Option<BufStream<UnixStream>>,
}

impl QtestClient {
    pub fn new(dir: &VmDir) -> Self {
        Self { dir: dir.clone(), stream: None }
    }

    /// Interrupts the first CPU. After a failure, the guest just waits for its next ordinary interrupt.
    pub async fn send_interrupt(&mut self, vector: u8) {
        self.send_command(format!("writel 0xfee00000 {vector}\n"), Duration::from_millis(500))
            .await;
    }

    /// Writes to guest-physical memory. Returns whether QEMU replied.
    pub async fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        self.send_command(format!("write {address:#x} {} 0x{hex}\n", bytes.len()), MONITOR_TIMEOUT)
            .await
    }

    async fn send_command(&mut self, line: String, time_limit: Duration) -> bool {
        let send_command = async {
            let mut stream = match self.stream.take() {
                Some(stream) => stream,
                None => BufStream::new(UnixStream::connect(self.dir.qtest_socket()).await.ok()?),
            };
            stream.write_all(line.as_bytes()).await.ok()?;
            stream.flush().await.ok()?;
            stream.read_line(&mut String::new()).await.is_ok_and(|len| len > 0).then_some(stream)
        };
        self.stream = timeout(time_limit, send_command).await.ok().flatten();
        self.stream.is_some()
    }
}
