"""Reads what the user asked to compare: the suite, the optimizers, and their overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from hydra.core.override_parser.types import Override
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import override_key, quote_plain_text
from pipeline.core.console import short_path
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import Config
from pipeline.sweep.space import choices, read_arguments

FOLDERS = (Path(__file__).with_name("suites"), Path("suites"))
SHAPE = "A suite is `workloads: {NAME: [KEY=VALUE, ...]}`, with an optional list `shared`."
TUNABLE = ("optimizer", "scheduler")
BUDGETS = {
    "trainer.max_steps": "steps",
    "trainer.max_epochs": "epochs",
    "trainer.max_examples": "examples",
}
NAME_THE_CLASS = "name the class itself, as in `pipeline compare adamw torch.optim.RMSprop`."
_NAME = re.compile(r"(?:(?P<label>\w[\w-]*):)?(?P<choice>\w[\w./-]*)(?P<modifiers>(\+\w[\w/-]*)*)")


class SuiteFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    shared: list[str] = []
    """Overrides for every workload. A workload's own come after them, and the command's last."""
    workloads: dict[str, list[str]] = Field(min_length=1)


def read_suite(name: str) -> dict[str, list[str]]:
    """Returns each workload's overrides. `name` is a suite's name or a file's path."""
    files = {file.stem: file for folder in FOLDERS for file in sorted(folder.glob("*.y*ml"))}
    file = files.get(name, Path(name).expanduser())
    if not file.is_file():
        raise UserError(f"--suite: there is no '{name}' in suites/. {suggest(name, files)}")
    try:
        suite = SuiteFile.model_validate(yaml.safe_load(file.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--suite: cannot read {short_path(file)}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ": ".join([short_path(file), *map(str, first["loc"])])
        raise UserError(f"{place}: {first['msg']}. {SHAPE}") from error
    return {
        workload: [quote_plain_text(text) for text in (*suite.shared, *overrides)]
        for workload, overrides in suite.workloads.items()
    }


@dataclass
class Contender:
    """An optimizer as the user named it."""

    label: str
    choice: str
    """Its name in Hydra's `optimizer` group."""
    overrides: list[str] = field(default_factory=list)
    """Fixed values and sweeps to search, for the optimizer, its modifiers and the scheduler."""
    modifiers: tuple[str, ...] = ()
    name: str = ""
    """What was typed, without the label."""
    base: "Contender | None" = None
    """For a variant such as adamw+cautious, the contender that it adds modifiers to."""


@dataclass
class Arguments:
    contenders: list[Contender]
    experiments: list[str] = field(default_factory=list)
    """The override that chooses each experiment."""
    shared: list[str] = field(default_factory=list)
    """The overrides for every optimizer. One with several values makes experiments."""
    launcher: list[str] = field(default_factory=list)

    def against(self) -> dict[str, str]:
        """Returns whom each contender after the first is judged against: its base, or the first."""
        first, *others = self.contenders
        return {contender.label: (contender.base or first).label for contender in others}


def sort_arguments(composer: Composer, names: Sequence[str], overrides: Sequence[str]) -> Arguments:
    """Sorts the overrides into those for one optimizer, for all, and for the launcher."""
    loader = composer.loader
    known = loader.get_group_options("optimizer")
    arguments = Arguments([_contender(name, known) for name in names])
    _check_labels([contender.label for contender in arguments.contenders])
    variants = _link_variants(arguments.contenders)
    # Labels are taken off before Hydra reads an override, since it allows no plus sign in a key.
    by_length = sorted(arguments.contenders, key=lambda contender: -len(contender.label))
    own: dict[str, list[str]] = {contender.label: [] for contender in by_length}
    unaddressed = []
    for text in overrides:
        owner = next((c for c in by_length if override_key(text).startswith(f"{c.label}.")), None)
        if owner:
            own[owner.label].append(_addressed(text, owner.label))
        elif override_key(text) == "optimizer._target_":
            own[_sole_custom(arguments.contenders).label].append(text)
        else:
            unaddressed.append(text)
    # These are read one by one, since Hydra keeps only the last of `experiment=a experiment=b`.
    recipes = [text for text in unaddressed if text.lstrip("+").startswith("experiment=")]
    named = (t for text in recipes for t in choices(*read_arguments(None, [text], loader)))
    arguments.experiments = list(dict.fromkeys(text.lstrip("+") for text in named))
    for override in read_arguments(None, [t for t in unaddressed if t not in recipes], loader):
        _share(arguments, override)
    for variant, base in variants:  # A variant has its base's settings, unless it has its own.
        own[variant.label][:0] = own[base.label]
    for contender in arguments.contenders:
        # These come last, so that they win over the shared ones.
        parsed = read_arguments(None, own[contender.label], loader)
        contender.overrides += [str(override.input_line) for override in parsed]
        if contender.choice == "custom" and "_target_=" not in " ".join(contender.overrides):
            raise UserError(f"{contender.label}: {NAME_THE_CLASS}")
    return arguments


def _contender(name: str, known: Sequence[str]) -> Contender:
    match = _NAME.fullmatch(name)
    if not match:
        raise UserError(
            f"'{name}' is not an optimizer's name. Give names with spaces between them, each a "
            "plugin, a preset, a class such as torch.optim.RMSprop, NAME+MODIFIER or LABEL:NAME."
        )
    label, choice = match["label"] or name, match["choice"]
    modifiers, typed = tuple(match["modifiers"].split("+")[1:]), choice + match["modifiers"]
    if "." in choice and choice not in known:
        return Contender(label, "custom", [f"optimizer._target_={choice}"], modifiers, typed)
    return Contender(label, choice, [], modifiers, typed)


def _link_variants(contenders: Sequence[Contender]) -> list[tuple[Contender, Contender]]:
    """Finds each variant's base, which is the longest start of its name that labels a contender.

    Returns each variant with its base. A base that is itself a variant has its own pair earlier.
    """
    by_label = {contender.label: contender for contender in contenders}
    pairs: list[tuple[Contender, Contender]] = []
    linked = {contender.label for contender in contenders if not contender.modifiers}

    def link(variant: Contender) -> None:
        linked.add(variant.label)
        parts = variant.name.split("+")
        for count in reversed(range(1, len(parts))):
            base = by_label.get("+".join(parts[:count]))
            if base is None or base is variant:
                continue
            if base.label not in linked:
                link(base)
            variant.base, variant.choice, variant.overrides = base, base.choice, [*base.overrides]
            variant.modifiers = (*base.modifiers, *parts[count:])
            pairs.append((variant, base))
            break
        if len(set(variant.modifiers)) < len(variant.modifiers):
            raise UserError(f"{variant.label}: a modifier can be applied only once.")

    for contender in contenders:
        if contender.label not in linked:
            link(contender)
    return pairs


def _check_labels(labels: Sequence[str]) -> None:
    if len(labels) < 2:
        raise UserError("Name two optimizers or more, as in `pipeline compare adamw sgd`.")
    for label in labels:
        if labels.count(label) > 1:
            raise UserError(
                f"'{label}' is named twice. To compare two settings of it, give one a label: "
                f"pipeline compare {label} other:{label} other.weight_decay=0.1"
            )
        if label in (*Config.model_fields, "hydra"):
            raise UserError(f"'{label}' is a config key. Give it a label, as in mine:{label}.")


def _sole_custom(contenders: Sequence[Contender]) -> Contender:
    found = [contender for contender in contenders if contender.label == "custom"]
    if not found:
        raise UserError(f"optimizer._target_: {NAME_THE_CLASS}")
    return found[0]


def _addressed(text: str, label: str) -> str:
    """`sgd.momentum=0` means optimizer.momentum, and `sgd.scheduler=cosine` the scheduler."""
    signs, _, rest = text.partition(f"{label}.")
    is_whole_key = re.match(r"scheduler[.=]|optimizer\.|modifier\.", rest)
    return f"{signs}{rest}" if is_whole_key else f"{signs}optimizer.{rest}"


def _share(arguments: Arguments, override: Override) -> None:
    key, text = override.key_or_group, str(override.input_line)
    if key == "optimizer":
        raise UserError(f"'{text}': name the optimizers alone, as in `pipeline compare adamw sgd`.")
    if override.is_hydra_override():
        if not re.match(r"hydra[./]launcher", key):
            raise UserError(
                f"{key}: of Hydra's settings, a comparison takes those of the launcher. "
                "Use -o DIR, --trials N and --seeds K for the rest."
            )
        arguments.launcher.append(text)
    elif key.startswith("modifier."):
        # If no variant names the modifier, it is one that all of them share.
        users = [c for c in arguments.contenders if key.split(".")[1] in c.modifiers]
        for contender in users or arguments.contenders:
            contender.overrides.append(text)
    elif key == "modifier" and override.is_sweep_override():
        raise UserError(f"'{text}': name each variant, as in `pipeline compare sgd sgd+cautious`.")
    elif key.partition(".")[0] in TUNABLE:
        for contender in arguments.contenders:
            contender.overrides.append(text)
    else:
        arguments.shared.append(text)
