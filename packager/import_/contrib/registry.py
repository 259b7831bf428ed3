"""The table of the domain's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx.defs import OpSchema

from packager.import_.call import Handler, Item, OperatorCall, handles
from packager.import_.model_file import qualified
from packager.import_.signatures import make_schema

DOMAIN = "com.microsoft"
SCHEMAS: dict[str, OpSchema] = {}


def contrib(
    name: str, inputs: str, attributes: str = "", outputs: int = 1
) -> Callable[[Handler], Handler]:
    """The arguments are `make_schema`'s. The handler gets None for each input that is left out."""

    def register(handler: Handler) -> Handler:
        SCHEMAS[name] = make_schema(name, inputs, attributes, outputs, DOMAIN)

        @handles(qualified(name, DOMAIN))
        def with_all_inputs(call: OperatorCall, *given: Item) -> Sequence[Item]:
            return handler(call, *given, *[None] * (len(inputs.split()) - len(given)))

        return handler

    return register
