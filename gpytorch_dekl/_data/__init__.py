"""Rows: how they come in, which of them belong together, which are held out, and their standard units."""
