//! Individual calls, over each of the three transports to the guest.

use yagura_testkit::{Guest, Mode, Run};

use super::Bench;
use crate::bench::measurements::Measurements;
use crate::bench::papers::Experiment;
use crate::bench::results::PaperResult::{Added, Ratio, Value};
use crate::bench::results::{MICROS, MILLIS, NANOS, PERCENT, Results, Sample};

/// The calls of `client each` that make one round trip to the guest. `OTHERS` has the rest.
const FORWARDED: [&str; 8] = [
    "BTF_LOAD",
    "MAP_CREATE",
    "PROG_LOAD",
    "MAP_UPDATE_ELEM",
    "MAP_LOOKUP_ELEM",
    "OBJ_GET_INFO_BY_FD",
    "perf_event_open",
    "ioctl",
];
const OTHERS: [&str; 4] = ["mmap", "epoll_create1", "epoll_ctl", "close"];

/// The mean shares of communication, of execution, and of the rest.
fn breakdown(times: &Measurements, transport: &str, round: usize) -> [f64; 3] {
    let time = |transport: &str, call: &str| times[&format!("{transport} {call}")][round];
    let trip = (time(transport, "MAP_LOOKUP_ELEM") - time("guest", "MAP_LOOKUP_ELEM")).max(0.0);
    let shares = FORWARDED.map(|call| {
        let execution = (time("guest", call) / time(transport, call)).min(1.0);
        let communication = (trip / time(transport, call)).min(1.0 - execution);
        [communication, execution, 1.0 - execution - communication]
    });
    [0, 1, 2].map(|part| shares.iter().map(|call| call[part]).sum::<f64>() / shares.len() as f64)
}

impl Bench<'_> {
    pub fn each_call(&self, tcp: &Guest, results: &mut Results) {
        eprintln!("measuring: each call");
        let mut times = Measurements::default();
        for _ in 0..self.rounds {
            for (transport, mut command) in [
                ("guest", self.vm.sh("client each")),
                ("queue", self.tool(&self.vm, Mode::Mapped, "each")),
                ("vsock", self.tool(&self.vm, Mode::Copied, "each")),
                ("TCP", self.tool(tcp, Mode::Copied, "each")),
            ] {
                self.settle();
                times.read(&format!("{transport} "), &command.ok());
                let last = |call| *times[&format!("{transport} {call}")].last().unwrap();
                times.push(transport, FORWARDED.into_iter().chain(OTHERS).map(last).sum());
            }
        }
        for call in FORWARDED.into_iter().chain(OTHERS) {
            let stated = match call {
                "MAP_CREATE" => Some(Added(-1400.0)),
                "MAP_LOOKUP_ELEM" => Some(Added(1100.0)),
                _ => None,
            };
            let samples = times.pairs(&format!("queue {call}"), &format!("guest {call}"));
            results
                .begin(Experiment::Calls)
                .add(call, MICROS, &samples)
                .paper("5.2", stated)
                .mark_emulation_bias();
        }

        let parts = [("communication", 75.1), ("execution", 22.7), ("the rest", 2.1)];
        for transport in ["queue", "vsock"] {
            for (index, (part, stated)) in parts.into_iter().enumerate() {
                let share = |transport, round| breakdown(&times, transport, round)[index];
                let samples: Vec<_> = (0..self.rounds)
                    .map(|n| Sample::new(share(transport, n), share("TCP", n)))
                    .collect();
                let row = results.begin(Experiment::Breakdown).add(
                    format!("by {transport}: {part}"),
                    PERCENT,
                    &samples,
                );
                row.paper("5.2", Value(stated)).mark_emulation_bias().mark_derived();
            }
        }

        for (ours, baseline, stated) in
            [("queue", "vsock", None), ("vsock", "TCP", Some(Ratio(0.9)))]
        {
            let name = format!("all calls by {ours}, against {baseline}");
            let samples = times.pairs(ours, baseline);
            results.begin(Experiment::Transports).add(name, MICROS, &samples).paper("5.2", stated);
        }
    }

    pub fn transports(&self, tcp: &Guest, results: &mut Results) {
        eprintln!("measuring: vsock against TCP");
        let copied = |args| {
            self.pair(self.tool(&self.vm, Mode::Copied, args), self.tool(tcp, Mode::Copied, args))
        };
        results.begin(Experiment::Transports).add(
            "lookup by vsock, against TCP",
            MICROS,
            &copied("lookups 3000"),
        );
        (results.begin(Experiment::Monitor))
            .add("start-up by vsock, against TCP", MILLIS, &copied("sentry time"))
            .paper("5.4", Ratio(0.89));
        let [ring, map] =
            ["drain", "lookups 100000"].map(|args| self.tool(&self.vm, Mode::Mapped, args));
        (results.begin(Experiment::Lookups))
            .add("a value from a ring, against one from a map", NANOS, &self.pair(ring, map))
            .mark_emulation_bias();
    }
}
