//! From samples to rows: medians, spread, and verdicts.

use serde::{Deserialize, Serialize};
use yagura_testkit::Guest;

use super::papers::Experiment;

/// A unit's name, and the factor that converts a sample to it.
pub type Unit = (&'static str, f64);

pub const NANOS: Unit = ("ns", 1e9);
pub const MICROS: Unit = ("us", 1e6);
pub const MILLIS: Unit = ("ms", 1e3);
pub const MIB: Unit = ("MiB", 1.0 / 1048576.0);
pub const THOUSANDS: Unit = ("k/s", 1e-3);
pub const PERCENT: Unit = ("%", 100.0);

/// What must hold for a target to be met.
#[derive(Clone, Copy)]
pub enum Target {
    None,
    RatioAtMost(f64),
    RatioAtLeast(f64),
    OursBelow(f64),
    OursAtLeast(f64),
    /// A value, and how far from it ours may be.
    OursNear(f64, f64),
}

/// A number that a paper gives in its prose or in a table. Values are in the row's unit.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PaperResult {
    /// The ratio to the paper's own baseline.
    Ratio(f64),
    /// The difference from the paper's own baseline.
    Added(f64),
    Value(f64),
}

#[derive(Serialize, Deserialize)]
pub struct Citation {
    pub section: String,
    #[serde(flatten)]
    pub stated: PaperResult,
}

/// Where a row lies on a curve.
#[derive(Serialize, Deserialize)]
pub struct Point {
    pub curve: String,
    pub axis: String,
    pub x: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub ours: f64,
    pub baseline: f64,
    /// None if the baseline is zero.
    pub ratio: Option<f64>,
    pub target: Option<f64>,
    pub met: Option<bool>,
    pub accel: String,
    pub unit: String,
    pub experiment: Experiment,
    /// Whether `target` bounds `ratio` or `ours`.
    pub target_of: Option<String>,
    /// The target in words.
    pub wanted: Option<String>,
    pub rounds: usize,
    /// The minimum and maximum of our samples, and of the baseline's.
    pub range: [f64; 2],
    pub baseline_range: [f64; 2],
    /// Emulation makes the ratio look better than it is.
    #[serde(rename = "flattered")]
    pub emulation_biased: bool,
    /// Ours or the baseline is computed from other measurements, and not measured itself.
    #[serde(default)]
    pub derived: bool,
    /// `ours` minus `baseline`.
    pub added: f64,
    /// The guest CPU time that the proxy used, in the same unit.
    pub proxy_cpu: Option<f64>,
    pub paper: Option<Citation>,
    pub point: Option<Point>,
}

/// One round of a measurement.
#[derive(Clone, Copy)]
pub struct Sample {
    pub ours: f64,
    pub baseline: f64,
    pub proxy_cpu: Option<f64>,
}

impl Sample {
    pub fn new(ours: f64, baseline: f64) -> Self {
        Self { ours, baseline, proxy_cpu: None }
    }

    /// Pairs the values round by round, up to the length of the shorter list.
    pub fn pairs(ours: &[f64], baseline: &[f64]) -> Vec<Self> {
        ours.iter().zip(baseline).map(|(&ours, &baseline)| Self::new(ours, baseline)).collect()
    }
}

/// The median, minimum and maximum.
pub fn summary(values: impl Iterator<Item = f64>) -> (f64, [f64; 2]) {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1).expect("there is a sample");
    (values[last / 2].midpoint(values[last.div_ceil(2)]), [values[0], values[last]])
}

pub fn median(values: &[f64]) -> f64 {
    summary(values.iter().copied()).0
}

/// A benchmark's rows. They are printed as JSON when it is dropped, so that a panic loses none.
#[derive(Default)]
pub struct Results {
    pub accel: String,
    experiment: Option<Experiment>,
    rows: Vec<Row>,
}

impl Results {
    /// Takes the accelerator from a guest.
    pub fn set_accel_from(&mut self, vm: &Guest) {
        self.accel = vm.show()["accel"].as_str().expect("a running VM has an accelerator").into();
    }

    /// Sets the experiment that the following rows belong to.
    pub fn begin(&mut self, experiment: Experiment) -> &mut Self {
        self.experiment = Some(experiment);
        self
    }

    pub fn add(
        &mut self,
        name: impl ToString,
        (unit, scale): Unit,
        samples: &[Sample],
    ) -> &mut Row {
        let of = |field: fn(&Sample) -> f64| summary(samples.iter().map(|one| field(one) * scale));
        let ((ours, range), (baseline, baseline_range)) = (of(|s| s.ours), of(|s| s.baseline));
        assert!(
            ours.is_finite() && baseline.is_finite(),
            "{} is not a finite number",
            name.to_string()
        );
        self.rows.push(Row {
            name: name.to_string(),
            ours,
            baseline,
            ratio: Some(ours / baseline).filter(|ratio| ratio.is_finite()),
            target: None,
            met: None,
            accel: self.accel.clone(),
            unit: unit.into(),
            experiment: self.experiment.expect("an experiment has begun"),
            target_of: None,
            wanted: None,
            rounds: samples.len(),
            range,
            baseline_range,
            emulation_biased: false,
            derived: false,
            added: ours - baseline,
            proxy_cpu: samples[0].proxy_cpu.map(|_| of(|s| s.proxy_cpu.unwrap_or(0.0)).0),
            paper: None,
            point: None,
        });
        self.rows.last_mut().unwrap()
    }

    #[cfg(test)]
    pub fn take(&mut self) -> Vec<Row> {
        std::mem::take(&mut self.rows)
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        println!("{}", serde_json::to_string(&self.rows).unwrap_or_default());
    }
}

impl Row {
    pub fn target(&mut self, target: Target) -> &mut Self {
        let (ours, ratio, unit) = (self.ours, self.ratio.unwrap_or(f64::NAN), &self.unit);
        let (target, of, met, wanted) = match target {
            Target::None => return self,
            Target::RatioAtMost(x) => (x, "ratio", ratio <= x, format!("at most {x}x")),
            Target::RatioAtLeast(x) => (x, "ratio", ratio >= x, format!("at least {x}x")),
            Target::OursBelow(x) => (x, "ours", ours < x, format!("under {x}{unit}")),
            Target::OursAtLeast(x) => {
                (x, "ours", ours >= x, format!("at least {}{unit}", x as f32))
            }
            Target::OursNear(x, by) => {
                (x, "ours", (ours - x).abs() <= by, format!("{x}{unit}, within {by}"))
            }
        };
        (self.target, self.met) = (Some(target), Some(met));
        (self.target_of, self.wanted) = (Some(of.into()), Some(wanted));
        self
    }

    pub fn paper(&mut self, section: &str, stated: impl Into<Option<PaperResult>>) -> &mut Self {
        self.paper = stated.into().map(|stated| Citation { section: section.into(), stated });
        self
    }

    /// Marks a ratio that compares work on the host with work in the guest, if the guest is
    /// emulated.
    pub fn mark_emulation_bias(&mut self) -> &mut Self {
        self.emulation_biased = self.accel != "kvm";
        self
    }

    pub fn mark_derived(&mut self) -> &mut Self {
        self.derived = true;
        self
    }

    pub fn at(&mut self, curve: &str, axis: &str, x: impl Into<f64>) -> &mut Self {
        self.point = Some(Point { curve: curve.into(), axis: axis.into(), x: x.into() });
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_medians_spreads_and_a_verdict() {
        let (mut results, samples) =
            (Results::default(), Sample::pairs(&[9., 1., 4., 2.], &[5., 7., 6., 6.]));
        let row = results.begin(Experiment::Lookups).add("a", ("dm", 10.0), &samples);
        assert_eq!((row.ours, row.baseline, row.ratio, row.added), (30., 60., Some(0.5), -30.));
        assert_eq!((row.range, row.baseline_range, row.rounds), ([10., 90.], [50., 70.], 4));
        for (target, met) in [
            (Target::RatioAtMost(0.5), true),
            (Target::RatioAtMost(0.49), false),
            (Target::RatioAtLeast(0.51), false),
            (Target::OursBelow(30.0), false),
            (Target::OursAtLeast(30.0), true),
            (Target::OursNear(32.0, 1.0), false),
        ] {
            row.target(target);
            assert_eq!(row.met, Some(met), "{:?}", row.wanted);
        }
        let row = results.add("b", MILLIS, &[Sample::new(0.0, 0.0)]);
        assert_eq!(row.target(Target::RatioAtMost(1.0)).met, Some(false));
    }

    #[test]
    fn only_emulated_runs_are_marked_as_biased() {
        let mut results = Results::default();
        for (accel, emulation_biased) in [("tcg", true), ("kvm", false)] {
            results.begin(Experiment::Lookups).accel = accel.into();
            assert_eq!(
                results
                    .add("a", MILLIS, &[Sample::new(1., 2.)])
                    .mark_emulation_bias()
                    .emulation_biased,
                emulation_biased
            );
        }
    }
}
