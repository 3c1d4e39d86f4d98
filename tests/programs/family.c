// Guest descriptors in other threads, processes and programs, and calls that libc does not make.
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define GUEST_FILE "/sys/kernel/btf/virtio_net"

static void wait_for_success(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// inherited FD: a map with a 7 in it.
int inherited(char **args)
{
	return lookup(atoi(args[0])) != 7;
}

static int pass_fd(int socket, int fd)
{
	char byte = 0, space[CMSG_SPACE(sizeof(fd))] = { 0 };
	struct iovec data = { &byte, 1 };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof(space) };
	struct cmsghdr *rights = CMSG_FIRSTHDR(&message);

	*rights = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
	CHECK((fd < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) == 1);
	return *(int *)CMSG_DATA(rights);
}

int family(char **args)
{
	LIBBPF_OPTS(bpf_map_create_opts, options, .map_flags = BPF_F_MMAPABLE);
	int map = bpf_map_create(BPF_MAP_TYPE_ARRAY, "family", 4, 8, 1, &options), pair[2];
	volatile __u64 *value = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, map, 0);
	pid_t child;

	CHECK(value != MAP_FAILED && (*value = 6) && lookup(map) == 6);
	if (!(child = fork()))
		_exit(++*value != 7 || lookup(map) != 7 || close(map));
	wait_for_success(child);
	CHECK(lookup(map) == 7 && *value == 7);

	// Through an exec that fails, and one that drops the environment.
	if (!(child = vfork())) {
		dup2(map, 9);
		execl("/dev/null", "nothing", NULL);
		execle("/proc/self/exe", "client", "inherited", "9", NULL, (char *[]){ NULL });
		_exit(2);
	}
	wait_for_success(child);

	// The sender is gone before the descriptor is received.
	CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
	if (!(child = fork())) {
		int own = create(BPF_MAP_TYPE_ARRAY, "passed", 4, 8, 1);

		CHECK(!bpf_map_update_elem(own, &(__u32){ 0 }, &(__u64){ 8 }, 0));
		_exit(pass_fd(pair[0], own) < 0);
	}
	wait_for_success(child);
	CHECK(lookup(pass_fd(pair[1], -1)) == 8);
	puts("the family behaves");
	return 0;
}

// mov rax, rdi; mov rdi, rsi; mov rsi, rdx; mov rdx, rcx; syscall; ret
static const char raw_call[] = "\x48\x89\xf8\x48\x89\xf7\x48\x89\xd6\x48\x89\xca\x0f\x05\xc3";
static long (*generated_syscall)(long number, long first, long second, long third);

static void *read_magic(void *unused)
{
	unsigned short magic = 0;
	long fd = generated_syscall(SYS_open, (long)GUEST_FILE, O_RDONLY, 0);

	CHECK(generated_syscall(SYS_read, fd, (long)&magic, 2) == 2 && magic == 0xeb9f && !generated_syscall(SYS_close, fd, 0, 0));
	return NULL;
}

static volatile int handled;

static void on_signal(int signal)
{
	read_magic(NULL);
	handled++;
}

// Makes system calls from generated code: with all signals blocked, in a thread, a child and a
// handler.
int unseen(char **args)
{
	struct sigaction action = { .sa_handler = on_signal };
	pthread_t thread;
	pid_t child;

	generated_syscall = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(generated_syscall, raw_call, sizeof(raw_call));
	CHECK(generated_syscall(SYS_getpid, 0, 0, 0) == getpid());
	sigfillset(&action.sa_mask);
	CHECK(!sigaction(SIGUSR1, &action, NULL) && !raise(SIGUSR1) && handled == 1);
	CHECK(!sigaction(SIGSYS, &action, NULL) && !raise(SIGSYS) && handled == 2);

	CHECK(!sigprocmask(SIG_BLOCK, &action.sa_mask, NULL));
	read_magic(NULL);
	CHECK(!pthread_create(&thread, NULL, read_magic, NULL) && !pthread_join(thread, NULL));
	if (!(child = fork()))
		_exit(read_magic(NULL) != NULL);
	wait_for_success(child);
	if (!(child = generated_syscall(SYS_fork, 0, 0, 0)))
		_exit(read_magic(NULL) != NULL);
	wait_for_success(child);
	puts("no call is missed");
	return 0;
}
