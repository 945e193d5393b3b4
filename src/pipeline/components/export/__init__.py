"""Writes a trained model in formats that run without this package, and checks each one."""
