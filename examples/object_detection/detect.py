"""Draw boxes around what a photograph shows: detect.py BUNDLE LABELS.txt IMAGE RESULT"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import packager


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the boxes that a detector finds.")
    parser.add_argument("bundle", help="the folder that the model was built into")
    parser.add_argument("labels", type=Path, help="a text file with one class on each line")
    parser.add_argument("image")
    parser.add_argument("result", help="the image file to write")
    arguments = parser.parse_args()

    labels = arguments.labels.read_text(encoding="utf-8").splitlines()
    with Image.open(arguments.image) as file:
        photo = ImageOps.exif_transpose(file).convert("RGB")
    with packager.load(arguments.bundle) as model:
        height, width = model.inputs[0].shape[2:]
        pixels = np.asarray(photo.resize((width, height)), np.float32) / 255
        found = model.run({"image": pixels.transpose(2, 0, 1)[np.newaxis]})
    boxes = found["boxes"] * np.tile([photo.width / width, photo.height / height], 2)
    canvas = ImageDraw.Draw(photo)
    for box, score, label in zip(boxes.tolist(), found["scores"], found["labels"], strict=True):
        print(caption := f"{labels[label]} {score:.0%}")
        canvas.rectangle(box, outline="red", width=2)
        corner = box[0] + 2, box[1]
        canvas.rectangle(canvas.textbbox(corner, caption), fill="red")
        canvas.text(corner, caption, fill="white")
    photo.save(arguments.result)


if __name__ == "__main__":
    try:
        main()
    except (packager.PackagerError, OSError) as error:
        sys.exit(f"error: {error}")
