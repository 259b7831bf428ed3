"""Embed texts of any length, and rank them: embed.py BUNDLE TOKENIZER QUERY TEXT..."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import packager

SHOWN = 70  # characters of a text


def embed(model: packager.Model, tokenizer: CompiledTokenizer, texts: Sequence[str]) -> np.ndarray:
    """One unit vector for each text: the direction of the mean of its tokens' vectors."""
    most_rows, most_tokens = model.inputs[0].max_shape
    # A text that is longer than the bundle's range goes in pieces, each between [CLS] and [SEP].
    by_length = defaultdict(list)
    for number, text in enumerate(texts):
        first, *words, last = tokenizer.encode(text, padding=None, truncation=None).ids
        for start in range(0, max(len(words), 1), most_tokens - 2):
            piece = [first, *words[start : start + most_tokens - 2], last]
            by_length[len(piece)].append((number, piece))
    # Pieces of one length share a run, so nothing is padded.
    totals = np.zeros((len(texts), model.outputs[0].max_shape[-1]), np.float32)
    for pieces in by_length.values():
        for start in range(0, len(pieces), most_rows):
            numbers, rows = zip(*pieces[start : start + most_rows], strict=True)
            ids = np.array(rows, np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            np.add.at(totals, list(numbers), model.run(inputs)["last_hidden_state"].sum(axis=1))
    return np.asarray(totals / np.linalg.norm(totals, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank texts by their cosine to a query.")
    parser.add_argument("bundle", help="the folder that minilm.onnx was built into")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("query")
    parser.add_argument("texts", nargs="+")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    with packager.load(arguments.bundle) as model:
        vectors = embed(model, tokenizer, [arguments.query, *arguments.texts])
    cosines = vectors[1:] @ vectors[0]
    for index in np.argsort(-cosines):
        text = " ".join(arguments.texts[index].split())
        print(f"{cosines[index]:6.3f}  {text[:SHOWN]}{'...' if len(text) > SHOWN else ''}")


if __name__ == "__main__":
    try:
        main()
    except (packager.PackagerError, OSError) as error:
        sys.exit(f"error: {error}")
