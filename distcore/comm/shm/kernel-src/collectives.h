/* The collectives. They know nothing of Python, trust the sizes given, and return false on failure. */
#ifndef DISTCORE_COLLECTIVES_H
#define DISTCORE_COLLECTIVES_H

#include "arithmetic.h"
#include "channel.h"

typedef struct {
    const Span *inputs, *outputs;
    size_t bytes;
    Reduction reduction;
    int root;      /* of a permute: this member's source, or -1 */
    bool sends;    /* whether this member is a source */
    char route[8]; /* a digest of all sources, on which members must agree */
    struct {
        uint64_t digest;
        const char *name;
        bool *same;
    } intent; /* of agree: the call that this member is about to make, which will move `bytes` */
} Work;

typedef bool Collective(Channel *channel, const Work *work);

Collective all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, permute, barrier, agree;

#endif
