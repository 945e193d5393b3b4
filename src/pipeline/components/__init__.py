"""The built-in plugins: data, models, optimizers, trainers, monitors, evaluation and export."""
