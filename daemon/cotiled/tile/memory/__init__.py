"""Device buffers: their allocation, their views, their pool and their quotas."""
