//! The experiments: which paper each comes from, and how our version differs.

use serde::{Deserialize, Serialize};

pub struct Paper {
    pub name: &'static str,
    pub title: &'static str,
    pub experiments: &'static [ExperimentInfo],
    /// What is not repeated, and why.
    pub left_out: &'static [(&'static str, &'static str)],
}

pub struct ExperimentInfo {
    pub experiment: Experiment,
    /// Where in the paper it is.
    pub place: &'static str,
    pub title: &'static str,
    pub method: &'static str,
}

macro_rules! papers {
    ($($name:literal, $title:literal { $($experiment:ident: $place:literal, $what:literal, $method:literal;)* } $left_out:expr;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Experiment { $($($experiment),*),* }

        pub const PAPERS: &[Paper] = &[$(Paper {
            name: $name,
            title: $title,
            experiments: &[$(ExperimentInfo { experiment: Experiment::$experiment, place: $place, title: $what, method: $method }),*],
            left_out: &$left_out,
        }),*];
    };
}

papers! {
    "TeleBPF", "eBPF プログラムによる安全かつ透過的な VM 内システム監視機構" {
        Calls: "figure 4", "Time for each system call",
            "The baseline is the same call inside the guest. Section 5.2 gives most calls no number of their own, but 241 to 353 µs added. Its mmap is of 64 MiB, and the one among the single calls here of 36 KiB.";
        Breakdown: "figure 5", "Where a call's time goes",
            "Derived, as a mean over the calls that reach the guest: execution is a call's time inside the guest, and communication is what forwarding adds to a lookup. The baseline is TCP.";
        Transports: "figure 6", "Shared queue, vsock and TCP",
            "The same calls together. Over vsock and TCP the tool runs with --copy.";
        Lookups: "figure 7", "A map against a ring buffer",
            "The baseline is the same program inside the guest, unless the row names another.";
        Monitor: "figure 8", "A tool's start-up, and each event",
            "The tool is a monitor of our own that uses the kernel as Sysmon does, with a 64 MiB perf buffer.";
    } [
        ("Sysmon itself, unless it is installed", "It is in no Debian suite. Our monitor loads fewer and smaller programs, so the buffer weighs more in its start-up."),
    ];

    "SEmigrate", "複数ホストにまたがる VM のメモリデータ保護の最適化手法" {
        Uniform: "figures 2 and 3", "What uniform protection costs",
            "The paper's baseline against no protection: TLS on every hop, and a store that re-encrypts each page. Ours leaves free pages out even then, unless a row says that it is with them.";
        Split: "figures 8, 12 and 14", "Time for a split migration",
            "Half of what is in use goes to a store. The paper's baselines also encrypt and send free pages. For those rows, a guest process keeps the pages that are otherwise freed.";
        SplitCpu: "figures 9 and 13", "CPU use of each host during it",
            "Each daemon's share of a core, against uniform protection. A migration that does the same work faster shows a larger share.";
        InUse: "figure 15", "Time against memory in use",
            "Selective, with half of the guest kept. The baseline is uniform protection of a full guest, since the paper's sends every page, free or not.";
        Workload: "figures 10, 16 and 18", "A memory-heavy workload after the split",
            "It changes a word in each page, of which half are remote. The baseline is uniform protection, unless the row names another.";
        WorkloadCpu: "figures 11 and 17", "CPU use of each host under it",
            "Each daemon's share of a core, against uniform protection.";
        Classify: "figure 19", "Classifying a page",
            "The baseline is encrypting a page. A rule's time includes reading each exempt page again, to see that it has not changed meanwhile. Ours are for each page in use; the paper's 104 ns is a mean over all pages, of which 44% are free.";
    } [
        ("The 96 GB guest, on three hosts", "Sizes and hosts are options: see --memory, and the benchmark called hosts."),
        ("Sending free pages unencrypted", "Free pages keep old secrets, so no mode sends them. Their effect shows in time against memory in use."),
    ];

    "Monarch Scheduler 2.0", "実用性を考慮した仮想マシン間プロセススケジューラ" {
        WalkProcesses: "figure 4", "A walk against the number of processes",
            "Ours is all that `yagura ps` reads. The baseline is drgn with debug symbols, which reads only each PID, state and name from a copy of the same RAM. Both run on the host, and are scaled to the same number of processes.";
        WalkVms: "figure 5", "A walk against the number of VMs",
            "The VMs have about 300 processes in total, and times are scaled to exactly 300. The baseline is one VM.";
        Quantum: "figure 7", "A web server's cost against the quantum",
            "lighttpd under a policy that holds nothing, against no policy. The daemon shares the guests' core.";
        Interval: "section 5.3", "Accuracy of the interval",
            "A quantum of 10 ms, against a thread that sleeps for 10 ms at a time.";
        Charge: "figure 8", "Accuracy of CPU time",
            "Two spinners in two VMs share one core. The baseline is what each guest itself counts.";
        Stop: "figure 9", "Time to stop a process",
            "From the start of the quantum that decides it, until the process last runs or first runs again. The baseline is one quantum. Section 5.5 gives no such time, but that 93% of tries stop a process that does I/O within a second.";
        Idle: "figure 10", "Idle-time scheduling",
            "lighttpd in one VM and an indexer in another share one core. The baseline is the indexer stopped. Rows with caps or weights have no policy, and use the host's cgroups in place of Xen's credit scheduler.";
        Priority: "figure 11", "Priority and shares",
            "Encoders in one VM and an indexer in another share one core. The baseline is no policy.";
        Hybrid: "figures 13 to 15", "Hybrid scheduling",
            "The policy holds nothing for a share of the time. The baseline is 100%, or for lighttpd the indexer stopped.";
    } [
        ("Figure 6, and the other figures' bars for the first Monarch Scheduler", "It is a process in Xen's domain 0, and works only there."),
        ("Figure 7's quantum of 0.1 ms, and its 36 processes", "Our shortest quantum is 1 ms, and two guests' kernels alone have more threads."),
        ("Figure 15's sweep of hybrid shares", "Only its point at 50% is run, for which the paper gives a number. The sweep is of the idle-time policy."),
        ("Figure 12, and all else on Windows guests", "Yagura has no back end for Windows."),
    ];

    "Oikawa", "OS 共存環境におけるカーネル間隔離機能の性能への影響" {
        Dispatch: "tables 1 and 2", "Waking a monitor at each level of isolation",
            "From the order until the answer is back, against a thread. The paper's ratios are of its VMM to its HAL; table 1's, on a Core 2, are shown beside the times, and table 2's, on an Atom, beside the cycles.";
    } [
        ("Its own three systems", "L4, its HAL and its VMM run on bare machines. A thread, a process and a micro-VM take their place."),
    ];

    "Yagura's own", "" {
        Hooks: "", "Other overheads of a tool", "Calls that stay on the host, waking the proxy, and a tool that is idle.";
        AgainstQemu: "", "A split against QEMU's own migration",
            "Ours is the wall time of the command, with --keep 50% and every other option at its default, which is encryption and two replicas. QEMU has private huge pages at both ends, and its time runs until a copy that was already waiting resumes. Each row names the best of its settings, which counts.";
        DefaultDomain: "", "A default domain against virsh migrate",
            "The domain has private RAM on both hosts. Both times are the wall time of the command, but in a row for the job time, the baseline is the time that libvirt reports, without stopping the source's QEMU. QEMU uses TLS with x509 certificates, and the best of its settings counts. Bytes are counted on the network interface.";
        Large: "", "A large guest", "As above, with half of what is in use going to stores.";
        SlowLink: "", "A slow network", "The same, with all traffic through one kernel token bucket filter.";
        Faults: "", "A page fault", "Faults in a real QEMU are caused from the host, so no emulation is in them. Post-copy is with or without its channel for faults. Its background copy is either throttled, which in QEMU 7.2 holds up faults too, or competes with them as it does by default. Yagura has no background copy.";
        WorkingSet: "", "A split guest's throughput", "Its working set is scattered over its memory, skewed, and fits --keep. The baseline is the same guest, whole.";
        Valkey: "", "Valkey as the store", "The baseline is Yagura's own store.";
        Hosts: "", "Real hosts", "The operator's VM, migrated back and forth. The baseline is no protection.";
        Introspect: "", "A first look at a guest", "From the start of the process, with nothing cached.";
        Pass: "", "A watch's pass over a kernel", "At each level of isolation.";
        Loop: "", "The scheduler's loop", "Its share of a core, against a thread that only wakes once a quantum.";
        Fleet: "", "Cost per VM, with many VMs", "The daemon and its monitors, under a watch, a policy and a ps each second.";
        SharedRam: "", "Shared against anonymous RAM",
            "A guest on a RAM file against one on QEMU's default, private memory with huge pages. Emulation hides the cost of page faults, so the same work is also done on the host.";
    } [];
}
