//! Prometheus metrics. No label contains text from a guest.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_api::{Coverage, Paging, Proxy};
use yagura_migration::pager::Latency;

use crate::api::daemon::Daemon;
use crate::features::watch::Watch;

const MAX_CLIENTS: usize = 16;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Binding is retried in the background, since a failure must not leave split VMs without their
/// pager.
pub async fn serve(address: String, daemon: Arc<Daemon>) -> Infallible {
    let listener = loop {
        match TcpListener::bind(&address).await {
            Ok(listener) => break listener,
            Err(error) => {
                tracing::error!(address, %error, "cannot serve metrics. Check `metrics` in the daemon's config")
            }
        }
        sleep(3 * CLIENT_TIMEOUT).await;
    };
    let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let (permit, daemon) = (permits.clone().acquire_owned().await, daemon.clone());
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = hyper::service::service_fn(move |request| {
            std::future::ready(answer(&request, &daemon))
        });
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            drop((timeout(CLIENT_TIMEOUT, connection).await, permit));
        });
    }
}

fn answer<T>(request: &Request<T>, daemon: &Daemon) -> hyper::http::Result<Response<String>> {
    let response = Response::builder().header(header::CONTENT_TYPE, prometheus::TEXT_FORMAT);
    match request.uri().path() {
        "/metrics" => match block_in_place(|| encode(collect(daemon))) {
            Ok(page) => response.body(page),
            Err(error) => response
                .status(StatusCode::INTERNAL_SERVER_ERROR)
                .body(format!("cannot encode the metrics: {error}\n")),
        },
        _ => response.status(StatusCode::NOT_FOUND).body("See /metrics\n".into()),
    }
}

/// A metric's name, what it means, and how it is read. Counters end in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

fn flag(is_so: bool) -> f64 {
    u8::from(is_so).into()
}

const VM: &[Metric<yagura_api::Vm>] = &[
    ("vm_running", "Whether the guest runs", |vm| flag(vm.state == "running")),
    ("vm_memory_bytes", "The guest's memory", |vm| vm.memory_bytes as f64),
    ("vm_resident_bytes", "Guest memory that is resident on this host", |vm| {
        vm.paging.as_ref().map_or(0.0, |paging| paging.resident_bytes as f64)
    }),
];

const PAGING: &[Metric<Paging>] = &[
    ("paging_remote_bytes", "Memory that is only in stores", |it| it.remote_bytes as f64),
    ("paging_stalled", "Whether the guest is stalled on a page that cannot be fetched", |it| {
        flag(it.stall.is_some())
    }),
    ("paging_replicas", "The configured number of replicas of each page", |it| {
        it.replicas().into()
    }),
    ("paging_short_bytes", "Memory with fewer verified replicas than configured", |it| {
        it.short_bytes as f64
    }),
    ("paging_unverified_bytes", "Memory with a replica that is not verified yet", |it| {
        it.unverified_bytes as f64
    }),
    ("paging_unreadable_bytes", "Memory with no readable replica", |it| it.unreadable_bytes as f64),
    ("paging_bad_copies_total", "Replicas that were found missing or damaged", |it| {
        it.bad_copies as f64
    }),
    ("paging_store_problems", "Stores of the VM that report a problem", |it| {
        it.problems.len() as f64
    }),
    ("page_ins_total", "Pages fetched from stores", |it| it.page_ins as f64),
    ("page_outs_total", "Pages evicted", |it| it.page_outs as f64),
    ("page_uploads_total", "Evicted pages that had to be sent to a store", |it| {
        it.page_uploads as f64
    }),
];

const PROXY: &[Metric<Proxy>] = &[
    ("proxy_connected", "Whether the proxy answers, in a VM that has a link", |it| {
        flag(it.connected)
    }),
    ("proxy_tools", "Tool processes that are attached to the VM", |it| it.tools.into()),
];

const WATCH: &[Metric<yagura_api::Watch>] = &[
    ("watch_active", "Whether the watch is checking, and not waiting", |it| {
        flag(it.state == "watching")
    }),
    ("watch_findings_total", "Findings since the watch was started", |it| it.total_findings as f64),
    ("watch_passes_total", "Passes over the kernel", |it| it.passes as f64),
];

const TOOL: &[Metric<Coverage>] = &[
    ("tool_covered", "Whether the standing tool is attached", |it| flag(it.covered)),
    ("tool_gaps_total", "Gaps during which the standing tool was not attached", |it| {
        it.total_gaps as f64
    }),
    ("tool_gap_seconds_total", "The total length of the standing tool's gaps", |it| {
        it.total_gap_ms as f64 / 1e3
    }),
    ("tool_lost_events_total", "Events that the standing tool reports as lost", |it| {
        it.lost_events as f64
    }),
    (
        "tool_dropped_lines_total",
        "Output lines of the standing tool that were dropped because of max_lines",
        |it| it.dropped_lines as f64,
    ),
];

fn label(name: &str, value: &str) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.into());
    label
}

fn family(name: &str, help: &str, kind: MetricType, samples: Vec<proto::Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(format!("yagura_{name}"));
    family.set_help(format!("{help}."));
    family.set_field_type(kind);
    family.set_metric(samples);
    family
}

fn add<T>(
    families: &mut Vec<MetricFamily>,
    metrics: &[Metric<T>],
    subjects: impl Iterator<Item = (Vec<LabelPair>, T)>,
) {
    let subjects: Vec<_> = subjects.collect();
    for (name, help, read) in metrics {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let sample = |(labels, subject): &(Vec<LabelPair>, T)| {
            let mut sample = proto::Metric::from_label(labels.clone());
            if kind == MetricType::COUNTER {
                let mut counter = proto::Counter::default();
                counter.set_value(read(subject));
                sample.set_counter(counter);
            } else {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(read(subject));
                sample.set_gauge(gauge);
            }
            sample
        };
        families.push(family(name, help, kind, subjects.iter().map(sample).collect()));
    }
}

fn histogram(labels: Vec<LabelPair>, latency: Latency) -> proto::Metric {
    let bucket = |(bound_us, count)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound_us as f64 / 1e6);
        bucket.set_cumulative_count(count);
        bucket
    };
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(Latency::BOUNDS_US.into_iter().zip(latency.within).map(bucket).collect());
    histogram.set_sample_count(latency.count);
    histogram.set_sample_sum(latency.sum.as_secs_f64());
    let mut sample = proto::Metric::from_label(labels);
    sample.set_histogram(histogram);
    sample
}

fn collect(daemon: &Daemon) -> Vec<MetricFamily> {
    let (mut families, of_vm) = (Vec::new(), |vm: &str| vec![label("vm", vm)]);
    let (vms, live) = (daemon.registry.list(), daemon.registry.all_live());
    add(&mut families, VM, vms.iter().map(|vm| (of_vm(&vm.name), vm.clone())));
    let alive = || vms.iter().filter(|vm| vm.qemu_pid.is_some());
    let paging = alive().filter_map(|vm| Some((of_vm(&vm.name), vm.paging.clone()?)));
    add(&mut families, PAGING, paging.filter(|(_, paging)| paging.keep_bytes.is_some()));
    let proxies = alive().filter_map(|vm| Some((of_vm(&vm.name), vm.proxy.clone()?)));
    add(&mut families, PROXY, proxies.filter(|(_, proxy)| proxy.link != "none"));
    let watches = live.iter().map(|vm| (of_vm(vm.name()), vm.subscriber::<Watch>().report()));
    add(&mut families, WATCH, watches.filter(|(_, watch)| watch.state != "off"));
    let tools = daemon.tools.report(&daemon.registry).into_iter().filter(|one| one.tool.is_some());
    let tools = tools.map(|one| (vec![label("vm", &one.vm), label("tool", one.tool())], one));
    add(&mut families, TOOL, tools);

    let latencies =
        live.iter().filter_map(|vm| Some(histogram(of_vm(vm.name()), vm.pager()?.stats().latency)));
    let help = "How long a fetch from a store takes";
    families.push(family("page_in_seconds", help, MetricType::HISTOGRAM, latencies.collect()));
    families
}

fn encode(mut families: Vec<MetricFamily>) -> prometheus::Result<String> {
    // The encoder rejects a metric that has no samples.
    families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_types_are_kept_and_labels_are_escaped() {
        let metrics: &[Metric<f64>] = &[("a_total", "A", |it| *it), ("b", "B", |it| it / 2.0)];
        let mut families = Vec::new();
        add(&mut families, metrics, [(vec![label("vm", "a\"\n")], 3.0)].into_iter());
        add(&mut families, VM, std::iter::empty());
        let expected = r#"# HELP yagura_a_total A.
# TYPE yagura_a_total counter
yagura_a_total{vm="a\"\n"} 3
# HELP yagura_b B.
# TYPE yagura_b gauge
yagura_b{vm="a\"\n"} 1.5
"#;
        assert_eq!(encode(families).unwrap(), expected);
    }
}
