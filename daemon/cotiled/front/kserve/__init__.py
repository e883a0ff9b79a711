"""The Open Inference Protocol (KServe v2) over gRPC and HTTP, as an adapter on the front's named models."""
