"""The SDK's classes: the client, and the models, buffers, queues and programs that it makes."""
