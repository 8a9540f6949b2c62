"""Choosing, registering and imputing revisits."""
