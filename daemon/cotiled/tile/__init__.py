"""The worker: one device's queues, scheduler, memory and safety policies."""
