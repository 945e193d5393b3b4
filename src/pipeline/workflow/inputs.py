"""Turns the trace of a stage into the inputs of its record."""

import ast
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.core.files import PARTIAL_SUFFIX
from pipeline.store import trace
from pipeline.store.trace import ABSENT, EDITED, Kind
from pipeline.workflow.states import States, path_name, providers

Seen = Mapping[tuple[Kind, str], str]
_OWN_PACKAGES = trace.spellings(Path(__file__).parents[1])


def written_names(seen: Seen) -> set[str]:
    return {path_name(path) for kind, path in seen if kind == "wrote"}


def traced_inputs(
    seen: Seen, states: States, folder: Path, began_ns: int, with_configs: bool, with_listed: bool
) -> dict[str, str]:
    """Returns the state in which the stage found each input, or EDITED if that is now unknown."""
    own = trace.spellings(folder)
    stamps: dict[str, str] = {}
    inputs: dict[str, str] = {}
    written: set[str] = set()
    for (kind, path), state in seen.items():
        if kind == "wrote":
            written.add(path)
        elif kind == "input":
            inputs[path] = state or states.of(path)
        elif (path + os.sep).startswith(own) or path in written:
            continue
        elif kind == "listed":
            if not _is_scratch(path):
                inputs[path_name(path, "listing")] = state
        elif kind in ("read", "code") or (kind == "config" and with_configs):
            stamps.setdefault(path, state)
    for (kind, path), state in seen.items():
        # The kernel also reports a file that is opened to be written.
        if kind == "opened" and path not in written:
            stamps.setdefault(path, state)
    for path, before in list(stamps.items()):
        is_own_cache = before == ABSENT and ("wrote", path) in seen
        # A compiled library writes a temporary file unseen, and Python then reads it.
        was_temporary = trace.changed_at_ns(before) >= began_ns and _is_scratch(path)
        if is_own_cache or was_temporary or before == "no file":
            del stamps[path]
    code = [path for kind, path in seen if kind == "code"]
    code = [path for path in code if not path.startswith((*_OWN_PACKAGES, *own))]
    for path in _listed_files(seen, own) if with_listed else ():
        stamps.setdefault(path, trace.stamp_unless_newer(path, began_ns))
    names = ["python", *map(path_name, stamps), *_packages(seen, code), *_imported_names(code)]
    inputs |= states.of_all(names)
    # The dates are looked at after the content, so that no edit can slip in between.
    return inputs | {path_name(p): EDITED for p, old in stamps.items() if trace.stamp(p) != old}


def _listed_files(seen: Seen, own: tuple[str, ...]) -> list[str]:
    """Returns the files in the folders that were listed, which a worker or Arrow reads unseen.

    The project's top folder holds too much else, and libraries list folders outside it.
    """
    project = trace.spellings(Path.cwd())
    folders = [path for kind, path in seen if kind == "listed" and path.startswith(project)]
    files = (
        str(file) for folder in folders for file in Path(folder).glob("[!.]*") if file.is_file()
    )
    return [file for file in files if not file.startswith(own) and ("wrote", file) not in seen]


def _is_scratch(path: str) -> bool:
    is_temporary = path.startswith((*trace.spellings(tempfile.gettempdir()), "/dev/shm/"))
    # An export is tried out, with its code, in the folder in which it is put together.
    is_staged = any(folder.name.endswith(PARTIAL_SUFFIX) for folder in Path(path).parents)
    is_outside = not Path(path).is_relative_to(Path.cwd())
    return (is_staged or (is_temporary and is_outside)) and not os.path.lexists(path)


def _packages(seen: Seen, code: Iterable[str]) -> Iterator[str]:
    """Yields the distributions in use. An installed module that has none counts by its files."""
    installed = {name for kind, name in seen if kind == "package"}
    editable = {name for path in code for name in _top_level_names(path)}
    found = providers(installed | editable)
    yield from sorted({f"package {name}" for names in found.values() for name in names})
    yield from (f"module {name}" for name in sorted(editable))
    for name in sorted(installed - found.keys()):
        for entry in sys.path:
            places = [Path(entry, name), Path(entry, f"{name}.py")]
            yield from (path_name(place) for place in places if entry and place.exists())


def _top_level_names(file: str) -> Iterator[str]:
    """Yields the name under which a file outside the project is imported."""
    for entry in filter(None, sys.path):
        if Path(file).is_relative_to(entry) and not Path(file).is_relative_to(Path.cwd()):
            name = Path(file).relative_to(entry).parts[0].removesuffix(".py")
            if name in sys.modules:
                yield name


def _imported_names(code: Iterable[str]) -> list[str]:
    """Returns the project's modules and their imports, which may later be found elsewhere."""
    names = set()
    for file in map(Path, code):
        if file.is_relative_to(Path.cwd()):
            names.add(file.relative_to(Path.cwd()).parts[0])
            with suppress(OSError, SyntaxError, ValueError):
                for node in ast.walk(ast.parse(file.read_bytes())):
                    if isinstance(node, ast.Import):
                        names.update(alias.name for alias in node.names)
                    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                        names.add(node.module)
    tops = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"", "__main__"}
    return [f"module {name}" for name in sorted(tops)]
