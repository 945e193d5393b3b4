"""Next-byte prediction on any file."""
