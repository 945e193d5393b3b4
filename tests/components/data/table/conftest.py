import pytest
from tables import write


@pytest.fixture
def table(tmp_path):
    def save(file="t.csv", **columns):
        cells = zip(*columns.values(), strict=True)
        return write(tmp_path / file, [dict(zip(columns, row, strict=True)) for row in cells])

    return save
