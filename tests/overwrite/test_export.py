import shutil
from functools import partial
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from exporter.cli.export import main
from exporter.demo import get_exported_demo
from exporter.errors import InputError
from exporter.export import EngineOptions, export
from exporter.graph.onnx_file import open_onnx
from tests.support.checks import read_directory
from tests.support.outputs import (
    FIXTURES,
    RELEASED_OUTPUTS,
    append_text,
    assert_refused,
    get_mode,
    list_names,
    replace_bytes,
)

RELEASED_ONNX = FIXTURES / "manifest-1/tiny.onnx"
BUNDLES = ["triton", "deepstream"]
CONFIGS = [
    "tiny-triton/python/tiny/config.pbtxt",
    "tiny-triton/ensemble/tiny_network/config.pbtxt",
    "tiny-triton/compose.yaml",
    "tiny-deepstream/config_infer_primary.txt",
    "tiny-deepstream/labels.txt",
]


def invoke_export(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def remove_metadata(model):
    del model.metadata_props[:]


def rename_class(model):
    model.metadata_props[1].value = model.metadata_props[1].value.replace("cat", "lion")


def scale_weights(model):
    tensor = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * -2, tensor.name))


@pytest.mark.parametrize("edit_model", [remove_metadata, rename_class, scale_weights])
@pytest.mark.parametrize("is_released", [False, True])
def test_foreign_or_edited_onnx_file_is_refused_before_the_export(
    weights, onnx_file, tmp_path, edit_model, is_released
):
    model, steps = onnx.load(RELEASED_ONNX if is_released else onnx_file), []
    edit_model(model)
    onnx.save(model, tmp_path / "tiny.onnx")
    rerun = partial(export, weights, include=["onnx"], output_dir=tmp_path, progress=lambda *step: steps.append(step))
    assert_refused(rerun, tmp_path, "tiny.onnx")
    assert not steps
    assert rerun(overwrite=True).manifest == open_onnx(tmp_path / "tiny.onnx").manifest


@pytest.mark.parametrize("is_released", [False, True])
def test_earlier_export_is_replaced_and_keeps_its_mode(weights, onnx_file, tmp_path, is_released):
    path = Path(shutil.copy(RELEASED_ONNX if is_released else onnx_file, tmp_path))
    path.chmod(0o600)
    export(weights, include=["onnx"], imgsz=96, output_dir=tmp_path)
    assert (open_onnx(path).manifest.imgsz, get_mode(path), list(tmp_path.iterdir())) == ((96, 96), 0o600, [path])


def test_summary_names_the_precision_that_was_replaced(weights, tmp_path):
    shutil.copy(get_exported_demo("int8"), tmp_path / "tiny.onnx")
    result = invoke_export("--weights", weights, "--fp16", "--include", "onnx", "--output-dir", tmp_path)
    assert f"Replaced   {tmp_path / 'tiny.onnx'} (was INT8, 1x3x160x160, from demo.pt)" in result.output


def test_output_names_every_file(weights):
    result = invoke_export("--weights", weights, "--output", "out/v1.2.onnx", "--include", "deepstream")
    assert result.exit_code == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["v1.2-deepstream", "v1.2.onnx"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"output": "tiny.pt"}, "must end in .onnx"), ({"output": "a/b.onnx", "output_dir": "c"}, "only one")],
)
def test_ambiguous_output_is_refused(weights, settings, message):
    with pytest.raises(InputError, match=message):
        export(weights, **settings)


def test_engines_are_replaced_or_removed_only_if_unmodified(weights, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    rerun = partial(export, weights, output_dir=tmp_path, engine=EngineOptions(device="cpu"))
    plan = rerun().engine
    assert rerun(include=["onnx"]).removed == []
    replace_bytes(Path(f"{plan}.json"), b'"cat"', b'"lion"')
    assert_refused(rerun, tmp_path, f"{plan.name}.json")
    Path(f"{plan}.json").unlink()
    assert_refused(rerun, tmp_path, plan.name)
    assert plan.name in rerun(include=["onnx"], imgsz=64).notes[0]
    assert plan.exists()


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles")
    export(shutil.copy(RELEASED_ONNX, directory), include=BUNDLES)
    return directory


@pytest.fixture(params=["current", "released"])
def out(request, bundles):
    """A copy of both bundles, as this version or release 0.1.0 wrote them."""
    directory = shutil.copytree(bundles, Path("out"))
    if request.param == "released":
        for target in BUNDLES:
            (directory / f"tiny-{target}/.yolo-export-checksums").unlink(missing_ok=True)
            shutil.copytree(RELEASED_OUTPUTS / f"tiny-{target}", directory / f"tiny-{target}", dirs_exist_ok=True)
        (model,) = directory.glob("tiny-deepstream/*.onnx")
        config = model.with_name("config_infer_primary.txt")
        released_name = config.read_text().partition("onnx-file=")[2].split()[0]
        config.write_text(config.read_text().replace(released_name, model.name))
    return directory


@pytest.mark.parametrize("name", CONFIGS)
def test_edited_config_needs_overwrite(out, name):
    append_text(out / name)
    rerun = partial(export, out / "tiny.onnx", include=BUNDLES)
    assert_refused(rerun, out, name)
    rerun(overwrite=True)
    assert "# edited" not in (out / name).read_text()


def test_new_bundle_removes_the_earlier_ones_files_and_keeps_the_users(weights, out):
    (earlier_model,) = out.glob("tiny-deepstream/*.onnx")
    library = out / "tiny-deepstream/libnvdsinfer_custom_impl_Yolo.so"
    library.touch()
    export(weights, imgsz=96, include=BUNDLES, output_dir=out)
    (model,) = out.glob("tiny-deepstream/*.onnx")
    assert model != earlier_model
    assert library.exists()


def test_earlier_models_bundle_is_removed_unless_it_has_the_users_files(weights, out):
    append_text(out / "tiny-deepstream/labels.txt")
    before = read_directory(out / "tiny-deepstream")
    report = export(weights, imgsz=96, include=["onnx"], output_dir=out)
    assert ("tiny-triton" in report.removed[0], "tiny-deepstream" in report.notes[0]) == (True, True)
    assert (read_directory(out / "tiny-deepstream"), (out / "tiny-triton").exists()) == (before, False)


def test_bundle_stays_if_the_same_model_is_exported_again(weights, images):
    export(weights, include=["deepstream"], output_dir="out")
    names = list_names(Path("out"))
    export(weights, include=["onnx"], source=images, output_dir="out")
    assert list_names(Path("out")) == names


@pytest.mark.slow
def test_demo_runs_again_until_one_of_its_files_is_edited():
    run_demo = partial(invoke_export, "--demo", "--include", "onnx")
    assert (run_demo().exit_code, run_demo("--fp16").exit_code) == (0, 0)
    for name in ("demo-data/data.yaml", "demo-data/demo.pt", "demo-data/found/0.png", "demo.onnx"):
        original = Path("out", name).read_bytes()
        append_text(Path("out", name))
        before, refused = read_directory(Path("out")), run_demo()
        assert (refused.exit_code, name in refused.output, read_directory(Path("out"))) == (2, True, before)
        Path("out", name).write_bytes(original)
    append_text(Path("out/demo-data/data.yaml"))
    assert run_demo("--overwrite").exit_code == 0
