/* Every collective starts with each member posting to all, even when it has nothing to send, so every
 * member sees a mismatch. Data moves in chunks, and each is posted a step before it is read, so that
 * members rarely wait for one another. A chunk is read before it is overwritten: outputs may be inputs. */
#include "collectives.h"

#include <stdio.h>
#include <string.h>

/* Up to this many bytes read from all members together, one round beats two. */
enum { ONE_ROUND_BYTES = 64 << 10 };

typedef struct {
    const Span *span;
    size_t offset;
} Cursor;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static size_t count_chunks(size_t bytes, size_t chunk) { return bytes ? (bytes - 1) / chunk + 1 : 1; }

/* The size of part `index` when `bytes` are cut every `part` bytes. */
static size_t part_bytes(size_t bytes, size_t part, size_t index) {
    return least(part, bytes - least(bytes, index * part));
}

/* The next contiguous run of a stream that has `bytes` > 0 left. */
static Span advance(Cursor *cursor, size_t bytes) {
    while (cursor->offset == cursor->span->bytes) *cursor = (Cursor){cursor->span + 1, 0};
    Span run = {cursor->span->data + cursor->offset, least(bytes, cursor->span->bytes - cursor->offset)};
    cursor->offset += run.bytes;
    return run;
}

static void skip(Cursor *cursor, size_t bytes) {
    while (bytes) bytes -= advance(cursor, bytes).bytes;
}

static void read_stream(Cursor *input, char *to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        Span run = advance(input, bytes - done);
        copy(to + done, run.data, run.bytes);
        done += run.bytes;
    }
}

static bool post_stream(Channel *channel, Cursor *input, size_t bytes) {
    char *slot = channel_acquire(channel);
    if (!slot) return false;
    read_stream(input, slot, bytes);
    channel_post(channel);
    return true;
}

static void write_stream(Cursor *output, const char *from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        Span run = advance(output, bytes - done);
        copy(run.data, from + done, run.bytes);
        done += run.bytes;
    }
}

static bool meet(Channel *channel) {
    if (!post_stream(channel, NULL, 0) || !channel_receive(channel, EVERYONE)) return false;
    channel_release(channel, EVERYONE);
    return true;
}

/* Every member reduces everything, which fits one slot: reads n times the data. */
static bool all_reduce_in_one_round(Channel *channel, const Work *work) {
    Cursor input = {work->inputs, 0}, output = {work->outputs, 0};
    if (!post_stream(channel, &input, work->bytes) || !channel_receive(channel, EVERYONE)) return false;
    for (size_t done = 0; done < work->bytes;) {
        Span run = advance(&output, work->bytes - done);
        reduce(&work->reduction, run.data, channel->inbox, channel->size, done, run.bytes);
        done += run.bytes;
    }
    channel_release(channel, EVERYONE);
    return true;
}

/* A chunk cut into a share per member, in whole cache lines and hence whole elements. */
typedef struct {
    size_t bytes, share;
    size_t before, own, after; /* bytes, relative to this member's share */
} Chunk;

static Chunk cut_chunk(const Channel *channel, const Work *work, size_t index) {
    size_t bytes = part_bytes(work->bytes, SLOT_BYTES, index), me = (size_t)channel->me;
    size_t share = count_chunks(bytes, (size_t)channel->size * CACHE_LINE) * CACHE_LINE;
    size_t before = least(bytes, me * share), own = part_bytes(bytes, share, me);
    return (Chunk){bytes, share, before, own, bytes - before - own};
}

static bool post_others_shares(Channel *channel, Cursor *input, Chunk chunk) {
    char *slot = channel_acquire(channel);
    if (!slot) return false;
    read_stream(input, slot, chunk.before);
    skip(input, chunk.own);
    read_stream(input, slot + chunk.before + chunk.own, chunk.after);
    channel_post(channel);
    return true;
}

/* Reduces straight from the input to the output, and posts the result. */
static bool reduce_own_share(Channel *channel, const Work *work, Cursor *input, Chunk chunk) {
    char *slot = channel_acquire(channel);
    if (!slot || !channel_receive(channel, EVERYONE)) return false;
    skip(input, chunk.before);
    for (size_t done = 0, stride = chunk.before; done < chunk.own;) {
        Span run = advance(input, chunk.own - done);
        char *output = work->outputs[input->span - work->inputs].data + (run.data - input->span->data);
        for (int member = 0; member < channel->size; member++)
            channel->inbox[member] = member == channel->me ? run.data : channel->inbox[member] + stride;
        reduce(&work->reduction, output, channel->inbox, channel->size, 0, run.bytes);
        copy(slot + done, output, run.bytes);
        done += run.bytes;
        stride = run.bytes;
    }
    skip(input, chunk.after);
    channel_release(channel, EVERYONE);
    channel_post(channel);
    return true;
}

static bool gather_others_shares(Channel *channel, Cursor *output, Chunk chunk) {
    if (!channel_receive(channel, EVERYONE)) return false;
    for (int member = 0; member < channel->size; member++) {
        if (member == channel->me)
            skip(output, chunk.own);
        else
            write_stream(output, channel->inbox[member],
                         part_bytes(chunk.bytes, chunk.share, (size_t)member));
    }
    channel_release(channel, EVERYONE);
    return true;
}

/* Reduce-scatter, then all-gather (Rabenseifner, 2004): reads twice the data, whatever n is. */
static bool all_reduce_in_two_rounds(Channel *channel, const Work *work) {
    Cursor posted = {work->inputs, 0}, reduced = posted, gathered = {work->outputs, 0};
    size_t chunks = count_chunks(work->bytes, SLOT_BYTES);
    for (size_t step = 0; step < chunks + 2; step++) {
        if (step < chunks && !post_others_shares(channel, &posted, cut_chunk(channel, work, step)))
            return false;
        if (step >= 1 && step <= chunks &&
            !reduce_own_share(channel, work, &reduced, cut_chunk(channel, work, step - 1)))
            return false;
        if (step >= 2 && !gather_others_shares(channel, &gathered, cut_chunk(channel, work, step - 2)))
            return false;
    }
    return true;
}

bool all_reduce(Channel *channel, const Work *work) {
    channel_begin(channel, "all_reduce", work->reduction.dtype, work->reduction.op, -1, work->bytes);
    bool one_round = work->bytes <= ONE_ROUND_BYTES / (size_t)channel->size;
    return one_round ? all_reduce_in_one_round(channel, work) : all_reduce_in_two_rounds(channel, work);
}

bool broadcast(Channel *channel, const Work *work) {
    channel_begin(channel, "broadcast", "", "", work->root, work->bytes);
    Cursor input = {work->inputs, 0}, output = {work->outputs, 0};
    bool root = channel->me == work->root;
    for (size_t chunk = 0, chunks = count_chunks(work->bytes, SLOT_BYTES); chunk < chunks; chunk++) {
        size_t bytes = part_bytes(work->bytes, SLOT_BYTES, chunk);
        int from = chunk == 0 ? EVERYONE : work->root;
        if ((root || chunk == 0) && !post_stream(channel, &input, root ? bytes : 0)) return false;
        if (!channel_receive(channel, from)) return false;
        for (size_t done = 0; done < bytes;) {
            Span run = advance(&output, bytes - done);
            bool in_place = root && work->inputs[output.span - work->outputs].data == output.span->data;
            if (!in_place) copy(run.data, channel->inbox[work->root] + done, run.bytes);
            done += run.bytes;
        }
        channel_release(channel, from);
    }
    return true;
}

bool all_gather(Channel *channel, const Work *work) {
    channel_begin(channel, "all_gather", "", "", -1, work->bytes);
    Cursor input = {work->inputs, 0};
    size_t piece = work->bytes, chunks = count_chunks(piece, SLOT_BYTES);
    if (!piece) return meet(channel);
    for (size_t step = 0; step <= chunks; step++) {
        if (step < chunks && !post_stream(channel, &input, part_bytes(piece, SLOT_BYTES, step))) return false;
        if (step == 0) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        for (int member = 0; member < channel->size; member++)
            copy(work->outputs->data + (size_t)member * piece + (step - 1) * SLOT_BYTES,
                 channel->inbox[member], part_bytes(piece, SLOT_BYTES, step - 1));
        channel_release(channel, EVERYONE);
    }
    return true;
}

/* Sends piece m of the input to member m. What arrives is reduced, or else laid out in member order.
 * A slot holds `chunk` bytes of every piece but the sender's own, which it reads where it lies. */
static bool scatter(Channel *channel, const Work *work, const Reduction *reduction) {
    const size_t n = (size_t)channel->size, me = (size_t)channel->me, piece = work->bytes;
    const size_t chunk = SLOT_BYTES / n / CACHE_LINE * CACHE_LINE, chunks = count_chunks(piece, chunk);
    const char *input = work->inputs->data;
    if (!piece) return meet(channel);
    for (size_t step = 0; step <= chunks; step++) {
        if (step < chunks) {
            char *slot = channel_acquire(channel);
            if (!slot) return false;
            for (size_t m = 0; m < n; m++)
                if (m != me)
                    copy(slot + m * chunk, input + m * piece + step * chunk, part_bytes(piece, chunk, step));
            channel_post(channel);
        }
        if (step == 0) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        size_t at = (step - 1) * chunk, bytes = part_bytes(piece, chunk, step - 1);
        char *output = work->outputs->data + at;
        for (size_t m = 0; m < n; m++)
            channel->inbox[m] = m == me ? input + me * piece + at : channel->inbox[m] + me * chunk;
        if (reduction)
            reduce(reduction, output, channel->inbox, channel->size, 0, bytes);
        else
            for (size_t m = 0; m < n; m++) copy(output + m * piece, channel->inbox[m], bytes);
        channel_release(channel, EVERYONE);
    }
    return true;
}

bool reduce_scatter(Channel *channel, const Work *work) {
    channel_begin(channel, "reduce_scatter", work->reduction.dtype, work->reduction.op, -1,
                  work->inputs->bytes);
    return scatter(channel, work, &work->reduction);
}

bool all_to_all(Channel *channel, const Work *work) {
    channel_begin(channel, "all_to_all", "", "", -1, work->inputs->bytes);
    return scatter(channel, work, NULL);
}

/* A member that sends nothing posts empty slots. One that receives nothing leaves its output alone. */
bool permute(Channel *channel, const Work *work) {
    channel_begin(channel, "permute", work->route, "pairs", -1, work->bytes);
    Cursor input = {work->inputs, 0}, output = {work->outputs, 0};
    size_t chunks = count_chunks(work->bytes, SLOT_BYTES);
    for (size_t step = 0; step <= chunks; step++) {
        size_t sent = work->sends ? part_bytes(work->bytes, SLOT_BYTES, step) : 0;
        if (step < chunks && !post_stream(channel, &input, sent)) return false;
        if (step == 0) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        if (work->root >= 0)
            write_stream(&output, channel->inbox[work->root], part_bytes(work->bytes, SLOT_BYTES, step - 1));
        channel_release(channel, EVERYONE);
    }
    return true;
}

bool barrier(Channel *channel, const Work *work) {
    channel_begin(channel, "barrier", "", "", -1, work->bytes);
    return meet(channel);
}

/* Digests travel as data, so that members who differ are still in step afterwards. */
bool agree(Channel *channel, const Work *work) {
    channel_begin(channel, "agree", "", "", -1, 0);
    /* Only for messages: the signature is already made. */
    snprintf(channel->call.name, sizeof channel->call.name, "%s", work->intent.name);
    channel->call.bytes = work->bytes;
    uint64_t digest = work->intent.digest;
    Span span = {(char *)&digest, sizeof digest};
    if (!post_stream(channel, &(Cursor){&span, 0}, span.bytes) || !channel_receive(channel, EVERYONE))
        return false;
    bool same = true;
    for (int member = 0; member < channel->size; member++)
        same &= memcmp(channel->inbox[member], &digest, sizeof digest) == 0;
    *work->intent.same = same;
    channel_release(channel, EVERYONE);
    return true;
}
