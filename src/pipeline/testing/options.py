"""What every kind of plugin must do."""

import re
import sys
from pathlib import Path

import yaml

from pipeline.config.validate import parse
from pipeline.plugin.describe import summary
from pipeline.testing.suite import Suite, checks, require

HEAVY_IMPORT = re.compile(r"^(?:import|from) (torch\w*|pytorch_lightning|lightning|mlflow)\b", re.M)


class Options(Suite):
    @checks(
        "has options that config.yaml can hold",
        "Use numbers, text, and lists or dicts of them, and let validators take their own output.",
    )
    def round_trip(self) -> None:
        spec = self.subject.spec
        stored = yaml.safe_load(yaml.safe_dump(spec.model_dump(mode="json", warnings=False)))
        loaded = parse(type(spec), stored, self.subject.key)
        changed = [name for name, value in spec if getattr(loaded, name) != value]
        require(not changed, f"A resumed run would get another value for {', '.join(changed)}.")

    def facts(self) -> dict[str, str]:
        spec, facts = type(self.subject.spec), {}
        if not summary(spec):
            facts["description"] = "none; `pipeline plugins` shows the class's docstring"
        file = getattr(sys.modules.get(spec.__module__), "__file__", None)
        if file and (found := HEAVY_IMPORT.search(Path(file).read_text(encoding="utf-8"))):
            facts["start-up"] = f"importing {found[1]} at the top of the file slows every command"
        return facts
