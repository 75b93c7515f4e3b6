/* The Channel type: checks a collective's arguments, then runs it without the GIL. */
#include "binding.h"

#include <stdio.h>

enum { FEW = 8 }; /* this many buffers need no allocation */

/* The inputs, then the outputs, held so that nothing frees or resizes them during the call. */
typedef struct {
    Py_ssize_t count;
    Py_buffer *views, few_views[FEW];
    Span *spans, few_spans[FEW];
} Buffers;

static bool reserve(Buffers *buffers, size_t count) {
    buffers->count = 0;
    buffers->views =
        count <= FEW ? buffers->few_views : PyMem_Calloc(count, sizeof(Py_buffer) + sizeof(Span));
    if (!buffers->views) return PyErr_NoMemory();
    buffers->spans = count <= FEW ? buffers->few_spans : (Span *)(buffers->views + count);
    return true;
}

static void release(Buffers *buffers) {
    for (Py_ssize_t i = 0; i < buffers->count; i++) PyBuffer_Release(&buffers->views[i]);
    if (buffers->views != buffers->few_views) PyMem_Free(buffers->views);
}

/* Asks for no format, as bfloat16 has none. */
static bool hold(Buffers *buffers, PyObject *array, int flags) {
    Py_buffer *view = &buffers->views[buffers->count];
    if (PyObject_GetBuffer(array, view, flags)) {
        PyErr_Clear();
        PyErr_SetString(ArgumentError, flags == PyBUF_WRITABLE
                                           ? "An output must be a writable C-contiguous array."
                                           : "An input must be a C-contiguous array.");
        return false;
    }
    buffers->spans[buffers->count++] = (Span){view->buf, (size_t)view->len};
    return true;
}

static bool hold_each(Buffers *buffers, PyObject *arrays, Py_ssize_t count, int flags) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *array = PySequence_GetItem(arrays, i);
        bool held = array && hold(buffers, array, flags);
        Py_XDECREF(array);
        if (!held) return false;
    }
    return true;
}

static bool check_count(const char *name, Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "%s takes %zd positional arguments, not %zd.", name, expected, given);
    return given == expected;
}

static bool check_elements(const Work *work, size_t bytes) {
    if (!work->reduction.loop || bytes % work->reduction.itemsize == 0) return true;
    return PyErr_Format(ArgumentError, "%zu bytes are not a whole number of %s elements.", bytes,
                        work->reduction.dtype);
}

bool parse_reduction(PyObject *dtype, PyObject *op, bool vector, Reduction *reduction) {
    const char *dtype_name = PyUnicode_AsUTF8AndSize(dtype, NULL);
    const char *op_name = dtype_name ? PyUnicode_AsUTF8AndSize(op, NULL) : NULL;
    if (!op_name) return false;
    if (find_reduction(dtype_name, op_name, vector, reduction)) return true;
    return PyErr_Format(
        ArgumentError,
        "Shared memory cannot take the %.40R of %.40R. It has min and max for floats, integers "
        "and bool, sum for floats and integers, and mean for floats.",
        op, dtype);
}

/* Runs signal handlers. An exception from one stays set until the call returns. */
static bool check_signals(void *thread) {
    PyEval_RestoreThread(thread);
    bool raised = PyErr_CheckSignals() < 0;
    PyEval_SaveThread();
    return raised;
}

static void raise_failure(const Channel *channel) {
    Region *mine = own_region(channel);
    Status status = atomic_load(&mine->status);
    PyObject *type = status == TIMED_OUT ? CommunicationTimeoutError : CommunicationError;
    int rank = channel->segment->ranks[channel->segment->me];
    if (mine->cause.rank != rank)
        PyErr_Format(type, "Rank %d cannot finish %s because rank %d gave up: %s", rank, channel->call.name,
                     mine->cause.rank, mine->cause.text);
    else if (status != INTERRUPTED)
        PyErr_SetString(type, mine->cause.text);
}

static bool check_usable(const ChannelObject *self) {
    const Segment *segment = &self->owner->segment;
    int rank = segment->ranks[segment->me];
    if (segment_inherited(segment))
        return PyErr_Format(CommunicationError, "A forked child of rank %d cannot take part in collectives.",
                            rank);
    if (self->owner->closed)
        return PyErr_Format(CommunicationError, "Rank %d has closed its shared memory.", rank);
    if (self->owner->busy[self->lane])
        return PyErr_Format(CommunicationError,
                            "Rank %d started a collective while another thread was inside one. "
                            "Call collectives from one thread at a time.",
                            rank);
    Region *mine = own_region(&self->channel);
    if (atomic_load_explicit(&mine->status, memory_order_relaxed) != OK)
        return PyErr_Format(CommunicationError, "Rank %d refuses collectives after an earlier failure: %s",
                            rank, mine->cause.text);
    return true;
}

static PyObject *run(ChannelObject *self, Collective *collective, const Work *work) {
    if (!check_usable(self)) return NULL;
    Channel *channel = &self->channel;
    self->owner->busy[self->lane] = true;
    channel->interrupted = check_signals;
    channel->context = PyEval_SaveThread();
    bool done = collective(channel, work);
    if (done) channel_end(channel);
    PyEval_RestoreThread(channel->context);
    if (!done) raise_failure(channel);
    self->owner->busy[self->lane] = false;
    unmap_when_idle(self->owner);
    return done ? Py_NewRef(Py_None) : NULL;
}

/* For collectives whose first two arguments are sequences of arrays with matching sizes. */
static PyObject *run_on_streams(ChannelObject *self, Collective *collective, Work *work,
                                PyObject *const *args) {
    Py_ssize_t count = PySequence_Size(args[0]), outputs = count < 0 ? -1 : PySequence_Size(args[1]);
    if (outputs < 0) return NULL;
    if (count != outputs)
        return PyErr_Format(ArgumentError, "There are %zd inputs but %zd outputs.", count, outputs);
    Buffers buffers;
    PyObject *result = NULL;
    if (!reserve(&buffers, 2 * (size_t)count)) return NULL;
    if (!hold_each(&buffers, args[0], count, PyBUF_SIMPLE) ||
        !hold_each(&buffers, args[1], count, PyBUF_WRITABLE))
        goto done;
    work->inputs = buffers.spans;
    work->outputs = buffers.spans + count;
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t bytes = work->inputs[i].bytes;
        if (bytes != work->outputs[i].bytes) {
            PyErr_Format(ArgumentError, "Input %zd has %zu bytes but its output has %zu.", i, bytes,
                         work->outputs[i].bytes);
            goto done;
        }
        if (!check_elements(work, bytes)) goto done;
        work->bytes += bytes;
    }
    result = run(self, collective, work);
done:
    release(&buffers);
    return result;
}

/* For collectives whose first two arguments are arrays of so many equal pieces. */
static PyObject *run_on_pieces(ChannelObject *self, Collective *collective, Work *work, PyObject *const *args,
                               int input_pieces, int output_pieces) {
    Buffers buffers;
    PyObject *result = NULL;
    reserve(&buffers, 2);
    if (!hold(&buffers, args[0], PyBUF_SIMPLE) || !hold(&buffers, args[1], PyBUF_WRITABLE)) goto done;
    work->inputs = buffers.spans;
    work->outputs = buffers.spans + 1;
    work->bytes = work->inputs->bytes / (size_t)input_pieces;
    if (work->inputs->bytes % (size_t)input_pieces ||
        work->outputs->bytes != work->bytes * (size_t)output_pieces)
        PyErr_Format(ArgumentError,
                     "The input (%zu bytes) must hold %d and the output (%zu bytes) %d pieces of one size.",
                     work->inputs->bytes, input_pieces, work->outputs->bytes, output_pieces);
    else if (check_elements(work, work->bytes))
        result = run(self, collective, work);
done:
    release(&buffers);
    return result;
}

static PyObject *py_all_reduce(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    Work work = {0};
    if (!check_count("all_reduce", count, 4) || !parse_reduction(args[2], args[3], true, &work.reduction))
        return NULL;
    return run_on_streams(self, all_reduce, &work, args);
}

static PyObject *py_broadcast(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_count("broadcast", count, 3)) return NULL;
    long root = PyLong_AsLong(args[2]);
    if (root == -1 && PyErr_Occurred()) return NULL;
    if (root < 0 || root >= self->channel.size)
        return PyErr_Format(ArgumentError, "The root is %ld, but the members are 0 to %d.", root,
                            self->channel.size - 1);
    return run_on_streams(self, broadcast, &(Work){.root = (int)root}, args);
}

static PyObject *py_all_gather(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_count("all_gather", count, 2)) return NULL;
    return run_on_pieces(self, all_gather, &(Work){0}, args, 1, self->channel.size);
}

static PyObject *py_reduce_scatter(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    Work work = {0};
    if (!check_count("reduce_scatter", count, 4) || !parse_reduction(args[2], args[3], true, &work.reduction))
        return NULL;
    return run_on_pieces(self, reduce_scatter, &work, args, self->channel.size, 1);
}

static PyObject *py_all_to_all(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_count("all_to_all", count, 2)) return NULL;
    return run_on_pieces(self, all_to_all, &(Work){0}, args, self->channel.size, self->channel.size);
}

static PyObject *py_permute(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_count("permute", count, 3)) return NULL;
    int sources[MAX_RANKS], size = self->channel.size;
    Work work = {0};
    if (!PyTuple_Check(args[2]) || PyTuple_Size(args[2]) != size)
        return PyErr_Format(ArgumentError, "The sources must be a tuple with one for each of %d members.", size);
    for (int member = 0; member < size; member++) {
        long source = PyLong_AsLong(PyTuple_GetItem(args[2], member));
        if (source == -1 && PyErr_Occurred()) return NULL;
        if (source < -1 || source >= size)
            return PyErr_Format(ArgumentError, "A source is %ld, but the members are 0 to %d.", source, size - 1);
        sources[member] = (int)source;
        work.sends |= source == self->channel.me;
    }
    work.root = sources[self->channel.me];
    unsigned digest = hash_bytes(sources, (size_t)size * sizeof *sources) & 0xffffff;
    snprintf(work.route, sizeof work.route, "#%06x", digest);
    return run_on_pieces(self, permute, &work, args, 1, 1);
}

static PyObject *py_barrier(ChannelObject *self, PyObject *const *Py_UNUSED(args), Py_ssize_t count) {
    return check_count("barrier", count, 0) ? run(self, barrier, &(Work){0}) : NULL;
}

static PyObject *py_agree(ChannelObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_count("agree", count, 3)) return NULL;
    bool same = false;
    Work work = {.intent.same = &same};
    work.intent.digest = PyLong_AsUnsignedLongLong(args[0]);
    if (PyErr_Occurred() || !(work.intent.name = PyUnicode_AsUTF8AndSize(args[1], NULL))) return NULL;
    work.bytes = PyLong_AsSize_t(args[2]);
    PyObject *done = PyErr_Occurred() ? NULL : run(self, agree, &work);
    if (!done) return NULL;
    Py_DECREF(done);
    return PyBool_FromLong(same);
}

static void channel_dealloc(PyObject *object) {
    ChannelObject *self = (ChannelObject *)object;
    PyMem_Free(self->channel.peers);
    PyMem_Free(self->channel.received_before);
    PyMem_Free(self->channel.inbox);
    Py_DECREF(self->owner);
    free_object(object);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    METHOD(all_reduce), METHOD(broadcast), METHOD(all_gather),    METHOD(reduce_scatter),
    METHOD(all_to_all), METHOD(permute),   METHOD(barrier),       METHOD(agree),
    {NULL, NULL, 0, NULL},
};

PyType_Spec channel_spec = {
    .name = "distcore.comm.shm._kernel.Channel",
    .basicsize = sizeof(ChannelObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, channel_dealloc}, {Py_tp_methods, methods}, {0, NULL}},
};
