// Workloads that check their own memory, and memory that is easy to recognise from outside.
#include "common.h"
#include <stdatomic.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define PAGE 4096
#define WORDS (PAGE / 8)
#define MIB (1ul << 20)
#define READ_PAGES 16
#define READERS 4
#define READ_POOL_PAGES 2048

// Shared between `churn` and `audit`.
static struct shared {
	atomic_ulong workers, asked, answered, bad, turns, reads;
} *shared;

static void *map(size_t bytes)
{
	void *area = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(area != MAP_FAILED);
	return area;
}

static void open_shared_state(int flags)
{
	int file = open("/tmp/churn", O_RDWR | flags, 0600);

	CHECK(file >= 0 && !ftruncate(file, sizeof(*shared)));
	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(shared != MAP_FAILED);
}

static uint64_t next_random(uint64_t x)
{
	return x * 6364136223846793005ul + 1442695040888963407ul;
}

// A page's words follow from its seed. The test's disk is made the same way.
static void fill(uint64_t *page, uint64_t seed)
{
	for (int i = 0; i < WORDS; i++)
		page[i] = seed = next_random(seed);
}

static void check(const volatile uint64_t *page, uint64_t seed)
{
	uint64_t wrong = 0;

	for (int i = 0; i < WORDS; i++)
		wrong |= page[i] ^ (seed = next_random(seed));
	shared->bad += !!wrong;
}

// Checks and replaces runs of pages at random: with new words, or with a direct read of the disk.
static void work(size_t pages, int disk, unsigned pause_us)
{
	uint64_t (*area)[WORDS] = map(pages * PAGE), *seeds = map(pages * 8), rng = getpid();
	uint64_t disk_pages = disk < 0 ? 0 : lseek(disk, 0, SEEK_END) / PAGE, answered = 0;

	for (size_t i = 0; i < pages; i++)
		fill(area[i], seeds[i] = rng = next_random(rng) ^ i);
	shared->workers++;
	for (;;) {
		size_t first = ((rng = next_random(rng)) >> 24) % (pages - READ_PAGES);

		for (size_t i = first; i < first + READ_PAGES; i++)
			check(area[i], seeds[i]);
		if (disk >= 0) {
			uint64_t from = (rng >> 40) % (disk_pages - READ_PAGES);

			CHECK(pread(disk, area[first], READ_PAGES * PAGE, from * PAGE) == READ_PAGES * PAGE);
			for (size_t i = 0; i < READ_PAGES; i++)
				check(area[first + i], seeds[first + i] = from + i);
			shared->reads++;
		} else {
			// Half of them are only read, and so stay clean.
			for (size_t i = first; i < first + READ_PAGES / 2; i++)
				fill(area[i], seeds[i] = rng = next_random(rng) ^ i);
			shared->turns++;
		}
		if (shared->asked > answered) {
			answered = shared->asked;
			for (size_t i = 0; i < pages; i++)
				check(area[i], seeds[i]);
			shared->answered++;
		}
		if (pause_us)
			usleep(pause_us);
	}
}

// churn MIB PAUSE_US [DISK]: returns once its workers, which go on for ever, have filled their memory.
int churn(char **args)
{
	unsigned long cpus = sysconf(_SC_NPROCESSORS_ONLN), workers = cpus + (args[2] ? READERS : 0);

	open_shared_state(O_CREAT | O_EXCL);
	for (unsigned long i = 0; i < workers; i++) {
		int disk = i < cpus ? -1 : open(args[2], O_RDONLY | O_DIRECT);

		CHECK(i < cpus || disk >= 0);
		if (!fork())
			work(i < cpus ? atol(args[0]) * MIB / PAGE / cpus : READ_POOL_PAGES, disk, atoi(args[1]));
	}
	while (shared->workers < workers)
		usleep(10000);
	return 0;
}

// scribble FILE MIB PAUSE_US: adds a worker to `churn` that writes runs of pages at random within so
// much of a file or disk, past the guest's cache. It checks all that it has written for `audit`.
int scribble(char **args)
{
	size_t runs = atol(args[1]) * MIB / PAGE / READ_PAGES, bytes = READ_PAGES * PAGE;
	uint64_t (*run)[WORDS] = map(bytes), *seeds = map(runs * 8), rng = getpid(), answered;
	int disk = open(args[0], O_RDWR | O_CREAT | O_DIRECT, 0600);

	CHECK(disk >= 0);
	open_shared_state(0);
	answered = shared->asked;
	shared->workers++;
	if (fork())
		return 0;
	for (;; usleep(atoi(args[2]))) {
		size_t at = ((rng = next_random(rng)) >> 24) % runs;

		seeds[at] = rng | 1;
		for (size_t i = 0; i < READ_PAGES; i++)
			fill(run[i], seeds[at] + i);
		shared->bad += pwrite(disk, run, bytes, at * bytes) != bytes;
		if (shared->asked == answered)
			continue;
		answered = shared->asked;
		for (at = 0; at < runs; at++) {
			shared->bad += seeds[at] && pread(disk, run, bytes, at * bytes) != bytes;
			for (size_t i = 0; seeds[at] && i < READ_PAGES; i++)
				check(run[i], seeds[at] + i);
		}
		shared->answered++;
	}
}

// Makes every worker check all of its memory. Prints the bad pages, the iterations and the reads so
// far.
int audit(char **args)
{
	open_shared_state(0);
	shared->answered = 0;
	shared->asked++;
	while (shared->answered < shared->workers)
		usleep(10000);
	printf("%lu %lu %lu\n", shared->bad, shared->turns, shared->reads);
	return 0;
}

// Variables that an encryption policy can refer to.
char *volatile planted;
volatile size_t planted_len;
#define PLANTED (2 * MIB)
#define FIXED_ADDRESS ((void *)0x500000000000)

// Code that is easy to recognise.
__asm__(".pushsection .text\n.balign 4096\nmarked_code:\n.rept 256\n.ascii \"[code..........]\"\n.endr\n.popsection");
extern const volatile char marked_code[];

// Each 16 bytes are the two words in brackets, padded with dots.
static void mark(char *area, size_t bytes, const char *name, const char *part)
{
	char marker[17];

	snprintf(marker, sizeof(marker), "[%s%s..............", name, part);
	marker[15] = ']';
	for (size_t at = 0; at < bytes; at += 16)
		memcpy(area + at, marker, 16);
}

// plant NAME [CHILD]: leaves a process called NAME with three marked areas, and prints its pid.
// With CHILD, a child of that name shares them.
int plant(char **args)
{
	int ready[2];
	pid_t pid;

	CHECK(!pipe(ready));
	if ((pid = fork())) {
		close(ready[1]);
		CHECK(read(ready[0], ready, 1) == 1);
		printf("%d\n", pid);
		return 0;
	}
	CHECK(marked_code[0] == '[');
	CHECK(mmap(FIXED_ADDRESS, PLANTED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
	mark(FIXED_ADDRESS, PLANTED, args[0], "-fixed");
	mark(planted = map(PLANTED), planted_len = PLANTED, args[0], "-named");
	mark(map(PLANTED), PLANTED, args[0], "-other");
	if (args[1]) {
		CHECK(!prctl(PR_SET_NAME, args[1]));
		if (!fork())
			pause();
	}
	CHECK(!prctl(PR_SET_NAME, args[0]) && write(ready[1], "", 1) == 1);
	return pause();
}

// spend MIB [NAME]: checks that fresh memory is zero, fills it with random words or a mark, and frees it.
int spend(char **args)
{
	size_t pages = atol(args[0]) * MIB / PAGE;
	uint64_t (*area)[WORDS] = map(pages * PAGE), seen = 0;

	for (size_t i = 0; i < pages; i++) {
		// A write first, or it would be the shared page of zeros that is checked.
		*(volatile uint64_t *)area[i] = 0;
		for (int word = 0; word < WORDS; word++)
			seen |= ((volatile uint64_t *)area[i])[word];
		fill(area[i], i + getpid());
	}
	CHECK(!seen);
	if (args[1])
		mark((char *)area, pages * PAGE, args[1], "");
	return 0;
}

// keep MIB [FIFO]: leaves a process that holds so much random data. For each reader of the FIFO, it checks
// and changes a word in each page, and says how many seconds that took.
int keep(char **args)
{
	size_t pages = atol(args[0]) * MIB / PAGE;
	uint64_t (*area)[WORDS] = map(pages * PAGE);

	for (size_t i = 0; i < pages; i++)
		fill(area[i], i);
	planted = (char *)area;
	planted_len = pages * PAGE;
	CHECK(!args[1] || !mkfifo(args[1], 0600));
	if (fork())
		return 0;
	for (uint64_t sweeps = 0; args[1]; sweeps++) {
		int reader = open(args[1], O_WRONLY);
		double start = seconds(CLOCK_MONOTONIC);

		for (size_t i = 0; i < pages; i++)
			CHECK(area[i][0]++ == next_random(i) + sweeps);
		dprintf(reader, "%.9f\n", seconds(CLOCK_MONOTONIC) - start);
		// A new one, which this reader does not have open.
		CHECK(!unlink(args[1]) && !mkfifo(args[1], 0600) && !close(reader));
	}
	return pause();
}

// toil MIB SET_MIB WRITE_PERCENT: leaves a process that holds so much random data, and works on a set of pages that are
// scattered over it. Half of its accesses go to an eighth of the set. Each checks a page, and some rewrite it. It prints
// the physical address of its count of accesses, which stops if a page is wrong.
int toil(char **args)
{
	size_t pages = atol(args[0]) * MIB / PAGE, set = atol(args[1]) * MIB / PAGE;
	uint64_t (*area)[WORDS] = map(pages * PAGE), *seeds = map(set * 8), rng = 1, entry;
	volatile uint64_t *count = map(PAGE);
	uint32_t *order = map(pages * 4);
	unsigned writes = atoi(args[2]);
	int ready[2];

	CHECK(!pipe(ready));
	if (fork()) {
		close(ready[1]);
		CHECK(read(ready[0], &entry, 8) == 8);
		printf("%lu\n", (entry & ((1ul << 55) - 1)) * PAGE);
		return 0;
	}
	for (size_t i = 0; i < pages; i++) {
		size_t other = ((rng = next_random(rng)) >> 24) % (i + 1);

		order[i] = order[other];
		order[other] = i;
		fill(area[i], i);
	}
	for (size_t i = 0; i < set; i++)
		seeds[i] = order[i];
	shared = map(PAGE);
	*count = 0;
	CHECK(!mlock((void *)count, PAGE));
	CHECK(pread(open("/proc/self/pagemap", O_RDONLY), &entry, 8, (size_t)count / PAGE * 8) == 8);
	CHECK(write(ready[1], &entry, 8) == 8);
	for (; !shared->bad; ++*count) {
		uint64_t random = (rng = next_random(rng)) >> 44, rank = (random * random * random >> 30) * set >> 30;

		check(area[order[rank]], seeds[rank]);
		if ((rng >> 24 & 0xfffff) % 100 < writes)
			fill(area[order[rank]], seeds[rank] = rng);
	}
	return 1;
}

// strain MIB [huge|FILE]: seconds for each page of a first touch and of a pass in order, and for a read at random. With
// an argument, it maps private memory or a RAM file as QEMU does.
int strain(char **args)
{
	size_t pages = atol(args[0]) * MIB / PAGE, reads = 1 << 21;
	volatile uint64_t (*area)[WORDS] = (void *)(((size_t)map(pages * PAGE + 2 * MIB) + 2 * MIB - 1) & -(2 * MIB));
	uint64_t rng = 0;

	if (args[1] && *args[1] == '/')
		CHECK(mmap((void *)area, pages * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, open(args[1], O_RDWR), 0) == area);
	CHECK(!args[1] || !madvise((void *)area, pages * PAGE, MADV_HUGEPAGE));
	puts("started");
	double start = seconds(CLOCK_MONOTONIC);

	for (size_t i = 0; i < pages; i++)
		area[i][0] = i;
	double touched = seconds(CLOCK_MONOTONIC);

	for (size_t i = 0; i < pages; i++)
		fill((uint64_t *)area[i], i);
	double passed = seconds(CLOCK_MONOTONIC);

	// Each place depends on the last read, and on the count, so that no cycle forms.
	for (size_t i = 0; i < reads; i++)
		rng = next_random(area[(rng >> 32) % pages][(rng >> 20) % WORDS] + i);
	printf("first touch %.12f\npass %.12f\nrandom read %.12f\n", (touched - start) / pages, (passed - touched) / pages,
	       (seconds(CLOCK_MONOTONIC) - passed) / reads);
	checkpoint("done");
	return 0;
}

// reread MIB: leaves a process that reads a word from each page of so much random data, for ever, and writes
// nothing. It ends if one is wrong.
int reread(char **args)
{
	size_t pages = atol(args[0]) * MIB / PAGE;
	uint64_t (*area)[WORDS] = map(pages * PAGE);

	for (size_t i = 0; i < pages; i++)
		fill(area[i], i);
	if (fork())
		return 0;
	for (size_t i = 0;; i = (i + 1) % pages)
		CHECK(*(volatile uint64_t *)area[i] == next_random(i));
}
