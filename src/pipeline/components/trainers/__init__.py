"""The built-in trainers, and the supervisor to which any trainer reports its steps."""
