"""The twins of the structs in this folder's CUDA sources."""

import numpy as np

from gpuclassify.kernels.pixels import fields

OUTCOME = np.dtype(fields("u4", "is_cut is_unfinished"))
SEARCH = np.dtype(
    fields("u8", "maps seeds outcome")
    + fields("i4", "wanted rim", (2, 2))
    + fields("i4", "planes rows cols min_size")
    + fields("f4", "threshold"),
    align=True,
)
FLOWS = np.dtype(
    fields(SEARCH, "search")
    + fields("u8", "object_count objects arrivals ends labels other_labels heat other_heat")
    + fields("i4", "steps max_size")
    + fields("f4", "flow_threshold"),
    align=True,
)
POLYGONS = np.dtype(
    fields(SEARCH, "search")
    + fields("u8", "directions drawn_rows drawn_cols counters states nominees painted max_work")
    + fields("f8", "zoom", (2,))
    + fields("i4", "first steps sites drawn_shape", (2,))
    + fields("i4", "round")
    + fields("f4", "nms_threshold min_area"),
    align=True,
)
WATERSHED = np.dtype(
    fields(SEARCH, "search")
    + fields("u8", "active_rounds parents sizes states best levels distances other_distances")
    + fields("u4", "weights", (3,))
    + fields("i4", "wanted_planes rim_planes", (2,))
    + fields("i4", "objects boundary classes_overlap has_background axis round"),
    align=True,
)
OBJECT_BYTES = 56
COUNTERS_BYTES = 24
EDGE_BYTES = 16
