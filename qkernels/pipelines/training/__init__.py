"""The one training loop, for any task, on one device or several."""
