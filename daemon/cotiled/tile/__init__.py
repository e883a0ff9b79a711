"""The worker: one device's queues, scheduler and memory.

One lock, the event loop's, guards every object in this package, and every method is called with it held.
The exceptions are marked `@unlocked`. Those touch only what belongs to the running task, and take the lock
with a `with` block where they need more.
"""
