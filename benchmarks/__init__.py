"""The demo and the benchmarks. Each figure is a ratio within one run, from interleaved rounds."""
