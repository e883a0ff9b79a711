"""The front: who is connected, what they hold, and the workers and jobs that serve them."""
