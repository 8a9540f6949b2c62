"""Zarr stores and Cloud Optimized GeoTIFFs."""
