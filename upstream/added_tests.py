"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py."""

import torch
from torchao.quantization.pt2e import observer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)


class TestQuantizePT2E:
    def _count_shared_observers(self, forward, num_inputs, qspecs, implicit=True):
        """Quantize `forward`, and return how many observer instances it got.

        `qspecs` maps a node name, or a pair of them for an edge, to the one that
        it shares with, or to None if it has an int8 qspec of its own.
        """
        int8 = QuantizationSpec(
            torch.int8, observer.MinMaxObserver, -128, 127, torch.per_tensor_affine
        )

        class ByName(Quantizer):
            def annotate(self, model):
                keys = {n.name: n for n in model.graph.nodes}
                keys |= {
                    (x.name, n.name): (x, n) for n in model.graph.nodes for x in n.all_input_nodes
                }
                for name, target in qspecs.items():
                    qspec = SharedQuantizationSpec(keys[target]) if target else int8
                    is_edge = isinstance(name, tuple)
                    annotation = keys[name[1] if is_edge else name].meta.setdefault(
                        "quantization_annotation",
                        QuantizationAnnotation({}, None, implicit, True),
                    )
                    if is_edge:
                        annotation.input_qspec_map[keys[name[0]]] = qspec
                    else:
                        annotation.output_qspec = qspec

            def validate(self, model): ...

        class Traced(torch.nn.Module):
            def forward(self, *x):
                return forward(*x)

        inputs = tuple(torch.rand(1, 2, 4, 4) for _ in range(num_inputs))
        prepared = prepare_pt2e(torch.export.export(Traced(), inputs).module(), ByName())
        count = sum(isinstance(m, observer.ObserverBase) for m in prepared.children())
        prepared(*inputs)
        actual = convert_pt2e(prepared)(*inputs)[-1]
        torch.testing.assert_close(actual, forward(*inputs)[-1], atol=0.1, rtol=0)
        return count

    def test_shared_qspec_clone_eq_with_second_user(self):
        """
        x --> clone --> neg
        |       |
        +-----> eq
        """

        def forward(x):
            y = x.clone()
            return y == x, -y

        qspecs = {
            ("x_0", "clone"): None,
            "clone": ("x_0", "clone"),
            ("clone", "eq"): None,
            ("x_0", "eq"): ("clone", "eq"),
            ("clone", "neg"): None,
        }
        self.assertEqual(self._count_shared_observers(forward, 1, qspecs), 1)

    def test_shared_qspec_minimum_eq_with_second_user(self):
        """
        y --> minimum --> neg
               ^   |
        x -----+-> eq
        """

        def forward(x, y):
            z = torch.minimum(x, y)
            return z == x, -z

        qspecs = {
            ("x_0", "minimum"): None,
            ("x_1", "minimum"): ("x_0", "minimum"),
            "minimum": ("x_0", "minimum"),
            ("minimum", "eq"): None,
            ("x_0", "eq"): ("minimum", "eq"),
            ("minimum", "neg"): None,
        }
        self.assertEqual(self._count_shared_observers(forward, 2, qspecs), 1)

    def test_shared_qspec_cat_of_one_tensor(self):
        """
        x ==> cat    The second operand's qspec overwrote the first's, so the one
                     edge shares with itself. It adopts x's qspec, if x has one.
        """

        def forward(x):
            return (torch.cat([x, x]),)

        ring = {("x_0", "cat"): ("x_0", "cat"), "cat": ("x_0", "cat")}
        self.assertEqual(self._count_shared_observers(forward, 1, {"x_0": None, **ring}), 1)
        with self.assertRaisesRegex(ValueError, "ring with no qspec nearby"):
            self._count_shared_observers(forward, 1, ring)

    def test_shared_qspec_three_adds_owned_by_second_input(self):
        """
        a, b --> add ---+--> add_2    Each add shares with its second input, and
        c, d --> add_1 -+             none shares implicitly.
        """

        def forward(a, b, c, d):
            return ((a + b) + (c + d),)

        qspecs = {}
        for first, second, add in [
            ("x_0", "x_1", "add"),
            ("x_2", "x_3", "add_1"),
            ("add", "add_1", "add_2"),
        ]:
            qspecs |= {(first, add): (second, add), (second, add): None, add: (second, add)}
        self.assertEqual(self._count_shared_observers(forward, 4, qspecs, implicit=False), 3)

    def test_shared_qspec_longer_loop(self):
        """
        x --> max_pool2d --> cat    cat shares with its first input, and that
        |                     ^     input with the pool's.
        +---------------------+
        """

        def forward(x):
            return (torch.cat([torch.nn.functional.max_pool2d(x, 3, 1, 1), x], 1),)

        qspecs = {
            ("x_0", "max_pool2d"): None,
            "max_pool2d": ("x_0", "max_pool2d"),
            ("max_pool2d", "cat"): ("x_0", "max_pool2d"),
            ("x_0", "cat"): ("max_pool2d", "cat"),
            "cat": ("max_pool2d", "cat"),
        }
        self.assertEqual(self._count_shared_observers(forward, 1, qspecs), 1)

    def test_shared_qspec_forward_reference(self):
        """
        x --> relu    The input shares with the output, which owns the qspec.
        """
        qspecs = {("x_0", "relu"): "relu", "relu": None}
        self.assertEqual(self._count_shared_observers(lambda x: (x.relu(),), 1, qspecs), 1)
