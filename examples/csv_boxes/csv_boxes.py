"""A gpueval plug-in: boxes from a CSV file, scored by COCO's rules.

    pip install examples/csv_boxes
    gpueval run csv-boxes --model hf:facebook/detr-resnet-50 --root DIR

DIR/val.csv has the columns image, label, x1, y1, x2, y2. An image without objects has one row with an empty label.
"""

import csv
from pathlib import Path
from typing import Any

import gpueval

CORNERS = ("x1", "y1", "x2", "y2")


def read(root: Path, split: str) -> list[dict[str, Any]]:
    path, images = root / f"{split}.csv", {}
    with open(path, encoding="utf-8-sig", newline="") as file:
        heading = file.readline()
        separator = max(",;\t", key=heading.count)
        columns = [name.strip().strip('"').lower() for name in heading.split(separator)]
        rows = csv.DictReader(file, columns, restval="", delimiter=separator, skipinitialspace=True)
        if not {"image", "label", *CORNERS} <= set(columns):
            raise gpueval.GpuevalError(f"{path} must start with the line image,label,x1,y1,x2,y2.")
        for row in rows:
            name, label = row["image"].strip(), row["label"].strip()
            if not name and not label:  # spreadsheets save empty rows as commas
                continue
            image = images.setdefault(name, {"image_id": name, "image": name, "boxes": [], "labels": []})
            try:
                if not name or any(row.get(None, ())):
                    raise ValueError("too many cells" if name else "the image has no name")
                if label:
                    image["boxes"].append([float(row[corner]) for corner in CORNERS])
                    image["labels"].append(label)
                elif any(row[corner].strip() for corner in CORNERS):
                    raise ValueError("the box has no label")
            except ValueError as error:
                raise gpueval.GpuevalError(f"{path}, line {rows.line_num + 1}: {error}.") from None
    return list(images.values())


gpueval.register("csv-boxes", read, protocol="coco", summary="Boxes from a CSV file, COCO's AP")
