"""IDX files, the format of MNIST and its variants."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lagrad.errors import BadInput

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ENDINGS = re.compile(r"([-_.](idx\d*|u?byte|short|int|float|double|gz|bz2|xz))+$")
_NAMES = "such as train-images-idx3-ubyte and train-labels-idx1-ubyte, compressed or not"


def is_idx(content: bytes) -> bool:
    return len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _TYPES and content[3] > 0


def parse_idx(path: Path, content: bytes) -> NDArray[Any]:
    """Return the array in an IDX file's `content`."""
    if not is_idx(content) or len(content) < (start := 4 + 4 * content[3]):
        raise BadInput(f"{path} is not an IDX file: it lacks the header that gives its type and shape")
    shape, dtype = np.frombuffer(content, ">u4", content[3], 4).tolist(), np.dtype(_TYPES[content[2]])
    if (size := start + math.prod(shape) * dtype.itemsize) != len(content) or len(shape) > 32:
        raise BadInput(f"{path} is damaged: its header asks for {size:,} bytes, and it has {len(content):,}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))


def find_pairs(path: Path) -> list[tuple[Path, Path]]:
    """Find the files of images and of labels for training, and then for testing if there are any.

    `path` is their folder, or the file of training images.
    """
    if path.is_dir():
        # torchvision keeps them in raw/, and some archives give each a folder of its own name.
        files = _by_stem([*path.glob("raw/*"), *path.glob("*-ubyte/*"), *sorted(path.iterdir())])
        images = [stem for stem in files if "images" in stem and stem.replace("images", "labels") in files]
        chosen = [stem for stem in images if "train" in stem] or images
        if len(chosen) > 1:
            raise BadInput(f"{path} holds several data sets: name one file, such as {files[chosen[0]]}")
        if not chosen:
            raise BadInput(f"{path} holds no pair of IDX files of images and labels, {_NAMES}")
        [train] = chosen
    else:
        files = _by_stem([*sorted(path.parent.iterdir()), path])
        [train] = _by_stem([path])
    tests = [train.replace("train", word) for word in ("t10k", "test") if "train" in train]
    pairs = []
    for stem in [train, *[stem for stem in tests if stem in files][:1]]:
        if "images" not in stem or (labels := stem.replace("images", "labels")) not in files:
            raise BadInput(f"{files[stem]} must be IDX images, with a file of labels beside it, {_NAMES}")
        pairs.append((files[stem], files[labels]))
    return pairs


def _by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    return {_ENDINGS.sub("", path.name.lower()): path for path in paths if path.is_file()}
