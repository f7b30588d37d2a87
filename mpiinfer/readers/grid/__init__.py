"""NetCDF files and Zarr stores, through xarray."""
