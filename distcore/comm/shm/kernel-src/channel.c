#define _GNU_SOURCE
#include "channel.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { CHECK_EVERY_NS = 100000000, SPINS_PER_CLOCK = 32, DESCRIPTION_BYTES = 160 };
/* A longer gap between two checks means that this process was paused, which does not count as waiting. */
static const int64_t PAUSE_NS = 2500000000;

uint64_t hash_bytes(const void *data, size_t bytes) {
    uint64_t hash = bytes;
    for (size_t at = 0; at + sizeof(uint32_t) <= bytes; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const char *)data + at, sizeof word);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    return hash;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline bool reached(_Atomic uint32_t *counter, uint32_t target) {
    return atomic_load_explicit(counter, memory_order_acquire) - target < UINT32_MAX / 2;
}

/* Failure */

static bool give_up(Channel *channel, Status status) {
    atomic_store(&own_region(channel)->status, status);
    wake_all(channel->segment, channel->lane);
    return false;
}

__attribute__((format(printf, 3, 4))) static bool fail(Channel *channel, Status status, const char *format,
                                                       ...) {
    Cause *cause = &own_region(channel)->cause;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause->text, sizeof cause->text, format, arguments);
    va_end(arguments);
    cause->rank = channel->segment->ranks[channel->segment->me];
    return give_up(channel, status);
}

static void describe(const Call *call, char text[DESCRIPTION_BYTES]) {
    char detail[48] = "";
    if (call->op[0]) snprintf(detail, sizeof detail, "%.7s, %.11s, ", call->op, call->dtype);
    if (call->root >= 0) snprintf(detail, sizeof detail, "from rank %d, ", call->root);
    snprintf(text, DESCRIPTION_BYTES, "%.15s(%s%" PRIu64 " bytes, among %" PRIu64 " ranks)", call->name,
             detail, call->bytes, call->group_size);
}

static bool fail_on_mismatch(Channel *channel, int peer, const Call *theirs) {
    const Segment *segment = channel->segment;
    char own[DESCRIPTION_BYTES], other[DESCRIPTION_BYTES];
    describe(&channel->call, own);
    describe(theirs, other);
    return fail(
        channel, FAILED,
        "Ranks disagree: rank %d called %s but rank %d called %s%s. "
        "Every member of a group must make the same calls in the same order.",
        segment->ranks[segment->me], own, segment->ranks[peer], other,
        theirs->group_hash == channel->group_hash ? "" : " with other members or another member order");
}

/* Passes on the peer's own cause, if it has one, so that every rank reports the first failure. */
static bool fail_on_loss(Channel *channel, int peer) {
    const Segment *segment = channel->segment;
    Region *theirs = &channel->lane->regions[peer];
    Status status = atomic_load(&theirs->status);
    if (status != OK) {
        own_region(channel)->cause = theirs->cause;
        return give_up(channel, status == TIMED_OUT ? TIMED_OUT : FAILED);
    }
    return fail(channel, FAILED, "Rank %d %s while rank %d needed it for %s.", segment->ranks[peer],
                atomic_load(&theirs->closed) ? "closed its shared memory" : "died or exited",
                segment->ranks[segment->me], channel->call.name);
}

/* Waiting */

static bool has_left(Channel *channel, int peer) {
    Region *theirs = &channel->lane->regions[peer];
    return atomic_load(&theirs->status) != OK || atomic_load(&theirs->closed);
}

static bool is_gone(Channel *channel, int peer) {
    return has_left(channel, peer) || !peer_alive(channel->segment, peer);
}

static Letter *letter_from(Channel *channel, int peer, uint32_t number) {
    return &channel->lane->regions[peer].to[channel->segment->me].letters[number % LETTERS];
}

/* Finds a peer that is gone without having finished this call, so that a late one cannot hide it. */
static int find_deserter(Channel *channel) {
    for (int member = 0; member < channel->size; member++) {
        int peer = channel->peers[member];
        if (member == channel->me || !is_gone(channel, peer)) continue;
        uint32_t first = channel->received_before[member] + 1;
        bool joined = channel->lane->received[peer] + 1 != first ||
                      reached(&letter_from(channel, peer, first)->number, first);
        if (!joined || atomic_load(&channel->lane->regions[peer].in_call)) return peer;
    }
    return -1;
}

static bool sleep_until(Channel *channel, int peer, _Atomic uint32_t *counter, uint32_t target,
                        int64_t start) {
    const Segment *segment = channel->segment;
    const int rank = segment->ranks[segment->me];
    Region *mine = own_region(channel);
    bool dead = false;
    for (int64_t checked = start;;) {
        atomic_store(&mine->asleep_on, (uint32_t)peer + 1);
        atomic_thread_fence(memory_order_seq_cst);
        /* In this order, as a peer may do its part and then leave. */
        bool lost = dead || has_left(channel, peer);
        if (reached(counter, target)) return true;
        if (lost) return fail_on_loss(channel, peer);
        if (atomic_load(&mine->closed))
            return fail(channel, FAILED, "Rank %d closed its shared memory during %s.", rank,
                        channel->call.name);

        bool signalled = doze(mine, peer, CHECK_EVERY_NS);
        if (!signalled && reached(counter, target)) return true;
        int64_t now = now_ns();
        if (!signalled && now - checked < CHECK_EVERY_NS) continue;
        if (now - checked > PAUSE_NS) start += now - checked;
        checked = now;
        if (channel->interrupted(channel->context))
            return fail(channel, INTERRUPTED, "Rank %d was interrupted while it waited for rank %d in %s.",
                        rank, segment->ranks[peer], channel->call.name);
        if ((dead = is_gone(channel, peer))) continue;
        int deserter = find_deserter(channel);
        if (reached(counter, target)) return true;
        if (deserter >= 0) return fail_on_loss(channel, deserter);
        if ((double)(now - start) * 1e-9 >= segment->timeout) {
            char call[DESCRIPTION_BYTES];
            describe(&channel->call, call);
            return fail(
                channel, TIMED_OUT,
                "Rank %d waited %g s for rank %d in %s. That rank is stuck, slow or skipped the call; "
                "if it is only slow, raise the timeout.",
                rank, segment->timeout, segment->ranks[peer], call);
        }
    }
}

/* Waits for a counter that `peer` advances. */
static bool wait_for(Channel *channel, int peer, _Atomic uint32_t *counter, uint32_t target) {
    if (reached(counter, target)) return true;
    int64_t start = now_ns();
    do {
        for (int spin = 0; spin < SPINS_PER_CLOCK; spin++) {
            relax();
            if (reached(counter, target)) return true;
        }
    } while (now_ns() - start < channel->lane->spin_ns);
    bool arrived = sleep_until(channel, peer, counter, target, start);
    atomic_store_explicit(&own_region(channel)->asleep_on, 0, memory_order_relaxed);
    return arrived;
}

/* Messages */

void channel_begin(Channel *channel, const char *name, const char *dtype, const char *op, int root,
                   size_t bytes) {
    Call *call = &channel->call;
    *call = (Call){
        .root = root < 0 ? -1 : channel->segment->ranks[channel->peers[root]],
        .bytes = bytes,
        .group_size = (uint64_t)channel->size,
        .group_hash = channel->group_hash,
    };
    strncpy(call->name, name, sizeof call->name - 1);
    strncpy(call->dtype, dtype, sizeof call->dtype - 1);
    strncpy(call->op, op, sizeof call->op - 1);
    channel->signature = hash_bytes(call, sizeof *call);
    for (int member = 0; member < channel->size; member++)
        channel->received_before[member] = channel->lane->received[channel->peers[member]];
    atomic_store_explicit(&own_region(channel)->in_call, 1, memory_order_relaxed);
}

void channel_end(Channel *channel) {
    drain();
    atomic_store_explicit(&own_region(channel)->in_call, 0, memory_order_release);
}

static void wake_members(Channel *channel) {
    atomic_thread_fence(memory_order_seq_cst);
    for (int member = 0; member < channel->size; member++)
        wake(&channel->lane->regions[channel->peers[member]], channel->segment->me);
}

char *channel_acquire(Channel *channel) {
    Lane *lane = channel->lane;
    Region *mine = own_region(channel);
    for (int i = 0; i < lane->loan_count[lane->slot]; i++) {
        Loan loan = lane->loans[lane->slot][i];
        if (!wait_for(channel, loan.peer, &mine->to[loan.peer].released, loan.number)) return NULL;
    }
    return mine->slots[lane->slot];
}

char *channel_acquire_slot(Channel *channel, int slot) {
    channel->lane->slot = slot % SLOTS;
    return channel_acquire(channel);
}

void channel_post(Channel *channel) {
    Lane *lane = channel->lane;
    Region *mine = own_region(channel);
    mine->calls[lane->slot] = channel->call;
    for (int member = 0; member < channel->size; member++) {
        int peer = channel->peers[member];
        uint32_t number = ++lane->sent[peer];
        Letter *letter = &mine->to[peer].letters[number % LETTERS];
        letter->slot = (uint32_t)lane->slot;
        letter->signature = channel->signature;
        atomic_store_explicit(&letter->number, number, memory_order_release);
        lane->loans[lane->slot][member] = (Loan){peer, number};
    }
    lane->loan_count[lane->slot] = channel->size;
    lane->slot = (lane->slot + 1) % SLOTS;
    wake_members(channel);
}

bool channel_receive(Channel *channel, int from) {
    int end = from == EVERYONE ? channel->size : from + 1;
    for (int member = from == EVERYONE ? 0 : from; member < end; member++) {
        int peer = channel->peers[member];
        Region *theirs = &channel->lane->regions[peer];
        uint32_t number = channel->lane->received[peer] + 1;
        Letter *letter = letter_from(channel, peer, number);
        if (!wait_for(channel, peer, &letter->number, number)) return false;
        if (letter->signature != channel->signature)
            return fail_on_mismatch(channel, peer, &theirs->calls[letter->slot]);
        channel->lane->received[peer] = number;
        channel->inbox[member] = theirs->slots[letter->slot];
    }
    return true;
}

void channel_release(Channel *channel, int from) {
    int end = from == EVERYONE ? channel->size : from + 1;
    for (int member = from == EVERYONE ? 0 : from; member < end; member++) {
        int peer = channel->peers[member];
        atomic_store_explicit(&channel->lane->regions[peer].to[channel->segment->me].released,
                              channel->lane->received[peer], memory_order_release);
    }
    wake_members(channel);
}
