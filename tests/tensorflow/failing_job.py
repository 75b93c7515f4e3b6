"""Three ranks that never meet: one waits eagerly, one in a traced function, and one then fails."""

import sys
import time

import tensorflow as tf

import distcore as dc
from distcore.errors import CommunicationTimeoutError

# Ranks finish importing TensorFlow at different times, so the first runtime is patient.
with dc.init("tensorflow", timeout=200) as patient:
    rt = dc.init("tensorflow", timeout=5)
    if rt.rank == 0:
        try:
            rt.all_reduce(tf.ones(2), algorithm="native")
        except CommunicationTimeoutError as error:
            print(f"eager: {error}", flush=True)
    elif rt.rank == 1:
        try:
            tf.function(lambda: rt.all_reduce(tf.ones(3), algorithm="native"))()
        except tf.errors.DeadlineExceededError as error:
            print(f"traced: {error.message.splitlines()}", flush=True)
    patient.barrier()
    if rt.rank == 2:
        sys.exit(7)
    time.sleep(1000)
