"""xarray in, xarray out: the lenses, their stages, and questions about a model."""
