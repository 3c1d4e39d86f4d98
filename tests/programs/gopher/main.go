// A static program on cilium/ebpf. It loads a slow program while the runtime keeps preempting it, and
// then reports the first process that calls getpriority().
package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"github.com/cilium/ebpf/rlimit"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	must(0, rlimit.RemoveMemlock())
	ring := must(ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.RingBuf, MaxEntries: 4096}))
	code := asm.Instructions{}
	for i := 0; i < 20000; i++ {
		code = append(code, asm.Mov.Imm(asm.R0, int32(i)))
	}
	code = append(code,
		asm.FnGetCurrentPidTgid.Call(), asm.StoreMem(asm.RFP, -8, asm.R0, asm.DWord),
		asm.LoadMapPtr(asm.R1, ring.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -8),
		asm.Mov.Imm(asm.R3, 8), asm.Mov.Imm(asm.R4, 0), asm.FnRingbufOutput.Call(),
		asm.Mov.Imm(asm.R0, 0), asm.Return())

	runtime.LockOSThread()
	thread, loaded := syscall.Gettid(), make(chan bool)
	go func() {
		for {
			select {
			case <-loaded:
				return
			case <-time.After(20 * time.Millisecond):
				must(0, syscall.Tgkill(os.Getpid(), thread, syscall.SIGURG))
				runtime.GC()
			}
		}
	}()
	spec := ebpf.ProgramSpec{Name: "slow", Type: ebpf.TracePoint, License: "MIT", Instructions: code}
	program := must(ebpf.NewProgram(&spec))
	close(loaded)

	copies := 0
	for id, err := ebpf.ProgramGetNextID(0); err == nil; id, err = ebpf.ProgramGetNextID(id) {
		if other, err := ebpf.NewProgramFromID(id); err == nil && must(other.Info()).Name == "slow" {
			copies++
		}
	}
	defer must(link.Tracepoint("syscalls", "sys_enter_getpriority", program, nil)).Close()
	reader := must(ringbuf.NewReader(ring))
	fmt.Printf("ready with %d loaded, on %s", copies, must(exec.Command("uname", "-n").Output()))
	pid := binary.LittleEndian.Uint32(must(reader.Read()).RawSample[4:])
	fmt.Println("in", time.Now().Year())
	fmt.Printf("called by %s", must(os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))))
}
