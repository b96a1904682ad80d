"""The one scan reader, for one scan or many."""
