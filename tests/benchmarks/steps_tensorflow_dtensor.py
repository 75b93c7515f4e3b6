"""The steps of the transformer and the Llama on DTensor alone, with a client in each process."""

import contextlib
import os

import numpy as np
import steps
import tensorflow as tf
from joining import _bypass_proxy, hide_other_gpus
from steps_tensorflow import COLUMNS, ROWS, Dense, Llama, Transformer, sgd, trial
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
    kind = "GPU" if hide_other_gpus(place) else "CPU"
    os.environ["DTENSOR_GPU_USE_NCCL_COMMUNICATION"] = str(int(kind == "GPU"))
    with listening_only_at(Address.parse(place.addresses[place.rank]), tf):
        dtensor.initialize_accelerator_system(kind)
    yield dtensor.create_distributed_mesh([(AXIS, place.size)], device_type=kind)


class Gathered(Dense):
    def read(self, variable):
        whole = dtensor.Layout.replicated(variable.layout.mesh, variable.shape.rank)
        return variable if variable.layout == whole else dtensor.relayout(variable, whole)


class Placer:
    """Lays a model and its batch out on the mesh."""

    def __init__(self, mesh, layout):
        self.mesh, self.is_fsdp = mesh, layout == "fsdp"

    def tensor(self, array, split=None):
        dims = [AXIS if dim == split else WHOLE for dim in range(array.ndim)]
        own = array if split is None else np.split(array, self.mesh.size, split)[dtensor.client_id()]
        return dtensor.pack([tf.constant(own)], dtensor.Layout(dims, self.mesh))

    def variable(self, array, split=None):
        return dtensor.DVariable(self.tensor(array, split))

    def dense(self, name, kernel, bias=None):
        if self.is_fsdp:
            kind, splits = Gathered, (0, 0 if np.size(bias) >= FSDP_MIN_ELEMENTS else None)
        else:
            kind, splits = Dense, (1, 0) if name in COLUMNS else (0 if name in ROWS else None, None)
        return kind(
            self.variable(kernel, splits[0]), None if bias is None else self.variable(bias, splits[1])
        )

    def trial(self, model, batch):
        return trial(tf.function(sgd(model)), [self.tensor(x, 0 if self.is_fsdp else None) for x in batch])


def transformer(mesh, layout):
    placer, (blocks, batch) = Placer(mesh, layout), steps.transformer()
    return placer.trial(Transformer(blocks, placer.dense), batch)


def llama(mesh, layout, blocks):
    placer, (*weights, batch) = Placer(mesh, layout), steps.llama(blocks)
    return placer.trial(Llama(*weights, placer.dense, placer.variable), batch)
