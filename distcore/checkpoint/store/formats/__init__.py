"""Readers of other libraries' checkpoints.

None needs a framework, runs code from a file or leaves its folder.
All bytes come through `Folder`. A library that decodes them is given a stream or a copy, never a path.
"""
