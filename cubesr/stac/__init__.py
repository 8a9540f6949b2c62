"""Reading Sentinel-2 from STAC."""
