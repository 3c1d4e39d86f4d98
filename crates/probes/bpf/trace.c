// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The probes of `yagura trace`. The event layout must match src/trace.rs.
#include "kernel.h"

enum action { EXEC, OPEN, CONNECT, ACCEPT, LISTEN };

struct event {
	__u64 time_ns, lost;
	__u32 action, pid, ppid, uid;
	__s32 result;
	__u16 family, ports[2], arguments_len;
	__u32 unused;
	char name[16];
	__u8 addresses[2][16];
	char path[512], arguments[1024];
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 22);
} records SEC(".maps");

__u64 lost;

#define READ(to, from) bpf_probe_read_kernel(&(to), sizeof(from), &(from))

// The process must also be root's, since any process can take the name.
static __always_inline int is_proxy(struct task_struct *task)
{
	const __u64 proxy[2] = { 0x702d617275676179 /* "yagura-p" */, 0x79786f72 /* "roxy" */ };
	__u64 name[2] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), task->group_leader->comm);
	return name[0] == proxy[0] && name[1] == proxy[1] && task->real_cred->uid.val == 0;
}

static __always_inline struct event *begin(enum action action)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct event *event;

	// The proxy's own activity is neither reported nor counted as lost.
	if (is_proxy(task))
		return 0;
	event = bpf_ringbuf_reserve(&records, sizeof(*event), 0);
	if (!event) {
		__sync_fetch_and_add(&lost, 1);
		return 0;
	}
	event->time_ns = bpf_ktime_get_boot_ns();
	event->lost = lost;
	event->action = action;
	event->pid = task->tgid;
	event->ppid = task->real_parent->tgid;
	event->uid = task->real_cred->uid.val;
	event->result = event->arguments_len = event->path[0] = 0;
	bpf_probe_read_kernel_str(event->name, sizeof(event->name), task->group_leader->comm);
	return event;
}

SEC("tp_btf/sched_process_exec")
int executed(__u64 *arguments)
{
	struct mm_struct *mm = ((struct task_struct *)arguments[0])->mm;
	__u64 len = mm->arg_end - mm->arg_start;
	struct event *event = begin(EXEC);

	if (!event)
		return 0;
	bpf_probe_read_kernel_str(event->path, sizeof(event->path), ((struct linux_binprm *)arguments[2])->filename);
	len = len < sizeof(event->arguments) ? len : sizeof(event->arguments);
	if (!bpf_probe_read_user(event->arguments, len, (void *)mm->arg_start))
		event->arguments_len = len;
	bpf_ringbuf_submit(event, 0);
	return 0;
}

// At syscall exit the path has been paged in, and no kernel function name is needed.
SEC("tp_btf/sys_exit")
int opened(__u64 *arguments)
{
	const long open = 2, creat = 85, openat = 257, openat2 = 437, user_code_64 = 0x33;
	struct pt_regs *registers = (struct pt_regs *)arguments[0];
	long number = registers->orig_ax, first = registers->di, second = registers->si;
	struct event *event;

	// Read before the choice, or the compiler would choose between the fields' offsets.
	asm volatile("" : "+r"(first), "+r"(second));
	if ((number != open && number != creat && number != openat && number != openat2) || (__u16)registers->cs != user_code_64)
		return 0;
	if (!(event = begin(OPEN)))
		return 0;
	event->result = arguments[1];
	bpf_probe_read_user_str(event->path, sizeof(event->path), (void *)(number < openat ? first : second));
	bpf_ringbuf_submit(event, 0);
	return 0;
}

static __always_inline int report_socket(enum action action, struct sock_common *socket)
{
	const int ipv6 = 10;
	struct event *event = socket ? begin(action) : 0;

	if (!event)
		return 0;
	READ(event->family, socket->skc_family);
	READ(event->ports[0], socket->skc_num);
	READ(event->ports[1], socket->skc_dport);
	READ(event->addresses[0], socket->skc_rcv_saddr);
	READ(event->addresses[1], socket->skc_daddr);
	if (event->family == ipv6) {
		READ(event->addresses[0], socket->skc_v6_rcv_saddr);
		READ(event->addresses[1], socket->skc_v6_daddr);
	}
	bpf_ringbuf_submit(event, 0);
	return 0;
}

// By tcp_connect(), the socket has its local port.
SEC("kprobe")
int connected(struct pt_regs *registers)
{
	return report_socket(CONNECT, (struct sock_common *)registers->di);
}

SEC("kretprobe")
int accepted(struct pt_regs *registers)
{
	return report_socket(ACCEPT, (struct sock_common *)registers->ax);
}

SEC("tp_btf/inet_sock_set_state")
int listened(__u64 *arguments)
{
	const int listening = 10;

	return (int)arguments[2] == listening ? report_socket(LISTEN, (struct sock_common *)arguments[0]) : 0;
}
