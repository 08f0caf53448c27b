"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `self_reference` in their names go with the second change. The imports go to the top of
that file.
"""

import random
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

    def _randomly_annotated(self, seed):
        """A graph of a few adds with qspecs of every kind, and those qspecs in graph order"""
        rng, graph = random.Random(seed), torch.fx.Graph()
        affine = torch.per_tensor_affine
        nodes, keys, qspecs, sources = [graph.placeholder("x")], [], {}, []
        for _ in range(rng.randint(2, 6)):
            nodes.append(add := graph.call_function(torch.add, tuple(rng.choices(nodes[-3:], k=2))))
            keys += [(x, add) for x in add.all_input_nodes] + [add] * (rng.random() < 0.7)
            add.meta["quantization_annotation"] = QuantizationAnnotation(
                {}, None, rng.random() < 0.8
            )
        graph.output(nodes[-1])
        for number, key in enumerate(keys, start=1):
            draw, dtype = rng.random(), rng.choice([torch.int8, torch.int8, torch.uint8])
            if draw < 0.4:
                qspecs[key] = SharedQuantizationSpec(rng.choice(keys))
            elif draw < 0.5:
                qspecs[key] = FixedQParamsQuantizationSpec(dtype, 0.5, 0, 0, 127, affine)
            elif draw < 0.6 and sources:
                qspecs[key] = DerivedQuantizationSpec([rng.choice(sources)], None, torch.int32)
            elif draw < 0.7 and isinstance(key, tuple):
                qspecs[key] = None
            else:  # eps tells which qspec an observer was made from
                qspecs[key] = self._min_max_qspec(dtype, eps=2.0**-number)
                sources.append(key)
            if isinstance(key, tuple):
                key[1].meta["quantization_annotation"].input_qspec_map[key[0]] = qspecs[key]
            else:
                key.meta["quantization_annotation"].output_qspec = qspecs[key]
        return torch.fx.GraphModule({}, graph), qspecs

    def _followed(self, qspec, qspecs):
        """The qspec that a shared one leads to. In a ring it is still a shared one."""
        for _ in qspecs:
            if isinstance(qspec, SharedQuantizationSpec):
                qspec = qspecs[qspec.edge_or_node]
        return qspec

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

    def test_shared_qspec_random_graphs_follow_the_rules(self):
        """
        1. A shared qspec links its key to the one that it names. A ring is an error.
        2. An input edge that allows implicit sharing links to each key on its tensor that
           leads to a qspec of the same kind, but for None.
        3. Linked keys have one observer, made from their first qspec that is not shared.
        """
        for seed in range(600):
            qspecs, is_qat = self._randomly_annotated(seed)[1], seed % 2 == 1
            resolved = {key: self._followed(q, qspecs) for key, q in qspecs.items()}
            if any(isinstance(q, SharedQuantizationSpec) for q in resolved.values()):
                with self.assertRaisesRegex(ValueError, "leads round a ring"):
                    prepare._get_edge_or_node_to_group_id(qspecs)
                continue
            kind = {
                k: (k[0] if isinstance(k, tuple) else k, type(q), q.dtype)
                for k, q in resolved.items()
                if q
            }
            groups = {key: {key} for key in qspecs}
            for a, qspec in qspecs.items():
                linked = [a, getattr(qspec, "edge_or_node", a)]
                if (
                    isinstance(a, tuple)
                    and a[1].meta["quantization_annotation"].allow_implicit_sharing
                ):
                    linked += [b for b in kind if kind[b] == kind.get(a)]
                joined = set().union(*map(groups.get, linked))
                groups.update(dict.fromkeys(joined, joined))

            ids = prepare._get_edge_or_node_to_group_id(qspecs)
            made = prepare._get_obs_or_fq_map(ids, qspecs, is_qat)
            self.assertEqual(list(made), list(qspecs))
            for key, obs in made.items():
                self.assertEqual(
                    {k for k in ids if ids[k] == ids[key]}, groups[key], f"seed {seed}"
                )
                self.assertTrue(all(made[k] is obs for k in groups[key]))
                owner = next(q for k, q in qspecs.items() if k in groups[key] and q is resolved[k])
                if isinstance(owner, QuantizationSpec):
                    self.assertEqual(obs.eps, owner.observer_or_fake_quant_ctr().eps)
                elif isinstance(owner, DerivedQuantizationSpec):
                    self.assertIs(obs.obs_or_fqs[0], made[owner.derived_from[0]])
                else:  # a fixed qspec, which rounds only in QAT, or None
                    self.assertEqual(obs is None, owner is None)
                    self.assertEqual(hasattr(obs, "fake_quant_enabled"), bool(owner) and is_qat)

    def test_shared_qspec_root_is_the_earliest_member(self):
        """The order of the unions changes no group, so only the forest shows this"""
        for seed in range(40):
            keys = list(self._randomly_annotated(seed)[1])
            with mock.patch.object(prepare, "_union", wraps=prepare._union) as union:
                prepare._get_edge_or_node_to_group_id(dict.fromkeys(keys, self._min_max_qspec()))
            for child, parent in union.call_args.args[2].items() if union.called else ():
                self.assertLessEqual(keys.index(parent), keys.index(child))

    def test_shared_qspec_self_reference_in_cat(self):
        """
        x --> neg ==> cat    Both operands are one edge, which ends up sharing with
                             itself. It adopts the qspec of neg.
        """
        inputs, annotate_node = (torch.linspace(-1, 1, 16),), self._sharing_with_first_input
        with self.assertWarnsRegex(UserWarning, r"\(neg, cat\) .* adopts from neg"):
            scales = self._scales_by_op(lambda x: torch.cat([-x] * 2), inputs, annotate_node)
        torch.testing.assert_close(scales["cat"], [2 / 255] * 2)

    def test_shared_qspec_self_reference_in_random_graphs(self):
        """Such an edge adopts the first plain or fixed qspec on its operand or its result"""
        adoptable = (QuantizationSpec, FixedQParamsQuantizationSpec)
        for seed in range(1500):
            (m, qspecs), adopted = self._randomly_annotated(seed), []
            for edge in [key for key in qspecs if isinstance(key, tuple)]:
                if qspecs[edge] == SharedQuantizationSpec(edge):
                    nearby = [k for k in qspecs if (k[0] if isinstance(k, tuple) else k) in edge]
                    offers = [self._followed(qspecs[key], qspecs) for key in nearby]
                    qspecs[edge] = next((q for q in offers if isinstance(q, adoptable)), None)
                    adopted.append(qspecs[edge])
            if None in adopted:
                with self.assertRaisesRegex(ValueError, "shares with itself"):
                    prepare._get_edge_or_node_to_qspec(m)
            else:
                self.assertTrue(prepare._get_edge_or_node_to_qspec(m) == qspecs, f"seed {seed}")
