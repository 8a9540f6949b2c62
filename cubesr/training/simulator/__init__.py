"""Simulated Sentinel-2 revisits of high-resolution imagery."""
