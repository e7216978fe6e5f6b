"""Public data sets: from the folder that LAGRAD_DATA names, or else by a checked download."""

import gzip
import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lagrad.errors import BadInput

SOURCES = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",  # LeCun and Cortes, CC BY-SA 3.0
    "libsvm": "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/",  # UCI Mushroom, Schlimmer
}
SHA256 = {
    "mnist/train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "mnist/train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "mnist/t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "mnist/t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    "libsvm/mushrooms": "f39a4eb628dc61a7d43760815b061c9e497aa728ce1ad8bde57a09ef6043b538",
}


def data_folder() -> Path | None:
    folder = os.environ.get("LAGRAD_DATA")
    return Path(folder).expanduser() if folder else None


def public_file(name: str) -> Path:
    """The file of that name in `SHA256`, with its checksum verified. Downloads are cached."""
    if (folder := data_folder()) and (local := folder / name).is_file():
        if hashlib.sha256(local.read_bytes()).hexdigest() != SHA256[name]:
            own = f"mnist:data={local.parent}" if name.startswith("mnist/") else f"data={local}"
            raise BadInput(
                f"{local} is damaged or is another file: its sha256 should be {SHA256[name]}. "
                f"To read data of your own, give {own}"
            )
        return local

    import pooch

    source, file = name.split("/")
    url = SOURCES[source] + file
    try:
        return Path(pooch.retrieve(url, SHA256[name], file, pooch.os_cache("lagrad") / source))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise BadInput(f"cannot download {url} ({cause}); put a copy at $LAGRAD_DATA/{name}") from None


def mnist_split(split: str) -> tuple[Tensor, Tensor]:
    """The N x 1 x 28 x 28 bytes and the labels of "train" or "t10k"."""

    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress(public_file(f"mnist/{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()
