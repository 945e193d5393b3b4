"""`${math:...}`, as it is typed on a command line and in a file."""

import pytest

from pipeline import UserError
from pipeline.core.config.arithmetic import calculate
from pipeline.core.config.compose import Composer


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 + 3 * 4", 14),
        ("800 / 4", 200),
        ("3 / 4", 0.75),
        ("2**10 // 3 % 100", 41),
        ("2**-1", 0.5),
        ("5 - 2**2", 1),
        ("(-2)**2", 4),
        ("1e-3 * sqrt(16)", 0.004),
        ("max(1, round(0.07 * 100))", 7),
    ],
)
def test_values_and_their_types(text, value):
    assert (calculate(text), type(calculate(text))) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("9**9**9**9", "too large"),
        ("round(1, -(10**12))", "too large"),
        ("1e308 * 10", "too large"),
        ("1 / 0", "divides by zero"),
        ("(-8)**0.5", "domain"),
        ("-2**2", "ambiguous"),
        ("2 ^ 3", "it takes numbers"),
        ("width * 2", "'width' is not a number"),
        ("None * 2", "None is not a number"),
        ("'a' * 9", "not a number"),
        ("__import__('os')", "not a number"),
        ("(1).real", "it takes numbers"),
        ("max", "cannot compute"),
        ("1 +", "not an expression"),
        ("", "not an expression"),
        ("-" * 990 + "1", "not an expression"),
        ("1+" * 600 + "1", "at most"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, problem):
    with pytest.raises(ValueError, match=problem):
        calculate(text)


def test_expressions_read_keys_and_each_other(project):
    (project / "conf").mkdir()
    (project / "conf/config.yaml").write_text(
        "width: 8\nmodel:\n  hidden: ['${width}', '${math:4 * ${width}}']\n"
    )
    config = Composer().config(
        [
            "trainer.max_steps=${math:${width}*${math:100/4}}",
            "scheduler.warmup_steps=${math:'max(1, ${trainer.max_steps} // 10)'}",
            "optimizer.lr=${math:0.5/${data.batch_size}}",
        ]
    )
    assert list(config.model.hidden) == [8, 32]
    assert (config.trainer.max_steps, config.scheduler.warmup_steps) == (200, 20)
    assert config.optimizer.lr == 0.5 / 128


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=${math:1/0}", "^seed: cannot compute '1/0': it divides by zero.$"),
        ("seed=${math:(1+2)*3}", "needs quotes"),
        ("seed=${math:2*${trainer.max_steps}}", "None is not a number"),
    ],
)
def test_an_error_names_the_key_and_the_cause(project, override, message):
    with pytest.raises(UserError, match=message):
        Composer().config([override])
