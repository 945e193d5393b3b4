"""The trainer, and the supervisor through which any trainer reports its steps."""
