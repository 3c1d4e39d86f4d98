// The benchmarks' workloads. Each stops at a checkpoint before and after what it times, so that
// the proxy's CPU time can be read from outside.
#include "common.h"

#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <bpf/btf.h>
#include <linux/perf_event.h>
#include <linux/vm_sockets.h>

#define ECHO_PORT 7

double seconds(clockid_t clock)
{
	struct timespec now;

	CHECK(!clock_gettime(clock, &now));
	return now.tv_sec + now.tv_nsec / 1e9;
}

int report(double taken)
{
	char line[32];

	snprintf(line, sizeof(line), "took %.12f", taken);
	checkpoint(line);
	return 0;
}

// lookups COUNT: seconds for each lookup in a hash map, in one burst.
int lookups(char **args)
{
	int count = atoi(args[0]), map = create(BPF_MAP_TYPE_HASH, "bench", 4, 8, 1024);
	__u64 value;

	for (__u32 key = 0; key < 1024; key++) {
		value = 3 * key;
		CHECK(!bpf_map_update_elem(map, &key, &value, 0) && !bpf_map_lookup_elem(map, &key, &value));
	}
	checkpoint("ready");
	double start = seconds(CLOCK_MONOTONIC);

	for (int i = 0; i < count; i++) {
		__u32 key = i % 1024;

		CHECK(!bpf_map_lookup_elem(map, &key, &value) && value == 3 * key);
	}
	return report((seconds(CLOCK_MONOTONIC) - start) / count);
}

// dozing COUNT: lookups that arrive just as the proxy stops polling, where a wake-up could be lost.
int dozing(char **args)
{
	int map = create(BPF_MAP_TYPE_ARRAY, "dozing", 4, 8, 1);
	__u32 key = 0;
	__u64 value;

	for (int left = atoi(args[0]); left > 0; left--) {
		double until = seconds(CLOCK_MONOTONIC) + 300e-6 + random() % 20000 * 1e-9;

		while (seconds(CLOCK_MONOTONIC) < until)
			;
		CHECK(!bpf_map_lookup_elem(map, &key, &value));
	}
	return 0;
}

// mapping ring|perf [touch]: seconds to map a 64 MiB buffer as libbpf does, and to read each page.
int mapping(char **args)
{
	const size_t size = 64 << 20, page = 4096;
	struct perf_event_attr attr = { .type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = PERF_COUNT_SW_BPF_OUTPUT };
	int is_ring = !strcmp(args[0], "ring");
	int fd = is_ring ? create(BPF_MAP_TYPE_RINGBUF, "bench", 0, 0, size) : syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0);
	volatile char *memory;

	checkpoint("ready");
	double start = seconds(CLOCK_MONOTONIC);

	if (is_ring) {
		CHECK(mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) != MAP_FAILED);
		memory = mmap(NULL, page + 2 * size, PROT_READ, MAP_SHARED, fd, page);
	} else {
		memory = mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	}
	if (memory == MAP_FAILED)
		return puts(strerrorname_np(errno)), 1;
	for (size_t at = page; args[1] && at <= size; at += page)
		CHECK(!memory[at]);
	return report(seconds(CLOCK_MONOTONIC) - start);
}

// cpu-time PID...: the seconds that these processes have run, together.
int cpu_time(char **args)
{
	double total = 0;

	for (clockid_t clock; *args; args++)
		if (!clock_getcpuclockid(atoi(*args), &clock))
			total += seconds(clock);
	printf("%.9f\n", total);
	return 0;
}

// calls getppid|read|stat: seconds for a call that has nothing to do with eBPF; the best of some bursts.
int calls(char **args)
{
	int zeros = open("/dev/zero", O_RDONLY), count = 20000;
	double best = 1;
	struct stat info;

	for (int burst = 0; burst < 15; burst++) {
		double start = seconds(CLOCK_MONOTONIC);

		for (int i = 0; i < count; i++)
			CHECK((**args == 'g' ? getppid() : **args == 'r' ? read(zeros, &info, 1) : stat("/etc/debian_version", &info)) >= 0);
		start = (seconds(CLOCK_MONOTONIC) - start) / count;
		best = start < best ? start : best;
	}
	return report(best);
}

// Seconds for each record, taken as libbpf does.
static double consume(volatile __u64 *consumed, __u64 end, const char *data, size_t size)
{
	double start = seconds(CLOCK_MONOTONIC);
	__u64 count = 0;

	for (__u64 at = *consumed; at < end; count++) {
		const volatile __u32 *header = (void *)(data + at % size);
		const volatile struct record *record = (void *)(header + 2);

		CHECK(record->check == ~record->number);
		*consumed = at += (*header + 15) / 8 * 8;
	}
	return (seconds(CLOCK_MONOTONIC) - start) / count;
}

// drain [local]: seconds for each record of a full ring, or of a copy in this process's own shared memory.
int drain(char **args)
{
	const size_t size = 16 << 20, page = 4096;
	struct client_bpf *skeleton = load(0, size);
	int ring = bpf_map__fd(skeleton->maps.ring);
	__u64 *consumed = mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_SHARED, ring, 0);
	char *start = mmap(NULL, page + 2 * size, PROT_READ, MAP_SHARED, ring, page);
	double best = 1;

	while (*(volatile __u64 *)start < size - size / 8)
		CHECK(!bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.on_fill), &(struct bpf_test_run_opts){ sizeof(struct bpf_test_run_opts) }));
	if (args[0]) {
		consumed = mmap(NULL, 2 * page + size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		start = memcpy((char *)consumed + page, start, page + size);
	}
	checkpoint("ready");
	for (int pass = 0; pass < 9; pass++) {
		*consumed = 0;
		double taken = consume(consumed, *(__u64 *)start, start + page, size);

		best = taken < best ? taken : best;
	}
	return report(best);
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double median(double *times, int count)
{
	qsort(times, count, sizeof(*times), compare_doubles);
	return times[count / 2];
}

// each: the median seconds of each call that a tool makes as it starts, a line for each.
int each(char **args)
{
	enum { ROUNDS = 51, MOST_CALLS = 16, RING = 9 * 4096 };
	struct perf_event_attr attr = { .type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = PERF_COUNT_SW_BPF_OUTPUT };
	struct bpf_insn code[] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K }, { .code = BPF_JMP | BPF_EXIT } };
	struct btf *types = btf__new_empty();
	double times[MOST_CALLS][ROUNDS];
	const char *names[MOST_CALLS];
	int call = 0;
	__u32 key = 0, size;
	__u64 value = 0;

	// The kernel patches itself for the first event of a kind, and after the last.
	CHECK(syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0) >= 0 && btf__add_int(types, "int", 4, 0) > 0);
	const void *raw = btf__raw_data(types, &size);

#define TIMED(name, ...) ({ \
	double start = seconds(CLOCK_MONOTONIC); \
	long result = (long)(__VA_ARGS__); \
	times[call][round] = seconds(CLOCK_MONOTONIC) - start; \
	names[call++] = name; \
	CHECK(result >= 0); \
	result; \
})
	for (int round = 0; round < ROUNDS; round++) {
		struct bpf_map_info info = { 0 };

		call = 0;
		int btf = TIMED("BTF_LOAD", bpf_btf_load(raw, size, NULL));
		int map = TIMED("MAP_CREATE", bpf_map_create(BPF_MAP_TYPE_HASH, "each", 4, 8, 1024, NULL));
		int program = TIMED("PROG_LOAD", bpf_prog_load(BPF_PROG_TYPE_SOCKET_FILTER, "each", "GPL", code, 2, NULL));

		TIMED("MAP_UPDATE_ELEM", bpf_map_update_elem(map, &key, &value, 0));
		TIMED("MAP_LOOKUP_ELEM", bpf_map_lookup_elem(map, &key, &value));
		TIMED("OBJ_GET_INFO_BY_FD", bpf_obj_get_info_by_fd(map, &info, &(__u32){ sizeof(info) }));
		int event = TIMED("perf_event_open", syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0));

		TIMED("ioctl", ioctl(event, PERF_EVENT_IOC_ENABLE, 0));
		void *ring = (void *)TIMED("mmap", mmap(NULL, RING, PROT_READ | PROT_WRITE, MAP_SHARED, event, 0));
		int epoll = TIMED("epoll_create1", epoll_create1(0));

		TIMED("epoll_ctl", epoll_ctl(epoll, EPOLL_CTL_ADD, event, &(struct epoll_event){ EPOLLIN }));
		TIMED("close", close(map));
		CHECK(!munmap(ring, RING) && !close(epoll) && !close(event) && !close(program) && !close(btf));
	}
	for (int i = 0; i < call; i++)
		printf("%s %.9f\n", names[i], median(times[i], ROUNDS));
	return 0;
}

static void count_event(void *count, int cpu, void *data, __u32 size)
{
	struct record record;

	memcpy(&record, data, sizeof(record));
	CHECK(record.check == ~record.number);
	++*(int *)count;
}

static int count_record(void *count, void *data, size_t size)
{
	count_event(count, 0, data, size);
	return 0;
}

// events COUNT: seconds for each event that libbpf takes from a perf buffer. COUNT is in whole thousands.
int events(char **args)
{
	struct client_bpf *skeleton = load(1, 4096);
	int wanted = atoi(args[0]), count = 0;
	struct perf_buffer *buffer = perf_buffer__new(bpf_map__fd(skeleton->maps.perf), 2048, count_event, NULL, &count, NULL);
	LIBBPF_OPTS(bpf_test_run_opts, run);

	CHECK(buffer);
	for (int sent = 0; sent < wanted; sent += 1000)
		CHECK(!bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.on_fill), &run));
	checkpoint("ready");
	double start = seconds(CLOCK_MONOTONIC);

	while (count < wanted)
		CHECK(perf_buffer__poll(buffer, TIMEOUT_MS) > 0);
	return report((seconds(CLOCK_MONOTONIC) - start) / count);
}

// trickle ring|perf COUNT: takes events that `client emit` sends meanwhile, and reports its CPU time for each.
int trickle(char **args)
{
	int use_perf = !strcmp(args[0], "perf"), wanted = atoi(args[1]), count = 0;
	struct client_bpf *skeleton = load(use_perf, 1 << 20);
	struct perf_buffer *perf = use_perf ? perf_buffer__new(bpf_map__fd(skeleton->maps.perf), 256, count_event, NULL, &count, NULL) : NULL;
	struct ring_buffer *ring = use_perf ? NULL : ring_buffer__new(bpf_map__fd(skeleton->maps.ring), count_record, &count, NULL);

	CHECK((perf || ring) && bpf_program__attach(skeleton->progs.on_request));
	checkpoint("ready");
	double start = seconds(CLOCK_PROCESS_CPUTIME_ID);

	while (count < wanted)
		CHECK((perf ? perf_buffer__poll(perf, TIMEOUT_MS) : ring_buffer__poll(ring, TIMEOUT_MS)) >= 0);
	return report((seconds(CLOCK_PROCESS_CPUTIME_ID) - start) / count);
}

// read-file PATH BYTES: seconds to hash a file in reads of that size. It first creates a map of stack
// traces, as a profiler does, and so gets no cached copy of kallsyms.
int read_file(char **args)
{
	unsigned char piece[4096];
	volatile unsigned long sum = 0;

	create(BPF_MAP_TYPE_STACK_TRACE, "stacks", 4, 8, 1);
	checkpoint("ready");
	double start = seconds(CLOCK_MONOTONIC);
	int file = open(args[0], O_RDONLY);

	for (ssize_t len; (len = read(file, piece, atoi(args[1]))) > 0;) {
		unsigned long hash = sum;

		for (int at = 0; at < len; at++)
			hash = hash * 31 + piece[at];
		sum = hash;
	}
	CHECK(sum && !close(file));
	return report(seconds(CLOCK_MONOTONIC) - start);
}

static int connect_to_echo(const char *path)
{
	struct sockaddr_un to = { AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	char line[64];

	strncpy(to.sun_path, path, sizeof(to.sun_path) - 1);
	CHECK(!connect(fd, (void *)&to, sizeof(to)) && dprintf(fd, "CONNECT %d\n", ECHO_PORT) && read(fd, line, sizeof(line)) > 0);
	return fd;
}

// round-trips SOCKET: seconds for a byte's way to `echo` and back, in a burst.
int round_trips(char **args)
{
	int fd = connect_to_echo(args[0]), count = 3000;
	double start = seconds(CLOCK_MONOTONIC);
	char byte = 0;

	for (int i = 0; i < count; i++)
		CHECK(write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1);
	return report((seconds(CLOCK_MONOTONIC) - start) / count);
}

// sleepy [SOCKET]: the median seconds of a lookup after a pause, or of a byte's way to `echo` and back.
int sleepy(char **args)
{
	int fd = args[0] ? connect_to_echo(args[0]) : create(BPF_MAP_TYPE_ARRAY, "sleepy", 4, 8, 1);
	double times[501];
	char line[1] = { 0 };

	for (int i = 0; i < 501; i++) {
		usleep(2000);
		times[i] = -seconds(CLOCK_MONOTONIC);
		CHECK(args[0] ? write(fd, line, 1) == 1 && read(fd, line, 1) == 1 : !lookup(fd));
		times[i] += seconds(CLOCK_MONOTONIC);
	}
	return report(median(times, 501));
}

int echo(char **args)
{
	struct sockaddr_vm here = { .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = ECHO_PORT };

	// Anywhere but in a lab guest, vsock leads to machines that are not ours.
	CHECK(!access("/sbin/yagura-lab-agent", F_OK));
	int listener = socket(AF_VSOCK, SOCK_STREAM, 0);

	CHECK(!bind(listener, (void *)&here, sizeof(here)) && !listen(listener, 1) && !daemon(0, 0));
	for (int stream; (stream = accept(listener, NULL, NULL)) >= 0; close(stream))
		for (char byte; read(stream, &byte, 1) == 1 && write(stream, &byte, 1) == 1;)
			;
	return 1;
}
