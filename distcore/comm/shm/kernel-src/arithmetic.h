/* Element-wise reductions. */
#ifndef DISTCORE_ARITHMETIC_H
#define DISTCORE_ARITHMETIC_H

#include <stdbool.h>
#include <stddef.h>

typedef enum { OP_SUM, OP_MEAN, OP_MIN, OP_MAX, OP_COUNT } Op;

/* Combines `count` elements, starting `offset` bytes into each of `n` sources, in the sources' order.
 * Nothing need be aligned, and `out` may be one of the sources. */
typedef void Loop(char *out, const char *const *sources, int n, size_t offset, size_t count);

typedef struct {
    const char *dtype, *op;
    size_t itemsize;
    Loop *loop;
} Reduction;

/* False if there is no such reduction. `vector` allows the processor's optional instructions. */
bool find_reduction(const char *dtype, const char *op, bool vector, Reduction *found);

void reduce(const Reduction *how, char *out, const char *const *sources, int n, size_t offset, size_t bytes);

#endif
