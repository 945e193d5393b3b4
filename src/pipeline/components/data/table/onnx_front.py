"""Builds the steps of `encode` as an ONNX graph, in standard operators only."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.components.data.table.cells import (
    FIRST_DAY,
    ISO_DATE,
    NO_NUMBER,
    SECONDS_IN_A_DAY,
    TIME_OF_DAY,
    WHITESPACE,
    WHOLE_WITH_ZEROS,
    numeric_marks,
)
from pipeline.components.data.table.columns import OUTLIER_RANGES, Column, Preprocessing
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Schema

STRING_OPSET = 20
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_HOUR, _MINUTE = r"([01]\d|2[0-3])", r"[0-5]\d"
_TIME = rf"{_HOUR}:{_MINUTE}(:{_MINUTE}(\.\d+)?)?( ?(Z|[+-]{_HOUR}(:?{_MINUTE})?))?"
# Only days and times that exist: the arithmetic below would read 2020-13-45 as some other day.
VALID_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)([T ]{_TIME})?"


def build(schema: Schema, opset: int) -> onnx.ModelProto:
    """Returns a model from a [batch] input for each raw column to float32 [batch, inputs].

    The output is named `inputs`, with underscores added while a raw column has that name, so read
    its name from `graph.output[0].name`. Inner names start with `table/` and never equal a
    column's. The model imports the `ai.onnx.ml` domain too. Text columns need opset 20.
    """
    preprocessing = Preprocessing.of(schema)
    columns, missing = preprocessing.encoded, preprocessing.notation.missing
    if opset < STRING_OPSET and any(column.kind != "number" for column in columns):
        raise UserError(f"Text and date columns need ONNX opset {STRING_OPSET} or later.")
    graph = _Graph({column.name for column in columns})
    texts = _cleaned(graph, [column.name for column in columns if column.kind != "number"], missing)
    parts = []
    for column in preprocessing.input_order:
        if column.kind == "category":
            parts.append(_category(graph, column, texts[column.name], missing))
        elif column.kind == "date":
            parts += _features(graph, column, *_days(graph, column, texts[column.name]))
        else:
            parts += _features(graph, column, *_numbers(graph, column, missing))
    output = graph.free_name("inputs")
    graph.nodes.append(helper.make_node("Concat", parts, [output], axis=1))
    body = helper.make_graph(
        graph.nodes,
        "table",
        [helper.make_tensor_value_info(c.name, _input_type(c), ["batch"]) for c in columns],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", *schema.input_shape])],
        graph.constants,
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(ML_DOMAIN, ML_OPSET)]
    return helper.make_model(
        body, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports)
    )


def _input_type(column: Column) -> int:
    if column.kind != "number":
        return TensorProto.STRING
    return TensorProto.DOUBLE if column.float64 else TensorProto.FLOAT


class _Graph:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def free_name(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node. A string input is a name, and anything else becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = self.free_name(f"table/{name or len(self.nodes)}")
        outputs = [output]
        if operator == "StringSplit":
            outputs.append(self.free_name(f"{output}/counts"))
        self.nodes.append(helper.make_node(operator, names, outputs, output, **attributes))
        return output

    def constant(self, value: Any) -> str:
        name = self.free_name(f"table/constant{len(self.constants)}")
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def look_up(self, text: str, codes: dict[str, int]) -> str:
        keys, values = list(codes), list(codes.values())
        attributes: dict[str, Any] = {"keys_strings": keys, "values_int64s": values}
        return self("LabelEncoder", text, domain=ML_DOMAIN, default_int64=0, **attributes)

    def split(self, text: str, delimiter: str, count: int) -> list[str]:
        """Splits each string into `count` fields, of which the missing ones are empty."""
        # An extra row with all the fields fixes the result's width.
        padded = self("Concat", text, [delimiter.join("x" * count)], axis=0)
        fields = self("StringSplit", padded, delimiter=delimiter, maxsplit=count - 1)
        fields = self("Slice", fields, [0], [-1])
        return [self("Gather", fields, index, axis=1) for index in range(count)]

    def trim(self, text: str) -> str:
        return self.split(text, "", 1)[0]

    def matches(self, text: str, pattern: str) -> str:
        return self("RegexFullMatch", text, pattern=pattern)

    def replace(self, text: str, pattern: str, replacement: Any) -> str:
        """Replaces the strings that match the pattern as a whole."""
        return self("Where", self.matches(text, pattern), replacement, text)

    def number(self, digits: str) -> str:
        return self("Cast", self("StringConcat", ["0"], digits), to=TensorProto.DOUBLE)

    def floor_divide(self, value: str, divisor: float) -> str:
        return self("Floor", self("Div", value, float(divisor)))

    def weighted_sum(self, *terms: tuple[str, float]) -> str:
        return self("Sum", *[self("Mul", value, float(weight)) for value, weight in terms])

    def as_input(self, value: str) -> str:
        return self("Unsqueeze", self("Cast", value, to=TensorProto.FLOAT), [1])


def _cleaned(graph: _Graph, names: list[str], missing: tuple[str, ...]) -> dict[str, str]:
    """Cleans the cells of all these columns at once, as `DistinctCells.categories` does."""
    if not names:
        return {}
    text = _trimmed(graph, graph("Concat", *names, axis=0))
    is_gap = graph("Cast", graph.look_up(text, dict.fromkeys(missing, 1)), to=TensorProto.BOOL)
    text = graph("Where", is_gap, [""], text)
    text = graph.replace(text, WHOLE_WITH_ZEROS, graph.split(text, ".", 2)[0])
    for flag in ("true", "false"):
        text = graph.replace(text, f"(?i){flag}", [flag])
    by_column = graph("Reshape", text, [len(names), -1])
    # ONNX Runtime's Gather would copy only the first string of each row, so these are slices.
    return {
        name: graph("Squeeze", graph("Slice", by_column, [index], [index + 1]), [0])
        for index, name in enumerate(names)
    }


def _trimmed(graph: _Graph, text: str) -> str:
    """ONNX trims only plain spaces, so a loop cuts off other whitespace while a cell has any."""

    def any_padded(within: _Graph, cells: str) -> str:
        is_padded = within.matches(cells, f"(?s)[{WHITESPACE}].*|.*[{WHITESPACE}]")
        count = within("ReduceSum", within("Cast", is_padded, to=TensorProto.INT64), keepdims=0)
        return within("Greater", count, 0)

    body = _Graph(graph.taken)
    turn, more, start = (body.free_name(f"table/{name}") for name in ("turn", "more", "start"))
    cells, end = start, "\uffff"  # Unicode keeps this character out of text.
    for space in WHITESPACE.replace(" ", ""):
        cells = body.replace(cells, f"(?s){space}.*", body.split(cells, space, 2)[1])
        ended = body("StringConcat", cells, [end])
        cells = body.replace(cells, f"(?s).*{space}", body.split(ended, space + end, 2)[0])
    cells = body.trim(cells)
    info, flag, strings = helper.make_tensor_value_info, TensorProto.BOOL, TensorProto.STRING
    inputs = [info(turn, TensorProto.INT64, []), info(more, flag, []), info(start, strings, [None])]
    outputs = [info(any_padded(body, cells), flag, []), info(cells, strings, [None])]
    step = helper.make_graph(body.nodes, "trim", inputs, outputs, body.constants)
    text = graph.trim(text)
    return graph("Loop", "", any_padded(graph, text), text, body=step)


def _category(graph: _Graph, column: Column, text: str, missing: tuple[str, ...]) -> str:
    codes = graph.look_up(text, column.codes(missing))
    if column.embedded:
        return graph.as_input(codes)
    one_hot = graph("Equal", graph("Unsqueeze", codes, [1]), np.arange(1, column.width + 1))
    return graph("Cast", one_hot, to=TensorProto.FLOAT)


def _numbers(graph: _Graph, column: Column, missing: tuple[str, ...]) -> tuple[str, str]:
    gaps = graph("Or", graph("IsNaN", column.name), graph("IsInf", column.name))
    for mark in numeric_marks(missing):
        value = mark if column.float64 else np.float32(mark)
        gaps = graph("Or", gaps, graph("Equal", column.name, value))
    return graph("Cast", column.name, to=TensorProto.DOUBLE), gaps


def _days(graph: _Graph, column: Column, text: str) -> tuple[str, str]:
    if column.date_format == TIME_OF_DAY:
        text = graph.replace(text, _TIME, graph("StringConcat", [f"{FIRST_DAY}T"], text))
    # Without `any_time`, training did not read a date that has a space before its zone.
    is_date = graph.matches(text, VALID_DATE if column.any_time else VALID_DATE.replace(" ?", ""))
    gaps = graph("Not", is_date)
    # ONNX cannot raise an error, but an index out of range does, and it names the node.
    no_date = f"{ISO_DATE}|(?i:{NO_NUMBER})" if column.lenient else NO_NUMBER
    is_mark = graph.matches(text, f"|{no_date}")
    odd = graph("Cast", graph("And", gaps, graph("Not", is_mark)), to=TensorProto.INT64)
    stand_in = graph("Gather", [FIRST_DAY], odd, name=f"{column.name} must be an ISO 8601 date")
    date, after_t = graph.split(graph("Where", is_date, text, stand_in), "T", 2)
    date, after_space = graph.split(date, " ", 2)
    clock, _ = graph.split(graph("StringConcat", after_t, after_space), "Z", 2)
    clock, east = graph.split(clock, "+", 2)
    clock, west = graph.split(clock, "-", 2)
    hour, minute, second = map(graph.number, graph.split(graph.trim(clock), ":", 3))
    seconds = graph.weighted_sum(
        (_civil_days(graph, *map(graph.number, graph.split(date, "-", 3))), SECONDS_IN_A_DAY),
        (hour, 3600),
        (minute, 60),
        (graph("Floor", second), 1),
        (_offset_minutes(graph, east), -60),
        (_offset_minutes(graph, west), 60),
    )
    return graph("Div", seconds, float(SECONDS_IN_A_DAY)), gaps


def _offset_minutes(graph: _Graph, offset: str) -> str:
    """Returns the minutes of a UTC offset that is written as 05, 0530, 05:30 or nothing."""
    digits = graph("StringConcat", *graph.split(offset, ":", 2))
    hhmm = graph.number(graph.replace(digits, r"\d\d", graph("StringConcat", digits, ["00"])))
    return graph.weighted_sum((hhmm, 1), (graph.floor_divide(hhmm, 100), -40))


def _civil_days(graph: _Graph, year: str, month: str, day: str) -> str:
    """Returns the days since 1970. Years are counted from March, which puts the leap day last."""
    months = graph("Sub", graph.weighted_sum((year, 12), (month, 1)), 3.0)
    year = graph.floor_divide(months, 12)
    month = graph.weighted_sum((months, 1), (year, -12))
    days = graph.weighted_sum(
        (year, 365),
        (graph.floor_divide(year, 4), 1),
        (graph.floor_divide(year, 100), -1),
        (graph.floor_divide(year, 400), 1),
        (graph.floor_divide(graph("Add", graph("Mul", month, 153.0), 2.0), 5), 1),
        (day, 1),
    )
    return graph("Sub", days, 719_469.0)


def _features(graph: _Graph, column: Column, values: str, gaps: str) -> list[str]:
    if column.knots:
        # Interpolation, as the sum of each segment's rise times the part of it that is passed.
        passed = graph("Sub", graph("Unsqueeze", values, [1]), column.knots[:-1])
        passed = graph("Clip", graph("Div", passed, np.diff(column.knots)), 0.0, 1.0)
        rise = graph("ReduceSum", graph("Mul", passed, np.diff(column.scores)), [1], keepdims=0)
        scaled = graph("Add", rise, column.scores[0])
    else:
        clipped = values
        if column.low is not None:
            least, most = column.limits(OUTLIER_RANGES)
            clipped = graph("Where", graph("Less", values, least), column.low, clipped)
            clipped = graph("Where", graph("Greater", values, most), column.high, clipped)
        scaled = graph("Div", graph("Sub", clipped, column.mean), column.scale)
    features = [graph("Cast", scaled, to=TensorProto.FLOAT)]
    for period in column.periods:
        turns = graph("Div", values, period)
        angle = graph("Mul", graph("Sub", turns, graph("Floor", turns)), 2 * np.pi)
        angle = graph("Cast", angle, to=TensorProto.FLOAT)
        features += [graph("Sin", angle), graph("Cos", angle)]
    features = [graph("Where", gaps, np.float32(0), feature) for feature in features]
    return [graph.as_input(feature) for feature in features + [gaps] * column.has_gaps]
