"""One process of a contender's job, which does as the driver tells it."""

import gc
import json
import os
import pkgutil
import socket
import sys
import time

from race.figures import resident_mib
from race.rows import Place


def serve(context, line):
    trials, resident = {}, {}

    def prepare(key, trial, arguments):
        make = pkgutil.resolve_name(trial)
        resident[key] = resident_mib("VmRSS")
        trials[key] = make(context, **arguments)
        numbers = trials[key].check()
        return [] if numbers is None else [float(number) for number in numbers]

    def measure(key, calls, warm):
        run = trials[key].run
        if warm:
            run()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    def forget(key):
        del trials[key]
        gc.collect()
        return resident_mib("VmHWM") - resident.pop(key)

    orders = {"wait": lambda: None, "prepare": prepare, "measure": measure, "forget": forget}
    for text in iter(line.readline, ""):
        name, *arguments = json.loads(text)
        print(json.dumps(orders[name](*arguments)), file=line, flush=True)


def main():
    job, path, interface, *addresses = sys.argv[1:]
    rank = int(os.environ.get("DISTCORE_RANK") or os.environ["PMI_RANK"])
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(path)
        place = Place(rank, len(addresses), addresses, interface)
        with pkgutil.resolve_name(job)(place) as context:
            serve(context, driver.makefile("rw"))


if __name__ == "__main__":
    main()
