"""Where trials run: on this machine, on Ray, or through one of the launchers of Hydra."""
