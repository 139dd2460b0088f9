"""Many runs: training those that are missing, pairing them by seed, and giving the verdict."""
