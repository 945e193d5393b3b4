"""Serves a user's model along the path on which it was scored."""
