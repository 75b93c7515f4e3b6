import pytest

from distcore.backend import Patch
from distcore_torch import patches


def listed(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [each for each in members if isinstance(each, Patch)]


PATCHES = [patch for name, value in vars(patches).items() if name.isupper() for patch in listed(value)]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.target)
def test_each_patch_fits_the_installed_pytorch(patch):
    assert patch.find() is not None
