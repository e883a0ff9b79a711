"""The output folder of a compile, and typed options."""

import pytest

import cotile
from cotile_proto import options
from cotile_proto.v1.model_pb2 import CompileOptions
from tests import models
from tests.compile.support import check, tree


@pytest.fixture
def client(daemon):
    with daemon.connect() as connected:
        yield connected


def test_a_failure_spares_earlier_output_and_a_success_spares_unrelated_files(client, tmp_path):
    for name in ("notes.txt", "manifest.json"):
        (tmp_path / name).write_text('{"name": "mine"}')
    client.compile(models.matmul(seed=1), tmp_path)
    before = tree(tmp_path)
    with pytest.raises(cotile.Error, match="Unheard"):
        client.compile(models.parse("g (float[1] x) => (float[1] y) { y = Unheard(x) }"), tmp_path)
    with pytest.raises(cotile.InvalidArgument, match="exists already"):
        client.compile(models.matmul(seed=2), tmp_path, flags="error_if_output_file_exists")
    assert tree(tmp_path) == before
    client.compile(models.matmul(seed=2), tmp_path)
    check(client.load(tmp_path), seed=2)
    assert tree(tmp_path).keys() == before.keys() and tree(tmp_path)["manifest.json"] == before["manifest.json"]


def test_what_a_killed_client_left_in_the_folder_goes_with_the_next_compile(client, tmp_path):
    (tmp_path / ".cotile-partial").mkdir()
    (tmp_path / ".cotile-partial" / "model.onnx").write_text("half")
    assert client.compile(models.matmul(), tmp_path).files == sorted(tmp_path.iterdir())


def test_a_result_never_overwrites_its_source(client, tmp_path):
    source = models.save_external(models.matmul(), tmp_path / "model.onnx")
    before = tree(tmp_path)
    for output, words in ((tmp_path, "its own source"), (source, "is a file"), (source / "out", "in its way")):
        with pytest.raises(cotile.InvalidArgument, match=words):
            client.compile(source, output)
    assert tree(tmp_path) == before


def test_a_result_of_many_pieces_arrives_whole(daemon, transport, tmp_path):
    with daemon.connect(transport=transport) as client:
        result = client.compile(models.matmul(800), tmp_path)
        assert sum(path.stat().st_size for path in result.files) > 2 << 20
        check(client.load(result.path), x=models.weights(1, 800), tolerance=1e-3)


def test_options_are_typed():
    given = {"embed": "false", "disable_cpu_fallback": "True", "mode": "JIT", "optimization": "basic"}
    given |= {"log_level": "error", "log_verbosity": "2", "flags": "error-if-no-nodes-compiled"}
    assert options.compile_options(given | {"provider_options": {"a": False}, "precision": None}) == CompileOptions(
        disable_cpu_fallback=True,
        mode="JIT",
        optimization="BASIC",
        log_level="ERROR",
        log_verbosity=2,
        flags=["ERROR_IF_NO_NODES_COMPILED"],
        provider_options={"a": "0"},
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"embedd": True}, "no option 'embedd'.*embed"),
        ({"embed": "perhaps"}, "embed"),
        ({"mode": "soon"}, "aot.*jit"),
        ({"optimization": 99}, "basic"),
        ({"flags": ["quick"]}, "error_if_no_nodes_compiled"),
        ({"log_verbosity": -1}, "whole number"),
        ({"dims": 3}, "sizes by name"),
        ({"targets": [3]}, "a target is text"),
        ({"dims": {"batch": 0}}, "whole number"),
        ({"dims": {"length": 2}}, "no dimension 'length'.*batch"),
        ({"provider_options": {"threads": 2}}, "threads"),
        ({"session_config": {"ep.context_file_path": "x"}}, "ep.context_file_path"),
        ({"session_config": {"session.disable_prepacking": "perhaps"}}, "disable_prepacking"),
    ],
)
def test_an_unknown_key_or_value_is_an_error(client, tmp_path, given, words):
    with pytest.raises(cotile.InvalidArgument, match=words):
        client.compile(models.matmul(), tmp_path, **given)


def test_the_command_types_its_options_and_reports_files_and_placement(daemon, tmp_path):
    source = models.save_external(models.matmul(), tmp_path / "net.onnx")
    ran = daemon.cli("compile", source, "-o", tmp_path / "out", "--option", "embed=false", "--dim", "batch=2")
    assert ran.returncode == 0, ran.stderr
    assert "out/model.weights" in ran.stdout and "CPUExecutionProvider" in ran.stdout
    ran = daemon.cli("compile", source, "-o", tmp_path / "other", "--option", "optimization=most")
    assert ran.returncode == 1 and "'most' is not one of" in ran.stderr and "Traceback" not in ran.stderr
    ran = daemon.cli("compile", source, "-o", tmp_path / "other", "--target", "htp_arch=73")
    assert ran.returncode == 1 and "add --device" in ran.stderr
