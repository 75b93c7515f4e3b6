"""From a path or a URL to the `Folder` through which all storage is reached."""

import os
import re

from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.local import LocalFolder
from distcore.errors import ArgumentError, UnsupportedError

Path = str | os.PathLike[str]

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_MANGLED_URL = re.compile(r"(?:^|/)(s3[an]?|gc?s|az|azure|abfss?|wasbs?|https?|hdfs|hf|file):/", re.I)
"""`pathlib` and `os.path` leave one slash of the two, and may put the working directory in front."""


def open_folder(path: Path) -> Folder:
    """Return the folder at a path or URL, which need not exist."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"The path is {path!r:.100}. Give a string or a pathlib.Path.")
    if url := _URL.fullmatch(text):
        return _open_url(url[1].lower(), url[2], url[3])
    if mangled := _MANGLED_URL.search(text):
        raise ArgumentError(
            f"{text!r:.200} is what pathlib or os.path makes of a URL, and would be a local folder named "
            f"'{mangled[1]}:'. Pass the URL as a string, such as '{mangled[1]}://bucket/run'. If you do mean "
            "that folder, rename it."
        )
    return LocalFolder(text)


def _open_url(scheme: str, bucket: str, key: str) -> Folder:
    if scheme not in _SCHEMES:
        raise ArgumentError(
            f"The path is a URL that starts with {scheme:.40}://. Give one that starts with s3://, gs:// or "
            "az://, or a path on a mounted file system."
        )
    # The URL is not quoted, as it may hold a secret.
    if not re.fullmatch(r"[A-Za-z0-9$][A-Za-z0-9._-]*", bucket) or "?" in key:
        raise ArgumentError(
            f"The URL does not have the form {scheme}://BUCKET/PATH. Give credentials and options in "
            "environment variables."
        )
    parts = [part for part in key.split("/") if part]
    if not key.isprintable() or {".", ".."} & set(parts):
        raise ArgumentError(f"The path {key!r:.200} in the URL has '.', '..' or a control character in it.")
    try:
        from distcore.checkpoint.store.cloud import CloudFolder
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"A URL that starts with {scheme}:// needs obstore. Install distcore's extra 'cloud'."
        ) from error
    return CloudFolder(f"{scheme}://{bucket}", tuple(parts))
