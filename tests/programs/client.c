// An ordinary libbpf program that knows nothing of Yagura. Tests and benchmarks run it both inside
// a guest and on the host. It exits with status 1, naming the line, when a check fails.
#include "common.h"

static const struct {
	const char *name;
	int (*run)(char **args);
} commands[] = {
	{ "emit", emit },
	{ "receive", receive },
	{ "waits", waits },
	{ "busy", busy },
	{ "opens", opens },
	{ "pin", pin },
	{ "descriptors", descriptors },
	{ "errors", errors },
	{ "maps", maps },
	{ "signals", signals },
	{ "hold", hold },
	{ "knock", knock },
	{ "subject", subject },
	{ "procs", procs },
	{ "storm", storm },
	{ "exec-loop", exec_loop },
	{ "crowd", crowd },
	{ "kexec", kexec },
	{ "churn", churn },
	{ "audit", audit },
	{ "scribble", scribble },
	{ "plant", plant },
	{ "spend", spend },
	{ "keep", keep },
	{ "spin", spin },
	{ "turns", turns },
	{ "lookups", lookups },
	{ "dozing", dozing },
	{ "mapping", mapping },
	{ "cpu-time", cpu_time },
	{ "inherited", inherited },
	{ "family", family },
	{ "unseen", unseen },
	{ "sentry", sentry },
	{ "poke", poke },
	{ "kinds", kinds },
	{ "calls", calls },
	{ "drain", drain },
	{ "sleepy", sleepy },
	{ "echo", echo },
	{ "each", each },
	{ "events", events },
	{ "strain", strain },
	{ "toil", toil },
	{ "reread", reread },
	{ "nest", nest },
	{ "retitle", retitle },
	{ "threads", threads },
	{ "offsets", offsets },
	{ "own-probes", own_probes },
	{ "arena", arena },
	{ "interfaces", interfaces },
	{ "mounts", mounts },
	{ "deadlines", deadlines },
	{ "calibration", calibration },
	{ "round-trips", round_trips },
	{ "tally", tally },
	{ "syslog", print_syslog },
	{ "read-file", read_file },
	{ "trickle", trickle },
};

struct client_bpf *load(int use_perf, unsigned ring_bytes)
{
	struct client_bpf *skeleton = client_bpf__open();

	CHECK(skeleton);
	skeleton->rodata->use_perf = use_perf;
	CHECK(!bpf_map__set_max_entries(skeleton->maps.ring, ring_bytes));
	CHECK(!client_bpf__load(skeleton));
	return skeleton;
}

void run_once(struct client_bpf *skeleton)
{
	LIBBPF_OPTS(bpf_test_run_opts, options);

	CHECK(!bpf_prog_test_run_opts(bpf_program__fd(skeleton->progs.on_run), &options));
}

int create(enum bpf_map_type type, const char *name, unsigned key, unsigned value, unsigned entries)
{
	int map = bpf_map_create(type, name, key, value, entries, NULL);

	CHECK(map >= 0);
	return map;
}

void checkpoint(const char *word)
{
	char line[8];

	puts(word);
	if (!fgets(line, sizeof(line), stdin))
		clearerr(stdin);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc > 1 && !strcmp(basename(argv[0]), "sysmon"))
		return sysmon(argv + 1);
	for (size_t i = 0; argc > 1 && i < sizeof(commands) / sizeof(*commands); i++)
		if (!strcmp(argv[1], commands[i].name))
			return commands[i].run(argv + 2);
	fputs("unknown command\n", stderr);
	return 2;
}
