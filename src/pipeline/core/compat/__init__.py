"""Our uses of other libraries' private names. Each has a version cap and a test."""
