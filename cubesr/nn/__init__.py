"""Network architectures. Tensors only: nothing here knows of cubes or files."""
