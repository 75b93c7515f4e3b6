"""Running more ranks than there are GPUs, for tests/gpu.

NCCL refuses two ranks on one GPU only if they are on one host, and ``NCCL_HOSTID`` names the host. With a
name for each rank, they talk over loopback sockets.
"""

import os

REAL = "TESTS_REAL_GPUS"
"""The variable that lists the GPUs, while ``CUDA_VISIBLE_DEVICES`` shows the launcher as many as it wants."""


def take():
    """Choose the GPUs of this process, if it is a rank. Call it before CUDA starts."""
    environ = os.environ
    if REAL not in environ or "DISTCORE_RANK" not in environ:
        return
    real, rank = environ[REAL].split(","), int(environ["DISTCORE_RANK"])
    if int(environ["DISTCORE_WORLD_SIZE"]) > len(real):
        real = [real[rank % len(real)]]
        environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
        environ.update(NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    environ["CUDA_VISIBLE_DEVICES"] = ",".join(real)
