"""The config keys and public names of each release stay as they were."""

import functools
import inspect
import json
import pkgutil
from pathlib import Path

from pipeline.core.plugin.config import TopLevelOptions
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.spec import options

FILES = sorted(Path(__file__).parent.glob("format-?/expected/names.json"))


def stored_items(section):
    assert FILES[1:]
    return [item for file in FILES for item in json.loads(file.read_text())[section].items()]


def test_every_config_key_keeps_its_name_and_default(project):
    @functools.cache
    def defaults(choice):
        spec = discover().find(*choice.split("=")).spec if choice else TopLevelOptions
        return {option.key: option.default for option in options(spec)}

    for choice, stored in stored_items("keys"):
        assert {key: defaults(choice).get(key) for key in stored} == stored, choice


def test_every_public_name_keeps_its_members_and_arguments():
    for name, stored in stored_items("names"):
        value = pkgutil.resolve_name(name)
        if inspect.isfunction(value):
            assert list(inspect.signature(value).parameters)[: len(stored)] == stored, name
        elif inspect.isclass(value):
            fields = {field for base in value.__mro__ for field in inspect.get_annotations(base)}
            assert set(stored) - fields - set(dir(value)) == set(), name
