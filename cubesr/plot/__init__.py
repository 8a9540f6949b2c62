"""Pictures of cubes and results. Importing this package does not import matplotlib; its modules do."""
