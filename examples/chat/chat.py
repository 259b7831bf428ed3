"""Chat with a decoder, a line for each question: chat.py BUNDLE TOKENIZER"""

import argparse
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import packager

END = "<|im_end|>"
SYSTEM = f"<|im_start|>system\nYou are a helpful assistant.{END}"
MOST_TOKENS = 256  # of an answer


def turn(tokenizer: CompiledTokenizer, question: str, is_first: bool) -> list[int]:
    """In ChatML. It closes the answer before it, whose last token no run has taken."""
    text = f"\n<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"
    return list(
        tokenizer.encode((SYSTEM if is_first else END) + text, add_special_tokens=False).ids
    )


def next_token(model: packager.Model, tokens: Sequence[int]) -> int:
    """Adds the tokens to the KV cache, in pieces if they are more than one run takes."""
    longest = model.inputs[0].max_shape[1]
    for start in range(0, len(tokens), longest):
        ids = np.array([tokens[start : start + longest]], np.int64)
        past, total = model.state_length, model.state_length + ids.size
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
        }
        logits = model.run({info.name: inputs[info.name] for info in model.inputs})["logits"]
    return int(logits[0, -1].argmax())


def answer(model: packager.Model, prompt: Sequence[int], end: int | None) -> Iterator[int]:
    token = next_token(model, prompt)
    for _ in range(MOST_TOKENS):
        if token == end:
            return
        yield token
        token = next_token(model, [token])


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer each line of standard input.")
    parser.add_argument("bundle", help="the folder that the model was built into")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    with packager.load(arguments.bundle) as model:
        for question in map(str.strip, sys.stdin):
            prompt = turn(tokenizer, question, is_first=model.state_length == 0)
            if model.state_length + len(prompt) + MOST_TOKENS > model.state_capacity:
                print("(the cache is full, so the chat starts again)", file=sys.stderr)
                model.reset()
                prompt = turn(tokenizer, question, is_first=True)
            stream = tokenizer.decode_stream()
            for token in answer(model, prompt, tokenizer.token_to_id(END)):
                print(stream.step(token) or "", end="", flush=True)
            print()


if __name__ == "__main__":
    try:
        main()
    except (packager.PackagerError, OSError) as error:
        sys.exit(f"error: {error}")
