"""Works out from a model's graph what shapes its outputs have, and whether its requests can be batched."""
