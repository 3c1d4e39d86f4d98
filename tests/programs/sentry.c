// A monitor that uses the kernel as Sysmon does, and every other kind of attach point.
#include "common.h"
#include "sentry.skel.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/if_ether.h>
#include <pwd.h>
#include <signal.h>
#include <sys/sdt.h>
#include <sys/stat.h>
#include <time.h>

#define PORT 4711

// Computes a checksum of a file, in small reads.
static unsigned long digest(const char *path)
{
	int file = open(path, O_RDONLY);
	unsigned char piece[4096];
	unsigned long sum = 0;

	for (ssize_t len; (len = read(file, piece, sizeof(piece))) > 0;)
		for (int at = 0; at < len; at++)
			sum = sum * 31 + piece[at];
	close(file);
	return sum;
}

static void on_process_event(void *context, int cpu, void *data, __u32 size)
{
	char link[64], path[256] = { 0 }, machine[64] = { 0 };
	struct process_event seen;
	struct passwd *user;
	struct stat file;

	memcpy(&seen, data, sizeof(seen));
	snprintf(link, sizeof(link), "/proc/%u/exe", seen.pid);
	if (seen.has_ended || readlink(link, path, sizeof(path) - 1) < 0)
		return;
	user = getpwuid(seen.uid);
	gethostname(machine, sizeof(machine));
	printf("%s on %s by %s: sum %lx, %s, %s, created %s\n", path, machine, user ? user->pw_name : "?", digest(path),
	       kill(seen.pid, 0) ? "gone" : "there", abs((int)(seconds(CLOCK_MONOTONIC) - seen.time_ns / 1e9)) < 10 ? "just now" : "some time",
	       !stat(path, &file) && labs(time(NULL) - file.st_mtime) < 3600 ? "just now" : "long ago");
}

int monitor(const char *object, void (*on_start)(void))
{
	struct sentry_bpf *skeleton = sentry_bpf__open_and_load();
	int packets = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_IP));

	CHECK(skeleton && !bpf_map_update_elem(bpf_map__fd(skeleton->maps.own_pid), &(__u32){ 0 }, &(__u32){ getpid() }, 0));
	struct perf_buffer *process_events = perf_buffer__new(bpf_map__fd(skeleton->maps.process_events), 16384, on_process_event, NULL, NULL, NULL);
	struct bpf_program *filter = skeleton->progs.on_packet;

	// Like Sysmon, only after the ring has been mapped.
	if (object) {
		struct bpf_object *second = bpf_object__open(object);

		CHECK(second && !bpf_object__load(second));
		filter = bpf_object__find_program_by_name(second, "on_packet");
	}
	CHECK(!setsockopt(packets, SOL_SOCKET, SO_ATTACH_BPF, &(int){ bpf_program__fd(filter) }, sizeof(int)));
	CHECK(process_events && !sentry_bpf__attach(skeleton));
	on_start();
	for (unsigned char packet[128]; perf_buffer__poll(process_events, 100) >= 0 || errno == EINTR;)
		while (recv(packets, packet, sizeof(packet), 0) > 38)
			printf("udp to port %d\n", packet[36] << 8 | packet[37]);
	return 0;
}

static double started;

static void report_time(void)
{
	exit(report(seconds(CLOCK_MONOTONIC) - started));
}

static void report_pid(void)
{
	printf("watching as %d\n", getpid());
}

// sentry [time]: becomes a daemon that describes programs and UDP packets, or only times getting ready.
int sentry(char **args)
{
	if (!args[0])
		return fork() ? 0 : monitor(NULL, report_pid);
	checkpoint("ready");
	started = seconds(CLOCK_MONOTONIC);
	return monitor(NULL, report_time);
}

__attribute__((noinline)) void probed(void)
{
	DTRACE_PROBE(client, poke);
}

// Triggers every attach point that `kinds` uses.
int poke(char **args)
{
	struct sockaddr_in to = { AF_INET, htons(PORT), { htonl(INADDR_LOOPBACK) } };

	probed();
	return sendto(socket(AF_INET, SOCK_DGRAM, 0), "poke", 4, 0, (void *)&to, sizeof(to)) != 4;
}

int kinds(char **args)
{
	struct sentry_bpf *skeleton = sentry_bpf__open();
	LIBBPF_OPTS(bpf_test_run_opts, run);
	struct bpf_program *program;
	__u32 key = 0, id;

	bpf_object__for_each_program(program, skeleton->obj)
		bpf_program__set_autoload(program, true);
	CHECK(!sentry_bpf__load(skeleton) && !sentry_bpf__attach(skeleton));

	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = if_nametoindex("probed0"), .attach_point = BPF_TC_EGRESS);
	LIBBPF_OPTS(bpf_tc_opts, filter, .prog_fd = bpf_program__fd(skeleton->progs.by_tc));

	CHECK(hook.ifindex && !bpf_tc_hook_create(&hook) && !bpf_tc_attach(&hook, &filter));
	CHECK(!bpf_xdp_attach(hook.ifindex, bpf_program__fd(skeleton->progs.by_xdp), 0, NULL));
	CHECK(bpf_program__attach_cgroup(skeleton->progs.by_cgroup, open("/sys/fs/cgroup", O_RDONLY)));
	CHECK(!bpf_map_update_elem(bpf_map__fd(skeleton->maps.next), &key, &(int){ bpf_program__fd(skeleton->progs.by_tail_call) }, 0));
	CHECK(!bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.make_tail_call), &run));

	int inner = create(BPF_MAP_TYPE_ARRAY, "inner", 4, 8, 1);
	LIBBPF_OPTS(bpf_map_create_opts, options, .inner_map_fd = inner);
	int outer = bpf_map_create(BPF_MAP_TYPE_HASH_OF_MAPS, "outer", 4, 4, 1, &options);

	CHECK(!bpf_map_update_elem(inner, &key, &(__u64){ 7 }, 0) && !bpf_map_update_elem(outer, &key, &inner, 0));
	CHECK(!bpf_map_lookup_elem(outer, &key, &id) && lookup(bpf_map_get_fd_by_id(id)) == 7);

	// Several times round the ring.
	struct user_ring_buffer *numbers = user_ring_buffer__new(bpf_map__fd(skeleton->maps.numbers), NULL);

	CHECK(numbers);
	for (__u64 number = 1, *sample; number <= 1000; number++) {
		CHECK(sample = user_ring_buffer__reserve(numbers, sizeof(*sample)));
		*sample = number;
		user_ring_buffer__submit(numbers, sample);
		CHECK(number % 100 || !bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.drain_numbers), &run));
	}
	checkpoint("ready");

	hook.attach_point = BPF_TC_INGRESS | BPF_TC_EGRESS;
	CHECK(!bpf_tc_hook_destroy(&hook) && !bpf_xdp_detach(hook.ifindex, 0, NULL) && lookup(inner) == 7);
	printf("total %llu, seen ", skeleton->bss->total);
	for (int kind = 0; kind < KINDS; kind++)
		printf("%llu", skeleton->bss->seen[kind]);
	puts("");
	return 0;
}
