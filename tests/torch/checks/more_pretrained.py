"""The rest of the architectures, as in pretrained.py."""

import architectures
from pretrained import USUAL, round_trip


def check_the_other_architectures_load_and_export(case):
    round_trip(case, [name for name in architectures.ARCHITECTURES if name not in USUAL])
