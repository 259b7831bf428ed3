"""Models of `ai.onnx.ml`. Each case adds several nodes to a Net, and returns their outputs."""

import itertools

import numpy as np
from onnx import TensorProto, numpy_helper
from support import Net, assert_close, reference, run

ML = "ai.onnx.ml"
CASES = {}
MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
# Few, so that features often equal a threshold.
EDGES = (-np.inf, -1.5, -1e-30, -0.0, 0.0, 1e-30, 0.25, 1.0, 2.0, 3.0, np.inf)
ROWS, FEATURES = 43, 6


def case(opset):
    return lambda make: CASES.setdefault(make.__name__, (make, opset))[0]


def ml(net, op, *inputs, **attrs):
    return net.op(op, *inputs, domain=ML, **attrs)


def finished(net, outputs, opset=3):
    model = net.model(*outputs)
    next(each for each in model.opset_import if each.domain == ML).version = opset
    model.ir_version = 10
    return model


def made(name):
    net, (make, opset) = Net(list(name.encode())), CASES[name]
    return finished(net, make(net), opset), net.feeds


def compare(outputs, ports, expected, tolerance=1e-5):
    """Strings and maps are read back through the labels of graph.json's `ports`."""
    for port, (name, wanted) in zip(ports, expected.items(), strict=True):
        actual, labels = outputs[name], port.get("labels")
        try:
            if isinstance(wanted, list):
                assert all(sorted(row) == sorted(labels) for row in wanted)
                values = np.float32([[row[key] for key in labels] for row in wanted])
                assert_close(actual, values.reshape(-1, len(labels)), tolerance)
            elif wanted.dtype == object:
                assert actual.dtype == np.int64
                assert np.array(labels, object)[actual].tolist() == wanted.tolist()
            else:
                assert (actual.dtype, labels) == (wanted.dtype, None)
                assert_close(actual, wanted, tolerance)
        except AssertionError as failure:
            failure.add_note(name)
            raise


def check(model, feeds, **options):
    result = run(model, feeds, **options)
    compare(result.outputs, result.graph["outputs"], reference(model, feeds))
    return result


def table(net, rows=ROWS, features=FEATURES, dtype=np.float32):
    """With gaps, infinities, and values on and beside the thresholds."""
    edges = np.array(EDGES, dtype)
    near = [np.nextafter(edges[[1, 6, 7]], dtype(side)) for side in (-np.inf, np.inf)]
    return net.rng.choice(
        np.concatenate([edges, *near, [np.nan] * 3], dtype=dtype), (rows, features)
    )


def trees(net, count, depth, modes=MODES, features=FEATURES, stop=0.2, gaps=(0, 1), edges=EDGES):
    """The attributes of the old operators' nodes, and each leaf's tree and node."""
    rng, rows, leaves = net.rng, [], []
    for tree in range(count):
        pending, ids = [(0, 0)], itertools.count(1)
        for node, level in pending:
            if level == depth or (level and rng.random() < stop):
                rows.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                leaves.append((tree, node))
                continue
            yes, no = next(ids), next(ids)
            test = str(rng.choice(modes)), int(rng.integers(features)), float(rng.choice(edges))
            rows.append((tree, node, *test, yes, no, int(rng.choice(gaps))))
            pending += [(yes, level + 1), (no, level + 1)]
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)), leaves


def votes(net, prefix, leaves, targets_of, low=-1):
    rows = [(*leaf, int(target)) for leaf in leaves for target in targets_of(leaf[0])]
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    weights = {f"{prefix}_weights": net.rng.uniform(low, 1, len(rows)).tolist()}
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)) | weights


def regressor(net, x, forest, targets=1, targets_of=lambda tree: [0], **attrs):
    nodes, leaves = forest
    weights = votes(net, "target", leaves, targets_of)
    return ml(net, "TreeEnsembleRegressor", x, n_targets=targets, **nodes, **weights, **attrs)


def classifier(net, op, x, **attrs):
    return ml(net, op, x, out=[f"label{len(net.nodes)}", f"scores{len(net.nodes)}"], **attrs)


def tree_classifier(net, x, forest, targets_of, low=-1, **attrs):
    nodes, leaves = forest
    weights = votes(net, "class", leaves, targets_of, low)
    return classifier(net, "TreeEnsembleClassifier", x, **nodes, **weights, **attrs)


def numbers(net, count, low=-1, high=1):
    return net.rng.uniform(low, high, count).tolist()


@case(3)
def every_comparison(net):
    x = net.input("x", table(net))
    return [regressor(net, x, trees(net, 11, 4, modes)) for modes in (MODES, *zip(MODES))]


@case(3)
def aggregates(net):
    x = net.input("x", table(net))
    return [
        regressor(net, x, trees(net, 5, 3), 3, of, aggregate_function=how, **base)
        for how in ("SUM", "AVERAGE", "MIN", "MAX")
        for of, base in (
            (lambda tree: [tree % 3], {"base_values": [1.0, 2, 3]}),
            (lambda _: net.rng.permutation(3)[:1], {}),
        )
    ]


@case(3)
def repeated_weights(net):
    x = net.input("x", table(net))
    return [regressor(net, x, trees(net, 3, 3), n, lambda _, n=n: [0, n - 1, 0]) for n in (1, 2)]


@case(3)
def shapes_of_trees(net):
    x, wide = net.input("x", table(net)), net.input("wide", table(net, features=700))
    plain = ("BRANCH_LEQ", "BRANCH_GT")
    return [
        regressor(net, x, trees(net, 3, 0)),
        regressor(net, x, trees(net, 70, 1, plain)),
        regressor(net, x, trees(net, 3, 9, plain, stop=0)),
        regressor(net, x, trees(net, 19, 24, plain, stop=0.45)),
        regressor(net, wide, trees(net, 2, 2, features=700)),
        regressor(net, wide, trees(net, 40, 2, plain, features=700, gaps=[0])),
        regressor(net, wide, trees(net, 150, 4, plain, features=700)),
        regressor(net, x, trees(net, 9, 5, plain), 37, lambda _: range(37)),
    ]


@case(3)
def boosted_classes(net):
    x, labels = net.input("x", table(net)), {"classlabels_int64s": [3, 7, 20]}
    kinds = [{"post_transform": each, "base_values": [0.1, -0.2, 0.3]} for each in TRANSFORMS]
    return [
        output
        for attrs in (*kinds, {})
        for output in tree_classifier(
            net, x, trees(net, 12, 3), lambda n: [n % 3], **labels, **attrs
        )
    ]


@case(3)
def classes_without_votes(net):
    x, labels = net.input("x", table(net)), {"classlabels_int64s": [0, 1, 2, 3]}
    return tree_classifier(net, x, trees(net, 2, 3), lambda _: net.rng.choice(4, 1), **labels)


@case(3)
def two_classes(net):
    x, labels = net.input("x", table(net)), {"classlabels_int64s": [4, 9]}
    kinds = itertools.product((-1, 0), ("NONE", "LOGISTIC"), ({}, {"base_values": [-0.3]}))
    return [
        output
        for low, transform, base in kinds
        for output in tree_classifier(
            net, x, trees(net, 2, 3), lambda _: [0], low, post_transform=transform, **labels, **base
        )
    ]


@case(3)
def forest_with_strings_and_maps(net):
    x, labels = net.input("x", table(net)), {"classlabels_strings": ["oak", 'a "b" */', "é\\"]}
    label, scores = tree_classifier(net, x, trees(net, 10, 5), lambda _: range(3), 0, **labels)
    text = net.op("Cast", label, to=TensorProto.STRING)
    by_number = ml(net, "ZipMap", scores, classlabels_int64s=[9, 2, 5])
    return [net.op("Identity", text), ml(net, "ZipMap", scores, **labels), by_number]


@case(3)
def trees_on_other_types(net):
    doubles = net.input("doubles", table(net, dtype=np.float64))
    nodes, leaves = trees(net, 9, 4)
    finer = np.nextafter(
        nodes.pop("nodes_values"), net.rng.choice([-9.0, 9], len(nodes["nodes_modes"]))
    )
    nodes["nodes_values_as_tensor"] = numpy_helper.from_array(
        np.where(abs(finer) < 1e-99, 0, finer)
    )
    integers = net.input("integers", net.rng.integers(-2, 5, (ROWS, FEATURES)))
    labels = {"classlabels_int64s": [0, 1, 2]}
    return [
        regressor(net, doubles, (nodes, leaves)),
        *tree_classifier(net, integers, trees(net, 6, 3), lambda n: [n % 3], **labels),
    ]


def tree_ensemble(net, x, dtype, count=7, depth=4, targets=2, **attrs):
    """Full trees, in which a seventh of the nodes test sets."""
    rng, inner = net.rng, 2**depth - 1
    tree, place = np.divmod(np.arange(count * inner), inner)
    modes, is_last = rng.integers(0, 7, tree.size).astype(np.uint8), place >= inner // 2
    for side, child in (("true", 2 * place + 1), ("false", 2 * place + 2)):
        ids = np.where(is_last, tree * (inner + 1) + child - inner, tree * inner + child)
        attrs |= {
            f"nodes_{side}nodeids": ids.tolist(),
            f"nodes_{side}leafs": (1 * is_last).tolist(),
        }
    sets = [[*rng.choice(5, rng.integers(1, 5), False), np.nan] for _ in modes[modes == 6]]
    tensors = {
        "nodes_splits": rng.choice(EDGES, tree.size),
        "leaf_weights": rng.uniform(-1, 1, count * (inner + 1)),
        "membership_values": np.concatenate(sets),
    }
    return ml(
        net,
        "TreeEnsemble",
        x,
        n_targets=targets,
        tree_roots=list(range(0, tree.size, inner)),
        nodes_modes=numpy_helper.from_array(modes),
        nodes_featureids=rng.integers(0, FEATURES, tree.size).tolist(),
        nodes_missing_value_tracks_true=rng.integers(0, 2, tree.size).tolist(),
        leaf_targetids=rng.integers(0, targets, count * (inner + 1)).tolist(),
        **{name: numpy_helper.from_array(data.astype(dtype)) for name, data in tensors.items()},
        **attrs,
    )


@case(5)
def tree_ensembles(net):
    x, doubles = net.input("x", table(net)), net.input("doubles", table(net, dtype=np.float64))
    return [
        *(
            tree_ensemble(net, x, np.float32, aggregate_function=n, post_transform=n // 3 * 3)
            for n in range(4)
        ),
        tree_ensemble(net, doubles, np.float64, targets=1),
    ]


@case(1)
def linear_models(net):
    x, outputs = net.input("x", net.randn(ROWS, FEATURES)), []
    for count, transform in itertools.product((1, 3), TRANSFORMS):
        attrs = {"coefficients": numbers(net, count * FEATURES), "intercepts": numbers(net, count)}
        attrs["post_transform"] = transform
        outputs.append(ml(net, "LinearRegressor", x, targets=count, **attrs))
        labels = (
            {"classlabels_ints": [5, 1, 8]} if count > 1 else {"classlabels_strings": ["n", "y"]}
        )
        outputs += classifier(net, "LinearClassifier", x, **labels, **attrs)
    # Far from a half, where onnxruntime's formula cancels.
    small = {"coefficients": numbers(net, FEATURES, -0.01, 0.01), "intercepts": [0.85]}
    return [*outputs, ml(net, "LinearRegressor", x, post_transform="PROBIT", **small)]


@case(1)
def support_vector_machines(net):
    x, outputs = net.input("x", net.randn(ROWS, FEATURES)), []

    def machine(kind, total, others, gamma=0.3):
        return {
            "kernel_type": kind,
            "kernel_params": [gamma, 0.5, 3.0],
            "support_vectors": numbers(net, total * FEATURES),
            "coefficients": numbers(net, total * others),
            "rho": numbers(net, others * (others + 1) // 2),
        }

    for kind in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        outputs.append(ml(net, "SVMRegressor", x, n_supports=9, **machine(kind, 9, 1)))
    outputs.append(ml(net, "SVMRegressor", x, n_supports=9, one_class=1, **machine("RBF", 9, 1)))
    outputs.append(ml(net, "SVMRegressor", x, n_supports=9, **machine("RBF", 9, 1, gamma=20.0)))
    outputs.append(
        ml(
            net,
            "SVMRegressor",
            x,
            coefficients=numbers(net, FEATURES),
            rho=[0.3],
            kernel_params=[0.0] * 3,
        )
    )
    for counts, is_calibrated in itertools.product(([4, 3], [3, 2, 4, 1]), (False, True)):
        attrs = machine("RBF", sum(counts), len(counts) - 1)
        if is_calibrated:
            pairs = len(attrs["rho"])
            attrs |= {"prob_a": numbers(net, pairs, -3, -1), "prob_b": numbers(net, pairs)}
        attrs |= {"vectors_per_class": counts, "classlabels_ints": [7, 5, 3, 1][: len(counts)]}
        outputs += classifier(net, "SVMClassifier", x, **attrs)
    return outputs


@case(1)
def preprocessing(net):
    values = net.randn(ROWS, FEATURES)
    values[3] = 0
    x, gaps = net.input("x", values), net.input("gaps", table(net))
    codes = net.input("codes", net.rng.integers(-1, 4, (ROWS, FEATURES)))
    each = numbers(net, FEATURES)
    return [
        ml(net, "Scaler", x, offset=each, scale=each[::-1]),
        ml(net, "Scaler", codes, offset=[1.0], scale=[0.5]),
        ml(net, "Imputer", gaps, imputed_value_floats=each, replaced_value_float=np.nan),
        ml(net, "Imputer", gaps, imputed_value_floats=[7.0], replaced_value_float=0.25),
        ml(net, "Imputer", codes, imputed_value_int64s=[9], replaced_value_int64=-1),
        *(ml(net, "Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2")),
        ml(net, "Binarizer", x, threshold=0.2),
        ml(net, "ArrayFeatureExtractor", x, net.ints(4, 0, 4)),
        ml(net, "FeatureVectorizer", x, gaps, inputdimensions=[8, 3]),
    ]


@case(2)
def encoders(net):
    codes = net.input("codes", net.rng.choice([-9, 0, 1, 2, 5, 1 << 40], (ROWS, 1)))
    reals = net.input("reals", net.rng.choice(np.float32([0, 1, 2.5, -3, np.nan]), (ROWS, 2)))
    names = ml(net, "CategoryMapper", codes, cats_int64s=[5, 1], cats_strings=["a", "b"])
    picked = ml(net, "LabelEncoder", codes, keys_int64s=[0, 2], values_strings=["b", "c"])
    whole = net.input("whole", net.rng.choice(np.float32([0, 1, 3, 8]), (ROWS, 1)))
    return [
        names,
        ml(net, "LabelEncoder", codes, keys_int64s=[2, 0, 1], values_floats=[0.5, 1.5, 2.5]),
        ml(net, "LabelEncoder", codes, keys_int64s=[1 << 40, -9, 5], values_int64s=[1, 2, 3]),
        ml(
            net,
            "LabelEncoder",
            reals,
            keys_floats=[2.5, 0.0],
            values_int64s=[1, 2],
            default_int64=8,
        ),
        ml(net, "LabelEncoder", picked, keys_strings=["c", "z"], values_int64s=[1, 2]),
        ml(net, "OneHotEncoder", codes, cats_int64s=[5, 0, 1]),
        ml(net, "OneHotEncoder", whole, cats_int64s=[0, 1, 3, 8], zeros=0),
        ml(net, "OneHotEncoder", names, cats_strings=["b", "a"]),
    ]


@case(4)
def encoders_of_tensors(net):
    reals = net.input("reals", net.rng.choice(np.float32([0, 1, 2.5, np.nan]), (ROWS, 2)))
    tensors = {
        "keys": np.float32([np.nan, 2.5]),
        "values": np.int64([4, 5]),
        "default": np.int64([6]),
    }
    attrs = {f"{name}_tensor": numpy_helper.from_array(data) for name, data in tensors.items()}
    return [ml(net, "LabelEncoder", reals, **attrs)]
