//! Prometheus metrics. No label contains text from a guest.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_api::{Coverage, Paging, Proxy};
use yagura_migration::pager::Latency;

use crate::registry::Registry;

const MAX_CLIENTS: usize = 16;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Binding is retried in the background, since a failure must not leave split VMs without their
/// pager.
pub async fn serve(address: String, registry: Arc<Registry>) -> Infallible {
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
        let (permit, registry) = (permits.clone().acquire_owned().await, registry.clone());
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = hyper::service::service_fn(move |request| {
            std::future::ready(answer(&request, &registry))
        });
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            drop((timeout(CLIENT_TIMEOUT, connection).await, permit));
        });
    }
}

fn answer<T>(request: &Request<T>, registry: &Registry) -> hyper::http::Result<Response<String>> {
    let response = Response::builder().header(header::CONTENT_TYPE, "text/plain; version=0.0.4");
    match request.uri().path() {
        "/metrics" => response.body(block_in_place(|| page(registry))),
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

fn heading(page: &mut String, name: &str, help: &str, kind: &str) {
    let _ = writeln!(page, "# HELP yagura_{name} {help}.\n# TYPE yagura_{name} {kind}");
}

fn add<T>(page: &mut String, metrics: &[Metric<T>], subjects: impl Iterator<Item = (String, T)>) {
    let subjects: Vec<_> = subjects.collect();
    for (name, help, read) in metrics {
        heading(page, name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        for (labels, subject) in &subjects {
            let _ = writeln!(page, "yagura_{name}{{{labels}}} {}", read(subject));
        }
    }
}

fn page(registry: &Registry) -> String {
    // Valid names contain nothing that needs escaping.
    let (mut page, label) = (String::new(), |vm: &str| format!("vm=\"{vm}\""));
    let (vms, live) = (registry.list(), registry.all_live());
    add(&mut page, VM, vms.iter().map(|vm| (label(&vm.name), vm.clone())));
    let alive = || vms.iter().filter(|vm| vm.qemu_pid.is_some());
    let paging = alive().filter_map(|vm| Some((label(&vm.name), vm.paging.clone()?)));
    add(&mut page, PAGING, paging.filter(|(_, paging)| paging.keep_bytes.is_some()));
    let proxies = alive().filter_map(|vm| Some((label(&vm.name), vm.proxy.clone()?)));
    add(&mut page, PROXY, proxies.filter(|(_, proxy)| proxy.link != "none"));
    let watches = live.iter().map(|vm| (label(vm.name()), vm.watch.report(vm)));
    add(&mut page, WATCH, watches.filter(|(_, watch)| watch.state != "off"));
    let tools = registry.tools.report(registry).into_iter().filter(|one| one.tool.is_some());
    add(
        &mut page,
        TOOL,
        tools.map(|one| (format!("{},tool=\"{}\"", label(&one.vm), one.tool()), one)),
    );

    const NAME: &str = "page_in_seconds";
    heading(&mut page, NAME, "How long a fetch from a store takes", "histogram");
    for (vm, pager) in live.iter().filter_map(|vm| Some((label(vm.name()), vm.paging.pager()?))) {
        let Latency { within, count, sum } = pager.stats().latency;
        let bounds = Latency::BOUNDS_US.map(|bound| (bound as f64 / 1e6).to_string());
        for (bound, count) in bounds.into_iter().zip(within).chain([("+Inf".into(), count)]) {
            let _ = writeln!(page, "yagura_{NAME}_bucket{{{vm},le=\"{bound}\"}} {count}");
        }
        let _ = writeln!(page, "yagura_{NAME}_sum{{{vm}}} {}", sum.as_secs_f64());
        let _ = writeln!(page, "yagura_{NAME}_count{{{vm}}} {count}");
    }
    page
}
