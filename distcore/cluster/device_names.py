"""Device strings, such as ``/job:trainer/replica:0/task:3/device:GPU:2``."""

from typing import Any

import attrs

from distcore.errors import ClusterError
from distcore.reading import brief


@attrs.frozen
class DeviceName:
    """The parts of a device string. One that the string lacks is None."""

    job: str | None = None
    """Without ``/job:``."""
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    """Such as ``"CPU"`` or ``"GPU"``."""
    index: int | None = None


def make_device_string(job_name: str, replica: int, task: int, device_type: str, index: int) -> str:
    """Join the five parts of a device string. `job_name` includes ``/job:``, like `JobSpec.name`."""
    return f"{job_name}/replica:{replica}/task:{task}/device:{device_type}:{index}"


def parse_device_string(text: str) -> DeviceName:
    """Take a device string apart. Unknown parts are ignored, and a repeated part replaces the earlier one."""
    if not isinstance(text, str):
        raise ClusterError(f"{brief(text)} is not a device string, such as '/job:ps/task:0/device:CPU:0'.")
    parts: dict[str, Any] = {}
    for part in text.split("/"):
        key, colon, value = part.partition(":")
        if not colon:
            continue
        if key == "job":
            parts[key] = value
        elif key in ("replica", "task"):
            parts[key] = _number(text, key, value)
        elif key == "device":
            parts["type"], _, index = value.partition(":")
            parts["index"] = None if index in ("", "*") else _number(text, "index", index)
    return DeviceName(**parts)


def _number(text: str, part: str, value: str) -> int:
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise ClusterError(f"The {part} in the device {brief(text)} is {brief(value)}. Give a whole number.")
    return int(value)
