//! `yagura top`: the processes of every VM, live.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::widgets::{Cell, Paragraph, Row, Table};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;
use yagura_api::{Client, Error, ListProcessesRequest, ListProcessesResponse, Process};
use yagura_config::Size;
use yagura_wire::text::printable;

use crate::inspect::format_cpu_time;

const PERIOD: Duration = Duration::from_secs(1);
/// Each column's title, width and the key that sorts by it.
const COLUMNS: [(&str, u16, char); 8] = [
    ("VM", 12, 'v'),
    ("PID", 7, 'p'),
    ("UID", 6, 'u'),
    ("S", 1, 's'),
    ("CPU%", 6, 'c'),
    ("RSS", 10, 'm'),
    ("TIME", 9, 't'),
    ("COMMAND", u16::MAX, 'n'),
];

struct View {
    /// Each process, with its share of a CPU since the previous sample.
    processes: Vec<(Process, f64)>,
    problems: Vec<String>,
    sort: char,
    reversed: bool,
    scrolled: usize,
}

impl View {
    fn new() -> Self {
        Self {
            processes: Vec::new(),
            problems: Vec::new(),
            sort: 'c',
            reversed: false,
            scrolled: 0,
        }
    }

    fn update(&mut self, sample: ListProcessesResponse, elapsed: Duration) {
        let key = |process: &Process| (process.vm.clone(), process.pid, process.start_ns);
        let before: HashMap<_, _> =
            self.processes.iter().map(|(old, _)| (key(old), old.cpu_ns)).collect();
        let with_share = |process: Process| {
            let used =
                before.get(&key(&process)).map_or(0, |&old| process.cpu_ns.saturating_sub(old));
            (process, used as f64 / elapsed.as_nanos().max(1) as f64)
        };
        self.processes = sample.processes.into_iter().map(with_share).collect();
        self.problems = sample.problems;
    }

    fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char(key) if COLUMNS.iter().any(|column| column.2 == key) => {
                (self.reversed, self.sort) = (key == self.sort && !self.reversed, key);
            }
            KeyCode::Down => self.scrolled += 1,
            KeyCode::PageDown => self.scrolled += 20,
            KeyCode::Up => self.scrolled = self.scrolled.saturating_sub(1),
            KeyCode::PageUp => self.scrolled = self.scrolled.saturating_sub(20),
            _ => {}
        }
    }

    fn draw(&mut self, frame: &mut Frame) {
        self.processes.sort_by(|(a, a_share), (b, b_share)| {
            let order = match self.sort {
                'c' => b_share.total_cmp(a_share).then(b.cpu_ns.cmp(&a.cpu_ns)),
                'm' => b.rss_bytes.cmp(&a.rss_bytes),
                't' => b.cpu_ns.cmp(&a.cpu_ns),
                'p' => a.pid.cmp(&b.pid),
                'u' => a.uid.cmp(&b.uid),
                's' => a.state.cmp(&b.state),
                'n' => a.name.cmp(&b.name),
                _ => a.vm.cmp(&b.vm),
            };
            if self.reversed { order.reverse() } else { order }
        });
        self.scrolled = self.scrolled.min(self.processes.len().saturating_sub(1));

        let keys = "sort: c CPU, m memory, t time, p pid, n name, v VM, u user, s state; q quits";
        let mut head = vec![format!("{} processes", self.processes.len()), keys.into()];
        head.extend(self.problems.iter().take(4).cloned());
        let [top, rest] =
            Layout::vertical([Constraint::Length(head.len() as u16), Constraint::Fill(1)])
                .areas(frame.area());
        frame.render_widget(Paragraph::new(head.join("\n")), top);

        let rows = self.processes.iter().skip(self.scrolled).take(rest.height.into()).map(
            |(process, share)| {
                let Process { vm, pid, uid, name, cmdline, .. } = process;
                let command =
                    if cmdline.is_empty() { format!("[{name}]") } else { cmdline.clone() };
                let (share, rss) =
                    (format!("{:.1}", 100.0 * share), Size(process.rss_bytes).to_string());
                let time = format_cpu_time(process.cpu_ns);
                Row::new([
                    vm.clone(),
                    pid.to_string(),
                    uid.to_string(),
                    crate::inspect::state(process),
                    share,
                    rss,
                    time,
                    printable(&command),
                ])
            },
        );
        let titles = COLUMNS.map(|(title, _, key)| {
            if key == self.sort { Cell::new(title).bold().underlined() } else { Cell::new(title) }
        });
        let widths = COLUMNS.map(|(_, width, _)| {
            if width == u16::MAX { Constraint::Fill(1) } else { Constraint::Length(width) }
        });
        frame.render_widget(Table::new(rows, widths).header(Row::new(titles).reversed()), rest);
    }
}

pub async fn run(run_dir: &Path) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        "cannot run `yagura top`: standard output is not a terminal. Use `yagura ps` instead."
    );
    let client = yagura_api::connect(run_dir).await?;
    let outcome = show(&mut ratatui::try_init()?, client).await;
    ratatui::restore();
    outcome
}

async fn show(terminal: &mut DefaultTerminal, mut client: Client) -> Result<()> {
    let ((event_sender, mut events), (sample_sender, mut samples)) =
        (mpsc::channel(16), mpsc::channel(1));
    thread::spawn(move || while event_sender.blocking_send(event::read()).is_ok() {});
    // Sample in a separate task, so that keys still work while a guest is slow to read.
    tokio::spawn(async move {
        while sample_sender
            .send(client.list_processes(ListProcessesRequest { name: None }).await)
            .await
            .is_ok()
        {
            tokio::time::sleep(PERIOD).await;
        }
    });

    let (mut view, mut sampled) = (View::new(), Instant::now());
    loop {
        terminal.draw(|frame| view.draw(frame))?;
        tokio::select! {
            Some(sample) = samples.recv() => {
                let elapsed = std::mem::replace(&mut sampled, Instant::now()).elapsed();
                view.update(sample.map_err(Error::from)?.into_inner(), elapsed);
            }
            Some(event) = events.recv() => match event?.as_key_press_event() {
                Some(key) if key.code.is_char('q') || key.code.is_esc() => return Ok(()),
                Some(key) if key.code.is_char('c') && key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                Some(key) => view.press(key.code),
                None => {}
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn sample(busy_ns: u64) -> ListProcessesResponse {
        let large = Process { pid: 1, name: "large".into(), rss_bytes: 9, ..Process::default() };
        let busy =
            Process { pid: 2, name: "busy\x1b[2J".into(), cpu_ns: busy_ns, ..Process::default() };
        ListProcessesResponse { processes: vec![large, busy], problems: Vec::new() }
    }

    fn first_row(view: &mut View) -> String {
        let mut terminal = Terminal::new(TestBackend::new(90, 6)).unwrap();
        terminal.draw(|frame| view.draw(frame)).unwrap();
        terminal.backend().to_string().lines().nth(3).unwrap().into()
    }

    #[test]
    fn sorts_by_cpu_until_a_key_changes_the_order() {
        let mut view = View::new();
        view.update(sample(0), PERIOD);
        view.update(sample(500_000_000), PERIOD);
        let row = first_row(&mut view);
        assert!(row.contains("50.0") && row.contains("[busy\\u{1b}[2J]"), "{row}");
        view.press(KeyCode::Char('m'));
        assert!(first_row(&mut view).contains("[large]"));
        view.press(KeyCode::Char('m'));
        assert!(first_row(&mut view).contains("busy"));
    }
}
