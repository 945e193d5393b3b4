"""Sorts runs into stacks, and trains those that fit none one after another."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch

from pipeline.console import say
from pipeline.plugin.trainer import FitContext
from pipeline.stacked.method import Method, choose_method
from pipeline.stacked.specs import Stacked
from pipeline.stacked.stack import Ended, Stack
from pipeline.stacked.trial import StackedTrial

Endings = Iterator[tuple[FitContext, BaseException | None]]


def fit_together(contexts: Sequence[FitContext]) -> Endings:
    stacks: defaultdict[Hashable, list[tuple[FitContext, Method]]] = defaultdict(list)
    alone: list[tuple[FitContext, Method]] = []
    for context in contexts:
        try:
            method = _method(context)
        except Exception as error:
            yield context, error
            continue
        (stacks[_shape(context, method)] if method.gradients else alone).append((context, method))
    for members in stacks.values():
        yield from _fit_stack(members)
    for context, method in alone:
        try:
            with context.supervisor.random:
                StackedTrial(context, method).train_alone()
        except (Exception, KeyboardInterrupt) as error:
            yield context, error
        else:
            yield context, None


def _method(context: FitContext) -> Method:
    spec, saved = context.config.trainer, context.supervisor.resumed
    assert isinstance(spec, Stacked)
    # A run that is resumed on another device keeps its method, which its saved state belongs to.
    batched = saved["batched"] if saved else spec.batched
    return choose_method(context.config, context.data, context.model, batched, bool(saved))


def _shape(context: FitContext, method: Method) -> Hashable:
    """What only the built model shows. `Stacked.stack_key` has covered the config."""
    tensors = (*context.model.named_parameters(), *context.model.named_buffers())
    shapes = [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors]
    split = id(context.data.splits["train"])
    return method.gradients, method.attributes, method.writes_weights, split, *shapes


def _fit_stack(members: list[tuple[FitContext, Method]]) -> Endings:
    trials, threads = [], torch.get_num_threads()
    for context, method in members:
        try:
            with context.supervisor.random:
                trials.append(StackedTrial(context, method))
        except Exception as error:
            yield context, error
    # Threads would split a stack's work at other places than a lone trial's.
    torch.set_num_threads(members[0][0].config.trainer.threads or 1)
    while trials:
        # Resumed trials may stand at different steps. Those behind catch up first.
        behind, *ahead = sorted({trial.supervisor.steps for trial in trials})
        stacked = [trial for trial in trials if trial.supervisor.steps == behind]
        try:
            ended = _train(Stack(stacked), until=ahead[0] if ahead else None)
        except Exception as error:  # Such as a batch that cannot be read.
            ended = dict.fromkeys(stacked, error)
        for trial, outcome in ended.items():
            trials.remove(trial)
            yield trial.context, outcome
    torch.set_num_threads(threads)


def _train(stack: Stack, until: int | None) -> Ended:
    """Until a trial ends, or that step is reached."""
    ended = stack.step()
    while not ended and stack.trials[0].supervisor.steps != until:
        ended = stack.step()
    if stack.differs:
        say("trainer=stacked computed some gradients trial by trial, to keep them exact.")
    return ended
