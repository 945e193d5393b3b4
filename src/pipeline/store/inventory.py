"""Keeps the list of the files that a run, a sweep or a comparison wrote in its folder.

Only listed files are ever replaced, uploaded or removed. Everything else in the folder is the
user's. A name is listed before its file appears, so a kill cannot leave a file unlisted.
"""

import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.console import short_path
from pipeline.core.errors import UserError

RECORD_FILES = ("result.json", "sweep.json", "comparison.json", "workflow.json")
INVENTORY_FILE = ".inventory"
# Each line of the file is one of these marks, then a name as a JSON string.
_ADDED, _REMOVED = b"+", b"-"
# The first line of a list that was begun for a folder from an earlier release.
_INCOMPLETE = b'? "An earlier release wrote here, and kept no list."\n'
# Locks, unfinished writes and a launcher's files come and go, and other programs write some of
# them. So they are known by their exact names, and are never listed.
_WORKING_FILES = re.compile(
    r"""(.*/)?\.inventory | \.(owner|result|notes|sender|evaluations)\.lock | \.lease-[0-9a-f]{8}
    | (.*/)? \.( .+\.[0-9a-f]{8} | [a-z0-9_]{8} | result | inventory )\.partial (/.*)?
    | export/\.[^/]+\.partial (/(new|old)(/.*)?)?
    | \.pruning/( lock | \d+\.jsonl | pruned-[0-9a-f]+ )
    | \.submitit/(.*/)?( [\d_]+_(log\.out|log\.err|result\.pkl|submitted\.pkl|submission\.sh) )
    """,
    re.VERBOSE,
)


class InTheWay(UserError):
    """A user's file has the name that was about to be written."""


class Inventory:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.normpath(folder.absolute()))
        self.file = self.folder / INVENTORY_FILE

    def paths(self) -> list[Path]:
        """Returns the listed paths that exist. A listed folder may still hold a user's files."""
        listed = (self.folder / name for name in sorted(self._names()))
        return [path for path in listed if os.path.lexists(path)]

    def files(self, within: Path | None = None) -> list[Path]:
        """Returns the listed files, or only those at or below the path `within`."""
        return list(self.files_by_name(within).values())

    def files_by_name(self, within: Path | None = None) -> dict[str, Path]:
        """Returns the same files, by their names within the folder."""
        top = f"{self._name(within)}/" if within else ""
        names = sorted(name for name in self._names() if f"{name}/".startswith(top))
        paths = {name: self.folder / name for name in names}
        return {name: path for name, path in paths.items() if path.is_file()}

    def owns(self, path: Path) -> bool:
        name, content = self._name(path), self._content()
        return content.rfind(_line(_ADDED, name)) > content.rfind(_line(_REMOVED, name))

    def is_foreign(self, path: Path) -> bool:
        return os.path.lexists(path) and not self.owns(path)

    def is_working_file(self, path: Path) -> bool:
        return bool(_WORKING_FILES.fullmatch(self._name(path)))

    def add(self, path: Path) -> Path:
        """Lists a file that is about to be written, makes its folder, and returns `path`.

        Raises InTheWay if a user's file is there.
        """
        self._require_free(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not self.owns(path) and not self.is_working_file(path):
            self._append(_ADDED, [self._name(path)])
        return path

    def adopt(self, paths: Iterable[Path]) -> None:
        """Lists what exists already, and is known to be the owner's."""
        self._append(_ADDED, sorted(set(map(self._name, paths)) - self._names()))

    def discard(self, path: Path) -> None:
        """Deletes a listed file and frees its name. A user's file is left alone."""
        if self.owns(path):
            # The list must reach the disk first, or a power cut could leave the newer
            # checkpoint unlisted after the older one has gone.
            self._append(_REMOVED, [], durably=True)
            path.unlink(missing_ok=True)
            self._append(_REMOVED, [self._name(path)])

    def move_in(self, source: Path, target: Path, displaced: Path) -> None:
        """Puts a finished file or folder in the place of an earlier one, around the user's files.

        An earlier folder is moved to `displaced`, where the caller deletes it.
        """
        earlier = [path for path in _tree(target) if not _is_folder(path)]
        arriving = {target / path.relative_to(source): path for path in _tree(source)}
        foreign = [path for path in earlier if not self.owns(source_of(path))]
        if self.is_incomplete() and _is_folder(target):
            # Nothing recorded the names that a plugin's exporter wrote, and it writes them again.
            foreign = [path for path in foreign if path not in arriving]
        for path in foreign:
            if path in arriving or not _is_folder(source):
                raise self._in_the_way(path)
        self._append(_ADDED, map(self._name, arriving))
        if foreign:
            # The old files go first, so that a kill cannot leave a mix of old and new ones.
            for path in set(earlier) - set(foreign):
                path.unlink()
            for place, path in arriving.items():
                place.mkdir(exist_ok=True) if _is_folder(path) else path.replace(place)
            shutil.rmtree(source)
        else:
            # A file replaces another in one step, but a folder must make way first.
            if os.path.lexists(target) and (_is_folder(source) or _is_folder(target)):
                target.rename(displaced)
            source.replace(target)
        self.forget_missing()

    def forget_missing(self) -> None:
        """Frees the names of deleted files, so that a user's file can take one."""
        names = self._names() if self.file.is_file() else ()
        missing = [name for name in names if not os.path.lexists(f"{self.folder}/{name}")]
        if missing:
            self._append(_REMOVED, missing)

    def begin_with(self, names: Iterable[str]) -> None:
        """Starts the list of a folder that an earlier release wrote."""
        if not self.file.exists():
            staged = self.folder / f"{INVENTORY_FILE}.{os.urandom(4).hex()}.partial"
            staged.write_bytes(_older_content(names))
            staged.replace(self.file)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Lists whatever this process and its forks write in the folder through Python.

        That covers plugins, loggers and callbacks, and leaves out what a user saves there
        meanwhile. A write over a user's file raises InTheWay. What compiled code or another
        program writes is not seen, so give such a path to `add` first.
        """
        _install_audit_hook()
        spellings = [str(self.folder), os.path.realpath(self.folder)]
        _recorded_folders.extend(spellings)
        try:
            yield
        finally:
            for spelling in spellings:
                _recorded_folders.remove(spelling)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends `recording` while the process runs code that is not the run's."""
        spellings = {str(self.folder), os.path.realpath(self.folder)}
        suspended = [folder for folder in _recorded_folders if folder in spellings]
        for folder in suspended:
            _recorded_folders.remove(folder)
        try:
            yield
        finally:
            _recorded_folders.extend(suspended)

    def _note_write(self, path: Path, overwrites: bool, source: Path | None) -> None:
        if os.path.lexists(path):
            # A plugin must be able to go on with the files that it wrote before there was a list.
            is_our_write = source is not None and source.suffix == ".partial"
            if overwrites and not path.is_dir() and (is_our_write or not self.is_incomplete()):
                self._require_free(path)
            return
        if source:
            # A user's file stays theirs when a plugin renames it, or the folder around it.
            moved = [inner for inner in _tree(source) if not self._holds_for_user(inner)]
            self._append(_ADDED, [self._name(path / inner.relative_to(source)) for inner in moved])
        elif not self.owns(path):
            self._append(_ADDED, [self._name(path)])

    def _holds_for_user(self, path: Path) -> bool:
        is_inside = not Path(self._name(path)).is_absolute()
        return is_inside and not self.is_working_file(path) and not self.owns(path)

    def _require_free(self, path: Path) -> None:
        if self.is_foreign(path):
            raise self._in_the_way(path)

    def _in_the_way(self, path: Path) -> InTheWay:
        return InTheWay(
            f"{short_path(path)} is in the way. It was not written by "
            f"{short_path(self.folder)}, so it is left as it is. Move or rename it."
        )

    def _name(self, path: Path) -> str:
        # This runs for every write, and text is many times faster than pathlib.
        name = os.path.abspath(path).removeprefix(f"{self.folder}{os.sep}")  # noqa: PTH100
        return name.replace(os.sep, "/")

    def is_incomplete(self) -> bool:
        """Returns whether an earlier release wrote here, whose plugins' files are not listed."""
        return self._content().startswith(_INCOMPLETE)

    def _content(self) -> bytes:
        try:
            return self.file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return _older_content(older_files(self.folder)) if _has_record(self.folder) else b""

    def _names(self) -> frozenset[str]:
        return _listed_names(self._content())

    def _append(self, mark: bytes, names: Iterable[str], durably: bool = False) -> None:
        if not self.file.exists() and _has_record(self.folder):
            self.begin_with(older_files(self.folder))
        lines = b"".join(_line(mark, name) for name in names)
        # Several processes append without a lock, so each adds its lines in one write.
        with self.file.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                lines = lines if file.read(1) == b"\n" else b"\n" + lines
            file.write(lines)
            if durably:
                file.flush()
                os.fsync(file.fileno())


def source_of(path: Path) -> Path:
    """Returns the .py file for a cached .pyc, which has the same owner, or else the path itself."""
    if path.parent.name == "__pycache__" and path.suffix == ".pyc":
        return path.parent.with_name(f"{path.name.partition('.')[0]}.py")
    return path


@functools.lru_cache(maxsize=16)
def _listed_names(content: bytes) -> frozenset[str]:
    names: set[str] = set()
    for line in content.splitlines():
        with suppress(ValueError):  # A full disk may have cut a line short.
            name = str(json.loads(line[1:]))
            if line.startswith(_REMOVED):
                names.discard(name)
            elif line.startswith(_ADDED) and _stays_inside(name):
                names.add(name)
    return frozenset(names)


def _line(mark: bytes, name: str) -> bytes:
    return mark + f" {json.dumps(name)}\n".encode()


def _older_content(names: Iterable[str]) -> bytes:
    return _INCOMPLETE + b"".join(_line(_ADDED, name) for name in names)


def _stays_inside(name: str) -> bool:
    """Returns whether the name lies within the folder, which may come from a stranger."""
    return not name.startswith("/") and "/../" not in f"/{name}/"


def _has_record(folder: Path) -> bool:
    return any((folder / name).is_file() for name in RECORD_FILES)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _tree(path: Path) -> list[Path]:
    """Returns the path and everything below it, each folder before its content."""
    if _is_folder(path):
        return [path, *sorted(path.rglob("*"))]
    return [path] if os.path.lexists(path) else []


_recorded_folders: list[str] = []
_WRITE_EVENTS = frozenset({"open", "os.mkdir", "os.rename", "os.link", "os.symlink"})


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Lists a file just before Python creates it. An exception here cancels the write."""
    if event not in _WRITE_EVENTS or not _recorded_folders:
        return
    target, source, overwrites = arguments[0], None, False
    if event == "open":
        flags = arguments[2]
        if isinstance(target, int) or not flags & os.O_CREAT:
            return
        overwrites = bool(flags & os.O_TRUNC) and not flags & os.O_EXCL
    elif event != "os.mkdir":
        target = arguments[1]
    if event == "os.rename":
        source, overwrites = Path(os.fsdecode(arguments[0])), True
    path = os.path.abspath(os.fsdecode(target))  # noqa: PTH100 (Links must stay as they are.)
    around = [folder for folder in _recorded_folders if path.startswith(folder + os.sep)]
    if not around:
        return
    recorded = max(around, key=len)
    # Most writes are locks and unfinished files, which need no further look.
    name = path[len(recorded) + 1 :]
    if _WORKING_FILES.fullmatch(name) or "__pycache__" in name:
        return
    owner, file = _nearest_owner(path, recorded), Path(path)
    if not owner.is_working_file(file):
        owner._note_write(file, overwrites, source)


def _nearest_owner(path: str, recorded: str) -> Inventory:
    """Returns the list of the innermost run around the path, so that a trial owns its files."""
    folder = Path(path).parent
    while len(str(folder)) > len(recorded) and not (folder / INVENTORY_FILE).is_file():
        if (folder / ".owner.lock").is_file() and _has_record(folder):
            break
        folder = folder.parent
    return Inventory(folder)


# Folders of formats 1 and 2 have no list, so their files are known by these exact names.
_OF_ALL = [
    r"tracking\.json|report\.html|system\.jsonl",
    r"provenance/(resume-\d+/)?(environment\.json|git\.diff)",
]
_OF_A_RUN = [
    r"result\.json|schema\.json|config\.yaml|metrics\.jsonl|evaluations\.jsonl|traceback\.txt",
    r"model\.safetensors|sample\.npy|sample\.parquet|output\.log|train\.log",
    r"checkpoints/step-\d{9,}\.ckpt",
    r"\.hydra/(config|hydra|overrides)\.yaml",
    r"tensorboard/events\.out\.tfevents\.\d+\..+\.\d+\.\d+",
    r"files/(tokenizer|tokenizer_config|special_tokens_map|config|preprocessor_config)\.json",
]
_OF_A_SWEEP = [r"sweep\.json|ranking\.csv|multirun\.yaml|optimization_results\.yaml"]
_OF_A_COMPARISON = [r"comparison\.json|tables/(scores\.csv|runs\.csv|verdicts\.tex|protocol\.tex)"]
# What the built-in exporters write in a folder of their own.
_OF_AN_EXPORT = (
    r"MLmodel|conda\.yaml|python_env\.yaml|requirements\.txt|(serving_)?input_example\.json"
    r"|code/pipeline_model_[0-9a-f]{8}\.py|step\.(onnx|pt2|json)|state\.npz|model\.safetensors"
    r"|(data/model/)?(model\.(onnx|pt2)|encoder\.onnx|about\.json|reader\.py|tokenizer\.(json|py))"
    r"|(tokenizer_|generation_|preprocessor_)?config\.json"
)
_BESIDE_AN_EXPORT = r"encoder\.onnx|tokenizer\.json"


def older_files(folder: Path) -> list[str]:
    """Returns the names of the files in the folder that an earlier release wrote."""
    if (folder / "comparison.json").is_file():
        patterns = _comparison_patterns(folder)
    elif (folder / "sweep.json").is_file():
        patterns = _OF_A_SWEEP
    else:
        patterns = _run_patterns(folder)
    ours = re.compile("|".join([*_OF_ALL, *patterns]))
    return sorted(name for name in _names_in(folder) if ours.fullmatch(name))


def _run_patterns(folder: Path) -> list[str]:
    patterns = list(_OF_A_RUN)
    result = _read(folder / "result.json")
    for spec in {*_read(folder / "config.yaml").get("eval", ()), *result.get("metrics", ())}:
        patterns.append(rf"model_{re.escape(spec)}\.safetensors|plots/{re.escape(spec)}\.png")
    for paths in result.get("exports", {}).values():
        for path in paths.values():
            home = re.escape(path.rpartition("/")[0])
            patterns.append(rf"{re.escape(path)}(/({_OF_AN_EXPORT}))?|{home}/({_BESIDE_AN_EXPORT})")
    return patterns


def _comparison_patterns(folder: Path) -> list[str]:
    patterns = list(_OF_A_COMPARISON)
    experiments = _read(folder / "comparison.json").get("experiments", ())
    for number, experiment in enumerate(experiments, 1):
        stem = f"{number}-{_file_name(experiment['name'])}"
        # Each tuned setting has a figure.
        tuned = re.findall(r'"(?:optimizer\.)?([\w.]+)": [-\d]', json.dumps(experiment))
        figures = "|".join({"validation", "training", "range", *map(_file_name, tuned)})
        patterns.append(rf"tables/{stem}-(scores|tuning|speed)\.tex")
        patterns.append(rf"figures/{stem}-({figures})\.pdf")
    return patterns


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")[:80]


def _read(file: Path) -> dict[str, Any]:
    """Returns {} for a missing or damaged file, so that its folder can still be removed."""
    try:
        text = file.read_bytes()
        content = json.loads(text) if file.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _names_in(folder: Path) -> Iterator[str]:
    """Yields file names only where a release wrote, since trials and a user's data may be many."""
    inner = "provenance checkpoints .hydra tensorboard files plots export tables figures"
    found = [*folder.iterdir()]
    for name in inner.split():
        found += (folder / name).rglob("*")
    return (path.relative_to(folder).as_posix() for path in found if path.is_file())
