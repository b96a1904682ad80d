"""The classifier as a task for the training loop, and what a run of it will cost."""
