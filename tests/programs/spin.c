// Processes to schedule, which count their own progress and whatever they notice of being held.
#include "common.h"
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static volatile struct counters {
	unsigned long turns[2], interruptions, signals;
	// A marker by which the host can find this page.
	char mark[32];
} *counters;

static void open_counters(const char *name, int flags)
{
	int folder = open("/tmp", O_PATH), file = openat(folder, name, O_RDWR | flags, 0600);

	CHECK(file >= 0 && !ftruncate(file, sizeof(*counters)));
	counters = mmap(NULL, sizeof(*counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(counters != MAP_FAILED);
}

static void count_signal(int signal)
{
	counters->signals++;
}

static void *wait_in_loop(void *unused)
{
	struct epoll_event event;

	for (int epoll = epoll_create1(0);; counters->turns[1]++)
		counters->interruptions += epoll_wait(epoll, &event, 1, 50) < 0;
}

// spin NAME [forks|DISK]: leaves a process with one thread that spins, forks children that spin briefly, or
// writes to a disk, and one that mostly waits. Its parent watches it. Prints its pid.
int spin(char **args)
{
	static _Alignas(4096) char block[4096];
	pthread_t thread;
	int ready[2];
	pid_t pid;

	open_counters(args[0], O_CREAT | O_TRUNC);
	snprintf((char *)counters->mark, sizeof(counters->mark), "tally of %s", args[0]);
	CHECK(!pipe(ready));
	if (fork()) {
		CHECK(read(ready[0], &pid, sizeof(pid)) == sizeof(pid));
		printf("%d\n", pid);
		return 0;
	}
	if (fork()) {
		signal(SIGCHLD, count_signal);
		return wait(NULL) < 0;
	}
	pid = getpid();
	signal(SIGCONT, count_signal);
	CHECK(!prctl(PR_SET_NAME, args[0]) && !pthread_create(&thread, NULL, wait_in_loop, NULL));
	CHECK(write(ready[1], &pid, sizeof(pid)) == sizeof(pid));
	if (args[1] && *args[1] == '/')
		for (int disk = open(args[1], O_WRONLY | O_DIRECT);; counters->turns[0]++)
			CHECK(pwrite(disk, block, sizeof(block), 0) == sizeof(block));
	for (;; counters->turns[0]++) {
		if (args[1] && fork()) {
			wait(NULL);
			continue;
		}
		for (volatile int i = 0; i < 20000; i++)
			;
		if (args[1])
			_exit(0);
	}
}

// turns NAME: prints each thread's turns, the waits that were interrupted, and the signals.
int turns(char **args)
{
	open_counters(args[0], 0);
	printf("%lu %lu %lu %lu\n", counters->turns[0], counters->turns[1], counters->interruptions, counters->signals);
	return 0;
}
