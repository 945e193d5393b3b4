"""Hydra composes the config and pydantic validates it. Nothing here imports torch."""
