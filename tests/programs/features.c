// Less common things that tools do. What these print must be the same in the guest and on the host.
#include "common.h"
#include "sentry.skel.h"

#include <mqueue.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

#include <linux/perf_event.h>

// Any file that is the guest's, whoever asks.
#define GUEST_FILE "/proc/1/root/bin/busybox"

static void *wait_for_lock(void *file)
{
	CHECK(!flock((long)file, LOCK_EX));
	return NULL;
}

// Each descriptor must be this thread's own map, whatever the others open meanwhile.
static void *churn_maps(void *number)
{
	for (__u64 round = 0; round < 200; round++) {
		int map = create(BPF_MAP_TYPE_ARRAY, "churn", 4, 8, 1);
		__u64 value = (__u64)number << 32 | round;

		CHECK(!bpf_map_update_elem(map, &(__u32){ 0 }, &value, 0) && lookup(map) == value && !close(map));
	}
	return NULL;
}

// threads: makes calls while another thread's call waits for them.
int threads(char **args)
{
	long ours = open(GUEST_FILE, O_RDONLY), theirs = open(GUEST_FILE, O_RDONLY);
	pthread_t waiter, others[4];

	CHECK(!flock(ours, LOCK_EX) && !pthread_create(&waiter, NULL, wait_for_lock, (void *)theirs));
	usleep(200000);
	for (long i = 0; i < 4; i++)
		CHECK(!pthread_create(&others[i], NULL, churn_maps, (void *)i));
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_join(others[i], NULL));
	CHECK(!flock(ours, LOCK_UN) && !pthread_join(waiter, NULL));
	puts("threads run in parallel");
	return 0;
}

static void read_pieces(int file, int count, size_t size)
{
	unsigned long sum = 0, total = 0;
	unsigned char piece[5000];

	for (ssize_t len; count-- && (len = read(file, piece, size)) > 0; total += len)
		for (int i = 0; i < len; i++)
			sum = sum * 31 + piece[i];
	printf("%lu bytes, sum %lx\n", total, sum);
}

// offsets: a file's offset is where the tool has read to, whatever was read ahead.
int offsets(char **args)
{
	int file = open(GUEST_FILE, O_RDONLY), copy = dup(file);

	read_pieces(file, 30, 1000);
	printf("at %ld\n", lseek(copy, 0, SEEK_CUR));
	read_pieces(copy, 30, 77);
	printf("at %ld\n", lseek(file, -5, SEEK_CUR));
	read_pieces(file, 30, 4096);
	if (!fork())
		exit((read_pieces(file, 30, 512), 0));
	CHECK(wait(NULL) > 0);
	read_pieces(file, -1, 5000);
	read_pieces(open(GUEST_FILE, O_RDONLY), -1, 4096);
	return 0;
}

__attribute__((noinline)) long own_function(long first, long second)
{
	asm volatile("");
	return first * second;
}

// own-probes: traces a function of this very program.
int own_probes(char **args)
{
	struct sentry_bpf *skeleton = sentry_bpf__open();
	volatile long factor = 7, total = 0;

	bpf_program__set_autoload(skeleton->progs.on_own_entry, true);
	bpf_program__set_autoload(skeleton->progs.on_own_return, true);
	CHECK(!sentry_bpf__load(skeleton));
	CHECK(bpf_program__attach(skeleton->progs.on_own_entry) && bpf_program__attach(skeleton->progs.on_own_return));
	for (long i = 1; i <= 10; i++)
		total += own_function(i, factor);
	printf("arguments %llu, results %llu of %ld\n", skeleton->bss->own_arguments, skeleton->bss->own_results, total);
	return 0;
}

// arena: a program follows a pointer that the tool has stored in an arena, and adds to its target.
int arena(char **args)
{
	enum { TYPE_ARENA = 33, PAGES = 1000, SIZE = PAGES * 4096 };
	LIBBPF_OPTS(bpf_map_create_opts, map_options, .map_flags = BPF_F_MMAPABLE);
	int map = bpf_map_create((enum bpf_map_type)TYPE_ARENA, "arena", 0, 0, PAGES, &map_options);

	if (map < 0)
		return puts("this kernel has no arenas"), 0;
	volatile __u64 *start = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, map, 0), *far = start + SIZE / 8 - 1;
	const struct bpf_insn to_kernel = { BPF_ALU64 | BPF_MOV | BPF_X, 1, 1, 1, 1 };
	struct bpf_insn code[] = {
		{ BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_FD, 0, map }, { 0 },
		{ BPF_LD | BPF_DW | BPF_IMM, 1, 0, 0, (__u64)start }, { .imm = (__u64)start >> 32 },
		to_kernel,
		{ BPF_LDX | BPF_MEM | BPF_DW, 1, 1 },
		to_kernel,
		{ BPF_LDX | BPF_MEM | BPF_DW, 0, 1 },
		{ BPF_ALU64 | BPF_ADD | BPF_K, 0, .imm = 2 },
		{ BPF_STX | BPF_MEM | BPF_DW, 1, 0 },
		{ BPF_JMP | BPF_EXIT },
	};
	LIBBPF_OPTS(bpf_prog_load_opts, options, .prog_flags = BPF_F_SLEEPABLE);
	LIBBPF_OPTS(bpf_test_run_opts, run);

	CHECK(start != MAP_FAILED);
	int program = bpf_prog_load(BPF_PROG_TYPE_SYSCALL, "arena", "GPL", code, sizeof(code) / sizeof(*code), &options);

	*start = (__u64)far;
	*far = 40;
	CHECK(program >= 0 && !bpf_prog_test_run_opts(program, &run));
	printf("the program returned %u and stored %llu\n", run.retval, *far);
	return munmap((void *)start, SIZE);
}

// interfaces PID: looks for lo and for inner0, in our network namespace, in that process's, and in ours again.
int interfaces(char **args)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%s/ns/net", args[0]);
	int ours = open("/proc/thread-self/ns/net", O_RDONLY), theirs = open(path, O_RDONLY);

	for (int turn = 0; turn < 3; turn++) {
		printf("lo %u, inner0 %u\n", if_nametoindex("lo"), if_nametoindex("inner0"));
		CHECK(!setns(turn ? ours : theirs, CLONE_NEWNET));
	}
	CHECK(setns(ours, CLONE_NEWNS) && errno == EINVAL);
	return 0;
}

// mounts: mounts the kernel's file systems as Tetragon does, and reads from them.
int mounts(char **args)
{
	CHECK(!mount("none", "/sys/kernel/security", "securityfs", MS_RDONLY, NULL));
	CHECK(!access("/sys/kernel/security/lsm", R_OK) && !umount("/sys/kernel/security"));
	CHECK(!mkdir("/run/cgroups", 0700) && !mount("none", "/run/cgroups", "cgroup2", 0, NULL));
	CHECK(!access("/run/cgroups/cgroup.procs", R_OK) && !umount("/run/cgroups") && !rmdir("/run/cgroups"));
	puts("mounted");
	return 0;
}

static struct timespec in_a_moment(void)
{
	double time = seconds(CLOCK_REALTIME) + 0.2;

	return (struct timespec){ time, (time - (long)time) * 1e9 };
}

// deadlines: each kind of wait for a time of day ends at that time. Prints the year.
int deadlines(char **args)
{
	int timer = timerfd_create(CLOCK_REALTIME, 0);
	time_t now = time(NULL);
	sem_t never;

	mqd_t queue = mq_open("/deadlines", O_RDWR | O_CREAT, 0600, &(struct mq_attr){ .mq_maxmsg = 1, .mq_msgsize = 1 });
	timer_t posix_timer;
	sigset_t alarms;

	CHECK(!sem_init(&never, 0, 0) && queue >= 0 && !timer_create(CLOCK_REALTIME, NULL, &posix_timer));
	CHECK(!sigemptyset(&alarms) && !sigaddset(&alarms, SIGALRM) && !sigprocmask(SIG_BLOCK, &alarms, NULL));
	for (int kind = 0; kind < 6; kind++) {
		struct itimerspec when = { .it_value = in_a_moment() };

		if (kind == 0)
			CHECK(sem_timedwait(&never, &when.it_value) && errno == ETIMEDOUT);
		if (kind == 1)
			CHECK(!clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &when.it_value, NULL));
		if (kind == 2)
			CHECK(!timerfd_settime(timer, TFD_TIMER_ABSTIME, &when, NULL) && read(timer, &(__u64){ 0 }, 8) == 8);
		if (kind == 3)
			CHECK(!timer_settime(posix_timer, TIMER_ABSTIME, &when, NULL) && sigtimedwait(&alarms, NULL, &(struct timespec){ 20 }) == SIGALRM);
		if (kind == 4)
			CHECK(mq_timedreceive(queue, &(char){ 0 }, 1, NULL, &when.it_value) < 0 && errno == ETIMEDOUT);
		if (kind == 5)
			CHECK(!mq_send(queue, "", 1, 0) && mq_timedsend(queue, "", 1, 0, &when.it_value) && errno == ETIMEDOUT);
		CHECK(seconds(CLOCK_REALTIME) > when.it_value.tv_sec + when.it_value.tv_nsec / 1e9 - 0.1);
	}
	printf("%d\n", 1900 + gmtime(&now)->tm_year);
	return 0;
}

// calibration: expects the kernel to see this thread create a socket, as Falco does.
int calibration(char **args)
{
	struct perf_event_attr attr = { .type = PERF_TYPE_TRACEPOINT, .size = sizeof(attr) };
	FILE *id = fopen("/sys/kernel/tracing/events/syscalls/sys_enter_socket/id", "r");
	int ring = create(BPF_MAP_TYPE_RINGBUF, "ring", 0, 0, 4096);
	__u64 count;

	CHECK(id && fscanf(id, "%llu", &attr.config) == 1 && mmap(NULL, 3 * 4096, PROT_READ, MAP_SHARED, ring, 4096) != MAP_FAILED);
	int counter = syscall(SYS_perf_event_open, &attr, (int)syscall(SYS_gettid), -1, -1, 0);

	CHECK(!close(socket(AF_INET, SOCK_DGRAM, 0)) && read(counter, &count, sizeof(count)) == sizeof(count));
	printf("%llu socket\n", count);
	return syscall(SYS_gettid) != getpid();
}
