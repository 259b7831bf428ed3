"""Download all-MiniLM-L6-v2, and write minilm.onnx and tokenizer.json here."""

import shutil

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def main() -> None:
    shutil.copyfile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), "minilm.onnx")
    shutil.copyfile(hf_hub_download(REPOSITORY, "tokenizer.json"), "tokenizer.json")


if __name__ == "__main__":
    main()
