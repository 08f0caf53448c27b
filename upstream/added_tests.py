"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `adopts` in their names go with the second change.
"""

import torch
from torch.testing._internal.common_quantization import TestHelperModules
from torchao.quantization.pt2e import observer
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)


class TestQuantizePT2E:
    def _new_int8_qspec(self):
        return QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=observer.MinMaxObserver,
            qscheme=torch.per_tensor_affine,
        )

    def _observers_around(self, model, target):
        """For each call of `target`: the observers of its inputs, then of its output"""
        rows = []
        for op in model.graph.find_nodes(op="call_function", target=target):
            ends = [*op.all_input_nodes, *op.users]
            rows.append([getattr(model, n.target) for n in ends if n.op == "call_module"])
        return rows

    def _assert_one_observer(self, observers, count):
        self.assertEqual(len(observers), count)
        for other in observers:
            self.assertIs(other, observers[0])

    def test_shared_qspec_root_is_the_earliest_member(self):
        """In any order of the unions, and of their operands, no parent is after its child"""
        from itertools import permutations

        from torchao.quantization.pt2e.prepare import _find_root_edge_or_node, _union

        ordering_map = {key: ordinal for ordinal, key in enumerate("abcdef")}
        for pairs in permutations(["ca", "ce", "fe", "db"]):
            shared_with_map = {key: key for key in ordering_map}
            for first, second in pairs:
                _union(first, second, shared_with_map, ordering_map)
                for child, parent in shared_with_map.items():
                    self.assertLessEqual(ordering_map[parent], ordering_map[child])
            roots = [_find_root_edge_or_node(key, shared_with_map) for key in "abcdef"]
            self.assertEqual(roots, list("ababaa"))

    def _check_op_then_eq(self, model, inputs, target):
        """`target` shares with its first input, eq with its own, and neg stands apart"""
        int8 = self._new_int8_qspec()

        class FirstInputQuantizer(Quantizer):
            def annotate(self, model):
                for op in model.graph.nodes:
                    if op.target in (target, torch.ops.aten.eq.Tensor):
                        first, *others = op.all_input_nodes
                        shared = SharedQuantizationSpec((first, op))
                        op.meta["quantization_annotation"] = QuantizationAnnotation(
                            {first: int8, **dict.fromkeys(others, shared)},
                            output_qspec=shared if op.target is target else None,
                        )
                    elif op.target is torch.ops.aten.neg.default:
                        op.meta["quantization_annotation"] = QuantizationAnnotation(
                            {op.args[0]: int8}, output_qspec=int8
                        )

            def validate(self, model):
                pass

        m = prepare_pt2e(torch.export.export(model, inputs).module(), FirstInputQuantizer())
        (of_op,) = self._observers_around(m, target)
        (of_eq,) = self._observers_around(m, torch.ops.aten.eq.Tensor)
        ((before_neg, after_neg),) = self._observers_around(m, torch.ops.aten.neg.default)
        self._assert_one_observer([*of_op, *of_eq, before_neg], len(inputs) + 4)
        self.assertIsNot(after_neg, before_neg)

    def test_shared_qspec_clone_eq_with_second_user(self):
        """
        x --> clone --> neg
        |       |
        +-----> eq
        """

        class M(torch.nn.Module):
            def forward(self, x):
                y = x.clone()
                return y == x, -y

        self._check_op_then_eq(M(), (torch.rand(4),), torch.ops.aten.clone.default)

    def test_shared_qspec_minimum_eq_with_second_user(self):
        """
        y --> minimum --> neg
               ^   |
        x -----+-> eq
        """

        class M(torch.nn.Module):
            def forward(self, x, y):
                z = torch.minimum(x, y)
                return z == x, -z

        inputs = (torch.rand(4), torch.rand(4))
        self._check_op_then_eq(M(), inputs, torch.ops.aten.minimum.default)

    def test_shared_qspec_three_adds_owned_by_their_outputs(self):
        """
        x1, x2 --> add ---+--> add_2    Each add's inputs refer forwards, to its
        x3, x4 --> add_1 -+             output, and none shares implicitly.
        """
        int8 = self._new_int8_qspec()

        class OutputOwnsQuantizer(Quantizer):
            def annotate(self, model):
                for op in model.graph.nodes:
                    if op.target is torch.ops.aten.add.Tensor:
                        op.meta["quantization_annotation"] = QuantizationAnnotation(
                            dict.fromkeys(op.args, SharedQuantizationSpec(op)),
                            output_qspec=int8,
                            allow_implicit_sharing=False,
                        )

            def validate(self, model):
                pass

        inputs = tuple(torch.rand(4) for _ in range(4))
        m = torch.export.export(TestHelperModules.ThreeAdd(), inputs).module()
        m = prepare_pt2e(m, OutputOwnsQuantizer())
        adds = self._observers_around(m, torch.ops.aten.add.Tensor)
        for observers in adds:
            self._assert_one_observer(observers, 3)
        self.assertEqual(len({observers[0] for observers in adds}), 3)

    def _prepare_cat_of_one_tensor(self, input_qspec):
        """
        x ==> cat    The second operand's qspec overwrites the first's, so the one
                     edge shares with itself.
        """
        int8 = self._new_int8_qspec()

        class M(torch.nn.Module):
            def forward(self, x):
                return torch.cat([x, x])

        class CatQuantizer(Quantizer):
            def annotate(self, model):
                for op in model.graph.nodes:
                    if op.target is torch.ops.aten.cat.default:
                        first, second = op.args[0]
                        shared = SharedQuantizationSpec((first, op))
                        op.meta["quantization_annotation"] = QuantizationAnnotation(
                            {first: int8, second: shared}, output_qspec=shared
                        )
                        first.meta["quantization_annotation"] = QuantizationAnnotation(
                            output_qspec=input_qspec
                        )

            def validate(self, model):
                pass

        m = torch.export.export(M(), (torch.rand(4),)).module()
        return prepare_pt2e(m, CatQuantizer())

    def test_shared_qspec_ring_is_a_value_error(self):
        with self.assertRaisesRegex(ValueError, r"\(x, cat\) leads round a ring"):
            self._prepare_cat_of_one_tensor(input_qspec=None)

    def test_shared_qspec_ring_adopts_the_qspec_of_its_tensor(self):
        with self.assertWarnsRegex(UserWarning, r"\(x, cat\) adopts the qspec of x"):
            m = self._prepare_cat_of_one_tensor(self._new_int8_qspec())
        (observers,) = self._observers_around(m, torch.ops.aten.cat.default)
        self._assert_one_observer(observers, 2)
