import math
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

from pipeline.components.evaluation.evaluator import Residuals
from pipeline.core.charts.draw import MAX_POINTS, as_svg, drawn, save_chart
from pipeline.core.charts.kinds import Chart, Dot, Heatmap, Line


def texts(chart, tag="text"):
    return [element.text for element in ElementTree.fromstring(as_svg(chart)).iter(tag)]


@pytest.mark.parametrize(
    "heights",
    [[], [0.0], [3.0, 3.0], [math.nan, math.inf], [1e-320, 1], [-1e299, 1e299], [1, 2, 1e199]],
)
def test_any_numbers_stay_in_the_frame(heights):
    limits = set()
    for of_many_runs in (False, True):
        chart = Chart("", "", [Line("a", list(enumerate(heights)))], of_many_runs=of_many_runs)
        with drawn(chart) as (axes, _):
            low, high = axes.get_ylim()
            assert all(low <= y <= high for y in axes.lines[0].get_ydata())
        if (low, high) not in limits:  # The same frame need not be rendered twice.
            assert texts(chart)
        limits.add((low, high))


def test_a_long_curve_is_thinned_and_keeps_its_ends():
    with drawn(Chart("", "", [Line("long", [(n, n) for n in range(100_000)])])) as (axes, _):
        thinned = axes.lines[0].get_ydata()
    assert (len(thinned), thinned[0], thinned[-1]) == (MAX_POINTS, 0, 99_999)


@pytest.mark.parametrize(
    ("heights", "scale"), [([0.03, 0.8, 0.9, 1.0], "linear"), ([0.03, 0.04, 0.05, 1.0], "log")]
)
def test_the_scale_is_logarithmic_only_if_most_values_are_low(heights, scale):
    chart = Chart("", "", dots=[Dot("", x, y) for x, y in enumerate(heights)])
    with drawn(chart) as (axes, _):
        assert axes.get_yscale() == scale
    assert not any("$" in text for text in texts(chart))


def test_a_run_that_blew_up_is_marked_and_flattens_nothing():
    dots = [Dot(str(y), x, y) for x, y in enumerate([0.2, 0.3, 0.5, 1e12, None])]
    chart = Chart("", "", dots=dots, of_many_runs=True)
    with drawn(chart) as (axes, _):
        assert 0.15 < axes.get_ylim()[0] < axes.get_ylim()[1] < 0.55
        assert axes.lines[-1].get_xydata().tolist() == [[3, 0.5]]
    assert "off the scale" in texts(chart)
    assert texts(chart, "title") == [dot.label for dot in dots]


def test_labels_stay_text_and_the_users_settings_stay_theirs(tmp_path):
    labels = [r"$\nope_^$", "_hidden", "<b>&", "日本\0語"]
    lines = [Line(label, [(0, n)], n) for n, label in enumerate(labels)]
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        assert {*labels[:3], "日本 語"} <= set(texts(Chart("", labels[0], lines)))
        save_chart(Heatmap(labels[0], "", "", labels, [[1] * 4] * 4), tmp_path / "a.pdf")
        assert dict(matplotlib.rcParams.copy()) == before
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_plot_never_raises(tmp_path, capsys):
    residuals = Residuals(None)
    values = torch.tensor([1, 1e155, 1e308, math.inf, math.nan], dtype=torch.float64)
    residuals.update(values, -values, None)
    residuals.save(tmp_path / "a.png", "test")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    residuals.save(tmp_path / "a.png/b.png", "test")
    assert "could not draw b.png" in capsys.readouterr().err


def test_matplotlib_is_imported_only_to_draw():
    code = "import sys, pipeline.report.run; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
