"""Seeded random float64 graphs. Each node is run as it is drawn, and drawn again if it is not valid."""

import itertools
import random

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch_interpreter import Interpreter

DOUBLE, BOOL, INT64 = onnx.TensorProto.DOUBLE, onnx.TensorProto.BOOL, onnx.TensorProto.INT64
UNARY = "Neg Abs Exp Sin Tanh Sigmoid Relu Floor Identity Log Sqrt Pow Clip"
BINARY = "Add Sub Mul Mul Div Max Min Sum"
ALONG_AN_AXIS = "ReduceSum ReduceMean ReduceMax ReduceLogSumExp Softmax LogSoftmax CumSum"
INVALID = (RuntimeError, ValueError, IndexError, ZeroDivisionError)
"""What PyTorch and the generator raise for operands that do not fit."""


def untyped(name, dtype=DOUBLE, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


class Scope:
    """A graph or a body that is being drawn. `pool` names the float tensors that later nodes may read."""

    def __init__(self, rng, names, values, pool, depth=0):
        self.rng, self.names, self.values, self.pool, self.depth = rng, names, dict(values), list(pool), depth
        self.nodes = []

    def emit(self, operator, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        node = helper.make_node(operator, inputs, [next(self.names) for _ in range(outputs)], **attributes)
        Interpreter().node(node, self.values)
        for tensor in (self.values[name] for name in node.output):
            if (
                not 0 < tensor.numel() <= 200
                or tensor.ndim > 4
                or not (tensor.abs() if tensor.is_floating_point() else tensor * 0).max() < 100
            ):
                raise ValueError("too large")
        self.nodes.append(node)
        return node.output[0] if outputs == 1 else list(node.output)

    def constant(self, value):
        return self.emit("Constant", value=numpy_helper.from_array(np.array(value)))

    def pick(self):
        """Mostly a recent tensor, which makes graphs deep, and else any, which makes them fan out."""
        return self.rng.choice(self.pool[-3:] if self.rng.random() < 0.5 else self.pool)

    def axis(self, x, extra=0):
        rank = self.values[x].ndim + extra
        return self.rng.randrange(-rank, rank)

    def grow(self, count):
        plain = [self.unary, *[self.binary] * 3, self.reduction, *[self.movement] * 2, self.product, self.selection]
        while count:
            nested = self.rng.random() < [0.17, 0.08, 0][self.depth]
            kind, start = self.rng.choice([self.branch, self.loop, self.scan] if nested else plain), len(self.nodes)
            try:
                made = kind(self.pick())
            except INVALID:
                del self.nodes[start:]
                continue
            self.pool += [made] if isinstance(made, str) else made
            count -= 1

    # ---- Plain nodes

    def unary(self, x):
        kind = self.rng.choice(UNARY.split())
        if kind in ("Log", "Sqrt"):
            x = self.emit("Sigmoid", x)
        return self.emit(kind, x, *{"Pow": [self.rng.choice([2.0, 3.0])], "Clip": [-0.7, 0.6]}.get(kind, []))

    def binary(self, x):
        kind, other = self.rng.choice(BINARY.split()), self.pick()
        if kind == "Div":
            other = self.emit("Add", self.emit("Sin", other), 2.0)
        return self.emit(kind, x, other, *[self.pick()] * (kind == "Sum"))

    def reduction(self, x):
        kind = self.rng.choice(ALONG_AN_AXIS.split())
        if kind.startswith("Reduce"):
            return self.emit(kind, x, [self.axis(x)], keepdims=self.rng.randrange(2))
        return self.emit(kind, x, self.axis(x)) if kind == "CumSum" else self.emit(kind, x, axis=self.axis(x))

    def movement(self, x):
        rng, rank = self.rng, self.values[x].ndim
        ends = [-99, -2, -1, 0, 1, 2, 99]
        step = rng.choice([1, 1, 2, -1, -2])
        start = rng.choice(ends[1:] if step > 0 else [-1, 0, 1, 99])
        moves = [
            lambda: self.emit("Transpose", x, perm=rng.sample(range(rank), rank)),
            lambda: self.emit("Unsqueeze", x, [self.axis(x, 1)]),
            lambda: self.emit("Flatten", x, axis=self.axis(x)),
            lambda: self.emit("Reshape", x, self.emit("Shape", self.pick())),
            lambda: self.emit("Expand", x, self.emit("Shape", self.pick())),
            lambda: self.emit("Concat", x, self.pick(), axis=self.axis(x)),
            lambda: self.emit("Split", x, axis=self.axis(x), num_outputs=2, outputs=2),
            lambda: self.emit("Slice", x, [start], [rng.choice(ends)], [self.axis(x)], [step]),
            lambda: self.emit("Gather", x, rng.choice([0, -1, [0, -1, 0], [[1], [0]]]), axis=self.axis(x)),
            lambda: self.emit("Tile", x, [rng.choice([1, 2]) for _ in range(rank)]),
        ]
        return rng.choice(moves)()

    def product(self, x):
        other = self.pick()
        if self.rng.random() < 0.7:
            return self.emit("MatMul", x, other)
        terms = ["".join(self.rng.sample("abcd", self.values[t].ndim)) for t in (x, other)]
        labels = sorted(set("".join(terms)))
        result = "".join(self.rng.sample(labels, self.rng.randint(1, len(labels))))
        return self.emit("Einsum", x, other, equation=f"{','.join(terms)}->{result}")

    def selection(self, x):
        return self.emit("Where", self.emit("Greater", self.pick(), 0.123), x, self.pick())

    # ---- Control flow

    def body(self, *arguments):
        """A body that has run a few nodes, and the names of its `arguments`."""
        names = [next(self.names) for _ in arguments]
        inner = Scope(
            self.rng, self.names, self.values | dict(zip(names, arguments)), self.pool + names, self.depth + 1
        )
        inner.grow(self.rng.randint(1, 3))
        return inner, names

    def condition(self):
        return self.emit("Greater", self.emit("ReduceMean", self.pick(), keepdims=0), self.rng.uniform(-1, 0.7))

    def stirred(self, x):
        """A tensor of the shape of `x`. Some depend on nothing but `x`, and some not on its values."""
        choice, other = self.rng.random(), self.pick()
        if choice < 0.15:
            return self.emit("Identity", x)
        if self.values[other].shape != self.values[x].shape:
            other = self.emit("ReduceMean", other, keepdims=0)
        if choice < 0.3:
            return self.emit("Expand", other, self.emit("Shape", x))
        return self.emit("Sin", self.emit(self.rng.choice(["Add", "Mul"]), x, other))

    def close(self, inputs, outputs):
        return helper.make_graph(self.nodes, "body", inputs, outputs)

    def branch(self, x):
        like, branches = [x, self.pick()][: self.rng.randint(1, 2)], {}
        for name in ("then_branch", "else_branch"):
            inner, _ = self.body()
            branches[name] = inner.close([], [untyped(inner.stirred(t)) for t in like])
        return self.emit("If", self.condition(), outputs=len(like), **branches)

    def loop(self, x):
        states, trips = [x, self.pick()][: self.rng.randint(1, 2)], self.rng.randrange(4)
        inner, names = self.body(*(self.values[state] for state in states))
        results = [inner.stirred(name) for name in names]
        if self.rng.random() < 0.2:  # a state of Loop may grow
            results[0] = inner.emit("Concat", results[0], names[0], axis=inner.axis(names[0]))
        results += [inner.emit("Sin", inner.pick()) for _ in range(self.rng.randint(0, min(trips, 1)))]
        going = inner.condition() if self.rng.random() < 0.4 else inner.constant(True)
        inputs = [untyped(next(self.names), INT64, []), untyped(next(self.names), BOOL, []), *map(untyped, names)]
        body = inner.close(inputs, [untyped(going, BOOL), *map(untyped, results)])
        return self.emit("Loop", trips, True, *states, outputs=len(results), body=body)

    def scan(self, x):
        states, axis = [self.pick() for _ in range(self.rng.randint(0, 2))], self.axis(x)
        inner, names = self.body(*(self.values[state] for state in states), self.values[x].select(axis, 0))
        results = [*(inner.stirred(name) for name in names[:-1]), inner.emit("Sin", inner.pick())]
        return self.emit(
            "Scan",
            *states,
            x,
            outputs=len(results),
            body=inner.close(list(map(untyped, names)), list(map(untyped, results))),
            num_scan_inputs=1,
            scan_input_axes=[axis],
            scan_input_directions=[self.rng.randrange(2)],
            scan_output_axes=[inner.axis(results[-1], 1)],
            scan_output_directions=[self.rng.randrange(2)],
        )


def random_model(seed):
    """A model with the output `loss`, feeds of different sizes for it, and the names of its float tensors."""
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    extents = {"n": rng.randint(1, 3), "m": rng.randint(1, 3), "p": 1, "q": 3}
    sizes = [*extents, 1, 2, 3, 3]
    shapes = {f"x{i}": rng.choices(sizes, k=rng.choice([0, 1, 2, 2, 3])) for i in range(rng.randint(2, 4))}

    def feed(extents):
        return {
            name: np.asarray(draws.normal(size=[extents.get(n, n) for n in shape])) for name, shape in shapes.items()
        }

    feeds = [feed(extents)]
    scope = Scope(rng, (f"t{i}" for i in itertools.count()), {k: torch.tensor(x) for k, x in feeds[0].items()}, shapes)
    scope.grow(rng.randint(4, 12))
    ends = dict.fromkeys([scope.pool[-1], scope.pick(), scope.pick()])
    loss = scope.emit("Sum", *(scope.emit("ReduceSum", scope.emit("Sin", end), keepdims=0) for end in ends))
    nodes = [*scope.nodes, helper.make_node("Identity", [loss], ["loss"])]
    inputs = [untyped(name, shape=shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "random", inputs, [untyped("loss", shape=[])])
    feeds += [feed({name: rng.randint(1, 3) for name in extents}) for _ in range(2)]
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), feeds, scope.pool
