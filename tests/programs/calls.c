// Descriptors, errors and maps. What these print must be the same in the guest and on the host.
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <linux/vm_sockets.h>

__u64 lookup(int map)
{
	__u32 key = 0;
	__u64 value = 0;

	return bpf_map_lookup_elem(map, &key, &value) ? -errno : value;
}

// A leaf function with locals below the stack pointer, and a system call that libc knows nothing of.
__attribute__((noinline)) static long inline_lookup(union bpf_attr *attr)
{
	volatile long locals[8] = { 1, 2, 3, 4, 5, 6, 7, 8 };
	long result = SYS_bpf;

	asm volatile("syscall" : "+a"(result) : "D"(BPF_MAP_LOOKUP_ELEM), "S"(attr), "d"(sizeof(*attr)) : "rcx", "r11", "memory");
	for (int i = 0; i < 8; i++)
		result += locals[i];
	return result;
}

int descriptors(char **args)
{
	int lowest = dup(0), status;
	__u32 key = 0;
	__u64 value = 7;

	close(lowest);
	int map = create(BPF_MAP_TYPE_ARRAY, "seven", 4, 8, 1);

	CHECK(map == lowest && fcntl(map, F_GETFD) == FD_CLOEXEC);
	CHECK(!bpf_map_update_elem(map, &key, &value, 0));

	int copy = dup(map), high = fcntl(map, F_DUPFD_CLOEXEC, 50);

	CHECK(copy == map + 1 && high == 50 && dup2(map, 40) == 40 && !close(map));
	CHECK(lookup(copy) == 7 && lookup(40) == 7 && lookup(50) == 7 && lookup(map) == -EBADF);
	CHECK(open("/dev/null", O_RDONLY) == map && dup2(map, 40) == 40 && read(40, &key, 1) == 0);
	CHECK(dup2(999, 50) < 0 && lookup(50) == 7);

	union bpf_attr attr = { .map_fd = copy, .key = (long)&key, .value = (long)&value };

	value = 0;
	CHECK(inline_lookup(&attr) == 36 && value == 7);

	pid_t child = fork();

	if (!child)
		_exit(close(copy) || lookup(create(BPF_MAP_TYPE_ARRAY, "child", 4, 8, 1)) != 0);
	CHECK(waitpid(child, &status, 0) == child && status == 0 && lookup(copy) == 7);
	CHECK(system("exit 0") == 0 && lookup(copy) == 7);

	CHECK(!syscall(SYS_close_range, 3, ~0U, 0) && lookup(copy) == -EBADF);
	CHECK(create(BPF_MAP_TYPE_ARRAY, "again", 4, 8, 1) == 3 && lookup(3) == 0);
	puts("descriptors behave");
	return 0;
}

#define SHOW(call) printf("%s: %s\n", #call, (long)(call) < 0 ? strerrorname_np(errno) : "ok")

int errors(char **args)
{
	int hash = create(BPF_MAP_TYPE_HASH, "errors", 4, 8, 1), ring = create(BPF_MAP_TYPE_RINGBUF, "ring", 0, 0, 4096);
	static const __u64 constant = 1;
	void *bad = (void *)16;
	__u32 key = 1, other = 2;
	__u64 value = 0;
	char log[4096] = "untouched";

	SHOW(syscall(SYS_bpf, BPF_MAP_CREATE, NULL, 64));
	SHOW(syscall(SYS_bpf, BPF_MAP_CREATE, bad, 64));
	SHOW(syscall(SYS_bpf, BPF_MAP_CREATE, log, 5000));
	SHOW(syscall(SYS_bpf, 999, log, 0));
	SHOW(bpf_map_lookup_elem(hash, &key, &value));
	SHOW(bpf_map_lookup_elem(-1, bad, bad));
	SHOW(bpf_map_lookup_elem(STDOUT_FILENO, &key, &value));
	SHOW(bpf_map_lookup_elem(900, &key, &value));
	SHOW(bpf_obj_get_info_by_fd(STDOUT_FILENO, &value, &(__u32){ 8 }));
	SHOW(bpf_map_lookup_elem(hash, bad, &value));
	SHOW(bpf_map_lookup_elem(hash, NULL, &value));
	SHOW(bpf_map_update_elem(hash, &key, bad, 0));
	SHOW(bpf_map_update_elem(hash, &key, &value, BPF_NOEXIST));
	SHOW(bpf_map_update_elem(hash, &key, &value, BPF_NOEXIST));
	SHOW(bpf_map_update_elem(hash, &other, &value, 0));
	SHOW(bpf_map_lookup_elem(hash, &key, (void *)&constant));

	__u64 *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	SHOW(bpf_map_lookup_elem(hash, &key, page));
	SHOW(mprotect(page, 4096, PROT_READ) ?: bpf_map_lookup_elem(hash, &key, page));
	SHOW(bpf_map_update_elem(hash, &key, page, 0));
	SHOW(munmap(page, 4096) ?: bpf_map_update_elem(hash, &key, page, 0));
	SHOW(bpf_map_get_next_key(hash, NULL, &other));
	SHOW(bpf_map_get_next_key(hash, &key, &other));
	SHOW(bpf_obj_get("/sys/fs/bpf/missing"));
	SHOW(open("/sys/kernel/btf/missing", O_RDONLY));
	SHOW(syscall(SYS_perf_event_open, bad, -1, 0, -1, 0));
	SHOW(mmap(NULL, 4096, PROT_READ, MAP_SHARED, hash, 0));
	SHOW(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, ring, 4096));
	SHOW(mmap(NULL, 1 << 20, PROT_READ, MAP_SHARED, ring, 4096));

	struct bpf_insn no_result[] = { { .code = BPF_JMP | BPF_EXIT } };
	LIBBPF_OPTS(bpf_prog_load_opts, options, .log_buf = log, .log_size = sizeof(log));

	SHOW(bpf_prog_load(BPF_PROG_TYPE_SOCKET_FILTER, "bad", "GPL", no_result, 1, &options));
	puts(log);
	return 0;
}

int maps(char **args)
{
	// A value for each of the guest's possible CPUs, and not a byte more.
	int cpus = libbpf_num_possible_cpus(), per_cpu = create(BPF_MAP_TYPE_PERCPU_ARRAY, "per_cpu", 4, 8, 1);
	__u64 in[65], out[65];
	__u32 key = 0;

	for (int i = 0; i < 65; i++)
		in[i] = 100 + i, out[i] = 1;
	CHECK(!bpf_map_update_elem(per_cpu, &key, in, 0) && !bpf_map_lookup_elem(per_cpu, &key, out));
	CHECK(!memcmp(in, out, 8 * cpus) && out[cpus] == 1);
	printf("%d possible CPUs\n", cpus);

	// 10 MiB in one call, each way.
	enum { COUNT = 2560, SIZE = 4096 };
	int big = create(BPF_MAP_TYPE_ARRAY, "big", 4, SIZE, COUNT);
	static __u32 keys[COUNT], sent[COUNT * SIZE / 4], back[COUNT * SIZE / 4];
	__u32 count = COUNT, token;

	for (int i = 0; i < COUNT * SIZE / 4; i++)
		keys[i % COUNT] = i % COUNT, sent[i] = i * 2654435761U;
	CHECK(!bpf_map_update_batch(big, keys, sent, &count, NULL) && count == COUNT);
	CHECK(!bpf_map_lookup_batch(big, NULL, &token, keys, back, &count, NULL) && count == COUNT);
	CHECK(!memcmp(sent, back, sizeof(sent)));

	// A mapped array is the map itself, also after its descriptor is closed.
	LIBBPF_OPTS(bpf_map_create_opts, options, .map_flags = BPF_F_MMAPABLE);
	int array = bpf_map_create(BPF_MAP_TYPE_ARRAY, "mapped", 4, 8, 2048, &options);
	__u64 *slots = mmap(NULL, 4 * 4096, PROT_READ | PROT_WRITE, MAP_SHARED, array, 0), value = 5;

	key = 2047;
	CHECK(slots != MAP_FAILED && !bpf_map_update_elem(array, &key, &value, 0) && slots[key] == 5);
	CHECK(!munmap(slots, 4096));
	slots[key] = 6;
	CHECK(!bpf_map_lookup_elem(array, &key, &value) && value == 6);
	CHECK(!close(array) && slots[key] == 6 && !munmap(slots, 4 * 4096));
	puts("maps behave");
	return 0;
}

static volatile int unexpected_errno, ticks;

static int signals_map;

static void on_tick(int signal)
{
	int saved = errno, fd = open("/sys/kernel/btf/virtio_net", O_RDONLY);

	// It may have interrupted another call on the same map.
	if (fd < 0 || close(fd) || lookup(signals_map))
		unexpected_errno = errno ?: EIO;
	ticks++;
	errno = saved;
}

static void *write_marker_after_ticks(void *unused)
{
	int before = ticks;

	while (ticks < before + 3)
		usleep(1000);
	CHECK(write(open("/sys/kernel/tracing/trace_marker", O_WRONLY), "mark", 4) == 4);
	return NULL;
}

static void *read_forever(void *fd)
{
	for (char byte;;)
		CHECK(read((long)fd, &byte, 1) == 1);
}

int signals(char **args)
{
	struct sigaction action = { .sa_handler = on_tick, .sa_flags = SA_RESTART };
	struct itimerval often = { { 0, 20000 }, { 0, 20000 } };
	int map = signals_map = create(BPF_MAP_TYPE_ARRAY, "signals", 4, 8, 1);
	long pipe = open("/sys/kernel/tracing/trace_pipe", O_RDONLY);
	char text[256];
	pthread_t thread;

	CHECK(!sigaction(SIGALRM, &action, NULL) && !setitimer(ITIMER_REAL, &often, NULL));
	while (ticks < 20)
		CHECK(lookup(map) == 0);
	CHECK(!pthread_create(&thread, NULL, write_marker_after_ticks, NULL));
	CHECK(read(pipe, text, sizeof(text)) > 0 && !pthread_join(thread, NULL));
	alarm(0);
	CHECK(!sigaction(SIGALRM, NULL, &action) && action.sa_handler == on_tick && !(action.sa_flags & SA_SIGINFO));
	CHECK(!unexpected_errno);

	CHECK(!pthread_create(&thread, NULL, read_forever, (void *)pipe));
	usleep(100000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL) && lookup(map) == 0);
	puts("signals behave");
	return 0;
}

// hold NAME: keeps a mapped array, and counts in it for each line of input.
int hold(char **args)
{
	LIBBPF_OPTS(bpf_map_create_opts, options, .map_flags = BPF_F_MMAPABLE);
	int map = bpf_map_create(BPF_MAP_TYPE_ARRAY, args[0], 4, 8, 1, &options);
	volatile __u64 *count = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, map, 0);

	CHECK(map >= 0 && count != MAP_FAILED);
	puts("ready");
	for (char line[8]; fgets(line, sizeof(line), stdin);) {
		++*count;
		printf("mapped %llu, looked up %lld\n", *count, lookup(map));
	}
	return 0;
}

// pin PATH: pins an array, stores 42 in its mapping, and exits at once.
int pin(char **args)
{
	LIBBPF_OPTS(bpf_map_create_opts, options, .map_flags = BPF_F_MMAPABLE);
	int map = bpf_map_create(BPF_MAP_TYPE_ARRAY, "pinned", 4, 8, 1, &options);
	volatile __u64 *value = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, map, 0);

	CHECK(map >= 0 && value != MAP_FAILED && !bpf_obj_pin(map, args[0]));
	*value = 42;
	_exit(0);
}

// knock CID PORT: sends the proxy the daemon's hello, from a privileged port of the guest itself.
int knock(char **args)
{
	struct sockaddr_vm from = { .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = 600 + getpid() % 400 };
	struct sockaddr_vm to = { .svm_family = AF_VSOCK, .svm_cid = atoi(args[0]), .svm_port = atoi(args[1]) };
	char hello[] = { 4, 0, 0, 0, 0x08, 1, 0x10, 1 };

	// Anywhere but in a lab guest, vsock leads to machines that are not ours.
	CHECK(!access("/sbin/yagura-lab-agent", F_OK));
	int stream = socket(AF_VSOCK, SOCK_STREAM, 0);

	CHECK(!bind(stream, (void *)&from, sizeof(from)) && !connect(stream, (void *)&to, sizeof(to)));
	send(stream, hello, sizeof(hello), MSG_NOSIGNAL);
	puts(read(stream, hello, sizeof(hello)) > 0 ? "answered" : "turned away");
	return 0;
}
