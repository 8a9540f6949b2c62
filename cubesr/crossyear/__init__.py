"""Comparing the years of an archive."""
