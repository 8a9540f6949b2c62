"""What a cube is: conventions, validation and grids."""
