"""Records a run's code: copies of the project's files that it imported, and their digests.

`snapshot` says what this process has imported, `keep_code` adds that to a run, and `changed_files`
says which of a run's files would now be imported as other code.
"""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from pipeline.core.errors import UserError
from pipeline.core.plugin import imports
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.imports import PinnedSources, Source, definition_digest
from pipeline.core.plugin.registry import KINDS, NOTEBOOK, discover, is_plugin_file, plugin_files
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result

FOLDER = "code"
REPLACED = ".replaced"
"""This folder in code/ keeps each version that a resume replaced, under its digest."""
UNKNOWN = "unknown"
"""This stands for the digest of a file whose imported bytes were never seen."""
SHORT = 8
_FIELDS = {"keeps_code", "code", "unused_code", "code_changes"}

Digests = dict[str, str]
"""SHA-256 digests, by the file's path within the project."""


def snapshot() -> dict[str, bytes | None]:
    """Returns the bytes of each file of the project that this process has imported."""
    project = Path.cwd()
    sources = imports.imported(project).values()
    return {source.path.relative_to(project).as_posix(): source.content for source in sources}


def digest(content: bytes | None) -> str:
    return UNKNOWN if content is None else hashlib.sha256(content).hexdigest()


def update_code(folder: RunFolder, config: Config) -> None:
    """Adds what has been imported since the run's record was last written."""
    result = folder.read_result()
    with folder.inventory.recording():  # A rank's process does not own the folder.
        if keep_code(folder, config, result):
            folder.update(**result.model_dump(include=_FIELDS))


def keep_code(folder: RunFolder, config: Config, result: Result) -> bool:
    """Copies new files to code/ and notes them in `result`. Returns whether there were any.

    A file that differs from its record was edited before a resume, and is noted as a change at
    `result.steps`. The caller must own the folder, so that the copies are listed as the run's.
    """
    result.keeps_code = True
    contents = snapshot()
    digests = {file: digest(content) for file, content in contents.items()}
    digests |= _notebook_digests(config)
    new = {file: found for file, found in digests.items() if result.code.get(file) != found}
    if not new:
        return False
    for file, found in new.items():
        copy, content = folder.path / FOLDER / file, contents.get(file)
        if file in result.code:
            old = result.code[file]
            change = {"file": file, "old": old, "new": found, "step": result.steps}
            result.code_changes.append(change)
            earlier = _read_copy(folder, file, old)
            if earlier is not None:
                _write_copy(_replaced_copy(folder, file, old), earlier)
        if content is not None:
            _write_copy(copy, content)
    used = result.used_code.keys() | used_files(config.as_dict())
    result.code = dict(sorted((result.code | digests).items()))
    result.unused_code = sorted(
        file for file in result.code if file not in used and not _is_definition(file)
    )
    return True


def _write_copy(copy: Path, content: bytes) -> None:
    """Writes without the cost of an atomic rename, since a copy is verified when it is read."""
    if not copy.parent.is_dir():  # Even a needless mkdir would cost a call of the audit hook.
        copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)


def _replaced_copy(folder: RunFolder, file: str, recorded: str) -> Path:
    return folder.path / FOLDER / REPLACED / recorded[:SHORT] / file


def _read_copy(folder: RunFolder, file: str, recorded: str) -> bytes | None:
    """Returns the run's copy of a file, or None if the copy is gone or has been edited."""
    for copy in (folder.path / FOLDER / file, _replaced_copy(folder, file, recorded)):
        content = copy.read_bytes() if copy.is_file() else None
        if content is not None and digest(content) == recorded:
            return content
    return None


def used_files(settings: object) -> set[str]:
    """Returns the imported files that can take part in a run with these settings.

    A process imports every plugin, and a sweep's process imports every trial's `_target_`. Such a
    file counts as unused only if the settings name none of its components, and neither they nor any
    file in use mentions the module.
    """
    project = Path.cwd()
    unused = imports.imported(project)
    unused.pop(NOTEBOOK, None)  # A script counts by the definitions that the settings name.
    components = _components_by_plugin() if unused else {}
    text = " ".join(map(str, _leaves(settings)))
    words = set(re.findall(rb"\w+", text.encode(errors="replace")))
    used: dict[str, Source] = {}

    def is_used(module: str, source: Source) -> bool:
        if source.importer is None or source.importer in used:
            return True
        if module.rpartition(".")[2].encode() in words:
            return True
        if any(name.startswith(f"{module}.") for name in used):
            return True
        if module not in components:
            return False
        # A plugin without components of its own acts on every run.
        return not components[module] or any(name in text for name in components[module])

    # A file that turns out to be in use may mention others, so this repeats until none is found.
    while unused:
        found = [module for module, source in unused.items() if is_used(module, source)]
        if not found:
            break
        used |= {module: unused.pop(module) for module in found}
        if unused:
            words.update(*(_words(used[module].content or b"") for module in found))
    return {source.path.relative_to(project).as_posix() for source in used.values()}


@functools.cache
def _words(content: bytes) -> frozenset[bytes]:
    return frozenset(re.findall(rb"\w+", content))


def general_plugins() -> list[str]:
    """Returns the plugin modules that act on every run, whatever its settings choose."""
    return sorted(module for module, names in _components_by_plugin().items() if not names)


def _components_by_plugin() -> dict[str, list[str]]:
    """Returns the names of each plugin module's components, or [] if it acts on every run."""
    manager, found = discover().manager, {}
    for plugin in manager.get_plugins():
        if isinstance(plugin, ModuleType) and not plugin.__name__.startswith("pipeline."):
            hooks = [hook.name for hook in manager.get_hookcallers(plugin) or ()]
            offer = getattr(plugin, "pipeline_components", dict)
            specs: dict[str, Any] = offer() if hooks == ["pipeline_components"] else {}
            is_optional = all(spec.kind in KINDS for spec in specs.values())
            found[plugin.__name__] = list(specs) if is_optional else []
    return found


def _leaves(settings: object) -> Iterator[object]:
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _leaves(value)
    else:
        yield settings


def _notebook_digests(config: Config) -> Digests:
    """Returns digests of the bytecode of classes such as `__main__.Net`, which have no file."""
    names = {f"{type(spec).__module__}.{type(spec).__name__}" for _, spec in config.specs()}
    for _, spec in config.specs():
        values = {**vars(spec), **(spec.model_extra or {})}
        names.update(value for value in _leaves(values) if isinstance(value, str))
    digests = {name: _definition_digest(name) for name in filter(_is_definition, names)}
    return {name: found for name, found in digests.items() if found}


def _is_definition(name: str) -> bool:
    return name.startswith(f"{NOTEBOOK}.") and not name.endswith(".py")


def _definition_digest(name: str) -> str | None:
    components = [found for kind in discover().components.values() for found in kind.values()]
    specs = {found.spec.__name__: found.spec for found in components if found.origin == NOTEBOOK}
    definition = (vars(sys.modules[NOTEBOOK]) | specs).get(name.split(".")[1])
    return None if definition is None else definition_digest(definition)


def changed_files(folder: RunFolder, recorded: Mapping[str, str]) -> list[str]:
    """Returns the run's files that are now gone or hold other code. Comments do not count."""
    changed = []
    for file, old in recorded.items():
        if _is_definition(file):
            is_same = _definition_digest(file) in (old, None)
        else:
            content = imports.read_source(Path.cwd() / file)
            is_same = content is not None and (
                digest(content) == old or _logic_digest(content) == version_of(folder, file, old)
            )
        if not is_same:
            changed.append(file)
    return changed


def only_adds(folder: RunFolder, file: str, recorded: str) -> bool:
    """Returns whether the file has only gained imports, functions, classes and methods."""
    old, new = _read_copy(folder, file, recorded), imports.read_source(Path.cwd() / file)
    return old is not None and new is not None and _extends(ast.parse(new), ast.parse(old))


def _extends(new: ast.Module | ast.ClassDef, old: ast.Module | ast.ClassDef) -> bool:
    def name(statement: ast.stmt) -> str:
        return getattr(statement, "name", None) or ast.dump(statement)

    known = set(map(name, old.body))
    additions = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    kept = [part for part in new.body if name(part) in known or not isinstance(part, additions)]
    if len(kept) != len(old.body):
        return False
    for now, before in zip(kept, old.body, strict=True):
        if isinstance(now, ast.ClassDef) and isinstance(before, ast.ClassDef):
            if not _extends(now, before):
                return False
            now.body = before.body
        if ast.dump(now) != ast.dump(before):
            return False
    return True


def version_of(folder: RunFolder, file: str, recorded: str) -> str:
    """Returns a digest of the run's copy that ignores comments, docstrings and layout."""
    content = _read_copy(folder, file, recorded)
    return recorded if content is None else _logic_digest(content)


@functools.cache
def _logic_digest(content: bytes) -> str:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):
        return digest(content)
    for node in ast.walk(tree):
        has_docstring = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        if isinstance(node, has_docstring) and ast.get_docstring(node) is not None:
            del node.body[0]
    return digest(ast.dump(tree).encode())


@contextmanager
def pinned_code() -> Iterator[PinnedSources]:
    """Makes the block and its child processes keep the code that has been imported so far."""
    pins = imports.current_pins()
    if pins is None:
        project = Path.cwd()
        files = {project / file: data for file, data in snapshot().items() if data is not None}
        plugins = tuple((path, files.get(path, data)) for path, data in plugin_files(project))
        pins = PinnedSources(dict(plugins) | files, plugins)
    with imports.pinned(pins):
        yield pins


def pin_code_of(configs: Iterable[Config]) -> None:
    """Adds to the pins every file that runs with these configs may come to import."""
    names = {name for config in configs for name in imports.names_in(_leaves(config.as_dict()))}
    imports.pin_reachable(Path.cwd(), names)


@contextmanager
def stored_code(folder: RunFolder) -> Iterator[None]:
    """Makes the block import the run's copies. Any other file is imported as it is today."""
    project, files = Path.cwd(), _stored_files(folder)
    pinned = {project / file: content for file, content in files.items()}
    plugins = tuple(item for item in sorted(pinned.items()) if is_plugin_file(project, item[0]))
    with TemporaryDirectory() as scratch, imports.pinned(PinnedSources(pinned, plugins)):
        # A DataLoader's workers may be fresh interpreters, which get only sys.path from this one.
        for file, content in files.items():
            _write_copy(Path(scratch, file), content)
        sys.path[:0] = [scratch, str(project)]
        modules = pinned.keys() - dict(plugins).keys()  # `discover` reloads the plugins itself.
        imports.forget(project, modules)
        try:
            yield
        finally:
            imports.forget(project, modules)
            sys.path.remove(scratch)
            sys.path.remove(str(project))


def _stored_files(folder: RunFolder) -> dict[str, bytes]:
    result, files = folder.read_result(), {}
    if not result.keeps_code:
        raise UserError(f"{folder} kept no copy of its code. Leave out --stored-code.")
    for file, recorded in result.code.items():
        is_inside = not Path(file).is_absolute() and ".." not in Path(file).parts
        content = _read_copy(folder, file, recorded) if is_inside else None
        if content is None:
            raise UserError(
                f"{folder} has no true copy of {file} in {FOLDER}/: it has been edited or "
                "removed, or was never kept. Leave out --stored-code to train with today's code."
            )
        files[file] = content
    return files
