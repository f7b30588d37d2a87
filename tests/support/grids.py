"""A small atmosphere, and its rows as xarray itself stacks them."""

import itertools
import warnings

import numpy as np
import pytest

xr = pytest.importorskip("xarray")  # an offline GPU machine may lack it
cftime = pytest.importorskip("cftime")

SIZES = {"time": 4, "lev": 3, "lat": 5, "lon": 6}


def state(seed=0, **sizes):
    sizes, rng = SIZES | sizes, np.random.default_rng(seed)

    def field(*dims):
        return dims, rng.standard_normal([sizes[dim] for dim in dims], np.float32)

    return xr.Dataset(
        {"t": field(*sizes), "q": field("lon", "lev", "time", "lat"), "z": field("lat", "lon")},
        {
            "time": np.datetime64("2020-01-01", "ns") + np.arange(sizes["time"]).astype("m8[D]"),
            "lev": np.linspace(1000, 100, sizes["lev"]),
            "lat": ("lat", np.linspace(-60, 60, sizes["lat"]), {"units": "degrees_north"}),
        },
    )


def stacked(dataset, names, features):
    rows = [dim for dim in dataset[names[0]].dims if dim not in features]
    sizes, parts = {dim: dataset.sizes[dim] for dim in rows}, []
    for name in names:
        own = {dim: dataset.sizes[dim] for dim in features if dim in dataset[name].dims}
        values = dataset[name].variable.set_dims(sizes | own).values
        parts.append(values.reshape(np.prod([*sizes.values()], dtype=int), -1))
    return np.hstack(parts)


def save_grid(dataset, path, chunks=None, **options):
    """`chunks` gives a length for each dimension, and asks for compression."""
    is_zarr = path.suffix == ".zarr"
    for name, variable in dataset.data_vars.items() if chunks else ():
        lengths = tuple(min(chunks[dim], size) for dim, size in variable.sizes.items())
        packing = {"chunks": lengths} if is_zarr else {"chunksizes": lengths, "zlib": True}
        options.setdefault("encoding", {})[name] = packing
    with warnings.catch_warnings(action="ignore"):
        if is_zarr:
            dataset.to_zarr(path, mode="w", **options)
        else:
            dataset.to_netcdf(path, engine="netcdf4", **options)
    return path


def save_archive(dataset, folder, cuts, calendar="noleap", suffix="nc", chunks=None):
    """As CMIP has it: each variable in a folder of its own, in files cut at these time steps."""
    for name, edges in cuts.items():
        (folder / name / "v1").mkdir(parents=True, exist_ok=True)
        for start, stop in itertools.pairwise(edges or [0, 1]):
            part = dataset[[name]]
            if edges:  # each counts from a date of its own, and the names sort backwards
                facts = {"units": f"days since {2260 + start}-01-01", "calendar": calendar}
                dates = [
                    cftime.datetime(2260 + n, 7, 1, calendar=calendar) for n in range(start, stop)
                ]
                times = cftime.date2num(dates, facts["units"], calendar)
                facts["valid_range"] = [0, int(times[-1])]
                part = part.isel(time=slice(start, stop)).assign_coords(time=("time", times, facts))
            options = {"unlimited_dims": ["time"]} if edges and suffix == "nc" else {}
            save_grid(part, folder / name / f"v1/{name}_{99 - start}.{suffix}", chunks, **options)
    return folder
