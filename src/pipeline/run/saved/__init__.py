"""A run that was stored: predicts, scores and exports from its folder alone."""
