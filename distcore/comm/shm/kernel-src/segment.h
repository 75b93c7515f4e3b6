/* The layout of a host's shared memory, and one process's view of it.
 *
 * Each process owns a Region per lane. It copies data into one of its slots and posts a Letter to each
 * reader. A reader counts the letters it is done with, which frees the slot; until then it may write an
 * answer there. All of this is per pair of processes, so a group needs no memory of its own. Zero bytes are
 * the valid initial state.
 *
 * A "peer" is an index among the segment's processes, a "member" an index in a group, and a "rank"
 * the job's name for a process, used only in messages. */
#ifndef DISTCORE_SEGMENT_H
#define DISTCORE_SEGMENT_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "copying.h"

enum {
    LANES = 3,
    SLOTS = 7,
    LETTERS = 8, /* every unread letter holds a slot, so a mailbox cannot overflow */
    SLOT_BYTES = 256 << 10,
    BYTES_PER_RANK = 6 << 20,
    MAX_RANKS = 1024,
    CACHE_LINE = 64,
    TEXT_BYTES = 512,
};

typedef enum { OK, FAILED, TIMED_OUT, INTERRUPTED } Status;

/* What members must agree on. Free of padding and pointers, as it is hashed and read by peers. */
typedef struct {
    char name[16], dtype[12], op[8];
    int32_t root; /* a rank, or -1 */
    uint64_t bytes, group_size, group_hash;
} Call;

typedef struct {
    _Atomic uint32_t number; /* counts from 1 per pair, and wraps; written last */
    uint32_t slot;
    uint64_t signature;
} Letter;

typedef struct {
    alignas(CACHE_LINE) Letter letters[LETTERS];
    alignas(CACHE_LINE) _Atomic uint32_t released; /* written by the reader */
} Mailbox;

typedef struct {
    int32_t rank; /* that first met the failure */
    char text[TEXT_BYTES];
} Cause;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint32_t asleep_on; /* futex: 1 + the awaited peer, or 0 */
    alignas(CACHE_LINE) _Atomic uint32_t status;    /* leaves OK once, after `cause` is written */
    _Atomic uint32_t closed;
    alignas(CACHE_LINE) _Atomic uint32_t in_call;
    Call calls[SLOTS]; /* what each slot was filled for */
    Cause cause;
    Mailbox to[MAX_RANKS];
    alignas(4096) char slots[SLOTS][SLOT_BYTES];
} Region;

_Static_assert(LANES * sizeof(Region) <= BYTES_PER_RANK, "a rank's regions exceed its budget");
_Static_assert(ATOMIC_INT_LOCK_FREE == 2, "atomics shared between processes must be lock-free");

/* The rest is private to a process. */

typedef struct {
    int peer;
    uint32_t number;
} Loan;

typedef struct {
    Region *regions; /* by peer */
    int64_t spin_ns;
    int slot; /* the next to fill */
    Filler filler;
    uint32_t sent[MAX_RANKS], received[MAX_RANKS];
    int loan_count[SLOTS];
    Loan loans[SLOTS][MAX_RANKS]; /* the letters that refer to each slot */
} Lane;

typedef struct {
    int descriptor, size, me;
    int ranks[MAX_RANKS];
    double timeout;
    unsigned forks;
    Region *memory;
    Lane lanes[LANES];
} Segment;

/* Fills in a zeroed segment whose descriptor, size, me, ranks and timeout are set. Sets errno on failure. */
bool segment_map(Segment *segment, bool short_of_cores);
/* Tells every waiter, in this process too, that this process has left. */
void segment_leave(Segment *segment);
/* Also closes the descriptor. No call may be in progress. */
void segment_unmap(Segment *segment);
/* True in a forked child, where the memory is not mapped. */
bool segment_inherited(const Segment *segment);
bool peer_alive(const Segment *segment, int peer);

int64_t now_ns(void);
/* Wakes `sleeper` if it sleeps on `peer`. A sequentially consistent fence must follow the news. */
void wake(Region *sleeper, int peer);
void wake_all(const Segment *segment, const Lane *lane);
/* Sleeps while `asleep_on` names `peer`. True if a signal cut the sleep short. */
bool doze(Region *sleeper, int peer, long nanoseconds);

#endif
