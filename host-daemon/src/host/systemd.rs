//! Notifications to systemd. Nothing is sent if the process is not a systemd service.

use std::time::Duration;

use sd_notify::{NotifyState, notify, watchdog_enabled};

pub fn ready() {
    let _ = notify(false, &[NotifyState::Ready]);
}

pub fn stopping() {
    let _ = notify(false, &[NotifyState::Stopping]);
}

/// Feeds the watchdog from a thread, each time that `probe` has returned.
pub fn feed_watchdog(probe: impl Fn() + Send + 'static) {
    let mut micros = 0;
    if watchdog_enabled(false, &mut micros) {
        std::thread::spawn(move || {
            loop {
                probe();
                let _ = notify(false, &[NotifyState::Watchdog]);
                std::thread::sleep(Duration::from_micros(micros / 4));
            }
        });
    }
}

/// Whether we are being stopped because the whole host is.
pub async fn is_shutting_down() -> bool {
    let mut ask = tokio::process::Command::new("systemctl");
    let answer = tokio::time::timeout(Duration::from_secs(30), async {
        ask.arg("is-system-running").kill_on_drop(true).output().await
    });
    std::env::var_os("NOTIFY_SOCKET").is_some()
        && matches!(answer.await, Ok(Ok(output)) if output.stdout == b"stopping\n")
}
