"""The run folder and its formats: the truth that MLflow mirrors."""
