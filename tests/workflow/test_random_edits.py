"""After any edits, a workflow gives what its functions give when they are called from nothing."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

FLOW = """
clean: {{call: steps.clean, arguments: {{raw: "${{file:raw}}", scale: {scale}}}}}
count: {{call: steps.count, arguments: {{base: "${{oc.env:BASE}}"}}}}
total: {{call: steps.total, arguments: {{parts: ["${{stage:clean}}", "${{stage:count}}"]}}}}
"""
STEPS = """
from pathlib import Path

def clean(out, raw, scale):
    import rules
    values = [rules.change(int(file.read_text())) for file in sorted(raw.iterdir())]
    (out / "value").write_text(str(scale * sum(values) % 5))

def count(out, base):
    (out / "value").write_text(str(int(base) + int(Path("off" + "set").read_text())))

def total(out, parts):
    values = [int((part / "value").read_text()) for part in parts]
    (out / "value").write_text(str(values[0] * {factor} + values[1]))
"""


def write(path, text):
    """Keeps the time of modification, as the least noticeable edit would."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (10**9, 10**9))


def lay_out(state, monkeypatch):
    write("workflows/flow.yaml", FLOW.format(scale=state["scale"]))
    write("steps.py", STEPS.format(factor=10 + state["factor"]))
    write("rules.py", f"def change(value): return value + {state['rule']}\n")
    write("offset", str(state["offset"]))
    shutil.rmtree("raw", ignore_errors=True)
    for index in range(1 + state["files"]):
        write(f"raw/{index}", str(state["raw"] + index))
    monkeypatch.setenv("BASE", str(state["base"]))


def by_formula(state):
    values = [state["raw"] + index + state["rule"] for index in range(1 + state["files"])]
    clean, count = state["scale"] * sum(values) % 5, state["base"] + state["offset"]
    return {"clean": clean, "count": count, "total": clean * (10 + state["factor"]) + count}


def values_of(flow):
    return {name: int((flow[name] / "value").read_text()) for name in flow.stages}


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [(0, 2), *(pytest.param(seed, 20, marks=pytest.mark.slow) for seed in (1, 2))],
)
def test_the_result_equals_a_run_from_nothing(flow, monkeypatch, tmp_path_factory, seed, rounds):
    draw = random.Random(seed)
    state = dict.fromkeys(["scale", "factor", "rule", "offset", "files", "raw", "base"], 1)
    reusable = []
    for _ in range(rounds):
        if reusable and draw.random() < 0.25:
            state = dict(draw.choice(reusable))
        else:
            state |= {
                key: draw.randrange(3) for key in draw.sample(list(state), draw.randint(1, 2))
            }
        lay_out(state, monkeypatch)
        ran = flow.run()
        assert values_of(flow) == by_formula(state)
        assert not (ran and state in reusable)
        reusable.append(dict(state))
        if draw.random() < 0.2:
            output = flow[draw.choice(list(flow.stages))] / "value"
            write(output, "-1") if draw.random() < 0.5 else output.unlink()
            reusable.clear()
    if rounds < 20:  # The formula has already stood for a run from nothing.
        return
    flow.run()
    kept = values_of(flow)
    with contextlib.chdir(tmp_path_factory.mktemp("fresh")):
        lay_out(state, monkeypatch)
        assert len(flow.run()) == 3
        assert values_of(flow) == kept
