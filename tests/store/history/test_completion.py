import subprocess

import pytest


@pytest.fixture
def complete(cli, stored_run, stored_sweep):
    stored_run("a1", "first try", settings={"optimizer": {"name": "sgd"}})
    stored_sweep("a2")
    return lambda line: cli("completion", f"--line=pipeline {line}").out.splitlines()


def test_commands_flags_keys_choices_and_runs(complete):
    expected = {
        "re": ["resume", "rerun", "remove", "report"],
        "remove --ch": ["--checkpoints"],
        "train --mu": ["--multirun"],
        "train optim": ["optimizer=", "optimizer."],
        "train optimizer=sg": ["optimizer=sgd"],
        "train -m model=mlp,lin": ["model=mlp,linear"],
        "train optimizer=sgd optimizer.mom": ["optimizer.momentum="],
        "train optimizer.mom": [],
        "train direction=": ["direction=min", "direction=max"],
        "train tracking.git_diff=f": ["tracking.git_diff=false"],
        "train +monitor=tens": ["+monitor=tensorboard"],
        "train data.path=": [],
        "rerun a1 optimizer.mom": ["optimizer.momentum="],
        "fork --at 3 a": ["a1", "a2"],
        "fork a1 --at 3 optimizer.mom": ["optimizer.momentum="],
        "fork a1 --at ": [],
        "diff a1 ": ["latest", "first try", "a1", "a2"],
        "diff 'first t": ["first try"],
        r"diff first\ t": ["first try"],
        "eval a2/": ["a2/0", "a2/1"],
        "predict a1 ": [],
        "runs kind=s": ["kind=sweep"],
        "runs --sort test/": ["test/accuracy"],
    }
    assert {line: complete(line) for line in expected} == expected


@pytest.mark.parametrize(
    ("line", "word", "reply", "expected"),
    [
        ("train optimizer=s", "s", "optimizer=sgd", "sgd"),
        ("train model=mlp,l", "mlp,l", "model=mlp,linear", "mlp,linear"),
        ("diff fi", "fi", "first $(try)", r"first\ \$\(try\)"),
    ],
)
def test_bash_replaces_only_its_own_word_and_quotes_it(cli, line, word, reply, expected):
    script = f"""{cli("completion", "bash").out}
        pipeline() {{ echo '{reply}'; }}
        COMP_LINE='pipeline {line}'; COMP_POINT=${{#COMP_LINE}}
        _pipeline pipeline '{word}'; printf %s "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == expected
