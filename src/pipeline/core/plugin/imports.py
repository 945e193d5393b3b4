"""Records which of the project's files this process has imported, and with what content.

A file may be edited at any moment, so the loader that compiles it records its bytes. The same
loader can be given pinned bytes, which it then imports in place of what is on the disk. Code that
this loader did not see, such as a notebook's, is identified by its bytecode.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import marshal
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import util
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pipeline.core.console import short_path, warn
from pipeline.core.files import PARTIAL_SUFFIX

ON_REQUEST = "<on request>"
"""The importer recorded for a plugin or a `_target_`, which only some runs of a process use."""
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")
_CHECKED_HASH = (0b11).to_bytes(4, "little")  # The flags of a .pyc file, from PEP 552.
_OWN_PACKAGE = Path(__file__).parents[2]
_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        _OWN_PACKAGE,
        _OWN_PACKAGE.with_name("hydra_plugins") / "pipeline_sweep",
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
    )
)


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes | None
    """The imported bytes, or None if the file was edited before they could be recorded."""
    importer: str | None = None
    """The project's module that imported this one, or ON_REQUEST."""


@dataclass(frozen=True)
class PinnedSources:
    """The bytes to import, even if the files have since been edited or deleted."""

    files: dict[Path, bytes]
    plugins: tuple[tuple[Path, bytes], ...]
    """The files of the plugins/ folder, with their content."""


class _Watcher:
    """An entry of sys.meta_path, which hands the project's files to `_Loader`."""

    def __init__(self) -> None:
        self.project = Path()
        self.sources: dict[str, Source] = {}
        self.importers: list[str] = []
        self.pins: PinnedSources | None = None
        self.seen_modules: set[str] = set()
        self.library_modules: set[str] = set()
        """These belong to no project, so another project need not look at them again."""
        self.module_count = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        origin = spec.origin if spec else None
        if origin and _is_library(origin):
            return spec
        if self.pins:
            pinned = _pinned_spec(self.pins, name, sys.path if path is None else path, spec)
            if pinned:
                return pinned
        if spec and origin and type(spec.loader) is SourceFileLoader and self.locate(origin):
            spec.loader = _Loader(name, origin)
        return spec

    def locate(self, file: str) -> Path | None:
        """Returns the file's path if it is a source file of the project."""
        if _is_library(file) or not file.endswith(".py"):
            return None
        # The project may be on sys.path by way of a link, and may hold links to elsewhere.
        paths = map(Path, (os.path.normpath(file), os.path.realpath(file)))
        return next((path for path in paths if path.is_relative_to(self.project)), None)


_watcher = _Watcher()


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        path = _watcher.locate(self.path) or Path(self.path)
        self._content = _watcher.pins.files.get(path) if _watcher.pins else None
        if self._content is None:
            self._content = self.get_data(self.path)
        else:  # Tracebacks and TorchScript must read the same lines.
            lines = util.decode_source(self._content).splitlines(keepends=True)
            linecache.cache[self.path] = (len(self._content), None, lines, self.path)
        importer = _watcher.importers[-1] if _watcher.importers else None
        _watcher.sources[self.name] = Source(path, self._content, importer)
        with imported_by(self.name):
            exec(self._compile(self._content), vars(module))

    def _compile(self, content: bytes) -> CodeType:
        """Caches bytecode by content. Python's cache uses size and time, and can miss an edit."""
        cache = util.cache_from_source(self.path)
        header = util.MAGIC_NUMBER + _CHECKED_HASH + util.source_hash(content)
        with suppress(OSError, EOFError, ValueError):
            cached = self.get_data(cache)
            if cached.startswith(header):
                code: CodeType = marshal.loads(cached[len(header) :])
                if code.co_filename == self.path:
                    return code
        code = compile(content, self.path, "exec", dont_inherit=True)
        if not sys.dont_write_bytecode and Path(self.path).exists():
            self.set_data(cache, header + marshal.dumps(code))
        else:
            drop_unchecked_bytecode(Path(self.path))
        return code


def drop_unchecked_bytecode(source: Path) -> None:
    """Deletes bytecode that a spawned worker would check only by its source's size and time."""
    cache = Path(util.cache_from_source(source))
    with suppress(OSError):
        if cache.read_bytes()[4:8] != _CHECKED_HASH:
            cache.unlink()


def watch(project: Path) -> None:
    """Starts to record the bytes of each file that is imported from this folder."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _watcher)
    if project != _watcher.project:
        _watcher.project, _watcher.module_count = project, 0
        _watcher.seen_modules = _watcher.library_modules & sys.modules.keys()


@contextmanager
def imported_by(importer: str) -> Iterator[None]:
    _watcher.importers.append(importer)
    try:
        yield
    finally:
        _watcher.importers.pop()


def imported(project: Path) -> dict[str, Source]:
    """Returns the project's files that this process has imported, by module name."""
    watch(project)
    if len(sys.modules) != _watcher.module_count:
        _watcher.module_count = len(sys.modules)
        for name in sys.modules.keys() - _watcher.seen_modules:
            _watcher.seen_modules.add(name)
            _record_unwatched(name)
    return {
        name: source
        for name, source in _watcher.sources.items()
        if name in sys.modules and source.path.is_relative_to(project)
    }


def _record_unwatched(name: str) -> None:
    """Records a module that was imported before `watch`, or by another loader."""
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return
    members = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
    file = members.get("__file__")
    if not isinstance(file, str) or isinstance(members.get("__loader__"), _Loader):
        return
    if _is_library(file):
        return _watcher.library_modules.add(name)
    path = _watcher.locate(file)
    if path is None or not Path(file).is_absolute() or not path.is_file():
        return
    content = path.read_bytes()
    is_plain = type(members.get("__loader__")) is SourceFileLoader
    if is_plain and not _matches_source(members, file, content):
        warn(
            f"{short_path(path)} has been edited since this process imported it, so no copy of "
            "the code that runs can be kept. Reload the module, or restart."
        )
        _watcher.sources[name] = Source(path, None)
    else:
        _watcher.sources[name] = Source(path, content)


def _is_library(file: str) -> bool:
    is_installed = f"{os.sep}site-packages{os.sep}" in file or "dist-packages" in file
    # An export's own reader is imported from its staging folder, to check the export.
    is_staged = f"{PARTIAL_SUFFIX}{os.sep}" in file
    return is_installed or is_staged or file.startswith(_LIBRARY_FOLDERS)


def current_pins() -> PinnedSources | None:
    return _watcher.pins


def set_pins(pins: PinnedSources | None) -> None:
    _watcher.pins = pins


@contextmanager
def pinned(pins: PinnedSources) -> Iterator[None]:
    """Makes the block, and each fork that it starts, import the pinned bytes."""
    outer, _watcher.pins = _watcher.pins, pins
    try:
        yield
    finally:
        _watcher.pins = outer
        for path in () if pins is outer else pins.files:
            linecache.cache.pop(str(path), None)


def with_pins(work: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wraps work for a fresh interpreter, so that it imports the same bytes as this one."""
    return functools.partial(_call_pinned, _watcher.pins, work)


def _call_pinned(
    pins: PinnedSources | None, work: Callable[[Any], object], argument: Any
) -> object:
    set_pins(pins)
    return work(argument)


def forget(project: Path, paths: Iterable[Path]) -> None:
    """Unloads these files' modules, so that the next import reads them again."""
    unwanted = set(paths)
    for name, source in imported(project).items():
        if source.path in unwanted and name != "__main__":
            del sys.modules[name]


def read_source(path: Path) -> bytes | None:
    """Returns the bytes that an import of the file would get now, or None if there are none."""
    if _watcher.pins and path in _watcher.pins.files:
        return _watcher.pins.files[path]
    return path.read_bytes() if path.is_file() else None


def pin_reachable(project: Path, names: Iterable[str]) -> None:
    """Adds to the pins each file that may be imported. Pinning an unused file does no harm."""
    assert _watcher.pins
    _watcher.pins.files.update(reachable_files(project, names, _watcher.pins.files))
    for path in _watcher.pins.files:
        drop_unchecked_bytecode(path)


def reachable_files(
    project: Path, names: Iterable[str], known: Mapping[Path, bytes]
) -> dict[Path, bytes]:
    """Returns the known files, and those that they or these dotted names may import.

    It reads import statements and imports nothing.
    """
    files = dict(known)
    on_path = {Path(entry).absolute() for entry in sys.path if not _is_library(f"{entry}{os.sep}")}
    roots = [folder for folder in on_path | {project} if folder.is_relative_to(project)]
    wanted = {(root, name) for root in roots for name in names_in(names)}
    for path, content in files.items():
        wanted |= _imports_of(path, content, roots)
    while wanted:
        folder, name = wanted.pop()
        for part in name.split("."):
            folder /= part
            for path in (folder / "__init__.py", folder.with_suffix(".py")):
                with suppress(OSError):
                    if path not in files and not _is_library(str(path)):
                        files[path] = path.read_bytes()
                        wanted |= _imports_of(path, files[path], roots)
    return files


def names_in(values: Iterable[object]) -> set[str]:
    return {value for value in values if isinstance(value, str) and _DOTTED_NAME.fullmatch(value)}


def _imports_of(path: Path, content: bytes, roots: list[Path]) -> set[tuple[Path, str]]:
    """Returns each dotted name that the file may import, with a folder to look for it in."""
    found: set[tuple[Path, str]] = set()
    with suppress(SyntaxError, ValueError):  # Importing it will report that.
        for node in ast.walk(ast.parse(content)):
            folders, names = roots, []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                folders = list(path.parents[node.level - 1 : node.level]) if node.level else roots
                names = [f"{node.module or ''}.{alias.name}".strip(".*") for alias in node.names]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names = [node.value]  # It may be given to importlib.
            found |= {(folder, name) for folder in folders for name in names_in(names)}
    return found


def _pinned_spec(
    pins: PinnedSources, name: str, search_path: Sequence[str], on_disk: ModuleSpec | None
) -> ModuleSpec | None:
    """Finds a pinned module, whose file or whole folder may be gone."""
    places = [Path(entry, name.rpartition(".")[2]).absolute() for entry in search_path]
    for place in places:
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file in pins.files:
                return util.spec_from_file_location(name, file, loader=_Loader(name, str(file)))
    folders = {folder for file in pins.files for folder in file.parents}
    portions = [str(place) for place in places if place in folders]
    if portions and on_disk is None:
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = portions
        return namespace
    if on_disk and on_disk.origin is None and on_disk.submodule_search_locations is not None:
        # A namespace package may have been found only in a copy of the pinned files.
        found = on_disk.submodule_search_locations
        on_disk.submodule_search_locations = list(dict.fromkeys([*portions, *found]))
    return None


def _matches_source(members: Mapping[str, Any], file: str, content: bytes) -> bool:
    """Returns whether a module's live functions and methods are those that this source defines."""
    try:
        module = compile(content, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    defined = {_describe_code(code) for code in _with_nested(module)}
    live = [function.__code__ for member in members.values() for function in _functions(member)]
    return all(_describe_code(code) in defined for code in live if code.co_filename == file)


def definition_digest(definition: object) -> str:
    """Hashes a notebook's class or function, with the notebook's others that it refers to."""
    descriptions: set[str] = set()
    waiting, seen = [definition], set()
    while waiting:
        current = waiting.pop()
        is_own = isinstance(current, type | FunctionType) and current.__module__ == "__main__"
        if not is_own or id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, type):
            waiting += [*current.__bases__, *_functions(current)]
        elif isinstance(current, FunctionType):
            names = [name for code in _with_nested(current.__code__) for name in code.co_names]
            used = [current.__globals__.get(name) for name in names]
            values = [*used, *(current.__defaults__ or ())]
            constants = [value for value in values if type(value) in (bool, int, float, str)]
            descriptions.add(f"{_describe_code(current.__code__)} {constants}")
            waiting += used
    return hashlib.sha256(repr(sorted(descriptions)).encode()).hexdigest()


def _functions(member: object) -> Iterator[FunctionType]:
    """Yields the function itself, or a class's methods, without their decorators."""
    candidates: list[Any] = [*vars(member).values()] if issubclass(type(member), type) else [member]
    for candidate in candidates:
        if type(candidate) in (FunctionType, staticmethod, classmethod):
            function = inspect.unwrap(candidate)
            if isinstance(function, FunctionType):
                yield function


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _describe_code(value: object) -> str:
    """Returns text that identifies the code, whatever its file and line numbers are."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_describe_code(c) for c in value.co_consts]))
    if isinstance(value, frozenset):  # Its order differs between processes.
        return repr(sorted(map(repr, value)))
    return repr(value)
