"""The direct transport: Unix sockets to the front and the worker, with tensors in shared memory."""
