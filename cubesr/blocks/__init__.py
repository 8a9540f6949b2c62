"""All that knows Dask's insides: windows, graphs and bundles of tasks."""
