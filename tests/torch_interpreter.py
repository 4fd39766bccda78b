"""Runs ONNX graphs on PyTorch, so that its autograd is a reference for whole graphs."""

import functools

import torch
from onnx import helper, numpy_helper


def _reduction(function):
    def reduce(x, axes=None, keepdims=1):
        return function(x, list(range(x.ndim)) if axes is None else axes.tolist(), bool(keepdims))

    return reduce


def _slice(x, starts, ends, axes, steps):
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes.tolist(), steps.tolist()):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.int64))
    return x


def _split(x, axis, num_outputs):
    parts = x.chunk(num_outputs, axis)
    if len(parts) != num_outputs:
        raise ValueError("too few parts")
    return parts


_SAME_NAME = "Add Sub Mul Div Neg Abs Exp Log Sqrt Sin Cos Tanh Sigmoid Relu Floor Where Greater Less MatMul Pow"
OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value: torch.tensor(numpy_helper.to_array(value)),
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Einsum": lambda *operands, equation: torch.einsum(equation.decode(), *operands),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis: x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel()),
    "Gather": lambda x, indices, axis: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "Identity": torch.clone,
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    "Max": torch.maximum,
    "Min": torch.minimum,
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Shape": lambda x: torch.tensor(x.shape, dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Split": _split,
    "Sum": lambda *terms: functools.reduce(torch.add, terms),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(int(axes)),
}


class Interpreter:
    """`mark` may replace each tensor, given its name, as soon as it is made."""

    def __init__(self, mark=lambda name, tensor: tensor):
        self.mark = mark

    def graph(self, graph, arguments, outer):
        scope = {**outer, **{v.name: self.mark(v.name, x) for v, x in zip(graph.input, arguments, strict=True)}}
        for node in graph.node:
            self.node(node, scope)
        return [scope[value.name] for value in graph.output]

    def node(self, node, scope):
        inputs = [scope[name] if name else None for name in node.input]
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
        found = control(scope, *inputs, **settings) if control else OPERATORS[node.op_type](*inputs, **settings)
        for name, tensor in zip(node.output, [found] if torch.is_tensor(found) else found, strict=True):
            scope[name] = self.mark(name, tensor)

    def _if(self, scope, condition, then_branch, else_branch):
        return self.graph(then_branch if condition else else_branch, [], scope)

    def _loop(self, scope, limit, going, *states, body):
        rows = []
        while len(rows) < limit and going:
            going, *results = self.graph(body, [torch.tensor(len(rows)), going, *states], scope)
            states = results[: len(states)]
            rows.append(results[len(states) :])
        return [*states, *map(torch.stack, zip(*rows))]

    def _scan(self, scope, *inputs, body, num_scan_inputs, scan_input_axes, scan_input_directions, **layout):
        states, scanned, rows = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], []
        steps = [x.unbind(a)[:: 1 - 2 * back] for x, a, back in zip(scanned, scan_input_axes, scan_input_directions)]
        for slices in zip(*steps, strict=True):
            results = self.graph(body, [*states, *slices], scope)
            if [x.shape for x in states] != [x.shape for x in results[: len(states)]]:
                raise ValueError("a state of Scan changed its shape")
            states = results[: len(states)]
            rows.append(results[len(states) :])
        columns = zip(zip(*rows), layout["scan_output_axes"], layout["scan_output_directions"])
        return [*states, *(torch.stack(column[:: 1 - 2 * back], axis) for column, axis, back in columns)]
