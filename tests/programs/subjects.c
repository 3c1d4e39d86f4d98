// Puts a guest in a known state, for introspection to be checked against.
#include "common.h"

#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/reboot.h>
#include <sys/wait.h>

#include <linux/reboot.h>

static void show_page(const char *label, const volatile void *address)
{
	int pagemap = open("/proc/self/pagemap", O_RDONLY);
	__u64 entry = *(const volatile char *)address;

	CHECK(pread(pagemap, &entry, 8, (long)address / 4096 * 8) == 8 && entry >> 63);
	printf("page %s %ld %llu\n", label, (long)address & ~4095L, (entry & ((1ULL << 55) - 1)) * 4096);
	close(pagemap);
}

static char *fill(size_t size, int flags, int fd)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);

	CHECK(memory != MAP_FAILED);
	madvise(memory, size, MADV_HUGEPAGE);
	for (size_t at = 0; at < size; at += 4096)
		strcpy(memory + at, "known text");
	return memory;
}

static void *sleep_forever(void *name)
{
	prctl(PR_SET_NAME, name);
	for (;;)
		pause();
}

// Has pages of each class, a thread, a child, a zombie and an awkward name, and sits on CPU 1.
int subject(char **args)
{
	const int private = MAP_PRIVATE | MAP_ANONYMOUS;
	int file = open("/tmp/subject", O_RDWR | O_CREAT, 0600);
	char *shared = fill(4096, private, -1);
	pid_t child = fork();
	pthread_t thread;
	cpu_set_t cpus;

	if (!child)
		sleep_forever(setuid(65534) ? "failed" : "child");
	if (!fork())
		_exit(0);
	CPU_ZERO(&cpus);
	CPU_SET(1, &cpus);
	CHECK(!sched_setaffinity(0, sizeof(cpus), &cpus) && !ftruncate(file, 4096));
	CHECK(!pthread_create(&thread, NULL, sleep_forever, "helper"));
	prctl(PR_SET_NAME, "\x1b[2J\n\"\xc2\x9b\xe6\xab\x93\xe6\xab");

	show_page("shared", shared);
	show_page("private", fill(4096, private, -1));
	show_page("huge", fill(8 << 20, private, -1) + (4 << 20) + 3 * 4096);
	show_page("hugetlb", fill(4 << 20, private | MAP_HUGETLB, -1) + (2 << 20) + 5 * 4096);
	show_page("cache", fill(4096, MAP_SHARED, file));
	show_page("copied", fill(4096, MAP_PRIVATE, file));
	char *inaccessible = fill(4096, private, -1);

	show_page("barred", inaccessible);
	CHECK(!mprotect(inaccessible, 4096, PROT_NONE));
	show_page("code", subject);
	char *plenty = fill(8 << 20, private, -1);

	for (int page = 0; page < 2048; page++)
		show_page("used", plenty + page * 4096);
	printf("pids %d %d\n", getpid(), child);
	for (;;)
		pause();
}

static void show_file(const char *pid, const char *name)
{
	unsigned char text[2048];

	snprintf((char *)text, sizeof(text), "/proc/%s/%s", pid, name);
	int fd = open((char *)text, O_RDONLY), len = read(fd, text, sizeof(text));

	putchar(' ');
	for (int i = 0; i < len; i++)
		printf("%02x", text[i]);
	close(fd);
}

// For each process, some of its files in /proc, in hex.
int procs(char **args)
{
	DIR *proc = opendir("/proc");

	setvbuf(stdout, NULL, _IOFBF, 1 << 16);
	for (struct dirent *entry; (entry = readdir(proc));) {
		if (!atoi(entry->d_name))
			continue;
		fputs(entry->d_name, stdout);
		show_file(entry->d_name, "stat");
		show_file(entry->d_name, "status");
		show_file(entry->d_name, "cmdline");
		show_file(entry->d_name, "cgroup");
		putchar('\n');
	}
	return 0;
}

// Forks and kills children forever. Occasionally a child stays alive, so that dying processes
// precede it in the task list.
int storm(char **args)
{
	pid_t pool[16] = { 0 };

	for (int round = 0;; round++) {
		int lasting = round % 50 == 0 && round < 5000, slot = random() % 16;
		pid_t child = fork();

		if (!child)
			sleep_forever(lasting ? "lasting" : "passing");
		if (lasting)
			continue;
		if (pool[slot])
			kill(pool[slot], SIGKILL), waitpid(pool[slot], NULL, 0);
		pool[slot] = child;
	}
}

static void *exec_again(void *args)
{
	CHECK(!execl("/proc/self/exe", "client", "exec-loop", ((char **)args)[0], ((char **)args)[1], NULL));
	return NULL;
}

// exec-loop TAG [threaded]
int exec_loop(char **args)
{
	pthread_t thread;

	if (!args[1])
		exec_again(args);
	CHECK(!pthread_create(&thread, NULL, exec_again, args));
	return pause();
}

// crowd COUNT MIB: leaves that many sleeping processes, and one that has filled that much memory.
int crowd(char **args)
{
	for (int left = atoi(args[0]); left > 0; left--)
		if (!fork())
			sleep_forever("crowd");
	if (atol(args[1]))
		fill(atol(args[1]) << 20, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	if (!fork())
		sleep_forever("filled");
	return 0;
}

// kexec KERNEL INITRAMFS [crash]: boots another kernel, with all of this one left in RAM; or loads it for kdump.
int kexec(char **args)
{
	const char *line = args[2] ? "console=ttyS0 quiet no_timer_check nr_cpus=1 irqpoll reset_devices" :
				     "console=ttyS0 quiet no_timer_check page_poison=1 init_on_alloc=0";
	const int on_crash = 2;

	// Anywhere but in a lab guest, that would be the end of the machine.
	CHECK(!access("/sbin/yagura-lab-agent", F_OK));
	CHECK(!syscall(SYS_kexec_file_load, open(args[0], O_RDONLY), open(args[1], O_RDONLY), strlen(line) + 1, line,
		       args[2] ? on_crash : 0));
	return args[2] ? 0 : reboot(LINUX_REBOOT_CMD_KEXEC);
}

// opens COUNT
int opens(char **args)
{
	for (int left = atoi(args[0]); left > 0; left--)
		CHECK(open("/counted", O_RDONLY) < 0);
	return 0;
}

// retitle VARIABLE: leaves a process that has written a title over its arguments and on into its environment,
// as sshd does, and prints its pid. The title is the variable's value.
int retitle(char **args)
{
	char *title = strdup(getenv(args[0]));
	pid_t pid;

	strcpy(args[-2], title);
	if (!(pid = fork()))
		sleep_forever("retitled");
	printf("%d\n", pid);
	return 0;
}
