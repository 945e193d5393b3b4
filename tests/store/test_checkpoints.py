import datetime
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.core.errors import RunError, UserError
from pipeline.store.checkpoints import read_checkpoint, write_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.store.trust import trusting

ORDINARY = [
    *(np.float64(0.5), np.float32(2), np.int64(3), np.bool_(True), np.str_("a"), np.dtype("int8")),
    *(np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.datetime64("2020-02-02")),
    *(np.zeros(0), np.random.default_rng(0).bit_generator.state, np.random.get_state()),
    *({1, 2}, frozenset({1}), deque([1.0, 2.0], maxlen=3), Counter("aab"), OrderedDict(a=1)),
    *(defaultdict(list, a=[1]), defaultdict(int, a=2), defaultdict(float), defaultdict(dict)),
    *(Path("a/b"), b"", b"\x00\xff", range(2, 9), slice(1, 2), 1 + 2j, Decimal(1), Fraction(1, 3)),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(3), 2**200),
    *(Namespace(a=np.float64(1)), SimpleNamespace(a=[1]), torch.Size([2]), torch.float16),
]


class Announces:
    def __reduce__(self):
        return print, ("code was run",)


@pytest.mark.parametrize("value", ORDINARY, ids=lambda value: type(value).__name__)
def test_ordinary_state_loads_again(tmp_path, value):
    allowed = set(torch.serialization.get_safe_globals())
    assert write_checkpoint(RunFolder(tmp_path), {"step": 1, "state": value}, 2) == []
    found = read_checkpoint(RunFolder(tmp_path))["state"]
    assert (type(found), repr(found)) == (type(value), repr(value))
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("value", [Announces(), np.array([{}, 1]), np.random.default_rng(0)])
def test_other_state_is_named_when_it_is_saved_and_never_run(tmp_path, capsys, value):
    assert write_checkpoint(RunFolder(tmp_path), {"step": 1, "state": value}, 2)
    with pytest.raises(UserError, match="would run code"):
        read_checkpoint(RunFolder(tmp_path))
    assert capsys.readouterr().out == ""


def test_trust_covers_only_its_folder_and_its_block(tmp_path, capsys):
    folder = RunFolder(tmp_path / "run")
    folder.make()
    write_checkpoint(folder, {"step": 1, "state": Announces()}, 2)
    with trusting(tmp_path / "ru"), pytest.raises(UserError, match=r"resume \S*run --trust"):
        read_checkpoint(folder)
    with trusting(tmp_path):
        read_checkpoint(folder)
    with pytest.raises(UserError):
        read_checkpoint(folder)
    assert capsys.readouterr().out == "code was run\n"


def test_objects_come_back_whole_from_a_trusted_folder(tmp_path):
    arrays = [np.array([[{}, 1], [[2], None]], dtype=object), np.ones(2, dtype="i4,f8")]
    state = [arrays, np.random.default_rng(0), defaultdict(lambda: 7)]
    write_checkpoint(RunFolder(tmp_path), {"step": 1, "state": state}, 2)
    with trusting(tmp_path):
        found, generator, counts = read_checkpoint(RunFolder(tmp_path))["state"]
    assert repr(found) == repr(arrays)
    assert (generator.random(), counts["new"]) == (np.random.default_rng(0).random(), 7)


def test_an_array_that_an_earlier_release_left_out_is_not_made_up(tmp_path):
    class StandIn:
        def __reduce__(self):
            return np.dtypes.ObjectDType, ()

    write_checkpoint(RunFolder(tmp_path), {"step": 1, "state": StandIn()}, 2)
    with trusting(tmp_path), pytest.raises(UserError, match="lacks a NumPy array"):
        read_checkpoint(RunFolder(tmp_path))


def test_state_that_cannot_be_saved_is_explained(tmp_path):
    with pytest.raises(RunError, match=r"1.ckpt cannot be saved.*lock"):
        write_checkpoint(RunFolder(tmp_path), {"step": 1, "state": threading.Lock()}, 2)
    assert not list((tmp_path / "checkpoints").iterdir())
