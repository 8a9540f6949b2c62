"""Running a network over a cube."""
