"""Sentinel-2 and high-resolution archives, from STAC or files."""
