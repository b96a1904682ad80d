"""Folders, spreadsheets and arrays of volumes, as they are kept."""
