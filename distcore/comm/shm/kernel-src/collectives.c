/* Every collective starts with each member posting to all, even when it has nothing to send, so every
 * member sees a mismatch. Data moves in chunks, and each is posted a step before it is read, so that
 * members rarely wait for one another. A chunk is read before it is overwritten: outputs may be inputs. */
#include "collectives.h"

#include <stdio.h>
#include <string.h>

/* Up to this many bytes read from all members together, one round beats two. */
enum { ONE_ROUND_BYTES = 64 << 10 };
/* An output of this size will not stay in the caches, so it is written past them, which saves reading it. */
enum { UNCACHED_BYTES = 16 << 20 };
/* Taking turns this often between two arrays keeps the paths to both busy. */
enum { GRAIN_BYTES = 1024 };
/* `converse` uses this many slots, and answers a chunk so many steps after posting its own. */
enum { DEPTH = 6, LAG = DEPTH / 2 };

static size_t count_chunks(size_t bytes, size_t chunk) { return bytes ? (bytes - 1) / chunk + 1 : 1; }

/* The size of part `index` when `bytes` are cut every `part` bytes. */
static size_t part_bytes(size_t bytes, size_t part, size_t index) {
    return least(part, bytes - least(bytes, index * part));
}

static bool post_stream(Channel *channel, Cursor *input, size_t bytes) {
    char *slot = channel_acquire(channel);
    if (!slot) return false;
    bool bypass = begin_filling(&channel->lane->filler, bytes);
    read_stream(input, slot, bytes, bypass);
    end_filling(&channel->lane->filler, bytes, bypass);
    channel_post(channel);
    return true;
}

static void reduce_inbox(const Channel *channel, const Work *work, char *out, size_t offset, size_t bytes) {
    reduce(&work->reduction, out, (const char *const *)channel->inbox, channel->size, offset, bytes);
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
        reduce_inbox(channel, work, run.data, done, run.bytes);
        done += run.bytes;
    }
    channel_release(channel, EVERYONE);
    return true;
}

/* A collective in which readers answer in the sender's slot, so that a cache line always moves with a load.
 * Answering in a slot of one's own takes twice as long between cores that share no cache. */
typedef struct {
    Channel *channel;
    const Work *work;
    bool bypass;
    Cursor posted, answered, taken;
} Talk;

static const size_t NO_CHUNK = SIZE_MAX / SLOT_BYTES / 4;

/* Takes the answers to chunk `done` out of an own slot, and puts chunk `next` in. Either may not exist. */
typedef void Refill(Talk *talk, char *slot, size_t done, size_t next);
/* Reads a chunk from the inbox, and writes the answers there. */
typedef void Answer(Talk *talk, size_t index);

static bool converse(Talk *talk, size_t chunks, Refill *refill, Answer *answer) {
    Channel *channel = talk->channel;
    const int first = channel->lane->slot;
    for (size_t step = 0; step < chunks + DEPTH; step++) {
        if (step < chunks || step >= DEPTH) {
            char *slot = channel_acquire_slot(channel, first + (int)(step % DEPTH));
            if (!slot) return false;
            refill(talk, slot, step < DEPTH ? NO_CHUNK : step - DEPTH, step);
            if (step < chunks) channel_post(channel);
        }
        if (step < LAG || step - LAG >= chunks) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        answer(talk, step - LAG);
        channel_release(channel, EVERYONE);
    }
    return true;
}

/* A chunk is cut into a share per member, in whole cache lines and hence whole elements. These are this
 * member's bytes, and those of the members before and after it. */
typedef struct {
    size_t before, own, after;
} Chunk;

static Chunk cut_chunk(const Channel *channel, const Work *work, size_t index) {
    size_t bytes = part_bytes(work->bytes, SLOT_BYTES, index), me = (size_t)channel->me;
    size_t share = count_chunks(bytes, (size_t)channel->size * CACHE_LINE) * CACHE_LINE;
    size_t before = least(bytes, me * share), own = part_bytes(bytes, share, me);
    return (Chunk){before, own, bytes - before - own};
}

/* Moves results out of a slot, and inputs into the lines that this has just fetched. */
static void trade(Talk *talk, char *results, size_t result_bytes, char *inputs, size_t input_bytes) {
    for (size_t at = 0; at < result_bytes || at < input_bytes; at += GRAIN_BYTES) {
        if (at < result_bytes)
            write_stream(&talk->taken, results + at, least(GRAIN_BYTES, result_bytes - at), talk->bypass);
        if (at < input_bytes)
            read_stream(&talk->posted, inputs + at, least(GRAIN_BYTES, input_bytes - at), false);
    }
}

/* Only the last chunk is cut differently, and nothing of it lies further into the slot than in the others,
 * so no result is overwritten before it is taken. */
static void trade_others_shares(Talk *talk, char *slot, size_t done, size_t next) {
    Chunk out = cut_chunk(talk->channel, talk->work, done), in = cut_chunk(talk->channel, talk->work, next);
    trade(talk, slot, out.before, slot, in.before);
    skip(&talk->taken, out.own);
    skip(&talk->posted, in.own);
    trade(talk, slot + out.before + out.own, out.after, slot + in.before + in.own, in.after);
}

/* Writes the result over this member's share in every other member's slot. */
static void reduce_own_share(Talk *talk, size_t index) {
    Channel *channel = talk->channel;
    const Work *work = talk->work;
    const Chunk chunk = cut_chunk(channel, work, index);
    Cursor *input = &talk->answered;
    skip(input, chunk.before);
    for (size_t done = 0, stride = chunk.before; done < chunk.own;) {
        alignas(CACHE_LINE) char result[GRAIN_BYTES];
        Span run = advance(input, least(chunk.own - done, GRAIN_BYTES));
        char *output = work->outputs[input->span - work->inputs].data + (run.data - input->span->data);
        for (int member = 0; member < channel->size; member++)
            channel->inbox[member] = member == channel->me ? run.data : channel->inbox[member] + stride;
        reduce_inbox(channel, work, result, 0, run.bytes);
        for (int member = 0; member < channel->size; member++) {
            bool own = member == channel->me;
            copy(own ? output : channel->inbox[member], result, run.bytes, own && talk->bypass);
        }
        done += stride = run.bytes;
    }
    skip(input, chunk.after);
}

/* Reduce-scatter, then all-gather (Rabenseifner, 2004): reads twice the data, whatever n is. */
static bool all_reduce_in_two_rounds(Channel *channel, const Work *work) {
    bool bypass = work->bytes >= UNCACHED_BYTES && work->inputs->data != work->outputs->data;
    Talk talk = {channel, work, bypass, {work->inputs, 0}, {work->inputs, 0}, {work->outputs, 0}};
    return converse(&talk, count_chunks(work->bytes, SLOT_BYTES), trade_others_shares, reduce_own_share);
}

bool all_reduce(Channel *channel, const Work *work) {
    channel_begin(channel, "all_reduce", work->reduction.dtype, work->reduction.op, -1, work->bytes);
    bool one_round = work->bytes <= ONE_ROUND_BYTES / (size_t)channel->size;
    return one_round ? all_reduce_in_one_round(channel, work) : all_reduce_in_two_rounds(channel, work);
}

/* Posts some of the root's input, and copies it to the root's output while it is at hand. */
static bool post_and_keep(Channel *channel, Cursor *input, Cursor *output, size_t bytes, bool uncached) {
    char *slot = channel_acquire(channel);
    if (!slot) return false;
    const size_t grain = bytes && input->span->data == output->span->data ? bytes : GRAIN_BYTES;
    bool bypass = begin_filling(&channel->lane->filler, bytes);
    for (size_t done = 0; done < bytes;) {
        Span run = advance(input, least(grain, bytes - done));
        copy(slot + done, run.data, run.bytes, bypass);
        write_stream(output, run.data, run.bytes, uncached);
        done += run.bytes;
    }
    end_filling(&channel->lane->filler, bytes, bypass);
    channel_post(channel);
    return true;
}

bool broadcast(Channel *channel, const Work *work) {
    channel_begin(channel, "broadcast", "", "", work->root, work->bytes);
    Cursor input = {work->inputs, 0}, output = {work->outputs, 0};
    const bool root = channel->me == work->root, bypass = work->bytes >= UNCACHED_BYTES;
    for (size_t chunk = 0, chunks = count_chunks(work->bytes, SLOT_BYTES); chunk < chunks; chunk++) {
        size_t bytes = part_bytes(work->bytes, SLOT_BYTES, chunk);
        int from = chunk == 0 ? EVERYONE : work->root;
        if ((root || chunk == 0) && !post_and_keep(channel, &input, &output, root ? bytes : 0, bypass))
            return false;
        if (!channel_receive(channel, from)) return false;
        if (!root) write_stream(&output, channel->inbox[work->root], bytes, bypass);
        channel_release(channel, from);
    }
    return true;
}

/* Between two members, takes part `theirs` of the other's piece out of a slot and puts part `ours` in. */
static void swap_parts(Talk *talk, char *slot, size_t theirs, size_t ours) {
    const size_t piece = talk->work->bytes, me = (size_t)talk->channel->me;
    const size_t out = part_bytes(piece, SLOT_BYTES, theirs), in = part_bytes(piece, SLOT_BYTES, ours);
    char *output = talk->work->outputs->data;
    for (size_t at = 0; at < out || at < in; at += GRAIN_BYTES) {
        if (at < out)
            copy(output + !me * piece + theirs * SLOT_BYTES + at, slot + at, least(GRAIN_BYTES, out - at),
                 talk->bypass);
        if (at >= in) continue;
        size_t from = ours * SLOT_BYTES + at, bytes = least(GRAIN_BYTES, in - at);
        copy(slot + at, talk->work->inputs->data + from, bytes, false);
        copy(output + me * piece + from, talk->work->inputs->data + from, bytes, talk->bypass);
    }
}

/* Each posts the even parts of its piece, and answers with the odd ones. */
static void post_even_part(Talk *talk, char *slot, size_t done, size_t next) {
    swap_parts(talk, slot, 2 * done + 1, 2 * next);
}

static void answer_with_odd_part(Talk *talk, size_t index) {
    swap_parts(talk, talk->channel->inbox[!talk->channel->me], 2 * index, 2 * index + 1);
}

bool all_gather(Channel *channel, const Work *work) {
    channel_begin(channel, "all_gather", "", "", -1, work->bytes);
    const bool bypass = work->outputs->bytes >= UNCACHED_BYTES;
    if (channel->size == 2 && work->bytes > SLOT_BYTES)
        return converse(&(Talk){.channel = channel, .work = work, .bypass = bypass},
                        count_chunks(work->bytes, 2 * SLOT_BYTES), post_even_part, answer_with_odd_part);
    Cursor input = {work->inputs, 0};
    size_t piece = work->bytes, chunks = count_chunks(piece, SLOT_BYTES);
    if (!piece) return meet(channel);
    for (size_t step = 0; step <= chunks; step++) {
        if (step < chunks && !post_stream(channel, &input, part_bytes(piece, SLOT_BYTES, step))) return false;
        if (step == 0) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        size_t at = (step - 1) * SLOT_BYTES, bytes = part_bytes(piece, SLOT_BYTES, step - 1);
        channel->inbox[channel->me] = work->inputs->data + at;
        for (int member = 0; member < channel->size; member++)
            copy(work->outputs->data + (size_t)member * piece + at, channel->inbox[member], bytes, bypass);
        channel_release(channel, EVERYONE);
    }
    return true;
}

/* Sends piece m of the input to member m. What arrives is reduced, or else laid out in member order.
 * A slot holds `chunk` bytes of every piece but the sender's own, which it reads where it lies. */
static bool scatter(Channel *channel, const Work *work, bool reducing) {
    const size_t n = (size_t)channel->size, me = (size_t)channel->me, piece = work->bytes;
    const size_t chunk = SLOT_BYTES / n / CACHE_LINE * CACHE_LINE, chunks = count_chunks(piece, chunk);
    char *input = work->inputs->data;
    if (!piece) return meet(channel);
    for (size_t step = 0; step <= chunks; step++) {
        if (step < chunks) {
            char *slot = channel_acquire(channel);
            if (!slot) return false;
            size_t each = part_bytes(piece, chunk, step);
            bool bypass = begin_filling(&channel->lane->filler, (n - 1) * each);
            for (size_t m = 0; m < n; m++)
                if (m != me) copy(slot + m * chunk, input + m * piece + step * chunk, each, bypass);
            end_filling(&channel->lane->filler, (n - 1) * each, bypass);
            channel_post(channel);
        }
        if (step == 0) continue;
        if (!channel_receive(channel, EVERYONE)) return false;
        size_t at = (step - 1) * chunk, bytes = part_bytes(piece, chunk, step - 1);
        char *output = work->outputs->data + at;
        for (size_t m = 0; m < n; m++)
            channel->inbox[m] = m == me ? input + me * piece + at : channel->inbox[m] + me * chunk;
        if (reducing) reduce_inbox(channel, work, output, 0, bytes);
        for (size_t m = 0; !reducing && m < n; m++)
            copy(output + m * piece, channel->inbox[m], bytes, work->outputs->bytes >= UNCACHED_BYTES);
        channel_release(channel, EVERYONE);
    }
    return true;
}

bool reduce_scatter(Channel *channel, const Work *work) {
    channel_begin(channel, "reduce_scatter", work->reduction.dtype, work->reduction.op, -1,
                  work->inputs->bytes);
    return scatter(channel, work, true);
}

bool all_to_all(Channel *channel, const Work *work) {
    channel_begin(channel, "all_to_all", "", "", -1, work->inputs->bytes);
    return scatter(channel, work, false);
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
            write_stream(&output, channel->inbox[work->root], part_bytes(work->bytes, SLOT_BYTES, step - 1),
                         work->bytes >= UNCACHED_BYTES);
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
