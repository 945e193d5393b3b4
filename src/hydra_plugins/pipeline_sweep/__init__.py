"""Hydra finds launchers and sweepers here. Every Hydra app imports this, so it stays light."""
