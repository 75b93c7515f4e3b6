"""Every patch finds its target in the installed releases."""

import pytest

from distcore.backend import Patch
from distcore_jax import patches

LISTED = [
    patch
    for value in vars(patches).values()
    for patch in (value if isinstance(value, list) else [value])
    if isinstance(patch, Patch)
]


@pytest.mark.parametrize("patch", LISTED, ids=lambda patch: patch.target)
def test_the_target_is_as_expected(patch):
    patch.find()  # It raises otherwise.
