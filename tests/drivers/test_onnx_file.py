import pytest
from onnx import TensorProto, helper

from cotile_proto.errors import InvalidModel
from cotiled.drivers.common.model_file import ModelFile


def external(location, **entries):
    tensor = TensorProto(name="t", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def graph(nodes=(), initializers=(), **more):
    return helper.make_graph(nodes, "g", [], [], initializers, **more)


def constant(tensor):
    return helper.make_node("Constant", [], ["c"], value=tensor)


def context(**attributes):
    return helper.make_node("EPContext", [], ["y"], domain="com.microsoft", **attributes)


@pytest.fixture
def read(tmp_path):
    def read(content, *, complete=False, **more):
        data = content if isinstance(content, bytes) else helper.make_model(content, **more).SerializeToString()
        (tmp_path / "main").write_bytes(data)
        return ModelFile.read(tmp_path / "main", complete=complete)

    return read


def test_external_data_is_found_wherever_a_tensor_can_be(read):
    branch = graph([constant(external("nested"))], [external("branch")])
    sparse = helper.make_sparse_tensor(external("values"), external("indices"), [8])
    function = helper.make_function("f", "F", [], [], [constant(external("function"))], [])
    function.attribute_proto.append(helper.make_attribute("a", external("default")))
    nodes = [helper.make_node("If", ["c"], [], then_branch=branch)]
    model = read(graph(nodes, [external("./sub//main")], sparse_initializer=[sparse]), functions=[function])
    assert model.nested_weights == {"branch", "default", "function", "indices", "nested", "values"}
    assert model.files == sorted({"sub/main", *model.nested_weights})


@pytest.mark.parametrize("name", ["../w", "/w", "a/../../w", "", "*/_ORT_MEM_ADDR_/*"])
def test_a_name_outside_the_folder_is_refused(read, name):
    with pytest.raises(InvalidModel, match="refers to"):
        read(graph([], [external(name)]))


def test_a_context_binary_outside_the_folder_is_refused(read):
    with pytest.raises(InvalidModel, match="not a file inside"):
        read(graph([context(embed_mode=0, ep_cache_context="../x.bin")]))


def test_a_tensor_with_two_locations_is_refused(read):
    tensor = external("../w")
    tensor.external_data.add(key="location", value="w")
    with pytest.raises(InvalidModel, match="described wrongly"):
        read(graph([], [tensor]))


@pytest.mark.parametrize("entries", [{"offset": 1}, {"length": 17}])
def test_external_data_shorter_than_declared_is_refused(read, tmp_path, entries):
    (tmp_path / "w").write_bytes(bytes(16))
    assert read(graph([], [external("w")]), complete=True).files == ["w"]
    with pytest.raises(InvalidModel, match="shorter"):
        read(graph([], [external("w", **entries)]))


def test_a_complete_model_needs_its_binary(read):
    content = graph([context(embed_mode=0, ep_cache_context="x.bin")])
    assert read(content).files == ["x.bin"]
    with pytest.raises(InvalidModel, match="missing"):
        read(content, complete=True)


def test_an_embedded_context_is_not_taken_for_a_name(read):
    model = read(graph([context(ep_cache_context=b"\xff\x00/..")]), complete=True)
    assert model.contexts
    assert not model.files


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (helper.make_model(graph([constant(external("w"))])).SerializeToString()[:20], "truncated"),
    ],
)
def test_a_file_that_is_no_model_is_refused_with_the_cause(read, data, cause):
    with pytest.raises(InvalidModel, match=cause):
        read(data)
