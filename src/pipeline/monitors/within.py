"""Makes each call of a monitor within a context, for runs that share a process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from pipeline.plugin.monitor import Monitor, MonitorContext, MonitorSpec


class Within(MonitorSpec):
    enter: Callable[[], AbstractContextManager[Any]]
    of: MonitorSpec

    def build(self, context: MonitorContext) -> Monitor:
        inner, outer = self._wrap(self.of.build)(context), Monitor()
        for name in [name for name in vars(Monitor) if not name.startswith("_")]:
            method = getattr(inner, name)
            if getattr(method, "__func__", None) is not getattr(Monitor, name):
                setattr(outer, name, self._wrap(method))
        return outer

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self.enter():
                return method(*arguments)

        return call
