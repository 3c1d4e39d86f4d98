// The kernel's half of `client sentry` and `client kinds`.
#include <linux/bpf.h>
#include <bpf/bpf_core_read.h>
#include <asm/ptrace.h>
#include <linux/types.h>
#include <stdbool.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
#include <bpf/usdt.bpf.h>

#include "client.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";

struct task_struct {
	int tgid;
	struct task_struct *real_parent;
} __attribute__((preserve_access_index));

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
} process_events SEC(".maps");

// Its own pid, whose events are dropped.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} own_pid SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_USER_RINGBUF);
	__uint(max_entries, 4096);
} numbers SEC(".maps");

__u64 total, seen[KINDS], own_arguments, own_results;

static __always_inline int report_event(void *ctx, __u32 what)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct process_event process_event = { bpf_ktime_get_ns(), what, BPF_CORE_READ(task, tgid), BPF_CORE_READ(task, real_parent, tgid), bpf_get_current_uid_gid() };
	__u32 *pid = bpf_map_lookup_elem(&own_pid, &(__u32){ 0 });

	if (pid && *pid != process_event.pid)
		bpf_perf_event_output(ctx, &process_events, BPF_F_CURRENT_CPU, &process_event, sizeof(process_event));
	return 0;
}

SEC("raw_tp/sched_process_exec")
int on_exec(void *ctx)
{
	return report_event(ctx, 0);
}

SEC("tp/sched/sched_process_exit")
int on_exit(void *ctx)
{
	return report_event(ctx, 1);
}

// Lets UDP over IPv4 through.
SEC("socket")
int on_packet(struct __sk_buff *packet)
{
	__u8 protocol = 0;

	bpf_skb_load_bytes(packet, 14 + 9, &protocol, 1);
	return protocol == 17 ? packet->len : 0;
}

static long add(struct bpf_dynptr *sample, void *unused)
{
	__u64 *number = bpf_dynptr_data(sample, 0, sizeof(*number));

	total += number ? *number : 0;
	return 0;
}

SEC("?raw_tp")
int drain_numbers(void *ctx)
{
	return bpf_user_ringbuf_drain(&numbers, add, 0, 0) < 0;
}

SEC("?uprobe//proc/self/exe:own_function")
int BPF_KPROBE(on_own_entry, long first, long second)
{
	own_arguments += first + second;
	return 0;
}

SEC("?uretprobe//proc/self/exe:own_function")
int BPF_KRETPROBE(on_own_return, long result)
{
	own_results += result;
	return 0;
}

#define COUNTS(section, name, kind, verdict) \
	SEC("?" section) int name(void *ctx) \
	{ \
		seen[kind] = 1; \
		return verdict; \
	}

COUNTS("xdp", by_xdp, 0, XDP_PASS)
COUNTS("tc", by_tc, 1, 0)
COUNTS("cgroup_skb/egress", by_cgroup, 2, 1)
COUNTS("lsm/socket_create", by_lsm, 3, 0)
COUNTS("fentry/udp_sendmsg", by_fentry, 4, 0)
COUNTS("kprobe/udp_sendmsg", by_kprobe, 5, 0)
COUNTS("uprobe//usr/bin/client:probed", by_uprobe, 6, 0)
COUNTS("usdt//usr/bin/client:client:poke", by_usdt, 7, 0)
COUNTS("raw_tp", by_tail_call, 8, 0)

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} next SEC(".maps");

SEC("?raw_tp")
int make_tail_call(void *ctx)
{
	bpf_tail_call(ctx, &next, 0);
	return 0;
}
