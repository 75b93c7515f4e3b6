"""The two thirds of the architectures that CI has no time for."""

from batch_transformers import NAMES, match


def check_second_third_of_the_architectures(case):
    match(case, NAMES[1::3])


def check_last_third_of_the_architectures(case):
    match(case, NAMES[2::3])
