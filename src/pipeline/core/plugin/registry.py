"""Finds the plugins: built-ins, entry points, the project's plugins/ folder and a notebook's."""

import functools
import glob
import importlib
import importlib.metadata
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pluggy

from pipeline.core.console import warn
from pipeline.core.errors import UserError, suggest
from pipeline.core.machine import is_command
from pipeline.core.plugin import hooks, imports

KINDS = (
    *("data", "model", "trainer", "optimizer", "modifier", "scheduler"),
    *("monitor", "eval", "exporter"),
)
"""The kinds of plugin that are config groups."""
SCHEMA_KINDS = ("task", "form")
"""The kinds of plugin that a schema names."""
BUILT_IN = "built-in"
NOTEBOOK = "__main__"
# Built-in plugins are found by file name. The package's other files may import torch.
BUILT_IN_FILES = (
    "components/**/*specs.py",
    "api/online/specs.py",
    "components/data/**/*form.py",
    "components/tasks/[!_]*.py",
)
# These plugins are in our repository, but are installed separately.
SEPARATE_PACKAGES = {
    ("trainer", "sdca"): "sdca",
    ("model", "huggingface"): "huggingface",
    ("exporter", "huggingface"): "huggingface",
}
FOLDER_PACKAGE = "pipeline_project_plugins"
PACKAGE_FILE = "pyproject.toml"


def module_name(plugin: str) -> str:
    return plugin.lower().replace("-", "_")


@dataclass(frozen=True)
class Component:
    spec: type[Any]
    """A Spec, a Task or a Form."""
    origin: str
    """`built-in`, a distribution with its version, or a file under plugins/."""


class Registry:
    def __init__(self, project: Path) -> None:
        self.project = project
        self.components: dict[str, dict[str, Component]] = {
            kind: {} for kind in KINDS + SCHEMA_KINDS
        }
        self.failures: dict[str, str] = {}
        self.manager = pluggy.PluginManager(hooks.PROJECT_NAME)
        self.manager.add_hookspecs(hooks)

    def find(self, kind: str, name: str) -> Component:
        if name in self.components[kind]:
            return self.components[kind][name]
        raise UserError(self.explain_unknown(kind, name, list(self.components[kind])))

    def explain_unknown(self, kind: str, name: str, choices: list[str]) -> str:
        package = f"plugins/{module_name(name)}"
        folder = SEPARATE_PACKAGES.get((kind, name))
        if folder:
            command = f"pip install ./plugins/{folder}, in a clone of the project"
            lines = [f"{kind}={name} is a separate package. Install it with: {command}."]
        elif (self.project / package / PACKAGE_FILE).is_file():
            lines = [f"{kind}: there is no '{name}'. Install its package: pip install -e {package}"]
        else:
            lines = [f"{kind}: there is no '{name}'. {suggest(name, choices)}"]
        lines += [f"The plugin {origin} did not load: {e}" for origin, e in self.failures.items()]
        return "\n".join(lines)

    def add(self, origin: str, load: Callable[[], object]) -> None:
        plugin = None
        try:
            with imports.imported_by(imports.ON_REQUEST):
                plugin = load()
            if self.manager.is_registered(plugin):
                return
            others = self.manager.get_plugins()
            self.manager.register(plugin, f"{origin} #{len(others)}")
            self.manager.check_pending()  # This refuses a misspelt hook.
            own_hook = self.manager.subset_hook_caller("pipeline_components", others)
            specs = [item for found in own_hook() for item in _checked_specs(found)]
        except (Exception, SystemExit) as error:  # A broken plugin must not harm the others.
            if plugin is not None and self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            self.failures[origin] = _describe_error(error)
            warn(f"the plugin {origin} did not load: {self.failures[origin]}")
            return
        for name, spec in specs:
            first = self.components[spec.kind].get(name)
            if first:
                raise UserError(
                    f"Two plugins are named {spec.kind}={name}: {first.origin} and {origin}. "
                    "Rename or remove one."
                )
            self.components[spec.kind][name] = Component(spec, origin)


@contextmanager
def project_on_path() -> Iterator[None]:
    """Lets the block import the project's own modules."""
    imports.watch(Path.cwd())
    project = str(Path.cwd())
    is_added = project not in sys.path
    if is_added:
        sys.path.insert(0, project)
    try:
        yield
    finally:
        if is_added and project in sys.path and not is_command():
            sys.path.remove(project)


@project_on_path()
def discover() -> Registry:
    """Returns the current folder's plugins. They are loaded again only after a file has changed."""
    project = Path.cwd()
    files = plugin_files(project)
    own_file = getattr(sys.modules["__main__"], "__file__", None)
    is_plugin = own_file and Path(own_file).absolute() in dict(files)
    main_hooks = {} if is_plugin else notebook_hooks()
    # A notebook cell may redefine a spec but not the hook, so the specs are in the cache's key.
    specs = main_hooks.get("pipeline_components", dict)()
    versions = tuple(specs.items()) if isinstance(specs, dict) else ()
    return _discover(project, files, tuple(main_hooks.items()), versions)


def forget_plugins() -> None:
    """Makes `discover` load the plugins again, along with the modules that they import."""
    _discover.cache_clear()


def plugin_files(project: Path) -> tuple[tuple[Path, bytes], ...]:
    """Returns the files of plugins/ with their content, as pinned if a run is under way."""
    pins = imports.current_pins()
    if pins:
        return pins.plugins
    return tuple((file, file.read_bytes()) for file in _python_files(project / "plugins"))


def is_plugin_file(project: Path, file: Path) -> bool:
    """Returns whether the file is in plugins/, and not in a separately installed package there."""
    folder = project / "plugins"
    within = [parent for parent in file.parents if folder in parent.parents]
    return folder in file.parents and not any((inner / PACKAGE_FILE).exists() for inner in within)


def notebook_hooks() -> dict[str, Any]:
    """Returns the hooks that the running notebook or script defines."""
    found = vars(sys.modules["__main__"]).items()
    mark = f"{hooks.PROJECT_NAME}_impl"
    return {name: f for name, f in found if inspect.isfunction(f) and hasattr(f, mark)}


@functools.lru_cache(maxsize=1)
def _discover(
    project: Path,
    files: tuple[tuple[Path, bytes], ...],
    main_hooks: tuple[tuple[str, Any], ...],
    _versions: object,
) -> Registry:
    registry = Registry(project)
    for module in _built_in_modules():
        registry.add(BUILT_IN, functools.partial(importlib.import_module, module))
    for origin, entry in _entry_points(_declarations()):
        registry.add(origin, entry.load)
    _reset_folder_package(project / "plugins")
    for file, _ in files:
        parts = file.relative_to(project / "plugins").with_suffix("").parts
        if file.stem == "__init__" or not file.stem.startswith(("_", "test_", "conftest")):
            module = ".".join([FOLDER_PACKAGE, *parts]).removesuffix(".__init__")
            origin = file.relative_to(project).as_posix()
            registry.add(origin, functools.partial(_import_uncached, module))
    if main_hooks:
        registry.add(NOTEBOOK, lambda: type("Hooks", (), dict(main_hooks)))
    return registry


@functools.cache
def _built_in_modules() -> list[str]:
    package = Path(__file__).parents[2]
    files = sorted(file for pattern in BUILT_IN_FILES for file in package.glob(pattern))
    return [".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files]


def _declarations() -> tuple[tuple[str, int], ...]:
    """Returns each file in which a distribution declares entry points, with its time."""
    patterns = (f"{glob.escape(str(entry or '.'))}/*-info/entry_points.txt" for entry in sys.path)
    files = (file for pattern in patterns for file in glob.glob(pattern))  # noqa: PTH207
    return tuple((file, Path(file).stat().st_ctime_ns) for file in files)


@functools.lru_cache(maxsize=1)
def _entry_points(_declared: object) -> list[tuple[str, importlib.metadata.EntryPoint]]:
    """Returns ours with their origins. Parsing every distribution's is slow, so it is cached."""
    found = importlib.metadata.entry_points(group=hooks.PROJECT_NAME)
    return [(f"{e.dist.name} {e.dist.version}" if e.dist else e.value, e) for e in found]


def _import_uncached(module: str) -> types.ModuleType:
    """Imports a plugin without leaving a __pycache__ folder among the user's files."""
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(module)
    finally:
        sys.dont_write_bytecode = previous


def _python_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix == ".py" and path.is_file():
            yield path
        elif path.is_dir() and not (path / PACKAGE_FILE).exists():
            yield from _python_files(path)


def _reset_folder_package(folder: Path) -> None:
    """Makes plugins/ a fresh package, so that its files can import each other relatively."""
    prefix = f"{FOLDER_PACKAGE}."
    for name in [name for name in sys.modules if name.startswith(prefix)]:
        del sys.modules[name]
    package = sys.modules[FOLDER_PACKAGE] = types.ModuleType(FOLDER_PACKAGE)
    package.__path__ = [str(folder)]
    if folder.is_dir():
        importlib.invalidate_caches()


def _checked_specs(found: object) -> Iterator[tuple[str, type[Any]]]:
    if not isinstance(found, dict):
        raise TypeError("pipeline_components must return a dict from names to spec classes")
    for name, spec in found.items():
        if not (isinstance(spec, type) and getattr(spec, "kind", None) in KINDS + SCHEMA_KINDS):
            raise TypeError(f"'{name}' must be a subclass of a spec class, such as OptimizerSpec")
        if inspect.isabstract(spec):
            missing = ", ".join(sorted(vars(spec)["__abstractmethods__"]))
            raise TypeError(f"'{name}' lacks the method {missing}")
        yield name, spec


def _describe_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    top_level = [frame for frame in frames if frame.name == "<module>"]
    place = f" (line {top_level[0].lineno})" if top_level else ""
    return f"{type(error).__name__}: {error}{place}"
