"""Download whisper-tiny, and write encoder.onnx, decoder.onnx and tokenizer.json here."""

import shutil

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/whisper-tiny"
FILES = {
    "onnx/encoder_model.onnx": "encoder.onnx",
    "onnx/decoder_model_merged.onnx": "decoder.onnx",
    "tokenizer.json": "tokenizer.json",
}


def main() -> None:
    for source, name in FILES.items():
        shutil.copyfile(hf_hub_download(REPOSITORY, source), name)


if __name__ == "__main__":
    main()
