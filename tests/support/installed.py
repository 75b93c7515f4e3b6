"""Installing a plugin as a real distribution, for a fresh interpreter to find."""

import os
import shutil
import sys
import tempfile

import launching


def register(folder, name, entry_points):
    info = folder / f"{name}-1.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    lines = [f"{key} = {module}\n" for key, module in entry_points.items()]
    (info / "entry_points.txt").write_text("".join(["[distcore]\n", *lines]))


def install(project, folder):
    """Install a project into a folder with pip, which builds in a copy so as to leave the source clean."""
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(project, os.path.join(scratch, "source"))
        options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target"
        launching.output_of(sys.executable, "-m", "pip", "install", *options, folder, source)


def run_beside(folder, *arguments, **environ):
    """Run Python with what is installed in a folder."""
    return launching.run(sys.executable, *arguments, environ={"PYTHONPATH": str(folder)} | environ)


def run_with_plugin(folder, plugin, *arguments, **environ):
    """Run Python with the source of a plugin installed in a folder, under the entry point `zextra`."""
    (folder / "extra_plugin.py").write_text(plugin)
    register(folder, "extra", {"zextra": "extra_plugin"})
    return run_beside(folder, *arguments, **environ)
