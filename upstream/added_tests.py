"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `self_reference` in their names go with the change "rings", the one with `observer_names`
with "names", and the others with "ordering". Each change gets the helpers that its tests use. The
imports go to the top of that file.
"""

from unittest import mock

import torch
from torch.testing._internal.common_quantization import TestHelperModules
from torchao.quantization.pt2e import observer, prepare
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)


class TestQuantizePT2E:
    def _min_max_qspec(self, dtype=torch.int8, eps=2**-12):
        ctr = observer.MinMaxObserver.with_args(eps=eps)
        return QuantizationSpec(dtype, ctr, qscheme=torch.per_tensor_affine)

    def _scales_by_op(self, function, inputs, annotate_node):
        """Quantize and check `function`. Gives the scales of each op's inputs and output."""

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    if node.op == "call_function":
                        node.meta["quantization_annotation"] = annotate_node(node)

            def validate(self, model):
                pass

        model = type("M", (torch.nn.Module,), {"forward": lambda _, *x: function(*x)})()
        m = prepare_pt2e(torch.export.export(model, inputs).module(), BackendAQuantizer())
        m(*inputs)
        m = convert_pt2e(m)
        torch.testing.assert_close(m(*inputs), model(*inputs), atol=0.1, rtol=0)
        return {
            op.name: [x.args[1] for x in (*op.all_input_nodes, *op.users) if "quantize" in x.name]
            for op in m.graph.nodes
        }

    def _sharing_with_first_input(self, node):
        first, *others = node.args[0] if node.name == "cat" else node.all_input_nodes
        shared = SharedQuantizationSpec((first, node))
        inputs = {first: self._min_max_qspec(), **dict.fromkeys(others, shared)}
        output = {"eq": None, "neg": self._min_max_qspec()}.get(node.name, shared)
        return QuantizationAnnotation(inputs, output)

    def _chain_of_negs(self, length):
        """x --> neg --> neg ..., with each neg annotated but with no qspec yet"""
        graph = torch.fx.Graph()
        nodes = [graph.placeholder("x")]
        for _ in range(length):
            nodes.append(graph.call_function(torch.neg, (nodes[-1],)))
            nodes[-1].meta["quantization_annotation"] = QuantizationAnnotation()
        graph.output(nodes[-1])
        return torch.fx.GraphModule({}, graph), nodes

    def _observers_for(self, qspecs, is_qat=False):
        group_ids = prepare._get_edge_or_node_to_group_id(qspecs)
        return prepare._get_obs_or_fq_map(group_ids, qspecs, is_qat)

    def test_shared_qspec_clone_eq(self):
        """
        x --> clone --> neg     clone and eq each share with their first input, and
        +----> eq <-+           implicit sharing closes the loop.
        """
        inputs = (torch.linspace(-1, 2, 16),)
        scales = self._scales_by_op(
            lambda x: ((y := x.clone()) == x, -y), inputs, self._sharing_with_first_input
        )
        torch.testing.assert_close(scales["clone"] + scales["eq"], [3 / 255] * 4)

    def test_shared_qspec_minimum_eq(self):
        """
        x, y --> minimum --> neg    The same, so x gets the wider range of y.
        x -----> eq <--+
        """
        inputs = torch.linspace(-1, 1, 16), torch.linspace(3, -3, 16)
        scales = self._scales_by_op(
            lambda x, y: ((z := torch.minimum(x, y)) == x, -z),
            inputs,
            self._sharing_with_first_input,
        )
        torch.testing.assert_close(scales["minimum"] + scales["eq"], [6 / 255] * 5)

    def test_shared_qspec_three_adds_owned_by_their_outputs(self):
        """
        x1, x2 --> add ---+--> add_2    Each add's inputs refer forwards, to its
        x3, x4 --> add_1 -+             output, and none shares implicitly.
        """

        def annotate_node(add):
            inputs = dict.fromkeys(add.args, SharedQuantizationSpec(add))
            return QuantizationAnnotation(inputs, self._min_max_qspec(), False)

        inputs = tuple(torch.linspace(0, top, 16) for top in (1, 2, 3, 4))
        scales = self._scales_by_op(TestHelperModules.ThreeAdd(), inputs, annotate_node)
        for name, top in (("add", 3), ("add_1", 7), ("add_2", 10)):
            torch.testing.assert_close(scales[name], [top / 255] * 3)

    def test_shared_qspec_long_chain(self):
        """1,500 outputs each share with their neighbour, backwards or forwards"""
        _, (_, *negs) = self._chain_of_negs(1500)
        for order in (negs, negs[::-1]):
            qspecs = dict.fromkeys(negs, self._min_max_qspec())
            qspecs.update(zip(order[1:], map(SharedQuantizationSpec, order)))
            self.assertEqual(len(set(self._observers_for(qspecs).values())), 1)

    def test_shared_qspec_ring_is_named(self):
        """neg leads into the ring of neg_1 and neg_2, but is not on it"""
        _, (_, a, b, c) = self._chain_of_negs(3)
        qspecs = dict(zip((a, b, c), map(SharedQuantizationSpec, (b, c, b))))
        with self.assertRaisesRegex(ValueError, "qspec of neg_[12] leads round a ring"):
            self._observers_for(qspecs)

    def test_shared_qspec_links_implicitly_by_what_it_leads_to(self):
        """
        a --> b --> c    The edge into b and the output of b share with a. The edge into
                         c links with them only if it has a's dtype.
        """
        _, (_, a, b, c) = self._chain_of_negs(3)
        shared = SharedQuantizationSpec(a)
        for dtype in (torch.int8, torch.uint8):
            qspecs = {a: self._min_max_qspec(), (a, b): shared, b: shared}
            made = self._observers_for({**qspecs, (b, c): self._min_max_qspec(dtype)})
            self.assertEqual(made[b, c] is made[a], dtype == torch.int8)
        # an edge that shares with c's output asks for a link with that qspec too
        qspecs = {b: qspecs[a], (b, c): SharedQuantizationSpec(c), c: qspecs[a]}
        self.assertEqual(len(set(self._observers_for(qspecs).values())), 1)

    def test_shared_qspec_observer_comes_from_the_first_owner(self):
        """
        a --> b --> c    a shares with b, which links implicitly with the edge into c. Of
                         the two that own a qspec, b comes first. c derives from a.
        """
        _, (_, a, b, c) = self._chain_of_negs(3)
        qspecs = {
            a: SharedQuantizationSpec(b),
            (a, b): None,
            b: self._min_max_qspec(eps=2**-10),
            (b, c): self._min_max_qspec(eps=2**-20),
            c: DerivedQuantizationSpec([a], None, torch.int32),
        }
        made = self._observers_for(qspecs)
        self.assertEqual(list(made), list(qspecs))
        self.assertEqual([made[key].eps for key in (a, b, (b, c))], [2**-10] * 3)
        self.assertIs(made[c].obs_or_fqs[0], made[b])
        self.assertIsNone(made[a, b])

    def test_shared_qspec_fixed_owner_is_fake_quantized_only_in_qat(self):
        _, (_, a, b) = self._chain_of_negs(2)
        fixed = FixedQParamsQuantizationSpec(torch.int8, 0.5, 0, -128, 127, torch.per_tensor_affine)
        for is_qat in (False, True):
            made = self._observers_for({a: SharedQuantizationSpec(b), b: fixed}, is_qat)
            self.assertEqual(hasattr(made[a], "fake_quant_enabled"), is_qat)

    def test_shared_qspec_root_is_the_earliest_member(self):
        """The order of the unions changes no group, so only the forest shows this"""
        _, (_, a, b, c, d) = self._chain_of_negs(4)
        qspecs = dict(zip((a, b, c), map(SharedQuantizationSpec, (d, c, d))))
        with mock.patch.object(prepare, "_union", wraps=prepare._union) as union:
            self._observers_for({**qspecs, d: self._min_max_qspec()})
        forest = union.call_args.args[2]
        self.assertEqual({prepare._find_root_edge_or_node(key, forest) for key in forest}, {a})

    def test_shared_qspec_self_reference_in_cat(self):
        """
        x --> neg ==> cat    Both operands are one edge, which ends up sharing with
                             itself. It adopts the qspec of neg.
        """
        inputs, annotate_node = (torch.linspace(-1, 1, 16),), self._sharing_with_first_input
        with self.assertWarnsRegex(UserWarning, r"\(neg, cat\) .* adopts from neg"):
            scales = self._scales_by_op(lambda x: torch.cat([-x] * 2), inputs, annotate_node)
        torch.testing.assert_close(scales["cat"], [2 / 255] * 2)

    def test_shared_qspec_self_reference_adopts_the_first_plain_or_fixed_qspec(self):
        """
        a --> b --> c    The edge into b shares with itself. It passes over a derived qspec
                         on a, and follows a shared one on b. c is out of its reach.
        """
        m, (_, a, b, c) = self._chain_of_negs(3)
        of_a, of_b, of_c = (node.meta["quantization_annotation"] for node in (a, b, c))
        fixed = FixedQParamsQuantizationSpec(torch.int8, 0.5, 0, -128, 127, torch.per_tensor_affine)
        of_b.input_qspec_map[a], of_c.output_qspec = SharedQuantizationSpec((a, b)), fixed
        with self.assertRaisesRegex(ValueError, r"\(neg, neg_1\) shares with itself"):
            prepare._get_edge_or_node_to_qspec(m)
        of_b.output_qspec, plain = SharedQuantizationSpec(c), self._min_max_qspec()
        derived = DerivedQuantizationSpec([c], None, torch.int32)
        for on_a, adopted in ((derived, fixed), (plain, plain)):
            of_a.output_qspec = on_a
            qspecs = prepare._get_edge_or_node_to_qspec(m)
            self.assertIs(qspecs[a, b], adopted)
            self.assertIs(qspecs[b], of_b.output_qspec)

    def test_observer_names_are_the_lowest_free_and_each_is_tried_once(self):
        m, (_, *negs) = self._chain_of_negs(200)
        m.activation_post_process_1 = torch.nn.Identity()
        for producer, neg in zip(negs, negs[1:]):
            neg.meta["quantization_annotation"].input_qspec_map[producer] = self._min_max_qspec()
        tried, look_up = [], torch.nn.Module.__getattr__
        type(m).__getattr__ = lambda m, name: tried.append(name) or look_up(m, name)
        prepared = prepare.prepare(m, {}, is_qat=False)
        names = [node.target for node in prepared.graph.nodes if node.op == "call_module"]
        self.assertEqual(names, [f"activation_post_process_{n}" for n in (0, *range(2, 200))])
        self.assertNotIn("_next_observer_number", {**m.meta, **prepared.meta})
        self.assertLess(sum(name.startswith("activation") for name in tried), 10 * len(names))
