// The thread pool.
//
// The calling thread opens a job and starts on it at once. Workers join when they notice it. Each
// thread claims ranges from its own share first, so that kernel after kernel it meets the part of a
// tensor that its caches hold. Then it helps with the others' shares, so a worker that is late or
// descheduled delays nobody. Between jobs a worker spins for a moment, as the next kernel is
// usually only a few microseconds of Python away, and then sleeps.
//
// There is one job at a time. A thread that finds the pool taken does its work alone.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "runtime.h"

enum { SPIN_NANOSECONDS = 300000, SPINS_BETWEEN_YIELDS = 256 };

static struct {
    Task task;
    const void *context;
    int64_t count, ranges;
    _Atomic Status status;
    int sharers;
    struct {
        _Alignas(CACHE_LINE) _Atomic int64_t next;  // Counted in ranges.
        int64_t end;
    } shares[MAX_THREADS];
} job;

static _Alignas(CACHE_LINE) _Atomic uint64_t epoch;  // Odd while a job is open.
static atomic_int joined;                            // Workers that may be reading `job`.
static atomic_int sleepers;
static atomic_bool stopping;
static atomic_int thread_count = 1;
static atomic_int worker_count;
static pthread_t workers[MAX_THREADS];

static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;  // Held to open a job or to resize.
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Yielding now and then lets the awaited thread run when there are more threads than cores.
static void relax(unsigned spins) {
    if (spins % SPINS_BETWEEN_YIELDS == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work_on_job(int thread) {
    for (int turn = 0; turn < job.sharers; turn++) {
        int share = (thread + turn) % job.sharers;
        while (job.shares[share].next < job.shares[share].end && job.status == DONE) {
            int64_t claimed = atomic_fetch_add(&job.shares[share].next, 1);
            if (claimed >= job.shares[share].end) break;
            Status status = job.task(job.context, piece(job.count, job.ranges, claimed));
            if (status != DONE) job.status = status;
        }
    }
}

static void wait_for_epoch_after(uint64_t seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || nanoseconds() < deadline; spins++) {
        if (epoch != seen || stopping) return;
        relax(spins);
    }
    pthread_mutex_lock(&sleep_lock);
    sleepers++;
    while (epoch == seen && !stopping) pthread_cond_wait(&wake_up, &sleep_lock);
    sleepers--;
    pthread_mutex_unlock(&sleep_lock);
}

static void wake_sleepers(void) {
    if (sleepers == 0) return;
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake_up);
    pthread_mutex_unlock(&sleep_lock);
}

static void *worker_main(void *number) {
    while (!stopping) {
        uint64_t seen = epoch;
        if (seen % 2) {
            // Join, then check again: either the owner sees this worker, or the worker sees that
            // the job has closed.
            joined++;
            if (epoch == seen) work_on_job((intptr_t)number), trim_scratch();
            joined--;
        }
        wait_for_epoch_after(seen);
    }
    return NULL;
}

// If the system refuses a thread, the job is shared among fewer.
static void start_workers(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // Signals are for Python's threads.
    while (worker_count < thread_count - 1) {
        void *number = (void *)(intptr_t)(worker_count + 1);
        if (pthread_create(&workers[worker_count], NULL, worker_main, number) != 0) break;
        worker_count++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void stop_workers(void) {
    stopping = true;
    wake_sleepers();
    while (worker_count > 0) pthread_join(workers[--worker_count], NULL);
    stopping = false;
}

static Status run_alone(int64_t count, int64_t ranges, Task task, const void *context) {
    for (int64_t range = 0; range < ranges; range++) {
        Status status = task(context, piece(count, ranges, range));
        if (status != DONE) return status;
    }
    return DONE;
}

Status parallel_for(int64_t count, int64_t grain, Task task, const void *context) {
    if (count <= grain) return count ? task(context, (Range){0, count}) : DONE;
    int64_t ranges = count_ranges(count, grain);
    if (thread_count == 1 || pthread_mutex_trylock(&owner) != 0) {
        return run_alone(count, ranges, task, context);
    }
    if (worker_count < thread_count - 1) start_workers();

    job.task = task;
    job.context = context;
    job.count = count;
    job.ranges = ranges;
    job.status = DONE;
    job.sharers = smaller(worker_count + 1, ranges);
    for (int share = 0; share < job.sharers; share++) {
        Range own = piece(ranges, job.sharers, share);
        atomic_store_explicit(&job.shares[share].next, own.begin, memory_order_relaxed);
        job.shares[share].end = own.end;
    }
    epoch++;
    wake_sleepers();
    work_on_job(0);
    epoch++;
    for (unsigned spins = 1; joined > 0; spins++) relax(spins);

    Status status = job.status;
    pthread_mutex_unlock(&owner);
    return status;
}

int get_num_threads(void) { return thread_count; }

int count_running_workers(void) { return worker_count; }

void set_num_threads(int count) {
    pthread_mutex_lock(&owner);
    thread_count = larger(1, smaller(count, MAX_THREADS));
    if (worker_count >= thread_count) stop_workers();
    pthread_mutex_unlock(&owner);
}

// A forked child has none of the workers, and its locks may be held by threads that are gone.
static void reset_in_child(void) {
    pthread_mutex_init(&owner, NULL);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake_up, NULL);
    epoch = 0;
    joined = 0;
    sleepers = 0;
    stopping = false;
    worker_count = 0;
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}
