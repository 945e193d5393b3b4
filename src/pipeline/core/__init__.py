"""What every other package builds on: the config, the plugin contracts and processes."""
