"""Python runs this as it starts each process of a test on GPUs."""

import shared_gpus

shared_gpus.take()
