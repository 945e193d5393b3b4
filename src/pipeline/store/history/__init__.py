"""Lists, compares and removes stored runs. Imports neither torch nor MLflow."""
