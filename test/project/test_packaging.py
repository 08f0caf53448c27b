"""The wheel, and releases of torchao that we do not know or cannot serve."""

import re
import shutil
import zipfile

import pytest
from packaging.requirements import Requirement

from harness.processes import ROOT, commit_all, copy_torchao, python

USE = """
import torch, torchao.quantization.pt2e.quantize_pt2e as pipeline
import torchao_pt2e_fix as fix
assert fix.is_installed()
from torchao.quantization.pt2e.quantizer.x86_inductor_quantizer import X86InductorQuantizer
model = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).module()
assert "nothing-annotated" in fix.explain(fix.prepare_pt2e(model, X86InductorQuantizer())).to_html()
print(fix.__file__)
"""


def test_the_wheel_from_a_git_url_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info", "*.pte")
    shutil.copytree(ROOT, source, ignore=litter)
    commit_all(source)
    built = python(
        "-m", "pip", "wheel", "--no-deps", f"git+{source.as_uri()}", cwd=tmp_path, path=()
    )
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"torchao_pt2e_fix"}
    assert "torchao_pt2e_fix/py.typed" in names
    (metadata,) = [zipfile.ZipFile(wheel).read(x).decode() for x in names if x.endswith("METADATA")]
    needs = {
        x.name: x for x in map(Requirement, re.findall(r"Requires-Dist: ([^;\n]*)\n", metadata))
    }
    assert needs.keys() == {"jinja2", "networkx", "torch", "torchao"}
    assert needs["torch"].specifier.contains("2.8.0a0+5228986c39.nv25.05")
    python("-m", "pip", "install", "--no-deps", "--target", target, wheel, cwd=tmp_path, path=())
    (tmp_path / "use.py").write_text(USE)
    result = python(target / "bin" / "torchao-pt2e-fix", "use.py", cwd=tmp_path, path=[target])
    assert result.stdout.startswith(str(target)), result.stderr


TRY = """
import sys, torchao, warnings
warnings.simplefilter("always")
torchao.__version__ = sys.argv[1]
try:
    import torchao_pt2e_fix as fix
    assert not fix.is_installed()
    fix.install()
    fix.install()
except ImportError as error:
    print(error)
pipeline = sys.modules.get("torchao.quantization.pt2e.quantize_pt2e")
print("patched:", bool(pipeline) and not pipeline.prepare.__module__.startswith("torchao."))
"""


@pytest.mark.parametrize(
    ("version", "addition", "words"),
    [
        ("0.19.0", "", None),
        ("0.17.0", "", "its convert_pt2e fails on torch 2.13"),
        ("0.19.0", "def prepare(model, config): ...", "its prepare takes ['model', 'config']"),
        ("0.15.0", "torch.gone", "importing its PT2E flow failed"),
    ],
)
def test_other_releases_of_torchao(version, addition, words, tmp_path):
    with copy_torchao(tmp_path).open("a") as file:
        file.write(f"\n{addition}\n")
    result = python("-c", TRY, version, path=[tmp_path, ROOT])
    assert f"patched: {words is None}" in result.stdout, result.stderr
    if words is None:
        assert result.stderr.count("torchao 0.19.0 is newer") == 1
    else:
        assert f"torchao {version} with torch 2." in result.stdout
        assert words in result.stdout
        assert "Install torchao 0.18.0, which fits this torch" in result.stdout


def test_a_step_that_torchao_has_renamed_is_warned_of(tmp_path):
    flow = copy_torchao(tmp_path).with_name("quantize_pt2e.py")
    text = flow.read_text().replace("    constant_fold(model", "    fold_anew(model")
    flow.write_text(f"{text}\nfold_anew = constant_fold\n")
    result = python("-c", "import torchao_pt2e_fix as fix; fix.install()", path=[tmp_path, ROOT])
    assert result.stderr.count("step-missing") == 1, result.stderr
    assert re.search("no longer calls constant_fold.*buffers can be frozen", result.stderr)
