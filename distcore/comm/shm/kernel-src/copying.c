#include "copying.h"

#include <string.h>

#include "segment.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

enum {
    /* Below the size at which memcpy turns to a string instruction. On AMD Zen that is slower on memory
     * that is not cached, and several times so when the target lies just past the source within a page. */
    PIECE_BYTES = 2048,
    TIMED_BYTES = SLOT_BYTES / 4,
    /* A period starts with two laps of the slots in each way. The first brings them into that way's state. */
    LAPS_PER_PERIOD = 64,
};

void copy(char *to, const char *from, size_t bytes, bool bypass) {
    size_t done = 0;
    if (to == from) return;
#ifdef __x86_64__
    if (bypass && bytes >= 2 * CACHE_LINE) {
        memcpy(to, from, done = -(uintptr_t)to % CACHE_LINE);
        for (; done + CACHE_LINE <= bytes; done += CACHE_LINE)
            for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
                _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    }
#else
    (void)bypass;
#endif
    /* Volatile, or the compiler would know the bound and use the string instruction after all. */
    for (volatile size_t piece = PIECE_BYTES; done < bytes; done += piece)
        memcpy(to + done, from + done, least(piece, bytes - done));
}

void drain(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

void read_stream(Cursor *input, char *to, size_t bytes, bool bypass) {
    for (size_t done = 0; done < bytes;) {
        Span run = advance(input, bytes - done);
        copy(to + done, run.data, run.bytes, bypass);
        done += run.bytes;
    }
}

void write_stream(Cursor *output, const char *from, size_t bytes, bool bypass) {
    for (size_t done = 0; done < bytes;) {
        Span run = advance(output, bytes - done);
        copy(run.data, from + done, run.bytes, bypass);
        done += run.bytes;
    }
}

bool begin_filling(Filler *filler, size_t bytes) {
    if (bytes < TIMED_BYTES) return false;
    filler->start = now_ns();
    return filler->turn < 4 * SLOTS ? filler->turn >= 2 * SLOTS : filler->bypass;
}

void end_filling(Filler *filler, size_t bytes, bool bypass) {
    if (bytes < TIMED_BYTES) return;
    drain();
    double each = (double)(now_ns() - filler->start) / (double)bytes, *fastest = filler->least_ns;
    if (filler->turn % SLOTS == 0 || each < fastest[bypass]) fastest[bypass] = each;
    if (++filler->turn == 4 * SLOTS) filler->bypass = fastest[true] < fastest[false];
    filler->turn %= LAPS_PER_PERIOD * SLOTS;
}
