#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

#include "client.h"
#include "client.skel.h"

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

// Far longer than any wait should take, in milliseconds.
#define TIMEOUT_MS 60000

struct client_bpf *load(int use_perf, unsigned ring_bytes);
// Emits one record.
void run_once(struct client_bpf *skeleton);
int create(enum bpf_map_type type, const char *name, unsigned key, unsigned value, unsigned entries);
// The first value of a map, or an errno below zero.
__u64 lookup(int map);
double seconds(clockid_t clock);
// Prints how long something took, as a checkpoint.
int report(double taken);
// Prints a word, and waits for a line or the end of standard input.
void checkpoint(const char *word);

int emit(char **args), receive(char **args), waits(char **args), busy(char **args);
int opens(char **args), pin(char **args);
int descriptors(char **args), errors(char **args), maps(char **args), signals(char **args);
int hold(char **args), knock(char **args);
int lookups(char **args), dozing(char **args), mapping(char **args), cpu_time(char **args);
int subject(char **args), procs(char **args), storm(char **args), exec_loop(char **args);
int crowd(char **args), kexec(char **args);
int scribble(char **args);
int churn(char **args), audit(char **args), plant(char **args), spend(char **args);
int keep(char **args), spin(char **args), turns(char **args);
int inherited(char **args), family(char **args), unseen(char **args), sentry(char **args), poke(char **args), kinds(char **args);
int calls(char **args), drain(char **args), sleepy(char **args), echo(char **args);
int each(char **args), events(char **args), strain(char **args);
int toil(char **args), reread(char **args), nest(char **args), retitle(char **args);
int threads(char **args), offsets(char **args), own_probes(char **args), arena(char **args);
int round_trips(char **args), calibration(char **args), interfaces(char **args), mounts(char **args), deadlines(char **args);
int print_syslog(char **args), tally(char **args), read_file(char **args), trickle(char **args), sysmon(char **args);
// Describes programs and UDP packets. It takes the packet filter from `object`, unless that is NULL.
int monitor(const char *object, void (*on_start)(void));
