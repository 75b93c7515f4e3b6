"""Installing a plugin as a real distribution, for a fresh interpreter to find."""

import os
import subprocess
import sys


def run_with_plugin(folder, plugin, *arguments, **environ):
    """Run Python with the source of a plugin installed in a folder, under the entry point `zextra`."""
    (folder / "extra_plugin.py").write_text(plugin)
    info = folder / "extra-1.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[distcore]\nzextra = extra_plugin\n")
    env = os.environ | {"PYTHONPATH": str(folder)} | environ
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=250)
