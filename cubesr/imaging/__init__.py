"""Image processing, on arrays only."""
