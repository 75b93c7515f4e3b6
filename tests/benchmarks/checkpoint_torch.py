"""torch.distributed.checkpoint, in its own format and in safetensors."""

import torch.distributed.checkpoint as dcp


def setting(writer, reader):
    def load(path, like):
        dcp.load(like, storage_reader=reader(str(path)))
        return like

    return lambda path, state: dcp.save(state, storage_writer=writer(str(path))), load


def peers(rt):
    found = {}
    for threads in (1, 2):
        found[f"dcp, threads={threads}"] = setting(
            lambda path, threads=threads: dcp.FileSystemWriter(path, thread_count=threads),
            dcp.FileSystemReader,
        )
        found[f"dcp, safetensors, threads={threads}"] = setting(
            lambda path, threads=threads: dcp.HuggingFaceStorageWriter(
                path, save_distributed=True, thread_count=threads
            ),
            lambda path, threads=threads: dcp.HuggingFaceStorageReader(path, thread_count=threads),
        )
    return found
