"""Fashion-MNIST, by Xiao, Rasul and Vollgraf of Zalando Research (MIT licence)."""

import gzip
import hashlib
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from pipeline import DataSpec, ImageDataSpec, UserError, hookimpl

LABELS = (
    *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
FILES = {
    "x": "train-images-idx3-ubyte.gz",
    "y": "train-labels-idx1-ubyte.gz",
    "x_test": "t10k-images-idx3-ubyte.gz",
    "y_test": "t10k-labels-idx1-ubyte.gz",
}
# These are digests of the unpacked files, since mirrors pack them differently.
SHA256 = {
    "x": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "y": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "x_test": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "y_test": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
# Debian's and Ubuntu's package dataset-fashion-mnist puts the files here.
SYSTEM_FOLDER = Path("/usr/share/datasets/fashion-mnist")


class FashionMNIST(ImageDataSpec):
    """70,000 grey pictures of clothes, of 28x28 pixels, with the official test set."""

    path: str | None = None
    """A folder with the four IDX files. Null: the system's copy, or else a cached download."""
    url: str = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
    """Where to download the files from."""

    def arrays(self) -> dict[str, Any]:
        import numpy as np

        folder = Path(self.path).expanduser() if self.path else self._default_folder()
        arrays = {key: _read_idx(folder / name) for key, name in FILES.items()}
        return {
            key: values[:, None] if key.startswith("x") else np.array(LABELS)[values]
            for key, values in arrays.items()
        }

    def _default_folder(self) -> Path:
        if SYSTEM_FOLDER.is_dir():
            return SYSTEM_FOLDER
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "pipeline" / "fashion-mnist"
        for key, name in FILES.items():
            if not (folder / name).exists():
                _download(f"{self.url.rstrip('/')}/{name}", folder / name, SHA256[key])
        return folder


def _download(url: str, file: Path, sha256: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    print(f"Downloading {url}", flush=True)
    fix = "Try again, or set data.path to a folder with the four files."
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read()
        unpacked = gzip.decompress(content)
    except (OSError, EOFError, ValueError, HTTPException, zlib.error) as error:
        raise UserError(f"Cannot download {url}: {error}. {fix}") from error
    if hashlib.sha256(unpacked).hexdigest() != sha256:
        raise UserError(f"The download of {url} has the wrong checksum. {fix}")
    file.parent.mkdir(parents=True, exist_ok=True)
    # Trials may download at the same time.
    partial = file.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def _read_idx(file: Path) -> Any:
    """IDX is three bytes of type, the number of axes, each axis's size, and then the values."""
    import numpy as np

    unpacked = file.with_suffix("")
    if not file.exists() and not unpacked.exists():
        raise UserError(f"data.path: there is no {file}. Leave data.path out to download it.")
    try:
        content = gzip.decompress(file.read_bytes()) if file.exists() else unpacked.read_bytes()
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{file} is damaged: {error}. Fetch it again.") from error


@hookimpl
def pipeline_components() -> dict[str, type[DataSpec]]:
    return {"fashion_mnist": FashionMNIST}
