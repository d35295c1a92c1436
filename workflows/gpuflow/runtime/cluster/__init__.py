"""Starting, examining and driving Dask workers."""
