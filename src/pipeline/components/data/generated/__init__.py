"""Problems that need no download, and have as many test rows as a benchmark wants."""
