// Ring buffers, perf buffers, and waiting for them.
#include "common.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/select.h>

// emit COUNT [PAUSE]: in batches, or one at a time with a pause of so many microseconds after each.
int emit(char **args)
{
	long batch = args[1] ? 1 : EMIT_BATCH;

	for (long left = atol(args[0]); left > 0; left -= batch) {
		syscall(SYS_getpriority, EMIT_REQUEST, left < batch ? left : batch);
		if (args[1])
			usleep(atoi(args[1]));
	}
	return 0;
}

static __u64 received, skipped, lost, next;
static __u32 last_cpu;

static int on_record(void *context, void *data, size_t size)
{
	struct record record;

	CHECK(size >= sizeof(record));
	memcpy(&record, data, sizeof(record));
	CHECK(record.number >= next && record.check == ~record.number);
	skipped += record.number - next;
	next = record.number + 1;
	last_cpu = record.cpu;
	received++;
	return 0;
}

static void on_sample(void *context, int cpu, void *data, __u32 size)
{
	on_record(context, data, size);
}

static void on_lost(void *context, int cpu, __u64 count)
{
	lost += count;
}

// receive ring|perf BYTES COUNT: takes records until COUNT have been sent, and then one more, which
// shows how many were dropped at the end.
int receive(char **args)
{
	int use_perf = !strcmp(args[0], "perf");
	__u64 bytes = atol(args[1]), count = atol(args[2]);
	struct client_bpf *skeleton = load(use_perf, use_perf ? 4096 : bytes);
	volatile struct client_bpf__bss *counters = skeleton->bss;
	struct ring_buffer *ring = NULL;
	struct perf_buffer *perf = NULL;

	if (use_perf)
		perf = perf_buffer__new(bpf_map__fd(skeleton->maps.perf), bytes / 4096, on_sample, on_lost, NULL, NULL);
	else
		ring = ring_buffer__new(bpf_map__fd(skeleton->maps.ring), on_record, NULL, NULL);
	CHECK(ring || perf);
	CHECK(bpf_program__attach(skeleton->progs.on_request));
	checkpoint("ready");

	for (int drained = 0; counters->sent <= count || received + counters->dropped < counters->sent;) {
		int taken = ring ? ring_buffer__poll(ring, 100) : perf_buffer__poll(perf, 100);

		CHECK(taken >= 0);
		if (!drained && !taken && received + counters->dropped == count) {
			drained = 1;
			puts("drained");
		}
	}
	printf("{\"sent\": %llu, \"dropped\": %llu, \"received\": %llu, \"skipped\": %llu, \"lost\": %llu, \"cpu\": %u}\n",
	       counters->sent, counters->dropped, received, skipped, lost, last_cpu);
	return 0;
}

// busy [wait]: writes to all that a tool shares with a guest: its calls, a ring's position and an array. It goes on
// for a while after its calls have begun to fail. With `wait`, it waits for input once, between two calls.
int busy(char **args)
{
	struct client_bpf *skeleton = load(0, 4096);
	struct ring_buffer *ring = ring_buffer__new(bpf_map__fd(skeleton->maps.ring), on_record, NULL, NULL);
	LIBBPF_OPTS(bpf_test_run_opts, options);

	CHECK(ring);
	for (int turn = 0, failures = 0; failures < 1000; turn++) {
		failures += !!bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.on_run), &options);
		skeleton->bss->input++;
		ring_buffer__consume(ring);
		if (turn != 100)
			continue;
		puts("busy");
		if (args[0])
			getchar();
	}
	return 0;
}

// tally: makes calls that must not run twice or be lost, until its input ends.
int tally(char **args)
{
	struct client_bpf *skeleton = load(0, 4096);
	int queue = create(BPF_MAP_TYPE_QUEUE, "tally", 0, 8, 4);
	__u64 count = 0, taken;

	for (puts("ready"); !poll(&(struct pollfd){ STDIN_FILENO, POLLIN }, 1, 2);) {
		skeleton->bss->input = ++count;
		run_once(skeleton);
		CHECK(!bpf_map_update_elem(queue, NULL, &count, 0) && !bpf_map_lookup_and_delete_elem(queue, NULL, &taken));
		CHECK(taken == count && bpf_map_lookup_elem(queue, NULL, &taken) == -ENOENT);
		CHECK(skeleton->bss->sent == count && skeleton->bss->doubled == 2 * count);
	}
	printf("each call ran once, %llu times over\n", count);
	return 0;
}

enum { RING = 1, PIPE = 2 };
enum wait_method { EPOLL, POLL, SELECT };

// Which of a ring and a pipe are readable.
static int readable(enum wait_method method, int ring, int pipe, int timeout)
{
	if (method == POLL) {
		struct pollfd fds[] = { { ring, POLLIN }, { pipe, POLLIN } };

		CHECK(poll(fds, 2, timeout) >= 0);
		return (fds[0].revents ? RING : 0) | (fds[1].revents ? PIPE : 0);
	}
	if (method == SELECT) {
		struct timeval time = { timeout / 1000, 0 };
		fd_set fds;

		CHECK(ring < FD_SETSIZE);
		FD_ZERO(&fds);
		FD_SET(ring, &fds);
		FD_SET(pipe, &fds);
		CHECK(select((ring > pipe ? ring : pipe) + 1, &fds, NULL, NULL, &time) >= 0);
		return (FD_ISSET(ring, &fds) ? RING : 0) | (FD_ISSET(pipe, &fds) ? PIPE : 0);
	}
	struct epoll_event events[] = { { EPOLLIN, { .u32 = RING } }, { EPOLLIN, { .u32 = PIPE } } };
	int epoll = epoll_create1(0), found = 0;

	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ring, &events[0]) && !epoll_ctl(epoll, EPOLL_CTL_ADD, pipe, &events[1]));
	for (int i = epoll_wait(epoll, events, 2, timeout); i > 0; i--)
		found |= events[i - 1].data.u32;
	close(epoll);
	return found;
}

static void *emit_soon(void *skeleton)
{
	usleep(random() % 3000);
	run_once(skeleton);
	return NULL;
}

int waits(char **args)
{
	struct client_bpf *skeleton = load(0, 4096);
	int fd = bpf_map__fd(skeleton->maps.ring), pipes[2];
	struct ring_buffer *ring = ring_buffer__new(fd, on_record, NULL, NULL);
	pthread_t thread;
	char byte = 0;

	CHECK(ring && !pipe(pipes));
	for (enum wait_method method = EPOLL; method <= SELECT; method++) {
		CHECK(readable(method, fd, pipes[0], 0) == 0);
		CHECK(write(pipes[1], &byte, 1) == 1 && readable(method, fd, pipes[0], TIMEOUT_MS) == PIPE);
		run_once(skeleton);
		CHECK(readable(method, fd, pipes[0], TIMEOUT_MS) == (RING | PIPE));
		CHECK(read(pipes[0], &byte, 1) == 1 && readable(method, fd, pipes[0], TIMEOUT_MS) == RING);
		CHECK(ring_buffer__consume(ring) == 1 && readable(method, fd, pipes[0], 0) == 0);

		CHECK(!pthread_create(&thread, NULL, emit_soon, skeleton));
		CHECK(readable(method, fd, pipes[0], TIMEOUT_MS) == RING);
		CHECK(!pthread_join(thread, NULL) && ring_buffer__consume(ring) == 1);
	}

	// Edge-triggered ping-pong, many times round the ring: one lost wake-up and it stalls.
	struct epoll_event event = { EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0);

	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	for (int i = 0; i < 500; i++) {
		CHECK(!pthread_create(&thread, NULL, emit_soon, skeleton));
		do
			CHECK(epoll_wait(epoll, &event, 1, TIMEOUT_MS) == 1);
		while (!ring_buffer__consume(ring));
		CHECK(!pthread_join(thread, NULL));
	}

	// Global variables are a mapped array, written from both sides.
	skeleton->bss->input = 21;
	run_once(skeleton);
	printf("%llu records, %llu skipped, doubled %u\n", received, skipped, skeleton->bss->doubled);
	return 0;
}
