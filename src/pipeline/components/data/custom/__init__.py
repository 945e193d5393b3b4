"""Users' own Datasets and DataModules."""
