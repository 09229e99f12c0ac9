"""Small files in other programs' formats: by the format's library where it writes, else as its description says."""

import json
import struct

import h5py
import nibabel
import numpy as np
import tensorstore
import tifffile
import zarr
from pylibCZIrw.czi import create_czi


def czi(path, scenes, compression=None, names=None):
    """Each scene is (channel, z, y, x), perhaps with colours, and a mosaic of two tiles. Pixels are 0.25 um."""
    with create_czi(str(path), compression_options=compression) as file:
        for number, scene in enumerate(scenes):
            for c, z in np.ndindex(scene.shape[:2]):
                plane = scene[c, z].reshape(*scene.shape[2:4], -1)[..., ::-1]
                for left, right in ((0, 20), (20, None)):
                    tile, place = np.ascontiguousarray(plane[:, left:right]), (number * 100 - 7 + left, 3)
                    file.write(tile, place, {"C": c, "Z": z}, scene=number)
        file.write_metadata(channel_names=names, scale_x=2.5e-7, scale_y=2.5e-7, scale_z=1e-6)
    return path


def lif(path, pixels, padding=0):
    """(channel, z, y, x) of bytes; or (1, z, y, x, 3), stored with blue first. Pixels are 0.5 um."""
    is_colour = pixels.ndim == 5
    stored = np.pad(pixels[..., ::-1], [(0, 0)] * 3 + [(0, padding), (0, 0)]) if is_colour else pixels.copy()
    luts = [("Blue", 3), ("Green", 2), ("Red", 1)] if is_colour else [("Green", 0), ("Red", 0)][: len(pixels)]
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="8" NameOfMeasuredQuantity="" Min="0" '
        f'Max="255" Unit="" LUTName="{name}" IsLUTInverted="0" '
        f'BytesInc="{at * (is_colour or stored.strides[0])}" BitInc="0"/>'
        for at, (name, tag) in enumerate(luts)
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{4 - at}" NumberOfElements="{pixels.shape[at]}" Origin="0" Unit="m" '
        f'Length="{(pixels.shape[at] - 1) * 5e-7}" BytesInc="{stored.strides[at]}" BitInc="0"/>'
        for at in (3, 2, 1)
    )
    text = (
        '<LMSDataContainerHeader Version="2"><Element Name="a"><Children><Element Name="cell"><Data><Image>'
        f"<ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}</Dimensions></ImageDescription>"
        f'</Image></Data><Memory Size="{stored.size}" MemoryBlockID="M"/></Element></Children></Element>'
        "</LMSDataContainerHeader>"
    )
    start = struct.pack("<IIBI", 0x70, 2 * len(text) + 5, 0x2A, len(text)) + text.encode("utf-16-le")
    path.write_bytes(start + struct.pack("<IIBQBI", 0x70, 16, 0x2A, stored.size, 0x2A, 1) + b"M\0" + stored.tobytes())
    return path


def dm(path, *images, depth_unit="nm"):
    """Images of bytes behind a thumbnail, with steps of 2, 3 and 4 nm along X, Y and Z."""
    version = int(path.suffix[-1])
    size = ">Q" if version == 4 else ">I"

    def numbers(*values):
        return b"".join(struct.pack(size, value) for value in values)

    def group(tags):
        entries = tags.items() if isinstance(tags, dict) else [("", tag) for tag in tags]
        return bytes([isinstance(tags, dict), 0]) + numbers(len(tags)) + b"".join(entry(*one) for one in entries)

    def entry(name, value):
        if is_group := isinstance(value, dict | list):
            body = group(value)
        elif isinstance(value, str):
            body = b"%%%%" + numbers(3, 20, 4, len(value)) + value.encode("utf-16-le")
        elif isinstance(value, np.ndarray):
            body = b"%%%%" + numbers(3, 20, 10, value.size) + value.tobytes()
        else:
            kind, code = (6, "<f") if isinstance(value, float) else (5, "<I")
            body = b"%%%%" + numbers(1, kind) + struct.pack(code, value)
        return struct.pack(">BH", 21 - is_group, len(name)) + name.encode() + numbers(len(body)) * (version - 3) + body

    def image(pixels):
        scales = [{"Scale": step, "Units": unit} for step, unit in ((2.0, "nm"), (3.0, "nm"), (4.0, depth_unit))]
        data = {"Data": pixels, "DataType": 6, "Dimensions": list(pixels.shape[::-1])}
        return {"ImageData": {"Calibrations": {"Dimension": scales[: pixels.ndim]}, **data}}

    tags = group({"ImageList": [*map(image, (np.ones((4, 4), "u1"), *images))], "Thumbnails": [{"ImageIndex": 0}]})
    path.write_bytes(struct.pack(">I", version) + numbers(len(tags)) + struct.pack(">I", 1) + tags + bytes(8))
    return path


def velox(path, detectors):
    with h5py.File(path, "w") as file:
        file["Version"] = ['{"version": "8", "format": "Velox"}']
        for number, (name, frames) in enumerate(detectors.items()):
            size = {"PixelSize": {"width": "2e-9", "height": "3e-9"}, "PixelUnitX": "m", "PixelUnitY": "m"}
            text = json.dumps({"BinaryResult": {"Detector": name, **size}}).encode().ljust(300, b"\0")
            file.create_dataset(f"Data/Image/{number}/Data", data=np.moveaxis(frames, 0, -1), chunks=True)
            file[f"Data/Image/{number}/Metadata"] = np.frombuffer(text, "u1")[:, np.newaxis]
    return path


def imaris(path, pixels):
    """(time, channel, z, y, x) at two levels, padded with 255. Voxels are 2 x 0.5 x 0.5 um."""

    def state(group, **values):
        group.attrs.update({key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()})

    with h5py.File(path, "w") as file:
        for level, t, c in np.ndindex(2, *pixels.shape[:2]):
            volume = pixels[t, c, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}")
            padded = np.pad(volume, [(0, -side % 16) for side in volume.shape], constant_values=255)
            group.create_dataset("Data", data=padded, chunks=(16, 16, 16), compression="gzip")
            state(group, **{f"ImageSize{axis}": side for axis, side in zip("ZYX", volume.shape, strict=True)})
            state(file.require_group(f"DataSetInfo/Channel {c}"), Name=f"dye {c}")
        image = file.create_group("DataSetInfo/Image")
        for at, step in enumerate((0.5, 0.5, 2)):
            state(image, Unit="um", **{f"ExtMin{at}": 10, f"ExtMax{at}": 10 + step * pixels.shape[-1 - at]})
    return path


def matlab(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = np.ones((3, 3))
        for name, value in variables.items():
            file[name] = value.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def nifti(path, pixels, kind=nibabel.Nifti1Image, scaling=(None, None)):
    image = kind(pixels.T, np.diag([0.5, 0.25, 2, 1]))
    image.header.set_xyzt_units("micron", "msec")
    image.header.set_slope_inter(*scaling)
    image.to_filename(path)
    return path


def n5(path, pixels, chunk=16, **attributes):
    metadata = {"compression": {"type": "gzip"}, "blockSize": [chunk, chunk, 2, 1][: pixels.ndim], **attributes}
    spec = {"driver": "n5", "kvstore": f"file://{path}/", "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=pixels.dtype, shape=pixels.T.shape).result().write(pixels.T).result()
    return path


def precomputed(path, pixels, resolution=(4, 8, 40), **scale):
    """Adds a scale of (channel, z, y, x)."""
    scale = {
        "resolution": resolution,
        "size": pixels.T.shape[:3],
        "chunk_size": [16, 16, 2],
        "encoding": "raw",
        **scale,
    }
    whole = {"type": "image", "data_type": pixels.dtype.name, "num_channels": len(pixels)}
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{path}/", "scale_metadata": scale}
    tensorstore.open(spec | {"multiscale_metadata": whole}, create=True).result().write(pixels.T).result()
    return path


def slices(folder, volume, first=8):
    folder.mkdir(parents=True)
    for number, plane in enumerate(volume, first):
        tifffile.imwrite(folder / f"run2_z{number}.tif", plane)
    return folder


def ome_zarr(path, volume, version=2, chunk=16):
    """With the steps of `precomputed`. Version 3 is sharded."""
    group = zarr.open_group(path, zarr_format=version)
    shards = (2, 4 * chunk, 4 * chunk) if version == 3 else None
    group.create_array("0", data=volume, chunks=(2, chunk, chunk), shards=shards)
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [40, 8, 4]}]}
    image = {"multiscales": [{"axes": [{"name": name, "unit": "nanometer"} for name in "zyx"], "datasets": [level]}]}
    group.attrs.update({"ome": image} if version == 3 else image)
    return path
