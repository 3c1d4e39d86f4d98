//! `yagura vm console`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use yagura_api::{Client, ConsoleInput, Error};

/// Ctrl-].
const DISCONNECT_KEY: u8 = 0x1d;
/// Once piped input has ended, the command exits after this long without console output.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Name of the VM
    vm: String,
    /// Print the console's recent output and exit, instead of connecting
    #[arg(long)]
    log: bool,
    /// Pass the guest's terminal escape sequences through, as full-screen programs need [default:
    /// filter them out]
    #[arg(long)]
    raw: bool,
}

pub async fn run(mut client: Client, args: Args) -> Result<()> {
    let (keys, typed) = mpsc::channel(16);
    keys.send(ConsoleInput { name: args.vm.clone(), data: Vec::new() }).await?;
    let mut screen =
        client.console(ReceiverStream::new(typed)).await.map_err(Error::from)?.into_inner();
    let mut filter = (!args.raw).then(Filter::default);
    let mut show = |bytes: Vec<u8>| {
        let bytes = if let Some(filter) = &mut filter { filter.pass(&bytes) } else { bytes };
        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
    };
    if args.log {
        return Ok(show(screen.message().await.map_err(Error::from)?.unwrap_or_default().data)?);
    }

    let _raw = io::stdin().is_terminal().then(|| RawTerminal::enter(&args.vm)).transpose()?;
    let (mut stdin, mut buffer, mut idle_timeout) = (tokio::io::stdin(), [0; 1024], None);
    loop {
        tokio::select! {
            output = timeout(idle_timeout.unwrap_or(Duration::MAX), screen.message()) => {
                match output.unwrap_or(Ok(None)).map_err(Error::from)? {
                    Some(output) => show(output.data)?,
                    None => return Ok(()),
                }
            }
            len = stdin.read(&mut buffer), if idle_timeout.is_none() => match &buffer[..len?] {
                [] => idle_timeout = Some(IDLE_TIMEOUT),
                data if data.contains(&DISCONNECT_KEY) => return Ok(()),
                data => _ = keys.send(ConsoleInput { name: String::new(), data: data.into() }).await,
            },
        }
    }
}

/// Restores the terminal when dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter(vm: &str) -> io::Result<Self> {
        eprintln!("Connected to {vm}. Press Ctrl-] to disconnect.");
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        eprintln!();
    }
}

/// Passes a guest's printable text and the controls that a shell needs for line editing. Drops all
/// other terminal control sequences.
#[derive(Default)]
pub struct Filter(vte::Parser);

impl Filter {
    pub fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut filtered = FilteredText(String::new());
        self.0.advance(&mut filtered, bytes);
        filtered.0.into()
    }
}

struct FilteredText(String);

impl vte::Perform for FilteredText {
    fn print(&mut self, c: char) {
        if !yagura_wire::text::is_unsafe(c) {
            self.0.push(c);
        }
    }

    fn execute(&mut self, byte: u8) {
        if b"\n\r\t\x08".contains(&byte) {
            self.0.push(byte.into());
        }
    }

    fn csi_dispatch(&mut self, params: &vte::Params, _: &[u8], _: bool, action: char) {
        if matches!(action, 'J' | 'K') && params.iter().all(|param| param == [0]) {
            self.0 += "\x1b[K";
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_control_sequences_are_filtered_out() {
        let mut filter = Filter::default();
        let hostile = "a\x1b]52;c;aGk=\x07b\x1b[6n\x1b[2J\u{9b}\u{202e}\x1bP+q\x1b\\櫓\r\n";
        // Byte by byte, since sequences and characters may be cut anywhere.
        let filtered: Vec<u8> = hostile.bytes().flat_map(|byte| filter.pass(&[byte])).collect();
        assert_eq!(String::from_utf8(filtered).unwrap(), "ab櫓\r\n");
    }
}
