import functools
import gzip
import hashlib
import http.server
import importlib.util
import struct
import threading

import numpy as np
import pytest
from repository import ROOT

from pipeline import DataContext, UserError
from pipeline.core.plugin.data import Plan


def plugin(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "plugins" / name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def fashion(tmp_path, monkeypatch):
    """The plugin, set to small IDX files in `files/`. An image is as bright as its class."""
    module = plugin("fashion_mnist.py")
    module.SYSTEM_FOLDER = tmp_path / "not installed"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "files").mkdir()
    for key, name in module.FILES.items():
        values = np.arange(20 if "test" in key else 50, dtype=np.uint8) % 10
        if key.startswith("x"):
            values = np.tile(values[:, None, None], (1, 28, 28))
            values[:, -1, -1] = np.arange(len(values))  # Identical images would share a split.
        content = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
        content += values.tobytes()
        (tmp_path / "files" / name).write_bytes(gzip.compress(content))
        module.SHA256[key] = hashlib.sha256(content).hexdigest()
    return module


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "files")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fashion_mnist_reads_a_folder_and_keeps_the_official_test_set(fashion, tmp_path):
    packed = tmp_path / "files" / fashion.FILES["y"]
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    data = fashion.FashionMNIST(path=str(tmp_path / "files")).load(DataContext())
    rows = {name: split.rows for name, split in data.splits.items()}
    assert rows == {"train": 45, "validation": 5, "test": 20}
    batch = next(data.splits["test"].batches(Plan(10)))
    brightness = batch.inputs[:, 0, 0, 0] * data.schema.input_scale[0] + data.schema.input_mean[0]
    assert brightness.round().tolist() == list(range(10))
    assert tuple(data.schema.labels[target] for target in batch.targets) == fashion.LABELS


def test_fashion_mnist_names_a_damaged_or_missing_file(fashion, tmp_path):
    file, spec = tmp_path / "files" / fashion.FILES["x"], fashion.FashionMNIST
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{file.name} is damaged"):
        spec(path=str(file.parent)).arrays()
    file.unlink()
    with pytest.raises(UserError, match=f"there is no .*{file.name}"):
        spec(path=str(file.parent)).arrays()


def test_fashion_mnist_downloads_once_and_keeps_only_what_has_the_checksum(
    fashion, mirror, tmp_path
):
    spec, served = fashion.FashionMNIST(url=mirror), tmp_path / "files" / fashion.FILES["y"]
    right = served.read_bytes()
    served.unlink()
    with pytest.raises(UserError, match=r"Cannot download .*404"):
        spec.arrays()
    served.write_bytes(gzip.compress(b"other content"))
    with pytest.raises(UserError, match="wrong checksum"):
        spec.arrays()
    assert not list((tmp_path / "cache").rglob("*labels*"))
    served.write_bytes(right)
    assert spec.arrays()["x"].shape == (50, 1, 28, 28)
    served.unlink()
    assert spec.arrays()["y"][1] == "Trouser"


def test_mnist1d_has_the_official_split_and_leaves_the_random_state_alone(monkeypatch):
    from mnist1d import data as generator

    arguments = generator.get_dataset_args()
    arguments.num_samples //= 50  # Each signal takes a millisecond to make.
    monkeypatch.setattr(generator, "get_dataset_args", lambda: arguments)
    np.random.seed(1)
    data = plugin("mnist1d_signals.py").MNIST1D().load(DataContext())
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert [50 * split.rows for split in data.splits.values()] == [3600, 400, 1000]
    assert (data.schema.input_shape, data.schema.outputs) == ((40,), 10)
