"""Download torchvision's pretrained SSDlite, and write ssdlite.onnx and labels.txt here."""

from pathlib import Path

import torch
from torchvision.models import detection


def main() -> None:
    weights = detection.SSDLite320_MobileNet_V3_Large_Weights.COCO_V1
    model = detection.ssdlite320_mobilenet_v3_large(weights=weights, score_thresh=0.4).eval()
    names = ["boxes", "scores", "labels"]
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 320, 320),),
        "ssdlite.onnx",
        input_names=["image"],
        output_names=names,
        dynamic_axes={name: {0: "detections"} for name in names},
        dynamo=False,
    )
    labels = weights.meta["categories"]
    Path("labels.txt").write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")


if __name__ == "__main__":
    main()
