"""The task-independent training loop, with its optimisers, checkpoints and losses."""
