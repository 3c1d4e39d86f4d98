//! Runs the daemons' threads as coroutines, one step at a time, in a seeded order.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::world::{Event, World, world};

/// Steps take time, so that a sleeping thread can wake while another is busy.
const STEP_TIME: Duration = Duration::from_millis(20);

/// A thread goes on at the deadline, or as soon as the condition holds.
struct Wait {
    deadline: Duration,
    condition: Box<dyn Fn(&World) -> bool>,
}

struct Thread {
    host: usize,
    wait: Wait,
    coroutine: Coroutine<(), Wait, ()>,
}

thread_local! {
    static THREADS: RefCell<Vec<Thread>> = const { RefCell::new(Vec::new()) };
    /// Mapping a stack takes longer than most threads run.
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
    static YIELDER: Cell<*const Yielder<(), Wait>> = const { Cell::new(std::ptr::null()) };
}

pub fn spawn(host: usize, work: impl FnOnce() + 'static) {
    let stack = STACKS.with_borrow_mut(Vec::pop).unwrap_or_default();
    let coroutine = Coroutine::with_stack(stack, |yielder, ()| {
        YIELDER.set(yielder);
        work();
    });
    let wait = Wait { deadline: Duration::ZERO, condition: Box::new(|_| true) };
    THREADS.with_borrow_mut(|threads| threads.push(Thread { host, wait, coroutine }));
}

/// Ends a host's threads wherever they are. Their connections close and their locks are released.
pub fn kill(host: usize) {
    THREADS.with_borrow_mut(|threads| {
        for Thread { mut coroutine, .. } in threads.extract_if(.., |thread| thread.host == host) {
            coroutine.force_unwind();
            STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
        }
    });
}

/// Blocks the calling thread. Returns whether the condition holds.
pub fn wait(timeout: Duration, condition: impl Fn(&World) -> bool + Copy + 'static) -> bool {
    let (deadline, yielder) = (world(|w| w.now.saturating_add(timeout)), YIELDER.take());
    // SAFETY: the pointer is only set while a coroutine runs, to the yielder on its own stack.
    let yielder = unsafe { yielder.as_ref() }.expect("only a simulated thread can wait");
    yielder.suspend(Wait { deadline, condition: Box::new(condition) });
    YIELDER.set(yielder);
    world(|w| condition(w))
}

pub fn sleep(time: Duration) {
    wait(time, |_| false);
}

/// An atomic effect, before and after which other threads may run and faults may strike.
pub fn call<T>(host: usize, what: &'static str, effect: impl FnOnce(&mut World) -> T) -> T {
    sleep(Duration::ZERO);
    let result = world(|w| {
        w.trace.push(Event::Call(host, what));
        effect(w)
    });
    sleep(Duration::ZERO);
    result
}

/// Runs one thread until it waits again. Returns false if none can go on before `horizon`.
pub fn step(horizon: Duration) -> bool {
    let next = THREADS.with_borrow_mut(|threads| {
        world(|w| choose(w, threads, horizon)).map(|index| threads.remove(index))
    });
    let Some(mut thread) = next else { return false };
    match thread.coroutine.resume(()) {
        CoroutineResult::Yield(wait) => {
            THREADS.with_borrow_mut(|threads| threads.push(Thread { wait, ..thread }))
        }
        CoroutineResult::Return(()) => {
            YIELDER.take();
            STACKS.with_borrow_mut(|stacks| stacks.push(thread.coroutine.into_stack()))
        }
    }
    true
}

fn choose(w: &mut World, threads: &[Thread], horizon: Duration) -> Option<usize> {
    w.now += STEP_TIME;
    while w.now < horizon {
        let is_ready = |wait: &Wait| wait.deadline <= w.now || (wait.condition)(w);
        let ready: Vec<_> = (0..threads.len()).filter(|&it| is_ready(&threads[it].wait)).collect();
        // The thread that ran last is last. It mostly goes on, so that the others fall far behind.
        if let Some(&last) = ready.last() {
            return Some(if w.rng.u8(..8) > 0 { last } else { ready[w.rng.usize(..ready.len())] });
        }
        let deadlines = threads.iter().map(|thread| thread.wait.deadline);
        let heals = w.connections.iter().map(|it| it.silent_until).filter(|&at| at > w.now);
        w.now = deadlines.chain(heals).min().filter(|&at| at < horizon)?;
    }
    None
}

/// Whether any thread will go on by itself.
pub fn is_busy() -> bool {
    let will_end = |wait: &Wait| wait.deadline < Duration::MAX || world(|w| (wait.condition)(w));
    THREADS.with_borrow(|threads| threads.iter().any(|thread| will_end(&thread.wait)))
}
