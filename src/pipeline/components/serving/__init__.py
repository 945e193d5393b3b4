"""Serves a user's LightningModule along the path on which it was scored."""
