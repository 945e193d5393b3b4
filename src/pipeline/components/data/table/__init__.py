"""Reads tables as people save them, and encodes their rows as one float32 matrix.

Start reading at `load.py`. `reader.py` picks a file's format, whose reader is in `formats.py` or
`delimited.py`. `form.py` is not about files: it describes a row as the model's input.

To read another format, subclass `TableFile` in `formats.py` with `read_header` and `pieces`, and
with `types` if its cells are not all text. In `reader.py`, add its suffix to `FORMATS` and take it
out of `OTHER_FORMATS`, which refuses it otherwise. `_open_file` there also passes on zip files,
which the reader must open or have refused. Name the format in that file's messages, in the
docstring in `specs.py` and in docs/data.md.
"""
