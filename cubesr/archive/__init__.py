"""High-resolution imagery from STAC or files, on a grid nested in a cube's."""
