"""Stable masks, and filling the missing years of a high-resolution archive."""
