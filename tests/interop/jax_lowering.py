"""Read meshes and specs as JSON, and print how JAX lowers and places each. It needs 8 devices."""

import json
import sys

import jax
import numpy as np
from jaxlib import xla_client


def parse(message):
    proto = xla_client.OpSharding()
    proto.ParseFromString(bytes.fromhex(message))
    return xla_client.HloSharding.from_proto(proto)


def answer(ids, axes, dims, shape, messages):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[np.array(ids)], axes)
    entries = [tuple(entry) if isinstance(entry, list) else entry for entry in dims]
    sharding = jax.NamedSharding(mesh, jax.P(*entries))
    lowered = sharding._to_xla_hlo_sharding(len(shape))
    return {
        "message": lowered.to_proto().SerializeToString().hex(),
        "equal": [parse(message) == lowered for message in messages],
        "slices": [
            (device.id, [piece.indices(size)[:2] for piece, size in zip(pieces, shape, strict=True)])
            for device, pieces in sharding.devices_indices_map(tuple(shape)).items()
        ],
    }


if __name__ == "__main__":
    print(json.dumps([answer(**question) for question in json.load(sys.stdin)]))
