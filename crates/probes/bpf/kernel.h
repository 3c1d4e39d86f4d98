// SPDX-License-Identifier: MIT OR GPL-2.0-only
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// Only the fields that are used. The loader relocates each by name (CO-RE).
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct { __u32 val; } kuid_t;
typedef struct { int counter; } atomic_t;
struct cred { kuid_t uid; };
struct kernfs_node { const char *name; __u64 id; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct cgroup { struct cgroup_subsys_state self; struct kernfs_node *kn; };
struct css_set { struct cgroup *dfl_cgrp; };
struct signal_struct { atomic_t live; };
struct mm_struct { unsigned long arg_start, arg_end; };
struct task_struct {
	unsigned int __state, flags;
	int pid, tgid;
	__u64 start_boottime;
	char comm[16];
	struct task_struct *group_leader, *real_parent;
	const struct cred *real_cred;
	struct css_set *cgroups;
	struct signal_struct *signal;
	struct mm_struct *mm;
};
struct bpf_iter_meta { struct seq_file *seq; };
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; };
struct linux_binprm { const char *filename; };
struct pt_regs { unsigned long ax, si, di, orig_ax, cs; };
struct in6_addr { __u8 bytes[16]; };
struct sock_common {
	__u32 skc_daddr, skc_rcv_saddr;
	__u16 skc_dport, skc_num, skc_family;
	struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
#pragma clang attribute pop

// The kernel allows these helpers only in programs with a GPL-compatible licence.
char licence[] SEC("license") = "Dual MIT/GPL";
