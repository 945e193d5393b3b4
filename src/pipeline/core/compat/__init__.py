"""The private names that we use of other libraries, each under a version cap and a test."""
