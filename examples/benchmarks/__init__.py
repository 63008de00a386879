"""Timings and comparisons with other methods."""
