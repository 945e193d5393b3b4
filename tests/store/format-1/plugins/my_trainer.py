from pipeline import FitContext, Plan, StepReport, TrainerSpec, hookimpl


class MyTrainerTrainer(TrainerSpec):
    """A plain loop of Adam on the CPU, for classes or values without row weights."""

    lr: float = 0.001
    """The learning rate. This trainer does not use the `optimizer` group."""

    def fit(self, context: FitContext) -> None:
        import torch  # Late, which keeps every command quick to start.
        from torch.nn.functional import cross_entropy, mse_loss

        config, model, supervisor = context.config, context.model, context.supervisor
        train = context.data.splits["train"]
        is_regression = context.data.schema.task == "regression"
        criterion = mse_loss if is_regression else cross_entropy
        optimizer = torch.optim.Adam(model.parameters(), self.lr)
        if supervisor.resumed:
            optimizer.load_state_dict(supervisor.resumed)
        supervisor.start(state=optimizer.state_dict)

        while True:
            plan = Plan(
                config.data.batch_size,
                training=True,
                shuffle=config.data.shuffle,
                seed=config.seed,
                epoch=supervisor.epoch,
                start=supervisor.position,
            )
            for position, batch in enumerate(train.batches(plan), plan.start + 1):
                optimizer.zero_grad()
                loss = criterion(model(batch.inputs), batch.targets)
                torch.autograd.backward(loss)
                optimizer.step()
                report = StepReport(
                    step=supervisor.steps + 1,
                    epoch=plan.epoch,
                    position=position,
                    raw_loss=loss.detach(),
                    rows=batch.rows,
                    weight=batch.weight,
                    ends_epoch=position == train.batch_count(plan),
                )
                # This runs the monitors, evaluations and checkpoints.
                if supervisor.step(report):
                    return


@hookimpl
def pipeline_components() -> dict[str, type[TrainerSpec]]:
    return {
        "my_trainer": MyTrainerTrainer,
    }
