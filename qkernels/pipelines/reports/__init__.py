"""Scores, and their tables and pictures."""
