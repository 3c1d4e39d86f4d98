// Shared by both halves of the test client.
#define EMIT_REQUEST 0x5947
#define EMIT_BATCH 100

struct record {
	__u64 number, check;
	__u32 cpu;
};

#define KINDS 9

struct process_event {
	__u64 time_ns;
	__u32 has_ended, pid, ppid, uid;
};
