"""Rows in and results out. pyarrow and h5py are imported only for the formats that need them."""
