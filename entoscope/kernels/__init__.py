"""Tensors in, tensors out. Nothing here knows of xarray or models."""
