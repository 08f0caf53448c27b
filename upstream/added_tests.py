"""The tests that the pull request adds to TestQuantizePT2E, in torchao's test_quantize_pt2e.py.

Those with `self_reference` in their names go with the change "rings", those with `observer_names`
with "names", and the others with "ordering". Each change gets the helpers that its tests use. The
imports go to the top of that file.
"""

import itertools
from unittest import mock

import torch
from torch.testing._internal.common_quantization import TestHelperModules
from torchao.quantization.pt2e import observer, prepare
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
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
        """x --> neg --> neg_1 ..., and those negs"""
        graph = torch.fx.Graph()
        nodes = [graph.placeholder("x")]
        for _ in range(length):
            nodes.append(graph.call_function(torch.neg, (nodes[-1],)))
        graph.output(nodes[-1])
        return torch.fx.GraphModule({}, graph), nodes[1:]

    def _prepare_with(self, m, qspecs, is_qat=False):
        """Annotate `m` with `qspecs`. Gives the prepared model, and each key's observer."""
        observers = {}

        class BackendAQuantizer(Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    inputs = {
                        x: qspecs[x, node] for x in node.all_input_nodes if (x, node) in qspecs
                    }
                    annotation = QuantizationAnnotation(inputs, qspecs.get(node))
                    node.meta["quantization_annotation"] = annotation

            def validate(self, model):
                pass

            def prepare_obs_or_fq_callback(self, model, obs_or_fq_map):
                observers.update(obs_or_fq_map)

        prepare_fn = prepare_qat_pt2e if is_qat else prepare_pt2e
        return prepare_fn(m, BackendAQuantizer()), observers

    def _fixed_qspec(self):
        return FixedQParamsQuantizationSpec(torch.int8, 0.5, 0, -128, 127, torch.per_tensor_affine)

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
        """
        neg --> neg_1 --> ... --> neg_1499    Each shares with its neighbour, backwards
                                              or forwards.
        """
        for step in (1, -1):
            m, negs = self._chain_of_negs(1500)
            owner, *others = order = negs[::step]
            qspecs = dict(zip(others, map(SharedQuantizationSpec, order)))
            _, observers = self._prepare_with(m, {owner: self._min_max_qspec(), **qspecs})
            self.assertEqual(set(observers.values()), {observers[owner]})

    def test_shared_qspec_ring_is_named(self):
        """
        a --> b --> c    b and c share with each other. a shares with b, so it leads
                         into that ring but is not on it.
        """
        m, (a, b, c) = self._chain_of_negs(3)
        qspecs = dict(zip((a, b, c), map(SharedQuantizationSpec, (b, c, b))))
        with self.assertRaisesRegex(ValueError, "qspec of neg_[12] leads round a ring"):
            self._prepare_with(m, qspecs)

    def test_shared_qspec_root_is_two_hops_away(self):
        """
        a --> b --> c --> d --> e    b shares with d, c with e, and d with e. That gives
                                     the tree e -> c -> b. Then e shares with a, and all
                                     of that tree must follow.
        """
        m, (a, b, c, d, e) = self._chain_of_negs(5)
        qspecs = dict(zip((b, c, d, e), map(SharedQuantizationSpec, (d, e, e, a))))
        _, observers = self._prepare_with(m, {a: self._min_max_qspec(), **qspecs})
        self.assertEqual(set(observers.values()), {observers[a]})

    def test_shared_qspec_union_links_the_roots(self):
        """
        a --> b --> c --> d --> e --> f    As above, with the trees e -> c -> b and f -> a.
                                           Then f shares with e. Neither is a root, nor is
                                           the parent of e.
        """
        m, (a, b, c, d, e, f) = self._chain_of_negs(6)
        qspecs = dict(zip((a, b, c, d, f), map(SharedQuantizationSpec, (f, d, e, e, e))))
        _, observers = self._prepare_with(m, {e: self._min_max_qspec(), **qspecs})
        self.assertEqual(set(observers.values()), {observers[e]})

    def test_shared_qspec_groups_are_the_owners_in_every_case(self):
        """
        a --> b --> c --> d --> e    Each owns a qspec or shares with any other. These
                                     are too many cases to prepare a model for each.
        """
        _, negs = self._chain_of_negs(5)
        own = self._min_max_qspec()
        for choice in itertools.product(negs, repeat=len(negs)):
            named = dict(zip(negs, choice))
            qspecs = {x: own if y is x else SharedQuantizationSpec(y) for x, y in named.items()}
            owners = negs
            for _ in negs:
                owners = [named[x] for x in owners]
            if all(qspecs[x] is own for x in owners):
                ids = prepare._get_edge_or_node_to_group_id(qspecs)
                self.assertEqual([ids[x] for x in negs], [ids[x] for x in owners])
                self.assertEqual(len(set(ids.values())), len(set(owners)))
            else:
                self.assertRaises(ValueError, prepare._get_edge_or_node_to_group_id, qspecs)

    def test_shared_qspec_links_implicitly_by_what_it_leads_to(self):
        """
        a --> b --> c    b shares with a, and the edge into c with the output of c. That
                         edge links with b only if a and c have one dtype.
        """
        for dtype in (torch.int8, torch.uint8):
            m, (a, b, c) = self._chain_of_negs(3)
            qspecs = {a: self._min_max_qspec(), c: self._min_max_qspec(dtype)}
            qspecs.update({b: SharedQuantizationSpec(a), (b, c): SharedQuantizationSpec(c)})
            _, observers = self._prepare_with(m, qspecs)
            self.assertEqual(observers[c] is observers[a], dtype == torch.int8)

    def test_shared_qspec_sibling_edges_link_by_what_they_lead_to(self):
        """
        x --> sin    Each edge shares with its own op's output. The edges link only if
        +---> cos    those have one dtype.
        """
        for dtype in (torch.int8, torch.uint8):
            m = torch.fx.symbolic_trace(lambda x: (x.sin(), x.cos()))
            x, sin, cos, _ = m.graph.nodes
            qspecs = {sin: self._min_max_qspec(), cos: self._min_max_qspec(dtype)}
            qspecs.update({(x, op): SharedQuantizationSpec(op) for op in (sin, cos)})
            _, observers = self._prepare_with(m, qspecs)
            self.assertEqual(observers[sin] is observers[cos], dtype == torch.int8)

    def test_shared_qspec_observer_comes_from_the_first_owner(self):
        """
        a --> b --> c    a shares with the edge into c, which links implicitly with b. Of
                         the two that own a qspec, b comes first. c derives from a.
        """
        m, (a, b, c) = self._chain_of_negs(3)
        qspecs = {
            a: SharedQuantizationSpec((b, c)),
            (a, b): None,
            b: self._min_max_qspec(eps=2**-10),
            (b, c): self._min_max_qspec(eps=2**-20),
            c: DerivedQuantizationSpec([a], None, torch.int32),
        }
        _, observers = self._prepare_with(m, qspecs)
        self.assertEqual(list(observers), list(qspecs))
        self.assertEqual([observers[key].eps for key in (a, b, (b, c))], [2**-10] * 3)
        self.assertIs(observers[c].obs_or_fqs[0], observers[b])
        self.assertIsNone(observers[a, b])

    def test_shared_qspec_fixed_owner_is_fake_quantized_only_in_qat(self):
        """
        a --> b    a shares with b, which has a fixed qspec.
        """
        for is_qat in (False, True):
            m, (a, b) = self._chain_of_negs(2)
            qspecs = {a: SharedQuantizationSpec(b), b: self._fixed_qspec()}
            _, observers = self._prepare_with(m, qspecs, is_qat)
            self.assertEqual(hasattr(observers[a], "fake_quant_enabled"), is_qat)

    def test_shared_qspec_root_is_the_earliest_member(self):
        """
        a --> b --> c --> d    All lead to d. The direction of the unions changes no
                               group, so only the forest shows that a is their root.
        """
        m, (a, b, c, d) = self._chain_of_negs(4)
        qspecs = dict(zip((a, b, c), map(SharedQuantizationSpec, (d, c, d))))
        with mock.patch.object(prepare, "_union", wraps=prepare._union) as union:
            self._prepare_with(m, {**qspecs, d: self._min_max_qspec()})
        forest = union.call_args.args[2]
        self.assertEqual({prepare._find_root_edge_or_node(key, forest) for key in forest}, {a})

    def test_shared_qspec_self_reference_in_cat(self):
        """
        x --> neg ==> cat    Both operands are one edge, which ends up sharing with
                             itself. It adopts the qspec of neg.
        """
        inputs = (torch.linspace(-1, 1, 16),)
        message = r"\(neg, cat\) .* adopts the torch.int8 qspec of neg\. To choose"
        with self.assertWarnsRegex(UserWarning, message):
            scales = self._scales_by_op(
                lambda x: torch.cat([-x] * 2), inputs, self._sharing_with_first_input
            )
        torch.testing.assert_close(scales["cat"], [2 / 255] * 2)

    def test_shared_qspec_self_reference_twice(self):
        """
        a --> b --> c --> d    The edges into b and d share with themselves. Each adopts
                               the qspec of its own operand.
        """
        m, (a, b, c, d) = self._chain_of_negs(4)
        qspecs = {edge: SharedQuantizationSpec(edge) for edge in ((a, b), (c, d))}
        qspecs.update({a: self._min_max_qspec(), c: self._min_max_qspec(torch.uint8)})
        _, observers = self._prepare_with(m, qspecs)
        self.assertEqual([observers[a, b], observers[c, d]], [observers[a], observers[c]])

    def test_shared_qspec_self_reference_beside_a_dynamic_qspec(self):
        """
        x --> sin     The edge into sin is dynamic, as into a dynamic linear. The edge
        +===> cat     into cat passes over it, and adopts the qspec of its output.
        """
        m = torch.fx.symbolic_trace(lambda x: (x.sin(), torch.cat([x, x])))
        x, sin, cat, _ = m.graph.nodes
        dynamic = QuantizationSpec(torch.int8, observer.PlaceholderObserver, is_dynamic=True)
        qspecs = {(x, sin): dynamic, (x, cat): SharedQuantizationSpec((x, cat))}
        _, observers = self._prepare_with(m, {**qspecs, cat: self._min_max_qspec()})
        self.assertIsInstance(observers[x, cat], observer.MinMaxObserver)

    def test_shared_qspec_self_reference_adopts_the_first_plain_or_fixed_qspec(self):
        """
        o --> a --> b --> c    The edge into b shares with itself. It passes over a derived
                               qspec on a, and follows a shared one on b. The edge into a,
                               o and c are out of its reach.
        """
        for on_a in ("nothing", "derived", "plain"):
            m, (o, a, b, c) = self._chain_of_negs(4)
            qspecs = {o: self._fixed_qspec(), (o, a): SharedQuantizationSpec(o)}
            qspecs.update({(a, b): SharedQuantizationSpec((a, b)), c: self._min_max_qspec()})
            if on_a == "nothing":
                with self.assertRaisesRegex(ValueError, r"\(neg_1, neg_2\) shares with itself"):
                    self._prepare_with(m, qspecs)
                continue
            derived = DerivedQuantizationSpec([o], None, torch.int32)
            qspecs[a] = derived if on_a == "derived" else self._min_max_qspec()
            qspecs[b] = SharedQuantizationSpec((o, a))
            _, observers = self._prepare_with(m, qspecs)
            is_fixed = isinstance(observers[a, b], observer.FixedQParamsObserver)
            self.assertEqual(is_fixed, on_a == "derived")
            self.assertIs(observers[b], observers[o])
            self.assertIsNot(observers[a, b], observers[b])

    def test_shared_qspec_self_reference_of_an_output_is_refused(self):
        """
        a --> b    The output of b shares with itself. No repeated operand explains that.
        """
        m, (a, b) = self._chain_of_negs(2)
        with self.assertRaises((AssertionError, ValueError)):
            self._prepare_with(m, {a: self._min_max_qspec(), b: SharedQuantizationSpec(b)})

    def test_observer_names_are_the_lowest_free_and_each_is_tried_once(self):
        """
        neg --> neg_1 --> ... --> neg_199    Each edge is observed, and one name is taken.
        """
        m, negs = self._chain_of_negs(200)
        m.activation_post_process_1 = torch.nn.Identity()
        tried, look_up = [], torch.nn.Module.__getattr__
        type(m).__getattr__ = lambda m, name: tried.append(name) or look_up(m, name)
        qspecs = dict.fromkeys(zip(negs, negs[1:]), self._min_max_qspec())
        prepared, _ = self._prepare_with(m, qspecs)
        names = [node.target for node in prepared.graph.nodes if node.op == "call_module"]
        self.assertEqual(names, [f"activation_post_process_{n}" for n in (0, *range(2, 200))])
        self.assertLess(sum(name.startswith("activation") for name in tried), 10 * len(names))

    def test_observer_names_hold_observers_on_the_models_device(self):
        """
        x --> linear    Its input and its output are observed, on the weight's device.
        """
        layer = torch.nn.Linear(2, 2, device="meta")
        m = torch.export.export(layer, (torch.ones(2, device="meta"),)).module()
        (linear,) = m.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
        qspecs = dict.fromkeys([(linear.args[0], linear), linear], self._min_max_qspec())
        prepared, _ = self._prepare_with(m, qspecs)
        observers = [prepared.get_submodule(f"activation_post_process_{n}") for n in (0, 1)]
        self.assertEqual([x.min_val.device.type for x in observers], ["meta", "meta"])
