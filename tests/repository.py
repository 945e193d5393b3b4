"""Where the repository lies, for tests that use its examples and plugins."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
