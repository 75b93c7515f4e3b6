/* What the two halves of the Python binding share. The GIL guards every field here. */
#ifndef DISTCORE_BINDING_H
#define DISTCORE_BINDING_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "collectives.h"

typedef struct {
    PyObject_HEAD
    bool closed, busy[LANES];
    Segment segment;
} SegmentObject;

typedef struct {
    PyObject_HEAD
    SegmentObject *owner;
    int lane;
    Channel channel;
} ChannelObject;

extern PyObject *ArgumentError, *CommunicationError, *CommunicationTimeoutError;
extern PyType_Spec channel_spec;

/* Unmaps a closed segment once no thread is inside a call. */
void unmap_when_idle(SegmentObject *self);
void free_object(PyObject *self);
bool parse_reduction(PyObject *dtype, PyObject *op, bool vector, Reduction *reduction);

#endif
