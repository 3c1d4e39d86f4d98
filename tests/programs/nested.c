// A guest that is itself a hypervisor.
#include "common.h"

#include <linux/kvm.h>
#include <stdint.h>
#include <sys/ioctl.h>

#define COUNTER 0x1000
#define ROUND (1u << 24)

// nest FILE: leaves a process whose own VM counts in its memory for ever. After each round it checks the
// count, and adds a byte to the file.
int nest(char **args)
{
	static const uint8_t code[] = {
		0x66, 0xb9, 0x00, 0x00, 0x00, 0x01, // mov ecx, ROUND
		0x66, 0xff, 0x06, 0x00, 0x10,       // inc dword [COUNTER]
		0x66, 0x49,                         // dec ecx
		0x75, 0xf7,                         // jnz to the inc
		0xe6, 0x10,                         // out 0x10, al
		0xeb, 0xed,                         // jmp to the start
	};
	int kvm = open("/dev/kvm", O_RDWR), rounds = open(args[0], O_WRONLY | O_CREAT, 0600);

	CHECK(kvm >= 0 && rounds >= 0);
	if (fork())
		return 0;
	uint8_t *memory = mmap(NULL, 2 * COUNTER, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct kvm_userspace_memory_region region = { .memory_size = 2 * COUNTER, .userspace_addr = (uintptr_t)memory };
	int vm = ioctl(kvm, KVM_CREATE_VM, 0);

	CHECK(vm >= 0 && !ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region));
	memcpy(memory, code, sizeof(code));
	int vcpu = ioctl(vm, KVM_CREATE_VCPU, 0);
	struct kvm_run *run = mmap(NULL, sizeof(*run), PROT_READ | PROT_WRITE, MAP_SHARED, vcpu, 0);
	struct kvm_sregs segments;

	CHECK(run != MAP_FAILED && !ioctl(vcpu, KVM_GET_SREGS, &segments));
	segments.cs.base = segments.cs.selector = 0;
	CHECK(!ioctl(vcpu, KVM_SET_SREGS, &segments) && !ioctl(vcpu, KVM_SET_REGS, &(struct kvm_regs){ .rflags = 2 }));
	for (uint32_t expected = ROUND;; expected += ROUND) {
		CHECK(!ioctl(vcpu, KVM_RUN, 0) && run->exit_reason == KVM_EXIT_IO);
		CHECK(*(uint32_t *)(memory + COUNTER) == expected && write(rounds, "", 1) == 1);
	}
}
