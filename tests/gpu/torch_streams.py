"""What can go wrong only while a GPU is behind its host. As a program, this kills rank 1 in that state."""

import functools
import os
import signal
import threading
import time

import numpy as np
import torch

import distcore as dc

CYCLES_PER_SECOND = 2 * 10**9


def hold_up(seconds):
    """Keep the current stream busy while the host goes on. Without a GPU, the host itself sleeps."""
    if torch.cuda.is_available():
        torch.cuda._sleep(seconds * CYCLES_PER_SECOND)
    else:
        time.sleep(seconds)


def check_a_started_reduction_keeps_its_inputs_until_its_stream_has_read_them(case):
    rt, worker = case.rt, case.rt.backend.async_worker
    for op, dtype, expected in [("sum", "float32", 3), ("mean", "float16", 1.5), ("max", "float32", 2)]:
        tensors = [rt.tensor(np.full(count, rt.rank + 1, dtype)) for count in (100, 200)]
        rt.start_all_reduce(tensors, op).wait()  # A first use connects and loads kernels, which waits.
        worker.submit(functools.partial(hold_up, 2))
        handle, queued = rt.start_all_reduce(tensors, op), threading.Event()
        worker.submit(queued.set)
        case.expect(queued.wait(60))
        # These take whatever memory the reduction has given back too early.
        litter = [torch.full_like(tensor, 99) for tensor in tensors * 50]
        results = [result.unique().tolist() for result in handle.wait()]
        case.expect(results == [[expected]] * 2, f"The {op} is {results}.")
        case.expect(all(each.unique().tolist() == [99] for each in litter), "It wrote to freed memory.")


def main():
    with dc.init("torch") as rt:
        model = rt.distribute(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            weights = [each.detach().to("cpu", copy=True) for each in model.parameters()]
            optimizer.zero_grad()
            loss = rt.mean(model(rt.shard_batch(torch.ones(8, 1024))).square())
            if step == 3 and rt.rank == 1:  # Its host agrees to reduce, and its GPU never gets that far.
                threading.Timer(3, os.kill, [os.getpid(), signal.SIGKILL]).start()
                hold_up(100)
            try:
                loss.backward()
                optimizer.step()
                float(loss.detach())
            except dc.CommunicationError:
                if all(map(torch.equal, weights, (each.detach().cpu() for each in model.parameters()))):
                    print("The weights are those of the last whole step.", flush=True)
                raise


if __name__ == "__main__":
    main()
