"""Translates a LightningCLI file, and overrides that are typed for one, into our keys."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.core.compat.lightning import PACKAGES
from pipeline.core.config.defaults import MISSING
from pipeline.core.config.references import map_text, texts
from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import BY_HINTS, PASSED_ON, locate

Node = dict[str, Any]
_DEFAULT_MAX_EPOCHS = 1000
# These Trainer arguments affect neither weights nor scores, and we have our own equivalents.
_IGNORED = (
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "barebones"),
    *("enable_autolog_hparams", "inference_mode", "limit_predict_batches"),
)
# --print_config writes these arguments too. At these values they have no effect.
_DEFAULTS = {
    "use_distributed_sampler": True,
    "reload_dataloaders_every_n_epochs": 0,
    "benchmark": False,
    "max_steps": -1,
}
_CLASS_NODES = r"model|data|optimizer|optimizer\.lr_scheduler|trainer\.(?:callbacks|loggers)\.\d+"
_RENAMED = {
    r"^seed_everything$": "seed",
    r"^lr_scheduler\b": "optimizer.lr_scheduler",
    r"^trainer\.logger\.(?=\d)": "trainer.loggers.",
    r"^trainer\.logger\.": "trainer.loggers.0.",
    r"^trainer\.log_every_n_steps$": "tracking.log_every_n_steps",
    rf"^({_CLASS_NODES})\.(?:init_args|dict_kwargs)\.": r"\1.",
    rf"^({_CLASS_NODES})\.class_path$": r"\1._target_",
}


def read_file(folders: Sequence[Path], name: str) -> Node | None:
    """Returns the settings for `fit` in a LightningCLI file, or None for any other file."""
    names = [name] if name.endswith((".yaml", ".yml")) else [f"{name}.yaml", f"{name}.yml"]
    files = (folder / each for folder in folders for each in names)
    file = next(filter(Path.is_file, files), None)
    try:
        content: Any = file and OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError):
        return None  # Hydra will say what is wrong with it.
    if not isinstance(content, dict) or "defaults" in content:
        return None
    settings: Node = content["fit"] if isinstance(content.get("fit"), dict) else content
    last_names = {key.rpartition(".")[2] for key in texts(settings)}
    is_cli_file = "class_path" in last_names or "seed_everything" in settings
    return settings if is_cli_file and "_target_" not in last_names else None


def _our_key(key: str) -> str:
    for pattern, replacement in _RENAMED.items():
        key = re.sub(pattern, replacement, key)
    return key


def our_override(text: str) -> str:
    return re.sub(r"^([+~]*)([^=]*)", lambda found: found[1] + _our_key(found[2]), text, count=1)


def translate(settings: Node) -> tuple[dict[str, Node], Node]:
    """Returns the components that the file chooses, by kind, and the rest of its settings."""
    rest: Node = map_text(settings, _with_our_references)
    rest = {key: value for key, value in rest.items() if value is not None}
    if rest.pop("ckpt_path", None):
        raise UserError(
            "ckpt_path: a run of LightningCLI cannot go on here. Take that line out, and start "
            "from its weights with model.init_from=FILE.ckpt."
        )
    rest.pop("weights_only", None)  # It only says how to load ckpt_path.
    seed = rest.pop("seed_everything", True)
    if not isinstance(seed, bool):  # Neither true nor false names a seed.
        rest["seed"] = seed

    model = _class_node(rest.pop("model", {}))
    # This may import the user's module, so it is called only when a short name needs it.
    package = functools.partial(_lightning_package, settings, model["_target_"])
    components = {"model": model, "data": _data(rest.pop("data", None), model)}
    scheduler = rest.pop("lr_scheduler", None)
    if "optimizer" in rest:  # Without one, LightningCLI ignores the scheduler too.
        components["optimizer"] = _optimizer(rest.pop("optimizer"), scheduler, package)
    trainer = _trainer(rest.get("trainer", {}), package)
    if "log_every_n_steps" in trainer:
        rest.setdefault("tracking", {})["log_every_n_steps"] = trainer.pop("log_every_n_steps")
    rest["trainer"] = trainer | {"seed_workers": seed is not False}
    return components, rest


def _lightning_package(settings: Node, model: str) -> str:
    """Returns which of Lightning's two packages the file names, or else its model uses."""
    modules = list(texts(settings).values())
    if not any(module.startswith(PACKAGES) for module in modules) and model != MISSING:
        bases = getattr(locate(model, "model.class_path"), "__mro__", ())
        modules = [base.__module__ for base in bases]
    found = (name for name in PACKAGES for module in modules if module.startswith(f"{name}."))
    return next(found, PACKAGES[1])


def _with_our_references(_: str, text: str) -> str:
    return re.sub(r"(?<=\$\{)[\w.]+(?=\})", lambda found: _our_key(found[0]), text)


def _class_node(given: Any) -> Node:
    """Turns `class_path` and `init_args` into a `_target_` node. Nested values stay as they are."""
    node: Node = {"class_path": given} if isinstance(given, str) else dict(given)
    # The script may name the class, as in LightningCLI(MyModel). Then the user is asked for it.
    target = node.pop("class_path", MISSING)
    arguments = (node.pop("init_args", None) or {}) | (node.pop("dict_kwargs", None) or {})
    return {"_target_": target, "_convert_": BY_HINTS} | node | arguments


def _lacks_module(node: Node) -> bool:
    return "." not in node["_target_"] and node["_target_"] != MISSING


def _data(given: Any, model: Node) -> Node:
    if given is None:  # The module has the loaders.
        node = {key: f"${{model.{key}}}" for key in model if key != "_convert_"}
        node["_convert_"] = BY_HINTS
    else:
        node = _class_node(given)
    shared = [key for key in ("batch_size", "split_seed") if key in node]
    return node | ({PASSED_ON: shared} if shared else {})


def _optimizer(given: Any, scheduler: Any, package: Callable[[], str]) -> Node:
    node = _class_node(given)
    if _lacks_module(node):
        node["_target_"] = f"torch.optim.{node['_target_']}"
    if scheduler is not None:
        scheduler = _class_node(scheduler)
        if scheduler["_target_"] == "ReduceLROnPlateau":
            scheduler["_target_"] = f"{package()}.cli.ReduceLROnPlateau"
        elif _lacks_module(scheduler):
            scheduler["_target_"] = f"torch.optim.lr_scheduler.{scheduler['_target_']}"
    return node | {"name": "lightning_cli", "lr_scheduler": scheduler}


def _trainer(given: Node, package: Callable[[], str]) -> Node:
    """Translates the Trainer's arguments. Validation later refuses any that we do not have."""
    options = {
        key: value
        for key, value in given.items()
        if (value is not None or key == "check_val_every_n_epoch")
        and key not in _IGNORED
        and (key, value) not in _DEFAULTS.items()
    }
    if "max_steps" not in options:
        options.setdefault("max_epochs", _DEFAULT_MAX_EPOCHS)
    elif options.get("max_epochs") == -1:
        del options["max_epochs"]
    callbacks = _as_list(options.get("callbacks"))
    if "max_time" in options:  # Lightning makes the same callback of it.
        callbacks.append({"class_path": "Timer", "duration": options.pop("max_time")})
    options["callbacks"] = [_lightning_class(node, "callbacks", package) for node in callbacks]
    loggers = _as_list(options.pop("logger", None))
    options["loggers"] = [_lightning_class(node, "loggers", package) for node in loggers]
    profiler = options.get("profiler")
    if isinstance(profiler, dict):
        options["profiler"] = _lightning_class(profiler, "profilers", package)
    return options


def _as_list(given: Any) -> list[Any]:
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, list) else [given]


def _lightning_class(given: Any, module: str, package: Callable[[], str]) -> Node:
    node = _class_node(given)
    if _lacks_module(node):
        node["_target_"] = f"{package()}.{module}.{node['_target_']}"
    return node
