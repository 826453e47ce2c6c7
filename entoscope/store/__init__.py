"""Caches in zarr, on a disk or at an fsspec URL. Whatever is missing, damaged or unfinished is an error."""
