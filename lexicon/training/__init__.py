"""A step and a score: the batch, the loss, the optimisers, the FLOPs, and what a user's own arm must pass."""
