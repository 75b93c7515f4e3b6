"""The data and the options that the examples with roles share: telling three spirals apart."""

import argparse

import numpy as np

CLASSES, WIDTH, BATCH, LEARNING_RATE = 3, 32, 64, 0.01


def parse_options(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", help="for checkpoints; a run resumes from the latest one there")
    parser.add_argument("--steps", type=int, default=300, help="of all workers together")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args()


def batch(step, rows=BATCH):
    """Return the points and the labels of a step, whichever worker runs it."""
    random = np.random.default_rng(step)
    labels, radii = random.integers(CLASSES, size=rows), random.uniform(0.2, 2, rows)
    angles = 2 * np.pi * labels / CLASSES + 2 * radii + random.normal(0, 0.1, rows)
    return (radii * [np.cos(angles), np.sin(angles)]).T.astype(np.float32), labels


def held_out():
    return batch(2**32, rows=512)


def report_homes(rt, model, optimizer):
    if rt.cluster.task == 0 and rt.cluster.has_parameter_servers:
        for path, device in (rt.locate(model) | rt.locate(optimizer)).items():
            print(f"{path} lives on {device}")
