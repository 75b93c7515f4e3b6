/* Copying between a process's arrays and the slots. */
#ifndef DISTCORE_COPYING_H
#define DISTCORE_COPYING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *data;
    size_t bytes;
} Span;

/* A place in consecutive spans, which are read or written as one stream. */
typedef struct {
    const Span *span;
    size_t offset;
} Cursor;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* The next contiguous run of a stream that has `bytes` > 0 left. */
static inline Span advance(Cursor *cursor, size_t bytes) {
    while (cursor->offset == cursor->span->bytes) *cursor = (Cursor){cursor->span + 1, 0};
    Span run = {cursor->span->data + cursor->offset, least(bytes, cursor->span->bytes - cursor->offset)};
    cursor->offset += run.bytes;
    return run;
}

static inline void skip(Cursor *cursor, size_t bytes) {
    while (bytes) bytes -= advance(cursor, bytes).bytes;
}

/* The buffers are the same or do not overlap. With `bypass` the bytes go past the caches, and `drain` must
 * follow before another thread reads them. */
void copy(char *to, const char *from, size_t bytes, bool bypass);
void drain(void);

void read_stream(Cursor *input, char *to, size_t bytes, bool bypass);
void write_stream(Cursor *output, const char *from, size_t bytes, bool bypass);

/* Whether to fill slots past the caches. That halves the time if the reader has another last-level cache,
 * from which each line would first have to be called back, and costs time if it has the same. A virtual
 * machine does not say which holds, and moves, so the writer times both ways now and then. */
typedef struct {
    unsigned turn;
    bool bypass;
    int64_t start;
    double least_ns[2]; /* per byte, by `bypass` */
} Filler;

/* These bracket the filling of one slot. The first returns `bypass`, and the second drains. */
bool begin_filling(Filler *filler, size_t bytes);
void end_filling(Filler *filler, size_t bytes, bool bypass);

#endif
