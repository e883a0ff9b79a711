"""A bare grpcio unary echo, the yardstick for what a call between processes costs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(2))
    method: "grpc.RpcMethodHandler[bytes, bytes]" = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", {"echo": method})])
    server.add_insecure_port(sys.argv[1])
    server.start()
    sys.stdin.read()
