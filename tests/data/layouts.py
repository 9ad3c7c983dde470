"""Writers of the official annotation formats."""

import numpy as np
from scipy.io import savemat


def dog_xml(*boxes):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><bndbox>{box.format(*b)}</bndbox></object>" for b in boxes)
    return f"<annotation>{objects}</annotation>"


def car(box, class_id, **fields):
    corners = dict(zip(("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2"), box, strict=True))
    return {**corners, "class": np.uint8(class_id), **fields}


def save_mat(path, annotations=(), class_names=()):
    """Write a MATLAB struct array and a cell array of strings, as Stanford Cars has them."""
    variables = {}
    if annotations:
        fields = [(name, object) for name in annotations[0]]
        variables["annotations"] = np.array([tuple(row.values()) for row in annotations], fields)
    if len(class_names):
        variables["class_names"] = np.array(class_names, dtype=object)
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables)
