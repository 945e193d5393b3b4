from pipeline.run.scoring import score_and_export as conclude  # noqa: F401
