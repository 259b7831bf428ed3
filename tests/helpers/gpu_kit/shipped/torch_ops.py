"""The operators of networks.py in PyTorch, and a network replayed as a CUDA graph."""

import torch
from torch.nn import functional

from . import networks

_WARM_UP_RUNS = 3


class TorchOps:
    relu, relu6 = staticmethod(functional.relu), staticmethod(functional.relu6)
    gelu, silu = staticmethod(functional.gelu), staticmethod(functional.silu)
    add, mul = staticmethod(torch.add), staticmethod(torch.mul)

    def __init__(self, device, dtype, layout):
        self.device, self.dtype, self.layout = device, dtype, layout

    def constant(self, array):
        tensor = torch.from_numpy(array).to(self.device)
        tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        return tensor.contiguous(memory_format=self.layout) if tensor.ndim == 4 else tensor

    def conv(self, filters, bias, stride, groups):
        w, b = self.constant(filters), self.constant(bias)
        return lambda x: functional.conv2d(x, w, b, stride, w.shape[-1] // 2, groups=groups)

    def linear(self, weights, bias):
        w, b = self.constant(weights), None if bias is None else self.constant(bias)
        return lambda x: functional.linear(x, w, b)

    def embedding(self, rows):
        table = self.constant(rows)
        return lambda ids: functional.embedding(ids, table)

    def layer_norm(self, scale, bias):
        w, b = self.constant(scale), self.constant(bias)
        return lambda x: functional.layer_norm(x, w.shape, w, b, 1e-5)

    def rms_norm(self, scale):
        w = self.constant(scale)
        return lambda x: functional.rms_norm(x, w.shape, w, 1e-5)

    def max_pool(self, x):
        return functional.max_pool2d(x, 3, 2, 1)

    def average(self, x):
        return x.mean((2, 3))

    def last_token(self, x):
        return x[:, -1:]

    def split_heads(self, x, count):
        return x.unflatten(2, (count, -1)).transpose(1, 2)

    def join_heads(self, x):
        return x.transpose(1, 2).flatten(2)

    def turned(self, x, size):
        return torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1)

    def attention(self, q, k, v, size):
        return functional.scaled_dot_product_attention(q, k, v, scale=size**-0.5)

    def cached_attention(self, heads, kv_heads, size, capacity):
        """A graph needs fixed shapes, so it reads the whole cache, through a mask."""
        shape, group = (1, kv_heads, capacity, size), heads // kv_heads
        keys, values = (torch.zeros(shape, dtype=self.dtype, device=self.device) for _ in "kv")
        places = torch.arange(capacity, device=self.device)

        def attend(q, k, v, positions):
            keys.index_copy_(2, positions[0], k)
            values.index_copy_(2, positions[0], v)
            seen = places <= positions[0].repeat(group)[:, None]
            rows = q.reshape(1, kv_heads, -1, size)
            mixed = functional.scaled_dot_product_attention(rows, keys, values, seen)
            return mixed.reshape(q.shape)

        return attend


def missing():
    """Why PyTorch cannot be timed, if it cannot."""
    if not hasattr(functional, "rms_norm"):
        return f"PyTorch {torch.__version__} is older than 2.4"
    return None if torch.cuda.is_available() else "PyTorch finds no GPU"


def versions():
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def evaluated(ops, network, feeds):
    """The network's function, its last inputs, and its output after these runs."""
    forward = getattr(networks, network["function"])(ops, **network["sizes"])
    with torch.no_grad():
        for feed in feeds:
            inputs = [ops.constant(array) for array in feed.values()]
            output = forward(*inputs)
    return forward, inputs, output.float().cpu().numpy()


def contenders(network, precision, feeds, compiles):
    """Each way to run it: its name, a run that returns when the GPU has finished, its output."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = torch.float16 if precision == "fp16" else torch.float32
    layouts = {"PyTorch": torch.contiguous_format}
    if any(array.ndim == 4 for array in feeds[0].values()):
        layouts["PyTorch, channels last"] = torch.channels_last
    for name, layout in layouts.items():
        forward, inputs, output = evaluated(TorchOps("cuda", dtype, layout), network, feeds)
        yield name, _replay(forward, inputs), output
        if compiles:
            yield f"{name}, compiled", _replay(torch.compile(forward), inputs), output


def _replay(forward, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        torch.cuda.synchronize()
        # cuDNN picks its algorithms in the first runs, which may not be captured.
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(_WARM_UP_RUNS):
                forward(*inputs)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            output = forward(*inputs)

    def run(_alive=(forward, inputs, output)):
        graph.replay()
        torch.cuda.synchronize()

    return run
