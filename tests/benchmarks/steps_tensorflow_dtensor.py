"""The transformer's steps on DTensor alone, with a client in each process."""

import contextlib
import os

import numpy as np
import steps
import tensorflow as tf
from joining import _bypass_proxy
from steps_tensorflow import COLUMNS, Dense, Transformer, sgd, trial
from tensorflow.experimental import dtensor

from distcore.cluster import Address
from distcore.cluster.binding import listening_only_at
from distcore.parallel.fsdp import FSDP_MIN_ELEMENTS

AXIS, WHOLE = "x", dtensor.UNSHARDED


@contextlib.contextmanager
def multi_client(place):
    _bypass_proxy(place)
    os.environ.update(
        DTENSOR_JOBS=",".join(place.addresses), DTENSOR_CLIENT_ID=str(place.rank), DTENSOR_JOB_NAME="worker"
    )
    with listening_only_at(Address.parse(place.addresses[place.rank]), tf):
        dtensor.initialize_accelerator_system("CPU")
    yield dtensor.create_distributed_mesh([(AXIS, place.size)], device_type="CPU")


class Gathered(Dense):
    def read(self, variable):
        whole = dtensor.Layout.replicated(variable.layout.mesh, variable.shape.rank)
        return variable if variable.layout == whole else dtensor.relayout(variable, whole)


def transformer(mesh, layout):
    def place(array, *dims):
        for dim, axis in enumerate(dims):
            array = np.split(array, mesh.size, dim)[dtensor.client_id()] if axis == AXIS else array
        return dtensor.pack([tf.constant(array)], dtensor.Layout(dims, mesh))

    def dense(name, kernel, bias):
        if layout == "fsdp":
            kind, dims = Gathered, [(AXIS, WHOLE), (AXIS if bias.size >= FSDP_MIN_ELEMENTS else WHOLE,)]
        else:
            kind, dims = Dense, [(WHOLE, AXIS), (AXIS,)] if name in COLUMNS else [(AXIS, WHOLE), (WHOLE,)]
        return kind(dtensor.DVariable(place(kernel, *dims[0])), dtensor.DVariable(place(bias, *dims[1])))

    blocks, batch = steps.transformer()
    rows = AXIS if layout == "fsdp" else WHOLE
    step = tf.function(sgd(Transformer(blocks, dense)))
    return trial(step, [place(array, rows, WHOLE, WHOLE) for array in batch])
