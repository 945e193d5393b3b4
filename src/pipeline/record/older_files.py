"""The exact names that formats 1 and 2 wrote. Their folders have no inventory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

RECORD_FILES = ("result.json", "sweep.json", "comparison.json")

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
    """The names of the files in the folder that an earlier release wrote."""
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
    """Empty for a file that is missing or damaged, whose folder can still be removed."""
    try:
        text = file.read_bytes()
        content = json.loads(text) if file.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _names_in(folder: Path) -> Iterator[str]:
    """Looks only where we wrote, since a sweep's trials and a user's data may be many files."""
    inner = "provenance checkpoints .hydra tensorboard files plots export tables figures"
    found = [*folder.iterdir()]
    for name in inner.split():
        found += (folder / name).rglob("*")
    return (path.relative_to(folder).as_posix() for path in found if path.is_file())
