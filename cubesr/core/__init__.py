"""Normalising a cube: axes, bands, no-data, radiometry, grids, areas and time."""
