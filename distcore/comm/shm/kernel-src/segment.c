/* What the kernel needs from Linux: the mapping, futexes, and knowing who is alive. */
#define _GNU_SOURCE
#include "segment.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The second lane's thread may share a core with the computation that it overlaps. */
static const int64_t SPIN_NS[LANES] = {200000, 10000};

static unsigned forks;

static void count_fork(void) { forks++; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

bool segment_inherited(const Segment *segment) { return segment->forks != forks; }

static size_t mapped_bytes(const Segment *segment) { return (size_t)segment->size * LANES * sizeof(Region); }

/* Each process locks one byte of the file. Linux drops the lock when the process ends, however it ends.
 * Unlike a socket, a forked child does not keep it; unlike a pid, it is valid across namespaces. */
static struct flock sign_of_life(int peer) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = peer, .l_len = 1};
}

bool peer_alive(const Segment *segment, int peer) {
    struct flock lock = sign_of_life(peer);
    return peer == segment->me || fcntl(segment->descriptor, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

bool segment_map(Segment *segment, bool short_of_cores) {
    struct flock lock = sign_of_life(segment->me);
    if (fcntl(segment->descriptor, F_SETLK, &lock)) return false;
    void *memory =
        mmap(NULL, mapped_bytes(segment), PROT_READ | PROT_WRITE, MAP_SHARED, segment->descriptor, 0);
    if (memory == MAP_FAILED) return false;
    madvise(memory, mapped_bytes(segment), MADV_DONTFORK);
    segment->memory = memory;
    segment->forks = forks;
    for (int lane = 0; lane < LANES; lane++) {
        segment->lanes[lane].regions = segment->memory + lane * segment->size;
        segment->lanes[lane].spin_ns = short_of_cores ? 0 : SPIN_NS[lane];
    }
    return true;
}

void segment_leave(Segment *segment) {
    for (Lane *lane = segment->lanes; lane < segment->lanes + LANES; lane++) {
        Region *mine = &lane->regions[segment->me];
        atomic_store(&mine->closed, 1);
        wake_all(segment, lane);
        uint32_t awaited = atomic_load(&mine->asleep_on);
        if (awaited) wake(mine, (int)awaited - 1);
    }
}

void segment_unmap(Segment *segment) {
    if (!segment_inherited(segment)) munmap(segment->memory, mapped_bytes(segment));
    close(segment->descriptor);
    segment->memory = NULL;
}

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void wake(Region *sleeper, int peer) {
    uint32_t expected = (uint32_t)peer + 1;
    if (atomic_load_explicit(&sleeper->asleep_on, memory_order_relaxed) == expected &&
        atomic_compare_exchange_strong(&sleeper->asleep_on, &expected, 0))
        syscall(SYS_futex, &sleeper->asleep_on, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void wake_all(const Segment *segment, const Lane *lane) {
    atomic_thread_fence(memory_order_seq_cst);
    for (int peer = 0; peer < segment->size; peer++) wake(&lane->regions[peer], segment->me);
}

bool doze(Region *sleeper, int peer, long nanoseconds) {
    struct timespec limit = {.tv_nsec = nanoseconds};
    return syscall(SYS_futex, &sleeper->asleep_on, FUTEX_WAIT, peer + 1, &limit, NULL, 0) && errno == EINTR;
}
