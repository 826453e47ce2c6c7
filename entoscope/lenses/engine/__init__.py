"""How a reading is computed: in blocks, along a route, at once or over dask."""
