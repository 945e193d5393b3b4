import pytest

import pipeline.testing
from pipeline.testing.suite import Check


@pytest.fixture
def only_checks(monkeypatch):
    """Narrows a plugin's checks to those whose names hold one of the texts, and drops the facts."""
    whole_suite = pipeline.testing._suite_for

    def narrow(*texts):
        def suite_for(kind):
            whole = whole_suite(kind)
            checks = {key: c for key, c in vars(whole).items() if isinstance(c, Check)}
            chosen = {key: c for key, c in checks.items() if any(t in c.name for t in texts)}
            assert len(chosen) >= len(texts)
            return type("Narrowed", (whole,), chosen | {"facts": lambda _: {}})

        monkeypatch.setattr(pipeline.testing, "_suite_for", suite_for)

    return narrow
