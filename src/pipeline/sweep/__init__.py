"""Many runs from one command: Hydra's launcher and sweepers, and the sweep folder."""
