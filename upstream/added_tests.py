"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `self_reference` in their names go with the second change.
"""

import warnings

import torch
from torch.testing._internal.common_quantization import TestHelperModules
from torchao.quantization.pt2e import observer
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

    def _scales_around(self, converted, target):
        """For each call of `target`: the scales of its inputs, then of its output"""
        ops = converted.graph.find_nodes(op="call_function", target=target)
        ends = [[*op.all_input_nodes, *op.users] for op in ops]
        return [[n.args[1] for n in nodes if "quantize" in n.name] for nodes in ends]

    def _randomly_annotated(self, seed):
        """A graph of a few adds with qspecs of every kind, and those qspecs in graph order"""
        import random

        rng, graph = random.Random(seed), torch.fx.Graph()
        nodes, keys = [graph.placeholder("x")], []
        for _ in range(rng.randint(2, 6)):
            operands = tuple(rng.choices(nodes[-3:], k=2))
            nodes.append(add := graph.call_function(torch.add, operands))
            keys += [(x, add) for x in add.all_input_nodes] + [add] * (rng.random() < 0.7)
            add.meta["quantization_annotation"] = QuantizationAnnotation(
                allow_implicit_sharing=rng.random() < 0.8
            )
        graph.output(nodes[-1])
        qspecs, sources = {}, []
        for number, key in enumerate(keys, start=1):
            draw, dtype = rng.random(), rng.choice([torch.int8, torch.int8, torch.uint8])
            if draw < 0.4:
                qspecs[key] = SharedQuantizationSpec(rng.choice(keys))
            elif draw < 0.5:
                qspecs[key] = FixedQParamsQuantizationSpec(dtype, 0.5, 0, 0, 127)
            elif draw < 0.6 and sources:
                qspecs[key] = DerivedQuantizationSpec([rng.choice(sources)], None, torch.int32)
            else:
                # eps tells which qspec an observer was made from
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
        x --> clone --> neg
        |       |
        +-----> eq

        clone shares with its input, and the inputs of eq share with each other. Implicit
        sharing then closes a loop, so all but the output of neg have one scale.
        """
        int8 = self._min_max_qspec()

        class M(torch.nn.Module):
            def forward(self, x):
                y = x.clone()
                return y == x, -y

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                x, clone, eq, neg = (
                    n for n in model.graph.nodes if n.name in ("x", "clone", "eq", "neg")
                )
                clone.meta["quantization_annotation"] = QuantizationAnnotation(
                    {x: int8}, SharedQuantizationSpec((x, clone))
                )
                eq.meta["quantization_annotation"] = QuantizationAnnotation(
                    {clone: int8, x: SharedQuantizationSpec((clone, eq))}
                )
                neg.meta["quantization_annotation"] = QuantizationAnnotation({clone: int8}, int8)

            def validate(self, model):
                pass

        x = torch.linspace(-1, 2, 16)
        m = prepare_pt2e(torch.export.export(M(), (x,)).module(), BackendAQuantizer())
        m(x)
        observers = [x for x in m.children() if isinstance(x, observer.ObserverBase)]
        self.assertEqual(len(observers), 2)
        m = convert_pt2e(m)
        (of_clone,) = self._scales_around(m, torch.ops.aten.clone.default)
        (of_eq,) = self._scales_around(m, torch.ops.aten.eq.Tensor)
        self.assertEqual(of_clone + of_eq, of_clone[:1] * 4)
        torch.testing.assert_close(m(x), M()(x), atol=0.02, rtol=0)

    def test_shared_qspec_minimum_eq(self):
        """
        y --> minimum --> neg
               ^   |
        x -----+-> eq

        minimum and eq each share with their first input. So x gets the wider range of y.
        """
        int8 = self._min_max_qspec()

        class M(torch.nn.Module):
            def forward(self, x, y):
                least = torch.minimum(x, y)
                return least == x, -least

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    if node.name in ("minimum", "eq"):
                        first, second = node.args
                        shared = SharedQuantizationSpec((first, node))
                        node.meta["quantization_annotation"] = QuantizationAnnotation(
                            {first: int8, second: shared},
                            output_qspec=shared if node.name == "minimum" else None,
                        )
                    elif node.name == "neg":
                        node.meta["quantization_annotation"] = QuantizationAnnotation(
                            {node.args[0]: int8}, int8
                        )

            def validate(self, model):
                pass

        inputs = torch.linspace(-1, 1, 16), torch.linspace(3, -3, 16)
        m = prepare_pt2e(torch.export.export(M(), inputs).module(), BackendAQuantizer())
        m(*inputs)
        m = convert_pt2e(m)
        (of_minimum,) = self._scales_around(m, torch.ops.aten.minimum.default)
        (of_eq,) = self._scales_around(m, torch.ops.aten.eq.Tensor)
        torch.testing.assert_close(of_minimum + of_eq, [6 / 255] * 5)
        torch.testing.assert_close(m(*inputs), M()(*inputs), atol=0.03, rtol=0)

    def test_shared_qspec_three_adds_owned_by_their_outputs(self):
        """
        x1, x2 --> add ---+--> add_2
        x3, x4 --> add_1 -+

        Each add's inputs refer forwards, to its output, and none shares implicitly.
        """
        int8 = self._min_max_qspec()

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    if node.target is torch.ops.aten.add.Tensor:
                        node.meta["quantization_annotation"] = QuantizationAnnotation(
                            dict.fromkeys(node.args, SharedQuantizationSpec(node)),
                            output_qspec=int8,
                            allow_implicit_sharing=False,
                        )

            def validate(self, model):
                pass

        model = TestHelperModules.ThreeAdd()
        inputs = tuple(torch.linspace(0, top, 16) for top in (1, 2, 3, 4))
        m = prepare_pt2e(torch.export.export(model, inputs).module(), BackendAQuantizer())
        m(*inputs)
        m = convert_pt2e(m)
        scales = self._scales_around(m, torch.ops.aten.add.Tensor)
        torch.testing.assert_close(scales, [[top / 255] * 3 for top in (3, 7, 10)])
        torch.testing.assert_close(m(*inputs), model(*inputs), atol=0.1, rtol=0)

    def test_shared_qspec_random_graphs_follow_the_rules(self):
        """
        1. A shared qspec links its key to the one that it names, and stands for the qspec
           that this leads to. One that leads round a ring is an error.
        2. An input edge that allows implicit sharing links to each other key on its tensor
           that stands for a qspec of the same kind.
        3. Linked keys have one observer, made from their first qspec that is not shared.
        """
        from torchao.quantization.pt2e.prepare import prepare

        def tensor(key):
            return key[0] if isinstance(key, tuple) else key

        for seed in range(600):
            m, qspecs = self._randomly_annotated(seed)
            if any(q == SharedQuantizationSpec(key) for key, q in qspecs.items()):
                continue
            resolved = {key: self._followed(q, qspecs) for key, q in qspecs.items()}
            if any(isinstance(q, SharedQuantizationSpec) for q in resolved.values()):
                with self.assertRaisesRegex(ValueError, "leads round a ring"):
                    prepare(m, {}, False)
                continue

            kind = {key: (type(q), q.dtype) for key, q in resolved.items()}
            links = []
            for a, qspec in qspecs.items():
                if isinstance(qspec, SharedQuantizationSpec):
                    links.append((a, qspec.edge_or_node))
                if (
                    isinstance(a, tuple)
                    and a[1].meta["quantization_annotation"].allow_implicit_sharing
                ):
                    links += [(a, b) for b in qspecs if (tensor(b), kind[b]) == (a[0], kind[a])]
            groups = {key: {key} for key in qspecs}
            for a, b in links:
                joined = groups[a] | groups[b]
                groups.update(dict.fromkeys(joined, joined))

            made = {}
            prepare(m, {}, False, lambda _, obs_or_fq_map, made=made: made.update(obs_or_fq_map))
            self.assertEqual(list(made), list(qspecs), f"seed {seed}")
            for key, obs in made.items():
                sharing = {other for other in made if made[other] is obs}
                self.assertEqual(sharing, groups[key], f"seed {seed}")
                owner = next(q for k, q in qspecs.items() if k in sharing and q is resolved[k])
                if isinstance(owner, QuantizationSpec):
                    self.assertEqual(obs.eps, owner.observer_or_fake_quant_ctr().eps)
                elif isinstance(owner, DerivedQuantizationSpec):
                    self.assertIs(obs.obs_or_fqs[0], made[owner.derived_from[0]])
                else:
                    self.assertIsInstance(obs, observer.FixedQParamsObserver)

    def test_shared_qspec_root_is_the_earliest_member(self):
        """The order of the unions changes no group, so only the forest shows this"""
        from unittest import mock

        from torchao.quantization.pt2e import prepare

        for seed in range(40):
            _, qspecs = self._randomly_annotated(seed)
            qspecs = dict.fromkeys(qspecs, self._min_max_qspec())
            with mock.patch.object(prepare, "_union", wraps=prepare._union) as union:
                prepare._get_edge_or_node_to_group_id(qspecs)
            keys = list(qspecs)
            for call in union.call_args_list[-1:]:
                for child, parent in call.args[2].items():
                    self.assertLessEqual(keys.index(parent), keys.index(child))

    def test_shared_qspec_self_reference_in_cat(self):
        """
        x --> sin ==> cat

        Both operands of cat are one edge, which ends up sharing with itself. It adopts the
        qspec of sin. With no such qspec nearby, as for a bare input, that is an error.
        """
        int8 = self._min_max_qspec()

        class M(torch.nn.Module):
            def __init__(self, first):
                super().__init__()
                self.first = first

            def forward(self, x):
                y = self.first(x)
                return torch.cat([y, y])

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    if node.target is torch.ops.aten.sin.default:
                        node.meta["quantization_annotation"] = QuantizationAnnotation({}, int8)
                    elif node.target is torch.ops.aten.cat.default:
                        first, second = node.args[0]
                        shared = SharedQuantizationSpec((first, node))
                        node.meta["quantization_annotation"] = QuantizationAnnotation(
                            {first: int8, second: shared}, shared
                        )

            def validate(self, model):
                pass

        x = torch.linspace(-1, 2, 16)
        m = torch.export.export(M(torch.sin), (x,)).module()
        with self.assertWarnsRegex(UserWarning, r"\(sin, cat\) .* adopts from sin"):
            m = prepare_pt2e(m, BackendAQuantizer())
        m(x)
        m = convert_pt2e(m)
        ((before, after),) = self._scales_around(m, torch.ops.aten.cat.default)
        self.assertEqual(before, after)
        torch.testing.assert_close(m(x), M(torch.sin)(x), atol=0.01, rtol=0)

        bare = torch.export.export(M(torch.nn.Identity()), (x,)).module()
        with self.assertRaisesRegex(ValueError, r"\(x, cat\) shares with itself"):
            prepare_pt2e(bare, BackendAQuantizer())

    def test_shared_qspec_self_reference_in_random_graphs(self):
        """
        In graph order, each edge that shares with itself adopts the first plain or fixed
        qspec that a key on its operand or on its result leads to. With none it is an error.
        """
        from torchao.quantization.pt2e.prepare import _get_edge_or_node_to_qspec

        adoptable = (QuantizationSpec, FixedQParamsQuantizationSpec)
        for seed in range(1500):
            m, qspecs = self._randomly_annotated(seed)
            for edge in [key for key in qspecs if isinstance(key, tuple)]:
                if qspecs[edge] == SharedQuantizationSpec(edge):
                    nearby = [k for k in qspecs if (k[0] if isinstance(k, tuple) else k) in edge]
                    offers = [self._followed(qspecs[key], qspecs) for key in nearby]
                    qspecs[edge] = next((q for q in offers if isinstance(q, adoptable)), None)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if None in qspecs.values():
                    with self.assertRaisesRegex(ValueError, "shares with itself"):
                        _get_edge_or_node_to_qspec(m)
                else:
                    self.assertTrue(_get_edge_or_node_to_qspec(m) == qspecs, f"seed {seed}")
