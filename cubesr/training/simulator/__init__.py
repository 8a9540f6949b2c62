"""Simulated Sentinel-2 revisits of high-resolution imagery. Its arrays hold the bands of ``RGBN``, in that order."""
