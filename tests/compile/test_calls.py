"""The plain gRPC calls Upload, Compile and Fetch, and whose uploads and results are whose."""

import queue
from contextlib import contextmanager

import grpc
import pytest

import cotile
from cotile_proto import PROTOCOL, blobs
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.model_pb2 import Blob, Source
from tests import models
from tests.compile.support import ENDLESS, channel, check, external, free_address, half_made, rpc, serving, total
from tests.daemon import until

TCP = free_address()


@pytest.fixture(scope="module")
def own():
    with serving("--listen", TCP) as daemon:
        yield daemon


class Caller:
    def __init__(self, opened, metadata=()):
        self._channel, self._metadata = opened, metadata

    def call(self, name, request):
        return rpc(self._channel, name)(request, metadata=self._metadata, timeout=120)

    def upload(self, data, step=1 << 20):
        blob = blobs.of_bytes(data)
        for offset in range(0, len(data), step):
            self.call("Upload", pb.UploadRequest(blob=blob, offset=offset, data=data[offset : offset + step]))
        return blob

    def compiling(self, main, files=None):
        return self.call("Compile", pb.CompileRequest(units=[{"source": Source(main=main, files=files)}]))

    def compile(self, main, files=None):
        return list(self.compiling(main, files))[-1]


@pytest.fixture
def owner(own):
    with channel(own.address) as opened:
        yield Caller(opened)


@contextmanager
def guest():
    requests = queue.Queue()
    requests.put(pb.Request(id=1, hello=pb.Hello(protocol=PROTOCOL)))
    with channel(TCP) as opened:
        stream = rpc(opened, "Attach")(iter(requests.get, None))
        try:
            yield Caller(opened, [("cotile-client", next(stream).welcome.key)])
        finally:
            requests.put(None)


def refused(code, call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    assert caught.value.code() == code
    return caught.value.details()


def test_upload_compile_and_fetch_need_no_attach(own, owner, tmp_path):
    model, data = external(models.matmul(seed=3), location="w")
    main, weights = blobs.of_bytes(model.SerializeToString()), blobs.of_bytes(data)
    assert owner.compile(main).need.digests == [main.digest]
    owner.upload(model.SerializeToString())
    assert owner.compile(main).need.names == ["w"]
    assert owner.compile(main, {"w": weights}).need.digests == [weights.digest]
    *stages, last = owner.compiling(main, {"w": owner.upload(data)})
    assert "compiling for ort:cpu" in [reply.progress.stage for reply in stages]
    for name, blob in last.compiled.record.files.items():
        (tmp_path / name).write_bytes(owner.call("Fetch", pb.FetchRequest(key=last.compiled.key, name=name)).data)
        assert blobs.of_file(tmp_path / name) == blob
    refused(grpc.StatusCode.NOT_FOUND, owner.call, "Fetch", pb.FetchRequest(key=last.compiled.key, name="../lock"))
    with own.connect() as client:
        check(client.load(tmp_path), seed=3)


def test_cancelling_the_call_cancels_the_compile(own, owner):
    call = owner.compiling(owner.upload(ENDLESS))
    assert any("compiling for" in reply.progress.stage for reply in call) and total(own, "compiling") == 1
    call.cancel()
    until(lambda: not total(own, "compiling") and not half_made(own.cache))


def test_an_upload_must_be_what_it_claims(own):
    blob = blobs.of_bytes(b"abcd")
    with guest() as caller:
        for pieces, words in (
            ([(blob, 0, b"abce")], "has changed"),
            ([(blob, 0, b"abcde")], "within its size"),
            ([(blob, 2, b"cd")], "offset 0"),
            ([(blob, 0, b"a"), (blob, 2, b"cd")], "begin at 1"),
            ([(Blob(digest="../x", size=1), 0, b"a")], "BLAKE3"),
        ):
            *good, bad = (pb.UploadRequest(blob=blob, offset=offset, data=data) for blob, offset, data in pieces)
            for piece in good:
                caller.call("Upload", piece)
            assert words in refused(grpc.StatusCode.INVALID_ARGUMENT, caller.call, "Upload", bad)
        assert caller.compile(blob).need.digests == [blob.digest] and not half_made(own.cache)
        caller.call("Upload", pb.UploadRequest(blob=blob, data=b"a"))
        assert half_made(own.cache)
    until(lambda: not half_made(own.cache))


def test_a_digest_alone_gives_another_user_nothing(own, owner):
    model, data = external(models.matmul(seed=4), location="w")
    main, weights = owner.upload(model.SerializeToString()), owner.upload(data)
    key = owner.compile(main, {"w": weights}).compiled.key
    fetch = pb.FetchRequest(key=key, name="model.weights")
    with guest() as other, guest() as third:
        assert other.compile(main, {"w": weights}).need.digests == [main.digest]
        [reply] = other.call("Load", pb.LoadRequest(source=Source(main=main, files={"w": weights})))
        assert reply.need.digests == [main.digest]
        other.upload(model.SerializeToString())  # A public graph must not open private weights.
        assert other.compile(main, {"w": weights}).need.digests == [weights.digest]
        refused(grpc.StatusCode.NOT_FOUND, other.call, "Fetch", fetch)
        for claim in (
            pb.UploadRequest(blob=weights, data=bytes(len(data))),
            pb.UploadRequest(blob={"digest": weights.digest}),
        ):
            refused(grpc.StatusCode.INVALID_ARGUMENT, other.call, "Upload", claim)
        assert other.compile(main, {"w": weights}).need.digests == [weights.digest]

        other.upload(data, step=100)
        assert other.compile(main, {"w": weights}).compiled.cached and other.call("Fetch", fetch).data
        assert third.compile(main, {"w": weights}).need.digests == [main.digest]
        refused(grpc.StatusCode.NOT_FOUND, third.call, "Fetch", fetch)


def test_a_guest_may_compile_but_not_load_a_context_or_manage_the_cache(own, tmp_path):
    context = models.parse('g (float[1] x) => (float[1] y) { y = com.microsoft.EPContext<ep_cache_context="code">(x) }')
    with cotile.connect(TCP) as client:
        check(client.load(client.compile(models.matmul(), tmp_path).path))
        with pytest.raises(cotile.PermissionDenied, match="native_code"):
            client.load(context)
    with guest() as caller:
        refused(grpc.StatusCode.PERMISSION_DENIED, caller.call, "ManageCache", pb.CacheRequest(action="PRUNE"))
