// Under the name `sysmon`, the client installs, finds and configures itself as Sysmon for Linux does.
#include "common.h"

#include <dirent.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#define STATE "/opt/sysmon"
#define CONFIG STATE "/config.xml"
#define SERVICES "/etc/systemd/system"

static void copy(const char *from, const char *to)
{
	int in = open(from, O_RDONLY), out = (unlink(to), creat(to, 0700));
	char buffer[1 << 16];

	CHECK(in >= 0 && out >= 0);
	for (ssize_t len; (len = read(in, buffer, sizeof(buffer))) > 0;)
		CHECK(write(out, buffer, len) == len);
	CHECK(!close(in) && !close(out));
}

// Signals every other process whose program is called sysmon, and returns how many there are.
static int signal_others(int signal)
{
	DIR *proc = opendir("/proc");
	int count = 0;

	for (struct dirent *entry; (entry = readdir(proc));) {
		char link[300], path[256] = { 0 };
		int pid = atoi(entry->d_name);

		snprintf(link, sizeof(link), "/proc/%d/exe", pid);
		if (pid && pid != getpid() && readlink(link, path, sizeof(path) - 1) > 0 && !strcmp(basename(path), "sysmon"))
			count += !kill(pid, signal);
	}
	closedir(proc);
	return count;
}

static void print_config(int unused)
{
	char text[128] = "rules: ";
	int file = open(CONFIG, O_RDONLY), len = read(file, text + 7, sizeof(text) - 7);

	CHECK(len > 0 && write(STDOUT_FILENO, text, 7 + len) > 0 && !close(file));
}

static sem_t *has_started;

static void report_start(void)
{
	print_config(0);
	sem_post(has_started);
}

// sysmon -i CONFIG | -c [CONFIG] | -u
int sysmon(char **args)
{
	if (!strcmp(args[0], "-u"))
		return !signal_others(SIGTERM);
	if (!strcmp(args[0], "-c")) {
		if (!signal_others(0))
			return puts("Sysmon is not running"), 1;
		if (!args[1])
			return print_config(0), 0;
		copy(args[1], CONFIG);
		return !signal_others(SIGHUP);
	}
	signal_others(SIGKILL);
	CHECK(!mkdir(STATE, 0700) || errno == EEXIST);
	copy("/proc/self/exe", STATE "/sysmon");
	copy(args[1], CONFIG);
	if (!access(SERVICES, F_OK)) {
		copy(args[1], SERVICES "/sysmon.service");
		return puts("installed a service"), 0;
	}
	has_started = sem_open("/sysmon-startup", O_CREAT | O_EXCL, 0600, 0);
	CHECK(has_started != SEM_FAILED && !sem_unlink("/sysmon-startup"));
	if (fork()) {
		struct timespec deadline = { time(NULL) + TIMEOUT_MS / 1000 };

		return sem_timedwait(has_started, &deadline);
	}
	signal(SIGHUP, print_config);
	return monitor("/opt/sysinternalsEBPF/sentry.bpf.o", report_start);
}

// syslog: prints each message, whole, which BusyBox's syslogd would cut short.
int print_syslog(char **args)
{
	struct sockaddr_un here = { AF_UNIX, "/dev/log" };
	int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
	static char message[1 << 16];

	CHECK(!bind(fd, (void *)&here, sizeof(here)));
	for (ssize_t len; (len = read(fd, message, sizeof(message))) >= 0;)
		dprintf(STDOUT_FILENO, "%.*s\n", (int)len, message);
	return 1;
}
