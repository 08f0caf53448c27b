"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `self_reference` in their names go with the second change.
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
    def _new_int8_qspec(self, observer_class=observer.MinMaxObserver):
        return QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=observer_class,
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

    def _prepare_with(self, function, annotations, input_count=1):
        """`annotations` takes the nodes by name, and gives (input qspecs, output qspec) by node"""

        class M(torch.nn.Module):
            def forward(self, *args):
                return function(*args)

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                nodes = {node.name: node for node in model.graph.nodes}
                for node, qspecs in annotations(nodes).items():
                    node.meta["quantization_annotation"] = QuantizationAnnotation(*qspecs)

            def validate(self, model):
                pass

        inputs = tuple(torch.rand(4) for _ in range(input_count))
        return prepare_pt2e(torch.export.export(M(), inputs).module(), BackendAQuantizer())

    def _check_op_then_eq(self, op, input_count):
        """`op` shares with its first input, eq with its own, and neg stands apart"""
        int8 = self._new_int8_qspec()

        def function(x, *others):
            y = op(x, *others)
            return y == x, -y

        def annotations(nodes):
            result = {nodes["neg"]: ({nodes["neg"].args[0]: int8}, int8)}
            for node in (nodes["eq"].args[0], nodes["eq"]):
                first, *others = node.all_input_nodes
                shared = SharedQuantizationSpec((first, node))
                inputs = {first: int8, **dict.fromkeys(others, shared)}
                result[node] = (inputs, None if node is nodes["eq"] else shared)
            return result

        m = self._prepare_with(function, annotations, input_count)
        (of_op,) = self._observers_around(m, op)
        (of_eq,) = self._observers_around(m, torch.ops.aten.eq.Tensor)
        ((before_neg, after_neg),) = self._observers_around(m, torch.ops.aten.neg.default)
        self._assert_one_observer([*of_op, *of_eq, before_neg], input_count + 4)
        self.assertIsNot(after_neg, before_neg)

    def test_shared_qspec_clone_eq_with_second_user(self):
        """
        x --> clone --> neg
        |       |
        +-----> eq
        """
        self._check_op_then_eq(torch.ops.aten.clone.default, input_count=1)

    def test_shared_qspec_minimum_eq_with_second_user(self):
        """
        y --> minimum --> neg
               ^   |
        x -----+-> eq
        """
        self._check_op_then_eq(torch.ops.aten.minimum.default, input_count=2)

    def test_shared_qspec_root_is_the_earliest_member(self):
        """In clone/eq the unions name a later member first, and an earlier one first"""
        from unittest import mock

        from torchao.quantization.pt2e import prepare

        with mock.patch.object(prepare, "_union", wraps=prepare._union) as union:
            self._check_op_then_eq(torch.ops.aten.clone.default, input_count=1)
        shared_with_map = union.call_args.args[2]
        keys = list(shared_with_map)  # in graph order
        for child, parent in shared_with_map.items():
            self.assertLessEqual(keys.index(parent), keys.index(child))
        roots = {str(prepare._find_root_edge_or_node(key, shared_with_map)) for key in keys}
        self.assertEqual(roots, {"(args_0, clone)", "neg"})

    def test_shared_qspec_chain_takes_the_groups_first_own_qspec(self):
        """
        x --> sin --> cos --> neg    The input of sin refers to its output, and that to
                                     the output of cos. neg asks for another observer.
        """

        def annotations(nodes):
            sin, cos, neg = nodes["sin"], nodes["cos"], nodes["neg"]
            first = self._new_int8_qspec(observer.HistogramObserver)
            return {
                sin: ({sin.args[0]: SharedQuantizationSpec(sin)}, SharedQuantizationSpec(cos)),
                cos: ({sin: self._new_int8_qspec(observer.HistogramObserver)}, first),
                neg: ({cos: self._new_int8_qspec()}, None),
            }

        m = self._prepare_with(lambda x: -x.sin().cos(), annotations)
        observers = [getattr(m, n.target) for n in m.graph.nodes if "activation" in n.name]
        self._assert_one_observer(observers, 3)
        self.assertIsInstance(observers[0], observer.HistogramObserver)

    def test_shared_qspec_edge_shares_implicitly_as_its_owner_would(self):
        """
        x --> sin --> cos    The input of cos refers to its output, whose qspec is also
                             that of sin's output.
        """

        def annotations(nodes):
            sin, cos, int8 = nodes["sin"], nodes["cos"], self._new_int8_qspec()
            return {sin: ({}, int8), cos: ({sin: SharedQuantizationSpec(cos)}, int8)}

        m = self._prepare_with(lambda x: x.sin().cos(), annotations)
        (of_sin,) = self._observers_around(m, torch.ops.aten.sin.default)
        (of_cos,) = self._observers_around(m, torch.ops.aten.cos.default)
        self._assert_one_observer(of_sin + of_cos, 3)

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

    def test_shared_qspec_ring_is_a_value_error(self):
        """
        x --> sin --> cos    The input of cos and its output refer to each other, and
                             the output of sin leads into that ring.
        """

        def annotations(nodes):
            sin, cos = nodes["sin"], nodes["cos"]
            to_output = SharedQuantizationSpec(cos)
            return {
                sin: ({}, to_output),
                cos: ({sin: to_output}, SharedQuantizationSpec((sin, cos))),
            }

        with self.assertRaisesRegex(ValueError, "qspec of cos leads round a ring"):
            self._prepare_with(lambda x: x.sin().cos(), annotations)

    def _self_reference(self, cat):
        """The annotation of cat([x, x]), whose second operand has overwritten the first"""
        shared = SharedQuantizationSpec((cat.args[0][0], cat))
        return {cat.args[0][0]: shared}, shared

    def test_shared_qspec_self_reference_adopts_from_its_producer(self):
        """
        x --> sin ==> cat ==> cat_1    The second cat adopts what the first has adopted.
        """

        def function(x):
            y = torch.cat([x.sin()] * 2)
            return torch.cat([y, y])

        def annotations(nodes):
            cats = {nodes[x]: self._self_reference(nodes[x]) for x in ("cat", "cat_1")}
            return {nodes["sin"]: ({}, self._new_int8_qspec()), **cats}

        with self.assertWarnsRegex(UserWarning, r"\(cat, cat_1\) .* adopts the qspec of cat"):
            m = self._prepare_with(function, annotations)
        first, second = self._observers_around(m, torch.ops.aten.cat.default)
        self._assert_one_observer(first + second, 4)

    def test_shared_qspec_self_reference_adopts_from_the_first_other_user(self):
        """
        x ==> cat    x has no qspec, and neither has the edge into abs. The edge into
        +---> abs    sin comes before the one into cos, which is unsigned.
        +---> sin
        +---> cos
        """
        int8 = self._new_int8_qspec()
        uint8 = QuantizationSpec(torch.uint8, observer.MinMaxObserver, qscheme=int8.qscheme)

        def annotations(nodes):
            x = nodes["sin"].args[0]
            others = {"abs_1": None, "sin": int8, "cos": uint8}
            result = {nodes[name]: ({x: qspec}, None) for name, qspec in others.items()}
            return {nodes["cat"]: self._self_reference(nodes["cat"]), **result}

        with self.assertWarnsRegex(UserWarning, r"adopts the qspec of \(\w+, sin\)"):
            m = self._prepare_with(
                lambda x: (torch.cat([x, x]), x.abs(), x.sin(), x.cos()), annotations
            )
        (observers,) = self._observers_around(m, torch.ops.aten.cat.default)
        self._assert_one_observer(observers, 2)
        self.assertEqual(observers[0].dtype, torch.int8)

    def test_shared_qspec_self_reference_adopts_from_its_ops_output(self):
        """
        x ==> add    Nothing else on x has a qspec, but the output of add has its own.
        """

        def annotations(nodes):
            x, add = nodes["add"].args[0], nodes["add"]
            return {add: ({x: SharedQuantizationSpec((x, add))}, self._new_int8_qspec())}

        with self.assertWarnsRegex(UserWarning, "adopts the qspec of add"):
            m = self._prepare_with(lambda x: x + x, annotations)
        ((before, after),) = self._observers_around(m, torch.ops.aten.add.Tensor)
        self.assertEqual(before.dtype, torch.int8)
        self.assertIsNot(before, after)

    def test_shared_qspec_self_reference_prefers_its_operand_to_its_result(self):
        """
        x --> sin ==> cat --> cos    cos asks for uint8. Without a qspec on sin, cat
                                     has no other to adopt.
        """
        int8 = self._new_int8_qspec()
        uint8 = QuantizationSpec(torch.uint8, observer.MinMaxObserver, qscheme=int8.qscheme)
        for of_sin, expected in ((int8, torch.int8), (None, torch.uint8)):

            def annotations(nodes, of_sin=of_sin):
                sin, cat, cos = nodes["sin"], nodes["cat"], nodes["cos"]
                return {
                    sin: ({}, of_sin),
                    cat: self._self_reference(cat),
                    cos: ({cat: uint8}, None),
                }

            with self.assertWarnsRegex(UserWarning, "shares with itself"):
                m = self._prepare_with(lambda x: torch.cat([x.sin()] * 2).cos(), annotations)
            (observers,) = self._observers_around(m, torch.ops.aten.cat.default)
            self._assert_one_observer(observers, 2)
            self.assertEqual(observers[0].dtype, expected)
