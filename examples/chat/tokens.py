"""Turn lines of text into the token ids that generate.cpp reads, or its ids back into text."""

import argparse
import sys

from chat import turn
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("direction", choices=("encode", "decode"))
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    for number, line in enumerate(map(str.strip, sys.stdin)):
        if arguments.direction == "encode":
            print(*turn(tokenizer, line, is_first=number == 0), flush=True)
        else:
            print(tokenizer.decode([*map(int, line.split())], False), flush=True)


if __name__ == "__main__":
    main()
