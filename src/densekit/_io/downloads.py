"""Finds the named data sets that do not ship with scikit-learn, downloading them if need be."""

import hashlib
import http.client
import os
import sys
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

from densekit._io.files import cache_directory, replacing

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Source:
    mirrors: tuple[str, ...]
    #: The SHA-256 of each of `_FILES`, unpacked: mirrors compress them differently.
    checksums: tuple[str, ...]


SOURCES = {
    "mnist": Source(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def locate(name: str) -> Path:
    """The folder of a named set: in `DENSEKIT_DATA`, or else in the cache, filled if need be."""
    if (root := os.environ.get("DENSEKIT_DATA")) and Path(root, name).is_dir():
        return Path(root, name)
    folder, source = cache_directory() / "datasets" / name, SOURCES[name]
    for file, checksum in zip(_FILES, source.checksums, strict=True):
        if not (folder / file).is_file():
            content = _download(name, file, checksum)
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / file) as temporary:
                temporary.write_bytes(content)
    return folder


def _download(name: str, file: str, checksum: str) -> bytes:
    failures = []
    for mirror in SOURCES[name].mirrors:
        if sys.stderr.isatty():
            print(f"Downloading {mirror}{file}", file=sys.stderr)
        try:
            with urllib.request.urlopen(mirror + file, timeout=30) as response:
                content: bytes = response.read(_MOST_BYTES)
            unpacked = zlib.decompressobj(16 + zlib.MAX_WBITS)
            digest = hashlib.sha256(unpacked.decompress(content, _MOST_BYTES)).hexdigest()
            if digest == checksum and unpacked.eof:
                return content
            failures.append(f"{mirror}: the content has the wrong checksum")
        except (OSError, http.client.HTTPException, zlib.error) as error:
            failures.append(f"{mirror}: {error}")
    raise OSError(
        f"{name} is not on this machine, and {file} could not be downloaded "
        f"({'; '.join(failures)}). "
        f"Put its four IDX files in a folder named {name}, "
        "and set DENSEKIT_DATA to the folder above."
    )
