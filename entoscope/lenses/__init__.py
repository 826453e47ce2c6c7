"""xarray in, xarray out: the lenses and their stages."""
