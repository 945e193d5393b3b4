"""A stage that calls one of the project's functions, which writes into a folder."""

import inspect
import math
import multiprocessing
import numbers
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType
from typing import Any

from pipeline.core.config.references import REFERENCE as VARIABLE
from pipeline.core.config.references import fill, map_text, texts
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin import imports
from pipeline.core.plugin.custom import locate
from pipeline.core.plugin.registry import NOTEBOOK, project_on_path
from pipeline.core.processes import Child, Connection
from pipeline.store.result import describe
from pipeline.store.trace import current_trace, prepare_untraced
from pipeline.workflow.action import Action, Description, Product, Request
from pipeline.workflow.job import forget_project_code
from pipeline.workflow.stage import REFERENCE, with_paths
from pipeline.workflow.states import States, files_at, path_name

OUT = "out"
_FILE_NAME = re.compile(r"[^\s*?\[\0@]{0,200}\w\.[A-Za-z]\w{0,9}")


class Call(Action):
    needs_torch = False

    def describe(self) -> Description:
        function, arguments = self.stage.words[0], self.stage.arguments
        if function.startswith(f"{NOTEBOOK}."):
            raise UserError("call: move the function to a file, whose code can be recorded.")
        if OUT in arguments:
            raise UserError(f"arguments: `{OUT}` is the stage's own folder. Leave it out.")
        paths = []
        for key, text in texts(arguments).items():
            if "${" in VARIABLE.sub("", REFERENCE.sub("", text)):
                raise UserError(
                    f"{key}: cannot read '{text}'. An argument can refer to ${{file:PATH}}, "
                    "${stage:NAME} and ${oc.env:NAME}."
                )
            path = os.path.expanduser(self._value(key, text))  # noqa: PTH111
            # A path that is not declared is an input too. A secret must not become a name.
            if not (REFERENCE.search(text) or VARIABLE.search(text)) and _names_files(path):
                paths.append(path)
        by_name = {name: arguments[name] for name in sorted(arguments)}
        shown = map_text(by_name, lambda _, text: with_paths(text, self.request.paths))
        return Description({"call": function, **shown}, [function], paths)

    def _value(self, key: str, text: str) -> Path | str:
        value = fill(key, with_paths(text, self.request.paths), Path())
        is_path = REFERENCE.match(text) and not value.startswith("models:/")
        return Path(value).absolute() if is_path else value

    def check(self, earlier: Mapping[str, Action]) -> None:
        """Imports the function in another process, so that the import can do this one no harm."""
        with Child(partial(_send_mistake, self.request), Path(os.devnull)) as child:
            try:
                mistake = child.connection.recv()
            except EOFError:  # The stage will meet the same fault, and show it.
                return
        if mistake:
            raise UserError(mistake)

    def load(self) -> Callable[..., Any]:
        """Imports the function, and refuses arguments that it does not take."""
        name, given = self.stage.words[0], self.stage.arguments
        function = locate(name, "call")
        signature = inspect.signature(function)
        parameters = signature.parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            for key in given.keys() - parameters.keys():
                hint = suggest(key, [known for known in parameters if known != OUT])
                raise UserError(f"{name} has no argument '{key}'. {hint}")
        try:
            signature.bind(**{OUT: None}, **given)
        except TypeError as error:
            hint = f" It must take the folder to write into as `{OUT}`."
            raise UserError(f"{name}: {error}.{'' if OUT in parameters else hint}") from error
        return function

    def run(self, folder: Path) -> Product:
        project, self._function = Path.cwd(), self.load()
        self._named, workers = self._mentioned(), _next_process_number()
        untraced = prepare_untraced([self.stage.words[0].rpartition(".")[0]])
        try:
            arguments = map_text(self.stage.arguments, self._value)
            returned = self._function(**{OUT: folder.absolute()}, **arguments)
        finally:
            os.chdir(project)
        trace = current_trace()
        if trace and _next_process_number() > workers + 1:
            for note in untraced:  # A spawned worker is not traced, so all that it may read counts.
                trace.append(*note)
        if inspect.isgenerator(returned) or inspect.isawaitable(returned):
            raise UserError(f"{self.stage.words[0]} did not run: it is a generator, or async.")
        items = returned.items() if isinstance(returned, Mapping) else ()
        scores = {
            str(name): float(value) if math.isfinite(value) else None
            for name, value in items
            if isinstance(value, numbers.Real)
        }
        return self.product_at(folder, scores)

    def found_inputs(self, folder: Path, written: Collection[str]) -> dict[str, str | None]:
        """Adds the files that the code mentions, since a compiled library opens them unseen.

        A file that does not exist counts too, since the code may look whether it does.
        """
        places = [str(folder), *self.request.paths.values()]
        made = {Path(file).name for place in places for file in files_at(place)}
        found: dict[str, str | None] = {}
        for name, state in (self._mentioned() | self._named).items():
            path = Path(name.partition(" ")[2])
            if name in written or self.request.is_upstream(str(path)):
                continue
            if path.exists() or path.name not in made:
                found[name] = state
        return found

    def _mentioned(self) -> dict[str, str]:
        beside = [path for path in self.identify()[2] if os.path.exists(path)]  # noqa: PTH110
        beside += [str(source.path) for source in imports.imported(Path.cwd()).values()]
        folders = {str(Path(path).parent) for path in beside}
        return self.states.of_all(map(path_name, _mentioned_files(self._function, folders)))


def _next_process_number() -> int:
    """Each process that multiprocessing or joblib makes takes a number, and so does this call."""
    return int(re.split("[-:]", multiprocessing.Process().name)[-1])


def _send_mistake(request: Request, connection: Connection) -> None:
    forget_project_code()
    try:
        with project_on_path():
            Call(request, States()).load()
    except (UserError, SyntaxError) as error:
        connection.send(describe(error))
    else:
        connection.send(None)


def _names_files(path: str) -> bool:
    is_pattern = "*" in path and bool(Path(path).suffix) and "\0" not in path
    if is_pattern:
        return bool(files_at(path))
    # Text such as "." or "/" is more often a separator than the project or the whole disk.
    return os.path.exists(path) and not Path.cwd().is_relative_to(Path(path).resolve())  # noqa: PTH110


def _mentioned_files(function: object, folders: set[str]) -> set[str]:
    """Returns the paths among the constants of the function, and of the project's that it uses.

    A file's name may be meant within any of `folders`, or of the folders among the constants.
    """
    constants = set(_constants(function))
    folders = folders | {text for text in constants if _names_files(text) and Path(text).is_dir()}
    names = {text for text in constants if _FILE_NAME.fullmatch(text)}
    joined = {str(Path(folder, name)) for folder in folders for name in names}
    files = {text for text in constants if os.path.isfile(text)}  # noqa: PTH113
    patterns = {text for text in constants if "*" in text and _names_files(text)}
    return files | names | joined | patterns


def _constants(function: object) -> Iterator[str]:
    modules = imports.imported(Path.cwd()).keys() - {NOTEBOOK}
    namespaces = [vars(sys.modules[name]) for name in modules]
    waiting, seen = [function], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str | PurePath):
            yield str(value)
        elif type(value) in (tuple, list, dict) and len(value) < 1000:  # type: ignore[arg-type]
            waiting += value.values() if isinstance(value, dict) else value  # type: ignore[arg-type]
        elif isinstance(value, CodeType):
            names = [name for name in value.co_names if not name.startswith("__")]
            waiting += value.co_consts
            waiting += [space[name] for space in namespaces for name in names if name in space]
        elif isinstance(value, FunctionType) and value.__module__ in modules:
            inner = inspect.unwrap(value)
            waiting += [value.__code__, value.__defaults__, value.__kwdefaults__, inner]
        elif isinstance(value, type) and value.__module__ in modules:
            waiting += vars(value).values()
