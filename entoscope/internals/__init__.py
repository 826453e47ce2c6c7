"""Every use of a private name of torch or xarray, each with what stands in if that name goes."""
