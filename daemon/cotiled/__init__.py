"""The cotile daemon. Its public surface is the `cotiled` command and the protocol, not these modules."""
