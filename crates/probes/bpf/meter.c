// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reports which processes use a guest's CPUs. The record layouts must match src/record.rs.
#include "kernel.h"

#define PF_KTHREAD 0x200000
#define TASK_DEAD 0x80
// The minimum interval between reports of a thread's CPU time, and between wake-ups of the host.
#define PERIOD_NS 7000000
// A wake-up costs the guest far more than a record. So the longer a thread has kept running, the
// longer its records may wait for one, up to this limit.
#define MAX_WAKEUP_DELAY_NS 100000000
// "yagura-proxy", as the two words of a task's comm.
#define PROXY_0 0x702d617275676179
#define PROXY_1 0x79786f72
#define MAX_NAME 256

enum kind { SEEN = 1, RAN, ENDED };

struct header {
	__u64 start_ns, ns;
	__u32 kind, pid, tid, runnable;
};

struct attrs {
	__u64 name[2];
	__u32 ppid, uid;
};

struct seen {
	struct header header;
	struct attrs attrs;
	__u64 in_kernel;
	// Names from the leaf up, each ended by a NUL.
	char cgroup[512 + MAX_NAME];
};

// What has been reported about a thread. If an entry is evicted, the thread is just reported again.
struct thread {
	__u64 start_ns, unreported_ns, reported_at, steady_since, cgroup, runnable;
	struct attrs attrs;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 8192);
	__type(key, __u32);
	__type(value, struct thread);
} threads SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} records SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct seen);
} listing SEC(".maps");

__u64 woken_at;

static __always_inline struct attrs attrs_of(struct task_struct *leader)
{
	const __u64 *name = (const __u64 *)leader->comm;

	return (struct attrs){ { name[0], name[1] }, leader->real_parent->tgid, leader->real_cred->uid.val };
}

static __always_inline void describe(struct task_struct *leader, struct seen *seen)
{
	struct cgroup *cgroup = leader->cgroups->dfl_cgrp;
	// Kept in memory, or Linux 6.1 would follow its bounds into branches that cannot be taken.
	volatile __u64 *used = &seen->header.ns;
	__u64 at;

	seen->header = (struct header){ .start_ns = leader->start_boottime, .kind = SEEN, .pid = leader->tgid };
	seen->attrs = attrs_of(leader);
	seen->in_kernel = leader->flags & PF_KTHREAD;
	for (int depth = 0; depth < 16 && *used < 511 && cgroup->self.parent; depth++) {
		long len = bpf_probe_read_kernel_str(seen->cgroup + (*used & 511), MAX_NAME, cgroup->kn->name);

		*used += len > 0 ? len : 0;
		cgroup = cgroup->self.parent->cgroup;
	}
	if ((at = *used) < sizeof(seen->cgroup))
		seen->cgroup[at] = 0;
}

// Lists the processes that existed before the programs were attached.
SEC("iter/task")
int list(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	__u32 first = 0;
	struct seen *seen = bpf_map_lookup_elem(&listing, &first);

	if (task && seen && task->pid == task->tgid) {
		describe(task, seen);
		bpf_seq_write(context->meta->seq, seen, sizeof(*seen));
	}
	return 0;
}

// The scheduler has charged CPU time to a thread. No process appears or is renamed without running.
SEC("tp_btf/sched_stat_runtime")
int charged(__u64 *arguments)
{
	struct task_struct *task = (struct task_struct *)arguments[0], *leader = task->group_leader;
	__u64 now = bpf_ktime_get_ns(), start_ns = leader->start_boottime, runnable = !task->__state;
	__u64 cgroup = leader->cgroups->dfl_cgrp->kn->id;
	struct attrs attrs = attrs_of(leader);
	__u32 tid = task->pid;
	struct thread *known = bpf_map_lookup_elem(&threads, &tid);

	if (!known || known->start_ns != start_ns) {
		bpf_map_update_elem(&threads, &tid, &(struct thread){ .start_ns = start_ns }, BPF_ANY);
		if (!(known = bpf_map_lookup_elem(&threads, &tid)))
			return 0;
	}
	known->unreported_ns += arguments[1];

	if (task->signal->live.counter &&
	    (known->cgroup != cgroup || known->attrs.name[0] != attrs.name[0] || known->attrs.name[1] != attrs.name[1] ||
	     known->attrs.ppid != attrs.ppid || known->attrs.uid != attrs.uid)) {
		struct seen *seen = bpf_ringbuf_reserve(&records, sizeof(*seen), 0);

		if (!seen)
			return 0;
		describe(leader, seen);
		bpf_ringbuf_submit(seen, BPF_RB_FORCE_WAKEUP);
		known->cgroup = cgroup;
		known->attrs = attrs;
	}

	if (now - known->reported_at >= PERIOD_NS || (known->runnable && !runnable) || task->__state & TASK_DEAD) {
		struct header ran = { start_ns, known->unreported_ns, RAN, task->tgid, tid, runnable };
		__u64 waited = now - woken_at;
		int wakes;

		if (now - known->reported_at > MAX_WAKEUP_DELAY_NS)
			known->steady_since = now;
		// The proxy and the kernel's workers run for each wake-up, and so must cause none.
		wakes = waited >= PERIOD_NS && (waited >= MAX_WAKEUP_DELAY_NS || 2 * waited >= now - known->steady_since) &&
			!(task->flags & PF_KTHREAD) && !(attrs.name[0] == PROXY_0 && attrs.name[1] == PROXY_1);
		if (bpf_ringbuf_output(&records, &ran, sizeof(ran), wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP))
			return 0;
		woken_at = wakes ? now : woken_at;
		known->unreported_ns = 0;
		known->reported_at = now;
		known->runnable = runnable;
	}
	return 0;
}

SEC("tp_btf/sched_process_free")
int freed(__u64 *arguments)
{
	struct task_struct *task = (struct task_struct *)arguments[0];
	struct header ended = { .start_ns = task->start_boottime, .kind = ENDED, .pid = task->tgid };

	if (task->pid == task->tgid)
		bpf_ringbuf_output(&records, &ended, sizeof(ended), BPF_RB_NO_WAKEUP);
	return 0;
}
