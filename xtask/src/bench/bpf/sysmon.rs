//! The start-up of Sysmon for Linux itself, if it is installed.

use std::path::Path;
use std::process::Stdio;

use yagura_testkit::Run;

use super::Bench;
use crate::bench::measurements::{last_number, timed};
use crate::bench::papers::Experiment;
use crate::bench::results::PaperResult::Ratio;
use crate::bench::results::{MILLIS, Results, Sample, Target};

const PROGRAM: &str = "/usr/bin/sysmon";

impl Bench<'_> {
    /// `sysmon -i` returns when the monitor that it has forked is ready.
    pub fn sysmon(&self, options: &str, results: &mut Results) {
        if !Path::new(PROGRAM).exists() {
            return eprintln!("NOT MEASURED: Sysmon's start-up, since {PROGRAM} is not installed");
        }
        eprintln!("measuring: Sysmon's start-up");
        let files = format!("--with {PROGRAM} --file /opt/sysinternalsEBPF");
        let vm = self.lab.up("sysmon", &format!("{options} {files}"));
        let settle = "until ! pidof sysmon && test $(pidof yagura-proxy | wc -w) = 1; do sleep 0.2; done; sleep 1";
        let round = |_| {
            let baseline = last_number(&vm.sh(
                "rm -rf /etc/init.d; read start _ </proc/uptime; sysmon -accepteula -i >/dev/null 2>&1 || exit
                read end _ </proc/uptime; kill $(pidof sysmon); awk \"BEGIN { print $end - $start }\"",
            ).ok());
            vm.sh(settle).ok();
            let mut start = vm.yagura(&format!("bpf sysmon --drop-in -- {PROGRAM} -accepteula -i"));
            let (status, ours) = timed(|| start.stdout(Stdio::null()).status().unwrap());
            assert!(status.success());
            vm.yagura(&format!("bpf sysmon -- {PROGRAM} -u")).ok();
            vm.sh(settle).ok();
            Sample::new(ours, baseline)
        };
        let samples = Vec::from_iter((0..=self.rounds.div_ceil(3)).map(round));
        (results.begin(Experiment::Monitor))
            .add("start-up of Sysmon", MILLIS, &samples[1..])
            .target(Target::RatioAtMost(0.46))
            .paper("5.4", Ratio(0.46))
            .mark_emulation_bias();
        drop(vm);
        self.lab.yagura("vm stop sysmon --force").ok();
    }
}
