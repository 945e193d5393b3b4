"""What a run keeps on disk, the commands that manage stored runs, and their copy in MLflow."""
