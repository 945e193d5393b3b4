"""Tables: from the files that people save to one float32 matrix."""
