"""Lays out what differs between two runs, for `pipeline diff`."""

from collections.abc import Mapping
from typing import Any

from pipeline.core.config.stored import checksums
from pipeline.core.console import format_value
from pipeline.core.plugin.config import flatten
from pipeline.store.code import FOLDER
from pipeline.store.folder import RunFolder
from pipeline.store.history.listing import aligned, as_text, metrics, settings
from pipeline.store.inputs import INPUTS_FILE, differing_input, read_inputs, split_digest
from pipeline.store.result import differing_data
from pipeline.store.tracking import describe

ABSENT = "-"


def _facts(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Returns what the run recorded, by section. A section is empty if nothing was recorded."""
    result, made_with = folder.read_result(), describe.read(folder.path)
    data = {"source": result.data_source, "fingerprint": result.data_fingerprint}
    data |= {f"eval.{name}.fingerprint": value for name, value in result.eval_fingerprints.items()}
    split = split_digest(folder)
    if split:
        data["split"] = split
    files = dict(result.code)
    values = settings(folder) | checksums(folder.read_stored())
    lineage = {}
    if result.fork:
        lineage["forked from"] = f"step {result.fork.step} of {result.fork.path}"
        for change in result.fork.changes:
            lineage[f"{change['key']} before step {result.fork.step}"] = change["old"]
    for change in result.changes:
        values[f"{change['key']} before step {change['step']}"] = change["old"]
    for change in result.code_changes:
        files[f"{change['file']} before step {change['step']}"] = change["old"]
    code = {"git": made_with.get("git", {}), "plugin": made_with.get("plugins", {})}
    versions = {"python": made_with["python"], **made_with["packages"]} if made_with else {}
    scores = ("status", "failure_kind", "steps", "best_step", "objective_name", "objective")
    return {
        "lineage": lineage,
        "settings": values,
        "data": data if result.data_fingerprint else {},
        "code": flatten({key: value for key, value in code.items() if value}),
        "files": files,
        "versions": versions,
        "scores": {key: getattr(result, key) for key in scores} | metrics(dict(result)),
    }


def format_diff(first: RunFolder, second: RunFolder) -> list[str]:
    old, new = _facts(first), _facts(second)
    keeps_code = [folder.read_result().keeps_code for folder in (first, second)]
    changed_file = differing_input([first, second])
    for side, folder in ((old, first), (new, second)):
        found = read_inputs(folder.path / INPUTS_FILE)[changed_file] if changed_file else None
        if found:
            side["data"][f"file {changed_file}"] = found.digest
    has_same_data = not (
        differing_data(folder.read_result() for folder in (first, second))
        or changed_file
        or old["data"].get("split") != new["data"].get("split")
    )
    table = [["", str(first), str(second), "change"]]
    for section in old:
        if section == "files" and not any(keeps_code):
            continue
        if section == "lineage":  # Two forks of one step show it too, though they agree.
            table += _lineage(old[section], new[section])
            continue
        changed = _changed(section, old[section], new[section], has_same_data)
        is_recorded = all(keeps_code) if section == "files" else bool(old[section] or changed)
        if not is_recorded:
            changed = []
        summary = "the same" if is_recorded else "not recorded"
        if section == "code" and "git.commit" not in old[section]:
            summary = "no git commit recorded"
        table += [[section, "" if changed else summary, "", ""], *changed]
    lines = aligned(table)
    if all(keeps_code) and old["files"] != new["files"]:
        lines += ["", f"The copies of the files are in {first}/{FOLDER} and {second}/{FOLDER}"]
    patches = [folder.path / describe.FOLDER / describe.DIFF_FILE for folder in (first, second)]
    if old["code"].get("git.diff") != new["code"].get("git.diff"):
        places = " and ".join(f"{RunFolder(patch)}" for patch in patches if patch.is_file())
        lines += ["", f"The uncommitted changes are in {places}"] if places else []
    return lines


def _lineage(*sides: Mapping[str, Any]) -> list[list[str]]:
    rows = [
        [f"  {key}", *(as_text(side[key]) if key in side else ABSENT for side in sides), ""]
        for key in {**sides[0], **sides[1]}
    ]
    return [["lineage", "", "", ""], *rows] if rows else []


def _changed(
    section: str, old: Mapping[str, Any], new: Mapping[str, Any], has_same_data: bool
) -> list[list[str]]:
    lines = []
    for key in sorted({**old, **new}) if section == "settings" else {**old, **new}:
        if (key in old, old.get(key)) == (key in new, new.get(key)):
            continue
        values = [side.get(key) for side in (old, new)]
        texts = [as_text(side[key]) if key in side else ABSENT for side in (old, new)]
        change = ""
        if section == "scores":
            texts = [format_value(value) or ABSENT for value in values]
            is_comparable = key != "objective" or old["objective_name"] == new["objective_name"]
            are_numbers = all(isinstance(value, int | float) for value in values)
            if has_same_data and is_comparable and are_numbers:
                is_metric = "/" in key or key == "objective"
                change = format(new[key] - old[key], "+.4g" if is_metric else "+")
        elif (section == "data" and key != "source") or section == "files" or key == "git.commit":
            texts = [text[:12] for text in texts]
        lines.append([f"  {key}", *texts, change])
    return lines
