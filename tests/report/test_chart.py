import math

import numpy as np
import pytest

from pipeline.report.chart import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, Axis, Chart, Dot, Line, draw


def pixels(text):
    return [tuple(map(float, pair.split(","))) for pair in text.split()]


def test_each_tick_stands_where_its_label_says():
    random = np.random.default_rng(0)
    for _ in range(500):
        middle = random.choice([-1, 0, 1, 1]) * 10 ** random.uniform(-12, 12)
        values = middle + abs(middle or 1) * 10 ** random.uniform(-10, 8) * random.random(2)
        axis = Axis.fit(values.tolist(), 0, 400, may_log=True)
        ticks = axis.ticks()
        assert 2 <= len(ticks) <= 8
        for pixel, label in ticks:
            assert axis.pixel(float(label.replace(",", ""))) == pytest.approx(pixel, abs=0.2)


@pytest.mark.parametrize(
    "heights",
    [[], [0.0], [3.0, 3.0], [math.nan, math.inf], [1e-320, 1.0], [-1e299, 1e299], [0, 5e-324]],
)
@pytest.mark.parametrize("of_many_runs", [False, True])
def test_any_numbers_stay_in_the_frame(heights, of_many_runs):
    line = Line("a", list(enumerate(heights)))
    drawing = draw(Chart("", "", [line], of_many_runs=of_many_runs))
    assert drawing.y_ticks
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in pixels(drawing.lines[0][1]))


def test_a_long_curve_is_thinned_and_keeps_its_ends():
    long, ends = [(n, n) for n in range(100_000)], [(0, 0), (99_999, 99_999)]
    drawing = draw(Chart("", "", [Line("long", long), Line("ends", ends)]))
    thinned, expected = (pixels(course) for _, course, _ in drawing.lines)
    assert (len(thinned), [thinned[0], thinned[-1]]) == (MAX_POINTS, expected)


def test_one_poor_accuracy_does_not_make_the_scale_logarithmic():
    dots = [Dot("", x, y) for x, y in enumerate([0.03, 0.8, 0.9, 1.0])]
    heights = [y for _, _, y in draw(Chart("", "", dots=dots)).dots]
    assert heights[1] - heights[2] == pytest.approx(heights[2] - heights[3], abs=0.2)


def test_a_run_that_blew_up_is_marked_and_flattens_nothing():
    dots = [Dot("", x, y) for x, y in enumerate([0.2, 0.3, 0.5, 1e12])]
    drawing = draw(Chart("", "", dots=dots, of_many_runs=True))
    assert drawing.dots[0][2] - drawing.dots[2][2] > 200
    assert drawing.beyond == [drawing.dots[3][1:]]
