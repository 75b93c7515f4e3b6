"""Orbax, with and without its database, its compression, and smaller chunks."""

import jax
import orbax.checkpoint as ocp


def setting(chunk_bytes=None, **options):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))

    def save(path, state):
        how = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), state)
        checkpointer.save(path, ocp.args.PyTreeSave(state, save_args=how))

    def load(path, like):
        how = ocp.checkpoint_utils.construct_restore_args(like)
        return jax.block_until_ready(
            checkpointer.restore(path, ocp.args.PyTreeRestore(like, restore_args=how))
        )

    return save, load


def peers(rt):
    return {
        "orbax": setting(),
        "orbax, raw": setting(use_compression=False),
        "orbax, raw, chunks": setting(4 << 20, use_compression=False, use_zarr3=True),
        "orbax, raw, no ocdbt": setting(use_compression=False, use_zarr3=True, use_ocdbt=False),
    }
