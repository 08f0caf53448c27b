"""Sharing between observers, from annotation to the converted model."""

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torchao.quantization.pt2e import FakeQuantize, MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.utils import compute_error
from torchao.testing.pt2e.utils import PT2EQuantizationTestCase

from torchao_pt2e_fix import (
    AnnotationWarning,
    Options,
    prepare_pt2e,
    prepare_qat_pt2e,
)


class Int8Quantizer(Quantizer):
    """The ways in which the quantizers below annotate an op."""

    def __init__(self, is_qat):
        super().__init__()
        self.is_qat = is_qat
        observer = FakeQuantize.with_args(observer=MinMaxObserver) if is_qat else MinMaxObserver
        self.int8 = QuantizationSpec(torch.int8, observer, -128, 127, torch.per_tensor_affine)

    def annotate(self, model):
        self.annotate_nodes({node.name: node for node in model.graph.nodes})
        return model

    def validate(self, model):
        pass

    def put(self, node, inputs, output, implicit=True):
        node.meta["quantization_annotation"] = QuantizationAnnotation(
            inputs, output, implicit, True
        )

    def own(self, node):
        """The first input and the output each own a spec."""
        self.put(node, {node.args[0]: self.int8}, self.int8)

    def share(self, node, owner=0, output=True, implicit=True):
        """One input owns a spec. A repeated operand overwrites it with a shared one."""
        operands = node.args[0] if isinstance(node.args[0], list) else node.all_input_nodes
        shared = SharedQuantizationSpec((operands[owner], node))
        inputs = {x: self.int8 if at == owner else shared for at, x in enumerate(operands)}
        self.put(node, inputs, shared if output else None, implicit)


class CatQuantizer(Int8Quantizer):
    def annotate_nodes(self, nodes):
        if "conv2d" in nodes:
            self.own(nodes["conv2d"])
        self.share(nodes["cat"])


class CatTwice(torch.nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, x):
        x = self.first(x)
        return torch.cat([x, x])


def sketch(prepared):
    """One line an op. `A(x)` is x after observer A, and one letter is one instance."""
    letters, shown, lines = {}, {}, []
    for node in prepared.graph.nodes:
        inputs = ", ".join(shown[x] for x in node.all_input_nodes if x.op != "get_attr")
        shown[node] = node.name
        if str(node.target).startswith("activation_post_process"):
            instance = id(prepared.get_submodule(node.target))
            shown[node] = f"{letters.setdefault(instance, 'ABCDEF'[len(letters)])}({inputs})"
        elif node.op in ("call_function", "output"):
            lines.append(f"{node.name}: {inputs}")
    return "\n".join(lines)


class TestObserverSharing(PT2EQuantizationTestCase):
    def _quantize_and_sketch(self, model, count, quantizer, **settings):
        """Prepare, calibrate, convert and compare with float. Gives the prepared graph."""
        torch.manual_seed(0)
        inputs = tuple(torch.randn(1, 4, 4, 4) for _ in range(count))
        expected = model(*inputs)
        prepare = prepare_qat_pt2e if quantizer.is_qat else prepare_pt2e
        prepared = prepare(torch.export.export(model, inputs).module(), quantizer, **settings)
        graph = sketch(prepared)
        prepared(*inputs)
        converted = convert_pt2e(prepared)
        quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
        self.assertIn(quantize, [node.target for node in converted.graph.nodes])
        results = map(torch.utils._pytree.tree_leaves, (expected, converted(*inputs)))
        for wanted, result in zip(*results, strict=True):
            if wanted.dtype == torch.bool:
                self.assertGreater((wanted == result).float().mean().item(), 0.9)
            else:
                self.assertGreater(compute_error(wanted, result).item(), 30)
        return graph

    @parametrize("is_qat", [False, True])
    def test_clone_eq(self, is_qat):
        """
        x --> clone --> eq
        |               ^
        +---------------+
        """

        class M(torch.nn.Module):
            def forward(self, x):
                return x.clone() == x

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                self.share(nodes["clone"])
                self.share(nodes["eq"], output=False)

        self.assertExpectedInline(
            self._quantize_and_sketch(M(), 1, BackendQuantizer(is_qat)),
            """\
clone: A(x)
eq: A(clone), A(x)
output: eq""",
        )

    def test_clone_eq_ordering_map(self):
        from torchao_pt2e_fix.prepare import _get_edge_or_node_to_qspec
        from torchao_pt2e_fix.sharing.forest import ordering_map

        model = torch.fx.symbolic_trace(lambda x: x.clone() == x)
        x, clone, eq, output = model.graph.nodes
        quantizer = Int8Quantizer(is_qat=False)
        quantizer.share(clone)
        quantizer.share(eq, output=False)
        self.assertDictEqual(
            ordering_map(_get_edge_or_node_to_qspec(model)),
            {x: 0, (x, clone): 1, clone: 2, (clone, eq): 3, (x, eq): 4, eq: 5, output: 6},
        )

    @parametrize("is_qat", [False, True])
    def test_clone_eq_with_a_second_user(self, is_qat):
        """
        x --> clone --> neg
        |       |
        +-----> eq
        """

        class M(torch.nn.Module):
            def forward(self, x):
                y = x.clone()
                return y == x, -y

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                self.share(nodes["clone"])
                self.share(nodes["eq"], output=False)
                self.own(nodes["neg"])

        self.assertExpectedInline(
            self._quantize_and_sketch(M(), 1, BackendQuantizer(is_qat)),
            """\
clone: A(x)
eq: A(clone), A(x)
neg: A(clone)
output: eq, B(neg)""",
        )

    @parametrize("is_qat", [False, True])
    def test_minimum_eq(self, is_qat):
        """
        y --> minimum --> eq
                 ^        ^
        x -------+--------+
        """

        class M(torch.nn.Module):
            def forward(self, x, y):
                return torch.minimum(x, y) == x

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                self.share(nodes["minimum"])
                self.share(nodes["eq"], output=False)

        self.assertExpectedInline(
            self._quantize_and_sketch(M(), 2, BackendQuantizer(is_qat)),
            """\
minimum: A(x), A(y)
eq: A(minimum), A(x)
output: eq""",
        )

    @parametrize("is_qat", [False, True])
    def test_cat_of_one_tensor_adopts_the_conv_spec(self, is_qat):
        """
        x --> conv2d ==> cat      The one edge into cat shares with itself.
        """
        model = CatTwice(torch.nn.Conv2d(4, 4, 1))
        with self.assertWarnsRegex(AnnotationWarning, r"(?s)ring.*\(conv2d, cat\)"):
            graph = self._quantize_and_sketch(model, 1, CatQuantizer(is_qat))
        self.assertExpectedInline(
            graph,
            """\
conv2d: A(x)
cat: B(conv2d)
output: B(cat)""",
        )

    @parametrize("is_qat", [False, True])
    def test_cat_of_one_bare_input_stays_in_float(self, is_qat):
        """
        x ==> cat      The graph has no spec to adopt.
        """
        model, quantizer = CatTwice(torch.nn.Identity()), CatQuantizer(is_qat)
        prepare = prepare_qat_pt2e if is_qat else prepare_pt2e
        with self.assertWarnsRegex(AnnotationWarning, r"(?s)ring.*\(x, cat\)"):
            prepared = prepare(
                torch.export.export(model, (x := torch.randn(2, 2),)).module(), quantizer
            )
        self.assertEqual(convert_pt2e(prepared)(x), model(x), atol=0, rtol=0)

    @parametrize("is_qat", [False, True])
    def test_cat_of_one_bare_input_takes_the_fallback(self, is_qat):
        """
        x ==> cat
        """
        model, quantizer = CatTwice(torch.nn.Identity()), CatQuantizer(is_qat)
        with self.assertWarnsRegex(AnnotationWarning, "ring"):
            options = Options(fallback_spec=quantizer.int8)
            graph = self._quantize_and_sketch(model, 1, quantizer, options=options)
        self.assertExpectedInline(
            graph,
            """\
cat: A(x)
output: A(cat)""",
        )

    @parametrize("is_qat", [False, True])
    def test_three_add(self, is_qat):
        """
        a, b --> add ---+
                        +--> add_2      Each add's second input owns its spec,
        c, d --> add_1 -+               and no add shares implicitly.
        """

        class ThreeAdd(torch.nn.Module):
            def forward(self, a, b, c, d):
                return (a + b) + (c + d)

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                for name in ("add", "add_1", "add_2"):
                    self.share(nodes[name], owner=1, implicit=False)

        self.assertExpectedInline(
            self._quantize_and_sketch(ThreeAdd(), 4, BackendQuantizer(is_qat)),
            """\
add: A(a), A(b)
add_1: B(c), B(d)
add_2: C(A(add)), C(B(add_1))
output: C(add_2)""",
        )

    @parametrize("is_qat", [False, True])
    def test_longer_loop(self, is_qat):
        """
        x --> max_pool2d --> cat      cat shares with its first input,
        |                     ^       and that input with the pool's.
        +---------------------+
        """

        class M(torch.nn.Module):
            def forward(self, x):
                return torch.cat([torch.nn.functional.max_pool2d(x, 3, 1, 1), x], 1)

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                x, pool, cat = nodes["x"], nodes["max_pool2d"], nodes["cat"]
                self.share(pool)
                first = SharedQuantizationSpec((pool, cat))
                self.put(cat, {pool: SharedQuantizationSpec((x, pool)), x: first}, first)

        self.assertExpectedInline(
            self._quantize_and_sketch(M(), 1, BackendQuantizer(is_qat)),
            """\
max_pool2d: A(x)
cat: A(max_pool2d), A(x)
output: A(cat)""",
        )

    @parametrize("is_qat", [False, True])
    def test_forward_reference(self, is_qat):
        """
        x --> relu      The input shares with the output, which owns the spec.
        """

        class M(torch.nn.Module):
            def forward(self, x):
                return x.relu()

        class BackendQuantizer(Int8Quantizer):
            def annotate_nodes(self, nodes):
                relu = nodes["relu"]
                self.put(relu, {nodes["x"]: SharedQuantizationSpec(relu)}, self.int8)

        self.assertExpectedInline(
            self._quantize_and_sketch(M(), 1, BackendQuantizer(is_qat)),
            """\
relu: A(x)
output: A(relu)""",
        )


instantiate_parametrized_tests(TestObserverSharing)

if __name__ == "__main__":
    run_tests()
