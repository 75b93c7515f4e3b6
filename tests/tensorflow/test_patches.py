import pytest

import distcore_keras.patches
import distcore_tensorflow.backend
import distcore_tensorflow.patches
from distcore.backend import Patch


def patches_in(value):
    if isinstance(value, dict | tuple):
        members = value.values() if isinstance(value, dict) else value
        return [patch for member in members for patch in patches_in(member)]
    return [value] if isinstance(value, Patch) else []


@pytest.mark.parametrize("module", [distcore_tensorflow.patches, distcore_keras.patches])
def test_every_patch_fits_the_installed_release(module):
    patches = patches_in({name: value for name, value in vars(module).items() if name.isupper()})
    assert len(patches) > 10
    assert [patch.target for patch in patches if patch.find() is None] == []
