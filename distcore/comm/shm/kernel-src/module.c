/* The extension module and its Segment type. */
#include "binding.h"

#include <string.h>

PyObject *ArgumentError, *CommunicationError, *CommunicationTimeoutError;
static PyTypeObject *channel_type;

void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Reads a tuple of 1 to MAX_RANKS integers in [0, limit). */
static bool parse_indices(PyObject *tuple, long limit, int *indices) {
    Py_ssize_t count = PyTuple_Size(tuple);
    bool valid = count >= 1 && count <= MAX_RANKS;
    for (Py_ssize_t i = 0; valid && i < count; i++) {
        long index = PyLong_AsLong(PyTuple_GetItem(tuple, i));
        valid = index >= 0 && index < limit;
        indices[i] = (int)index;
    }
    if (!valid && !PyErr_Occurred())
        PyErr_Format(ArgumentError, "Expected 1 to %d numbers from 0 to %ld.", MAX_RANKS, limit - 1);
    return valid;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    SegmentObject *self = (SegmentObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Segment *segment = &self->segment;
    PyObject *ranks;
    int short_of_cores;
    if (!PyArg_ParseTuple(args, "iO!idp", &segment->descriptor, &PyTuple_Type, &ranks, &segment->me,
                          &segment->timeout, &short_of_cores) ||
        !parse_indices(ranks, INT_MAX, segment->ranks))
        goto error;
    segment->size = (int)PyTuple_Size(ranks);
    if (segment->me < 0 || segment->me >= segment->size) {
        PyErr_Format(ArgumentError, "There is no index %d among %d ranks.", segment->me, segment->size);
        goto error;
    }
    if (segment_map(segment, short_of_cores)) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
error:
    Py_DECREF(self);
    return NULL;
}

void unmap_when_idle(SegmentObject *self) {
    if (!self->closed || !self->segment.memory) return;
    for (int lane = 0; lane < LANES; lane++)
        if (self->busy[lane]) return;
    segment_unmap(&self->segment);
}

static PyObject *segment_close(PyObject *object, PyObject *Py_UNUSED(args)) {
    SegmentObject *self = (SegmentObject *)object;
    if (self->segment.memory && !segment_inherited(&self->segment)) segment_leave(&self->segment);
    self->closed = true;
    unmap_when_idle(self);
    Py_RETURN_NONE;
}

static void segment_dealloc(PyObject *self) {
    Py_DECREF(segment_close(self, NULL));
    free_object(self);
}

static PyObject *segment_channel(PyObject *object, PyObject *args) {
    SegmentObject *owner = (SegmentObject *)object;
    PyObject *tuple;
    int lane, peers[MAX_RANKS], me = -1;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &tuple, &lane) ||
        !parse_indices(tuple, owner->segment.size, peers))
        return NULL;
    if (lane < 0 || lane >= LANES)
        return PyErr_Format(ArgumentError, "There is no lane %d. Use 0 to %d.", lane, LANES - 1);
    const size_t size = (size_t)PyTuple_Size(tuple);
    bool seen[MAX_RANKS] = {false};
    for (size_t member = 0; member < size; member++) {
        int peer = peers[member];
        if (seen[peer])
            return PyErr_Format(ArgumentError, "The group lists rank %d twice.", owner->segment.ranks[peer]);
        seen[peer] = true;
        if (peer == owner->segment.me) me = (int)member;
    }
    if (me < 0)
        return PyErr_Format(ArgumentError, "Rank %d cannot use a group that it is not a member of.",
                            owner->segment.ranks[owner->segment.me]);

    ChannelObject *self = (ChannelObject *)PyType_GenericAlloc(channel_type, 0);
    if (!self) return NULL;
    self->owner = (SegmentObject *)Py_NewRef(object);
    self->lane = lane;
    self->channel = (Channel){
        .segment = &owner->segment,
        .lane = &owner->segment.lanes[lane],
        .size = (int)size,
        .me = me,
        .peers = PyMem_Calloc(size, sizeof(int)),
        .group_hash = hash_bytes(peers, size * sizeof(int)),
        .received_before = PyMem_Calloc(size, sizeof(uint32_t)),
        .inbox = PyMem_Calloc(size, sizeof(char *)),
    };
    if (!self->channel.peers || !self->channel.received_before || !self->channel.inbox) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    memcpy(self->channel.peers, peers, size * sizeof(int));
    return (PyObject *)self;
}

static PyMethodDef segment_methods[] = {
    {"channel", segment_channel, METH_VARARGS, NULL},
    {"close", segment_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec segment_spec = {
    .name = "distcore.comm.shm._kernel.Segment",
    .basicsize = sizeof(SegmentObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, segment_new},
                             {Py_tp_dealloc, segment_dealloc},
                             {Py_tp_methods, segment_methods},
                             {0, NULL}},
};

static PyObject *reduce_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer rows;
    PyObject *dtype, *op, *result = NULL;
    int n, vector;
    Reduction reduction;
    if (!PyArg_ParseTuple(args, "y*iUUp", &rows, &n, &dtype, &op, &vector)) return NULL;
    if (!parse_reduction(dtype, op, vector, &reduction)) goto done;
    if (n < 1 || n > MAX_RANKS || (size_t)rows.len % ((size_t)n * reduction.itemsize)) {
        PyErr_Format(ArgumentError, "%zd bytes are not %d equal rows of %U.", rows.len, n, dtype);
        goto done;
    }
    const char *sources[MAX_RANKS];
    for (int row = 0; row < n; row++) sources[row] = (const char *)rows.buf + rows.len / n * row;
    if ((result = PyBytes_FromStringAndSize(NULL, rows.len / n)))
        reduce(&reduction, PyBytes_AsString(result), sources, n, 0, (size_t)(rows.len / n));
done:
    PyBuffer_Release(&rows);
    return result;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "distcore.comm.shm._kernel",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"reduce_rows", reduce_rows, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}},
};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *errors = NULL, *module = NULL, *segment_type = NULL;
    bool ready = (errors = PyImport_ImportModule("distcore.errors")) &&
                 (ArgumentError = PyObject_GetAttrString(errors, "ArgumentError")) &&
                 (CommunicationError = PyObject_GetAttrString(errors, "CommunicationError")) &&
                 (CommunicationTimeoutError = PyObject_GetAttrString(errors, "CommunicationTimeoutError")) &&
                 (channel_type = (PyTypeObject *)PyType_FromSpec(&channel_spec)) &&
                 (segment_type = PyType_FromSpec(&segment_spec)) && (module = PyModule_Create(&definition)) &&
                 !PyModule_AddType(module, channel_type) &&
                 !PyModule_AddObjectRef(module, "Segment", segment_type) &&
                 !PyModule_AddIntMacro(module, BYTES_PER_RANK) && !PyModule_AddIntMacro(module, MAX_RANKS);
    Py_XDECREF(errors);
    Py_XDECREF(segment_type);
    if (!ready) Py_CLEAR(module);
    return module;
}
