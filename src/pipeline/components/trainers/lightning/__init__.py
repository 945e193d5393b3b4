"""The default trainer: Lightning's Trainer, for built-in models and for users' own modules."""
