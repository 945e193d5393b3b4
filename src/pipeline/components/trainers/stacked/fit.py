"""Sorts trials into stacks and trains them. Trials that cannot be batched train one by one.

The broad `except` clauses here hand an error to the trial that it belongs to, so that the other
trials go on.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from pipeline.components.data.splits import IndexedSplit
from pipeline.components.optim.schedules import after_update
from pipeline.components.optim.update import Rates
from pipeline.components.trainers.stacked.gradients import (
    Batches,
    Layout,
    Models,
    alias,
    stacked_batches,
)
from pipeline.components.trainers.stacked.method import (
    GradientMethod,
    choose_method,
    untrained_tensors,
)
from pipeline.components.trainers.stacked.specs import Stacked
from pipeline.components.trainers.stacked.trial import BatchedRule, RowOptimizer, StackedTrial
from pipeline.core.console import say
from pipeline.core.plugin.trainer import FitContext

Ended = dict[StackedTrial, BaseException | None]
# With a multiple of this many rows, no trial's values share a vector register with the next one's.
VECTOR_ROWS = 32
CHECKED_STEPS = 3
Endings = Iterator[tuple[FitContext, BaseException | None]]


def fit_together(contexts: Sequence[FitContext]) -> Endings:
    stacks: defaultdict[Hashable, list[tuple[FitContext, GradientMethod]]] = defaultdict(list)
    for context in contexts:
        try:
            method = _method(context)
        except Exception as error:
            yield context, error
            continue
        stacks[_stack_key(context, method) if method.gradients else None].append((context, method))
    alone = stacks.pop(None, [])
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


def _method(context: FitContext) -> GradientMethod:
    spec, saved = context.config.trainer, context.supervisor.resumed
    assert isinstance(spec, Stacked)
    # A resumed run keeps its method, even on another device, since its saved state depends on it.
    batched = saved["batched"] if saved else spec.batched
    return choose_method(context.config, context.data, context.model, batched, bool(saved))


def _stack_key(context: FitContext, method: GradientMethod) -> Hashable:
    """Returns what the built models of a stack must share. Their configs match already."""
    tensors = (*context.model.named_parameters(), *context.model.named_buffers())
    shapes = [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors]
    split = id(context.data.splits["train"])
    return method.gradients, method.attributes, method.writes_weights, split, *shapes


def _fit_stack(members: list[tuple[FitContext, GradientMethod]]) -> Endings:
    trials, threads = [], torch.get_num_threads()
    for context, method in members:
        try:
            with context.supervisor.random:
                trials.append(StackedTrial(context, method))
        except Exception as error:
            yield context, error
    # Several threads would divide a stack's sums differently from those of a single trial.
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


def _train(stack: "Stack", until: int | None) -> Ended:
    """Steps the stack until a trial ends or the step `until` is reached."""
    ended = stack.step()
    while not ended and stack.trials[0].supervisor.steps != until:
        ended = stack.step()
    if stack.differs:
        say("trainer=stacked computed some gradients trial by trial, to keep them exact.")
    return ended


class Stack:
    """Trials of one shape, at the same step, whose weights are the rows of one matrix."""

    def __init__(self, trials: Sequence[StackedTrial]) -> None:
        by_rule: defaultdict[Hashable, list[StackedTrial]] = defaultdict(list)
        for trial in trials:
            optimizer = trial.update.optimizer
            by_rule[isinstance(optimizer, RowOptimizer) and optimizer.batch_key()].append(trial)
        self.trials = list(itertools.chain(*by_rule.values()))
        first = self.trials[0]
        assert first.method.gradients
        self.compute = first.method.gradients

        self.layout = Layout(first.params)
        self.weights = torch.stack([self.layout.flatten(trial.params) for trial in self.trials])
        self.grads = torch.zeros_like(self.weights)
        own = [untrained_tensors(trial.model) for trial in self.trials]
        self.untrained = {name: torch.stack([o[name].detach() for o in own]) for name in own[0]}
        self.written = [self.untrained[name] for name, _ in first.model.named_buffers()]
        """The tensors that a forward pass changes. They are restored before a step is repeated."""
        if first.method.writes_weights:
            self.written = [self.weights, *self.untrained.values()]
        self.rows = [_Row(trial, self, row) for row, trial in enumerate(self.trials)]
        self.whole = self.models(slice(None))

        self.rules = []
        for members in by_rule.values():
            start, optimizers = self.trials.index(members[0]), [t.update.optimizer for t in members]
            rows = slice(start, start + len(members))
            with_rule = [found for found in optimizers if isinstance(found, RowOptimizer)]
            if with_rule:
                self.rules.append(BatchedRule(with_rule, self.weights[rows], self.grads[rows]))
        split = first.context.data.splits["train"]
        assert isinstance(split, IndexedSplit)
        self.feed = stacked_batches(split, [trial.plan() for trial in self.trials])
        self.checks: Counter[torch.Size] = Counter()
        self.differs: set[torch.Size] = set()
        """The batch shapes on which batched gradients differed from those computed alone."""

    def step(self) -> Ended:
        """Updates every trial, and returns those that ended. The rest then need a new stack."""
        batches = next(self.feed)
        ended: Ended = {}
        for row in self.rows:
            row.before_gradients()
        losses = self._gradients(batches, ended)
        for row in self.rows:
            row.clip()
        for rules in self.rules:
            rules.step(self.trials[0].supervisor.steps + 1 - rules.optimizers[0].first_step)
        size = batches.inputs.shape[1]
        for row, loss, weight in zip(self.rows, losses, batches.total_weights, strict=True):
            if row.trial in ended:
                continue
            try:
                rates = row.finish_update(loss)
                if row.trial.report(loss, rates, size, weight, batches.ends_epoch):
                    ended[row.trial] = None
            except (Exception, KeyboardInterrupt) as error:
                ended[row.trial] = error
        return ended

    def _gradients(self, batches: Batches, ended: Ended) -> Sequence[Tensor | float]:
        """Computes all gradients at once, or singly if that fails or changes any bit."""
        shape = batches.inputs.shape[1:]
        if len(self.rows) == 1 or shape in self.differs:
            return self._one_by_one(batches, ended)
        before = [tensor.clone() for tensor in self.written]
        try:
            losses = self.compute(self.whole, batches)
        except Exception:  # Computing them singly shows which trial is at fault.
            _copy(before, self.written)
            return self._one_by_one(batches, ended)
        if not self._is_check_due(shape):
            # On a GPU the losses stay tensors, since reading them would wait for the device.
            return losses.tolist() if losses.is_cpu else losses.unbind()
        together = [losses, self.grads.clone(), *(tensor.clone() for tensor in self.written)]
        _copy(before, self.written)
        alone = self._one_by_one(batches, ended)
        results = [torch.stack(alone), self.grads, *self.written]
        if not all(map(self._agree, together, results)):
            self.differs.add(shape)
        return alone

    def _one_by_one(self, batches: Batches, ended: Ended) -> list[Tensor]:
        losses = []
        for index, row in enumerate(self.rows):
            try:
                losses.append(self.compute(row.models, batches.of(index))[0])
            except Exception as error:
                ended[row.trial] = error
                losses.append(self.weights.new_zeros(()))
        return losses

    def _is_check_due(self, shape: torch.Size) -> bool:
        self.checks[shape] += 1
        return self.checks[shape] <= (CHECKED_STEPS if shape[0] % VECTOR_ROWS else 1)

    def _agree(self, first: Tensor, second: Tensor) -> bool:
        # A GPU picks its kernels by the size of the stack, and they round differently.
        relative, absolute = (0.0, 0.0) if first.is_cpu else (1e-2, 1e-4)
        return torch.equal(first, second) or torch.allclose(first, second, relative, absolute, True)

    def models(self, rows: slice) -> Models:
        trials = self.trials[rows]
        # A model that drops nothing may lack the layers for it.
        template = max(trials, key=lambda trial: len(trial.dropout.rates))
        return Models(
            template.model,
            template.loss,
            self.layout.views(self.weights[rows]),
            self.layout.views(self.grads[rows]),
            {name: tensor[rows] for name, tensor in self.untrained.items()},
            [trial.dropout for trial in trials],
        )


class _Row:
    """Ties one trial's model and optimizer to its row of the stack."""

    def __init__(self, trial: StackedTrial, stack: Stack, row: int) -> None:
        self.trial = trial
        self.models = stack.models(slice(row, row + 1))
        self.weights = stack.layout.views(stack.weights[row])
        self.grads = stack.layout.views(stack.grads[row])
        self.flat = stack.weights[row]
        self.flat.grad = stack.grads[row]
        for name, tensor in untrained_tensors(trial.model).items():
            tensor.data = alias(stack.untrained[name][row])
        # A torch optimizer may keep or replace its tensors, so it works on copies.
        self.has_rule = isinstance(trial.update.optimizer, RowOptimizer)
        for name, param in trial.params.items() if self.has_rule else ():
            param.data, param.grad = alias(self.weights[name]), alias(self.grads[name])

    def before_gradients(self) -> None:
        self.trial.dropout.drawn.clear()
        if not self.has_rule:
            _copy([p.detach() for p in self.trial.params.values()], list(self.weights.values()))

    def clip(self) -> None:
        if self.trial.update.clip:
            self.trial.update.clip([self.flat])

    def finish_update(self, loss: Tensor | float) -> Rates:
        """Steps a torch optimizer and the scheduler, and returns the rates that were used."""
        trial, update = self.trial, self.trial.update

        def gradients() -> Tensor:
            for name, param in trial.params.items():
                # A fused kernel assumes that the gradient has its parameter's memory layout.
                param.grad = torch.empty_like(param).copy_(self.grads[name])
            return torch.as_tensor(loss)

        rates = update.rates
        if not self.has_rule:
            if trial.method.writes_weights:
                _copy(list(self.weights.values()), [p.detach() for p in trial.params.values()])
            with trial.supervisor.random:
                update.apply(gradients)
        after_update(update.scheduler)
        return rates


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
