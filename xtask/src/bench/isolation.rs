//! What it costs to isolate the watchdog's checks, against running them in a thread.

use yagura_testkit::Run;

use super::Args;
use super::measurements::Measurements;
use super::papers::Experiment::{Dispatch, Pass};
use super::results::PaperResult::Ratio;
use super::results::Target::{self, RatioAtMost};
use super::results::{MICROS, MILLIS, Results, Sample};

/// The paper's VMM against its HAL: the mean and the worst, in table 1 and in table 2.
const PAPER_RATIOS: [f64; 4] = [3250.0 / 330.0, 3430.0 / 410.0, 5014.0 / 864.0, 7704.0 / 876.0];

pub fn run(args: &Args, results: &mut Results) {
    let lab = args.lab();
    let vm = lab.up("bench", &format!("--kernel {} --cpus 2", args.kernel));
    vm.sh("for n in $(seq 300); do sleep 9999 >/dev/null 2>&1 & done; sleep 3").ok();
    results.set_accel_from(&vm);
    let (status, output, remarks) =
        args.measure("isolation").arg(&args.programs[0]).arg(vm.ram_file()).start().finish();
    eprint!("{remarks}");
    assert!(status.success());
    let mut samples = Measurements::default();
    samples.read("", &output);
    eprintln!("{:.1} MiB are guarded", samples["bare bytes"][0] / 1048576.0);

    type Summary = fn(&[f64]) -> Vec<f64>;
    let (each, mean, worst): (Summary, Summary, Summary) = (
        <[f64]>::to_vec,
        |all| vec![all.iter().sum::<f64>() / all.len() as f64],
        |all| vec![all.iter().copied().fold(0.0, f64::max)],
    );
    let (cycles, count, none) = (("kcyc", 1e-3), ("", 1.0), Target::None);
    for (title, what, against, summary, unit, target, stated) in [
        ("a pass, against memcmp", "pass", "bare", each, MILLIS, RatioAtMost(1.5), None),
        ("a pass, against thread", "pass", "thread", each, MILLIS, RatioAtMost(1.2), None),
        ("dispatch, mean", "wake", "thread", mean, MICROS, none, Some(PAPER_RATIOS[0])),
        ("dispatch, worst", "wake", "thread", worst, MICROS, none, Some(PAPER_RATIOS[1])),
        ("dispatch, mean cycles", "cycles", "thread", mean, cycles, none, Some(PAPER_RATIOS[2])),
        ("dispatch, worst cycles", "cycles", "thread", worst, cycles, none, Some(PAPER_RATIOS[3])),
        ("dispatch, instructions", "instructions", "thread", each, count, none, None),
        ("dispatch, cache misses", "cache-misses", "thread", each, count, none, None),
        ("dispatch, branch misses", "branch-misses", "thread", each, count, none, None),
        ("dispatch, stalled cycles", "stalled-cycles", "thread", each, count, none, None),
        ("dispatch, context switches", "context-switches", "thread", each, count, none, None),
    ] {
        for level in ["thread", "process", "kvm"].into_iter().filter(|&level| level != against) {
            let [ours, baseline] =
                [level, against].map(|level| samples.get(&format!("{level} {what}")));
            let Some((ours, baseline)) = ours.zip(baseline) else { continue };
            (results.begin(if what == "pass" { Pass } else { Dispatch }))
                .add(
                    format!("{level}: {title}"),
                    unit,
                    &Sample::pairs(&summary(ours), &summary(baseline)),
                )
                .target(target)
                .paper("3", stated.filter(|_| level == "kvm").map(Ratio));
        }
    }
}
