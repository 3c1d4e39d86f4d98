//! The shim's own heap. The tool's heap may be locked by the very call that was intercepted.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;
use yagura_forward::{ForkState, ShimGuard};

use crate::{gate, stacks};

struct Heap(Mutex<Dlmalloc>);

#[global_allocator]
static HEAP: Heap = Heap(Mutex::new(Dlmalloc::new()));

/// Keeps the allocator's own calls away from the dispatcher.
struct Locked(MutexGuard<'static, Dlmalloc>, Option<ShimGuard>);

fn lock() -> Locked {
    let guard = ShimGuard::enter();
    Locked(HEAP.0.lock().unwrap_or_else(PoisonError::into_inner), guard)
}

// SAFETY: every method passes its contract on unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { lock().0.malloc(layout.size(), layout.align()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { lock().0.calloc(layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: see above.
        unsafe { lock().0.realloc(pointer, layout.size(), layout.align(), size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { lock().0.free(pointer, layout.size(), layout.align()) }
    }
}

/// Keeps the heap locked throughout a fork, so that the child's heap is consistent.
pub struct Fork(Locked, ForkState);

impl Fork {
    pub fn begin() -> Self {
        let fork_state = yagura_forward::before_fork();
        Self(lock(), fork_state)
    }

    pub fn end(self, is_child: bool) {
        let Self(Locked(heap, _guard), fork_state) = self;
        drop(heap);
        if is_child {
            yagura_forward::after_fork(fork_state);
        }
    }
}

thread_local! {
    static FORKING: Cell<ManuallyDrop<Option<Fork>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

pub fn register_fork_handlers() {
    fn end(is_child: bool) {
        ManuallyDrop::into_inner(FORKING.take()).into_iter().for_each(|fork| fork.end(is_child));
    }
    extern "C" fn before() {
        FORKING.set(ManuallyDrop::new(Some(Fork::begin())));
    }
    extern "C" fn in_parent() {
        end(false);
    }
    extern "C" fn in_child() {
        stacks::forget_donor_threads();
        gate::enable_trapping();
        end(true);
    }
    // SAFETY: called once, at load. Handlers that are registered later enclose earlier ones.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}
