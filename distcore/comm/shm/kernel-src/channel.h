/* Ordered messages among the members of a group, with waits that always end. */
#ifndef DISTCORE_CHANNEL_H
#define DISTCORE_CHANNEL_H

#include "segment.h"

enum { EVERYONE = -1 };

typedef struct {
    Segment *segment;
    Lane *lane;
    int size, me;
    int *peers; /* by member */
    uint64_t group_hash;
    /* Asked now and then during a long wait; true abandons the call. */
    bool (*interrupted)(void *context);
    void *context;

    /* The call in progress. The arrays are by member. */
    Call call;
    uint64_t signature;
    uint32_t *received_before;
    char **inbox;
} Channel;

uint64_t hash_bytes(const void *data, size_t bytes);

static inline Region *own_region(const Channel *channel) {
    return &channel->lane->regions[channel->segment->me];
}

/* Brackets a collective. `root` is a member or -1. */
void channel_begin(Channel *channel, const char *name, const char *dtype, const char *op, int root,
                   size_t bytes);
void channel_end(Channel *channel);

/* Those that can fail return NULL or false, with the status and the cause in the own region. */

/* Waits for a free slot, to be filled and then posted. */
char *channel_acquire(Channel *channel);
/* The same for a given one, which then holds what its readers wrote. */
char *channel_acquire_slot(Channel *channel, int slot);
/* Posts the acquired slot to every member, this one included. */
void channel_post(Channel *channel);
/* Waits for the next slot of one member or EVERYONE, and points `inbox` at it until it is released. */
bool channel_receive(Channel *channel, int from);
void channel_release(Channel *channel, int from);

#endif
