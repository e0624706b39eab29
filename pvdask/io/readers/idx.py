"""The idx format of MNIST and its look-alikes: a type, big-endian sizes, then the values."""

import gzip
import math
import re
import zlib

import numpy as np

from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MNIST_FILES = ("train-images", "train-labels", "t10k-images", "t10k-labels")


def read_idx(file: Location) -> np.ndarray:
    """One array, gzipped or not, whatever the file's name says."""
    content = file.read()
    if content[:2] == b"\x1f\x8b":
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{file} is a damaged gzip file ({error}). Download it again.") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not content[3]:
        raise InputError(f"{file} is not an idx file. Give the files as their publisher named them.")
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise InputError(
            f"{file} holds {len(content):,} bytes, but its header promises {expected:,}. Download it again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))


def read_mnist(location: Location) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Training images and labels, then test images and labels. Images are count × height × width."""
    folder = location.parent if location.info() else location
    names = [file.name for file in folder.files()]
    files = [folder / _find(part, names, folder) for part in _MNIST_FILES]
    train_images, train_labels, test_images, test_labels = map(read_idx, files)
    for images, labels, file in (train_images, train_labels, files[0]), (test_images, test_labels, files[2]):
        if images.ndim != 3 or labels.shape != images.shape[:1] or images.shape[1:] != train_images.shape[1:]:
            raise InputError(
                f"{file} has the shape {images.shape} and its labels {labels.shape}. "
                "Give images of one size, with one label each."
            )
    return train_images, train_labels, test_images, test_labels


def _find(part: str, names: list[str], folder: Location) -> str:
    """Unpacking tools turn the last hyphen into a dot, and some make a folder for each file."""
    found = [name for name in names if re.search(rf"(^|/){part}[-.]idx\d-ubyte(\.gz)?$", name)]
    if not found:
        raise InputError(
            f"{folder} has no {part} file. Give the folder with MNIST's four idx files "
            f"({name_some(_MNIST_FILES)}), or the catalog name 'mnist'."
        )
    return min(found, key=lambda name: (name.count("/"), name))
