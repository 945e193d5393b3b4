import json

import pytest

from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.processes import Killed
from pipeline.store.folder import RunFolder
from pipeline.store.result import Diverged, State


@pytest.mark.parametrize(
    ("error", "status", "kind", "is_done"),
    [
        (Diverged("x"), "failed", "diverged", True),
        (Killed("x"), "failed", "killed", False),
        (RunError("Training diverged, says a plugin"), "failed", "error", True),
        (UserError("Killed by SIGKILL"), "failed", "error", True),
        (ValueError("x"), "failed", "error", True),
        (Interrupted(), "interrupted", None, False),
    ],
)
def test_the_type_of_an_error_decides_and_not_its_text(error, status, kind, is_done):
    state = State()
    state.fail(error)
    state = State.model_validate_json(state.model_dump_json())
    assert (state.status, state.failure_kind, state.is_done) == (status, kind, is_done)
    state.start()
    assert state == State()


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("Training diverged: the loss is not finite from step 3 on.", "diverged"),
        ("Its process died without a word: killed, out of memory, or ...", "killed"),
        ("Killed by SIGKILL, which is what the system sends when it is out of memory.", "killed"),
        ("Rank 1 was killed by SIGKILL.", "killed"),
        ("ValueError: no", "error"),
        (None, "error"),
    ],
)
def test_a_failure_of_format_1_gets_its_kind(tmp_path, error, kind):
    record = {"format": 1, "status": "failed", "error": error}
    (tmp_path / "result.json").write_text(json.dumps(record))
    assert RunFolder(tmp_path).read_result().failure_kind == kind


@pytest.mark.parametrize("name", ["result.json", "sweep.json", "comparison.json"])
def test_a_run_or_group_with_no_owner_is_marked_as_killed(tmp_path, name):
    folder = RunFolder(tmp_path)
    (tmp_path / name).write_text(json.dumps({"format": 1, "status": "running", "other": [1]}))
    with folder.owned():
        assert not folder.mark_if_killed()
    assert folder.mark_if_killed()
    assert not folder.mark_if_killed()
    expected = {"format": 1, "status": "failed", "failure_kind": "killed", "other": [1]}
    assert expected.items() <= json.loads((tmp_path / name).read_text()).items()
