"""Keeps the credentials in URLs from Hydra's launchers and sweepers, which write configs to files.

They get numbered marks instead. A job on a cluster finds what the marks stand for in its
environment, where it also finds the variables that `${oc.env:NAME}` reads.
"""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf, read_write

from pipeline.credentials import HIDDEN, replace_credentials
from pipeline.errors import RunError

VARIABLE = "PIPELINE_URL_CREDENTIALS"
_MARK = re.compile(rf"{re.escape(HIDDEN)}(\d+){re.escape(HIDDEN)}")
# Hydra's other keys set up the launcher itself, which needs them as they are.
_HYDRA_KEYS_THAT_REPEAT_SETTINGS = {
    "overrides": "task",
    "job": "override_dirname",
    "sweeper": "params",
}


@dataclass
class Concealer:
    secrets: list[str] = field(default_factory=list)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(json.loads(os.environ.get(VARIABLE, "[]")))

    def conceal(self, text: str) -> str:
        def mark(secret: str) -> str:
            if secret not in self.secrets:
                self.secrets.append(secret)
            return f"{HIDDEN}{self.secrets.index(secret)}{HIDDEN}"

        return replace_credentials(text, mark)

    def reveal(self, text: str) -> str:
        def secret(mark: re.Match[str]) -> str:
            if int(mark[1]) >= len(self.secrets):
                raise RunError(
                    f"The credentials in {text} did not reach this job. Have the launcher pass "
                    "on the sweep's environment."
                )
            return self.secrets[int(mark[1])]

        return _MARK.sub(secret, text)

    @contextmanager
    def in_environment(self) -> Iterator[None]:
        os.environ[VARIABLE] = json.dumps(self.secrets)
        try:
            yield
        finally:
            del os.environ[VARIABLE]


def rewritten(config: DictConfig, change: Callable[[str], str]) -> DictConfig:
    """Returns a copy in which `change` has been applied to the text of every setting."""
    result = copy.deepcopy(config)
    rewrite(result, change)
    return result


def rewrite(config: DictConfig, change: Callable[[str], str]) -> None:
    written: Any = OmegaConf.to_container(config)
    hydra = written.pop("hydra", {})
    written["hydra"] = {
        node: {key: hydra[node][key]}
        for node, key in _HYDRA_KEYS_THAT_REPEAT_SETTINGS.items()
        if key in hydra.get(node, {})
    }
    _rewrite_node(config, written, change)


def _rewrite_node(node: Any, written: Any, change: Callable[[str], str]) -> None:
    """`written` is the node as plain data, whose interpolations have not been resolved."""
    for key, value in written.items() if isinstance(written, dict) else enumerate(written):
        if isinstance(value, str) and change(value) != value:
            with read_write(node):
                node[key] = change(value)
        elif isinstance(value, dict | list) and value:
            _rewrite_node(node[key], value, change)
