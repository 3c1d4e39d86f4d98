//! Meters a guest whose memory is opaque, by an eBPF program that a child process loads into it.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::time::timeout;
use yagura_introspect::{Activity, Meter};
use yagura_probes::Decoder;
use yagura_wire::text::printable;

use crate::host::error::Error;
use crate::vm::instance::Vm;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How many reads of the child's pipe may wait for the loop. After that, the child waits.
const BACKLOG: usize = 64;

pub struct Probe {
    listed: Vec<Activity>,
    batches: mpsc::Receiver<Vec<Activity>>,
    _child: Child,
}

/// Decodes the child's next output into `activities`. `Err(None)` means end of file.
async fn read_output(
    output: &mut ChildStdout,
    decoder: &mut Decoder,
    activities: &mut Vec<Activity>,
) -> Result<(), Option<yagura_probes::Error>> {
    let mut bytes = [0; 16 << 10];
    let len = output.read(&mut bytes).await.ok().filter(|&len| len > 0).ok_or(None)?;
    decoder.feed(&bytes[..len], activities).map_err(Some)
}

impl Probe {
    /// `command` must call [`yagura_probes::run_meter`] under the shim.
    pub async fn start(vm: &Vm, command: std::process::Command) -> Result<Self, Error> {
        let failed = |why: String| Error::Meter(vm.name().into(), why);
        vm.wait_for_proxy(vm.config.proxy_timeout.get().0).await?;
        let mut command = Command::from(command);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().map_err(|e| failed(e.to_string()))?;
        let pipes = child.stdout.take().zip(child.stderr.take());
        let (mut output, errors) =
            pipes.ok_or_else(|| failed("cannot capture the output of the meter process".into()))?;

        let (mut decoder, mut listed) = (Decoder::default(), Vec::new());
        let list = async {
            while !decoder.has_listed() {
                read_output(&mut output, &mut decoder, &mut listed).await?;
                if listed.len() > yagura_probes::MAX_PROCESSES {
                    return Err(Some(yagura_probes::Error::InvalidData(
                        "a process list that is too long",
                    )));
                }
            }
            Ok(())
        };
        let error_output = async {
            let mut text = Vec::new();
            let _ = errors.take(4096).read_to_end(&mut text).await;
            printable(String::from_utf8_lossy(&text).trim().trim_start_matches("yagura: "))
        };
        let listing = async {
            tokio::pin!(error_output);
            tokio::select! {
                listed = list => match listed {
                    Ok(()) => Ok(()),
                    Err(None) => Err(error_output.await),
                    Err(Some(error)) => Err(yagura_probes::Error::to_string(&error)),
                },
                why = &mut error_output => Err(why),
            }
        };
        timeout(START_TIMEOUT, listing)
            .await
            .unwrap_or(Err(
                "timed out waiting for the guest's process list. Try again. If this recurs, check \
                 the VM with `yagura doctor VM`"
                    .into(),
            ))
            .map_err(failed)?;

        let (sender, batches) = mpsc::channel(BACKLOG);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while read_output(&mut output, &mut decoder, &mut batch).await.is_ok()
                && sender.send(std::mem::take(&mut batch)).await.is_ok()
            {}
        });
        Ok(Self { listed, batches, _child: child })
    }
}

impl Meter for Probe {
    fn read(
        &mut self,
        _: Instant,
        _: Instant,
        _: bool,
        report: &mut dyn FnMut(Activity),
    ) -> yagura_introspect::Result<()> {
        std::mem::take(&mut self.listed).into_iter().for_each(&mut *report);
        for _ in 0..BACKLOG {
            match self.batches.try_recv() {
                Ok(batch) => batch.into_iter().for_each(&mut *report),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => {
                    return Err(yagura_introspect::Error::MeterEnded);
                }
            }
        }
        Ok(())
    }

    fn visible_start_ns(&self, _: u32, start_ns: u64) -> Option<u64> {
        Some(start_ns)
    }
}
