from pipeline.tasks import MOST_CLASSES, TARGET_FIELDS, fit_targets

__all__ = ["MOST_CLASSES", "TARGET_FIELDS", "fit_targets"]
